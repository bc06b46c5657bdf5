//! A fabric's directory.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::FlockOperation;
use softib_control::Location;

/// The fabric's directory, locked for as long as the daemon lives.
pub struct Home {
    pub path: PathBuf,
    pub directory: OwnedFd,
    /// The directory that the user named, if we made it.
    made: Option<PathBuf>,
}

impl Home {
    /// `None` if another process has it, or has just removed it.
    pub fn claim(location: &Location) -> io::Result<Option<Self>> {
        let create = |path: &Path| match fs::DirBuilder::new().mode(0o700).create(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            outcome => outcome.map(|()| true),
        };
        let made = match location {
            Location::Directory(path) => create(path)?.then(|| path.clone()),
            Location::Named(_) => None,
        };
        let path = location.home();
        match create(&path).and_then(|_| Self::lock(location)) {
            // A daemon that is leaving has just removed it. The client will try again.
            Err(error)
                if error.kind() == ErrorKind::NotFound
                    && !path.parent().is_some_and(Path::is_symlink) =>
            {
                Ok(None)
            }
            Ok(Some(home)) => home.empty().map(|()| Some(Self { made, ..home })),
            outcome => outcome,
        }
    }

    fn lock(location: &Location) -> io::Result<Option<Self>> {
        let (path, directory) = (location.home(), location.open_home()?);
        match rustix::fs::flock(&directory, FlockOperation::NonBlockingLockExclusive) {
            Err(rustix::io::Errno::WOULDBLOCK) => return Ok(None),
            outcome => outcome?,
        }
        let home = Self { path, directory, made: None };
        Ok(home.is_in_place().then_some(home))
    }

    fn is_in_place(&self) -> bool {
        let named = rustix::fs::lstat(&self.path).map(|status| status.st_ino);
        rustix::fs::fstat(&self.directory).is_ok_and(|locked| named == Ok(locked.st_ino))
    }

    pub fn open_log(&self) -> io::Result<File> {
        File::options().create(true).append(true).open(self.path.join(Location::LOG))
    }

    /// Spares a log that says something.
    fn empty(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                fs::remove_dir_all(entry.path())?
            } else if entry.file_name() != Location::LOG || entry.metadata()?.len() == 0 {
                fs::remove_file(entry.path())?
            }
        }
        Ok(())
    }

    /// It stays if it holds the log of a failure.
    pub fn remove(&self) {
        if self.is_in_place() {
            let _ = self.empty().and_then(|()| fs::remove_dir(&self.path));
        }
        if let Some(made) = &self.made {
            let _ = fs::remove_dir(made);
        }
    }
}

/// Removes what killed daemons have left of this user's private fabrics, whose names never come up again.
pub fn remove_private_remains(beside: &Home) {
    let (prefix, entries) = (Location::home_prefix(), beside.path.parent().map(fs::read_dir));
    for entry in entries.into_iter().flatten().flatten().flatten() {
        if let Some(name) = entry.file_name().to_str().and_then(|name| name.strip_prefix(&prefix))
            && name.starts_with(Location::PRIVATE)
            && let Ok(Some(home)) = Home::lock(&Location::Named(name.into()))
        {
            home.remove();
        }
    }
}
