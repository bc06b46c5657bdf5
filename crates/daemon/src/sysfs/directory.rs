//! Puts files and links into the tree, each atomically.

use std::fmt::Display;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

/// A place in the tree. Directories are made when something is put in them.
pub struct Directory<'a> {
    pub root: &'a Path,
    pub path: PathBuf,
}

impl Directory<'_> {
    pub fn join(&self, relative: &str) -> Self {
        Self { root: self.root, path: self.path.join(relative) }
    }

    pub fn file(&self, relative: &str, value: impl Display) -> io::Result<()> {
        self.bytes(relative, format!("{value}\n").as_bytes())
    }

    pub fn bytes(&self, relative: &str, bytes: &[u8]) -> io::Result<()> {
        // Far quicker than replacing it, and a subnet manager's every step gets here.
        if fs::read(self.path.join(relative)).is_ok_and(|old| old == bytes) {
            return Ok(());
        }
        self.place(relative, |draft| {
            let mut file = File::create_new(draft)?;
            file.write_all(bytes)?;
            file.set_permissions(Permissions::from_mode(0o444))
        })
    }

    pub fn link(&self, relative: &str, target: &str) -> io::Result<()> {
        self.place(relative, |draft| symlink(target, draft))
    }

    /// Has `create` make an entry where programs cannot see it, and moves that into place.
    fn place(&self, relative: &str, create: impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
        let (draft, path) = (self.root.join("draft"), self.path.join(relative));
        if create(&draft).is_err() {
            // An earlier failure may have left one; if it cannot be removed, `create` says why.
            let _ = fs::remove_file(&draft);
            create(&draft)?;
        }
        match fs::rename(&draft, &path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                fs::create_dir_all(path.parent().unwrap_or(self.root))?;
                fs::rename(draft, path)
            }
            outcome => outcome,
        }
    }
}
