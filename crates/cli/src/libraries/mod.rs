//! Puts the embedded drop-in libraries where the dynamic loader can map them.

mod supplement;

use std::env;
use std::fs::{self, DirBuilder, Permissions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::geteuid;
use softib_control::{EXECUTABLE_MARK, EXECUTABLE_ROOM};

// `EMBEDDED`, each library's SONAME and bytes in the order of loading, and its `CONTENT_HASH`.
include!(concat!(env!("OUT_DIR"), "/embedded.rs"));

/// Others may read: a program can change its user and then start another.
const MODE: u32 = 0o755;
pub const VERBS: &str = "libibverbs.so.1";
const SDP: &str = "libsdp.so.1";
/// Few programs use it, and those that load the real one get our functions all the same.
const NOT_PRELOADED: &str = "libmlx4.so.1";

/// A directory that holds this build's libraries.
#[derive(Debug)]
pub struct Libraries {
    dir: PathBuf,
    /// A line for each better place that could not be used, after a line break.
    pub passed_over: String,
}

impl Libraries {
    /// The directory for `LD_LIBRARY_PATH`. It has each library under its SONAME and as `lib*.so`.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The paths for `LD_PRELOAD`: absolute, and free of the loader's separators.
    pub fn preload_paths(&self, with_sdp: bool) -> Vec<PathBuf> {
        let names = EMBEDDED.iter().map(|(soname, _)| *soname);
        names
            .filter(|soname| *soname != NOT_PRELOADED && (with_sdp || *soname != SDP))
            .map(|soname| self.dir.join(soname))
            .collect()
    }

    /// A further library to preload, if the rdma-core of this machine or in `dirs` needs one.
    pub fn supplement(&self, dirs: impl Iterator<Item = PathBuf>) -> Result<Option<PathBuf>> {
        let ours = EMBEDDED.iter().find(|(soname, _)| *soname == VERBS);
        let Some(bytes) = ours.and_then(|(_, ours)| supplement::build(ours, dirs)) else {
            return Ok(None);
        };
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&bytes);
        let name = format!("libsupplement-{hash:016x}.so.1");
        extract(&self.dir, &name, &bytes).with_context(|| format!("cannot write {name}"))?;
        Ok(Some(self.dir.join(name)))
    }
}

/// Extracts the libraries into this user's cache, unless they are there. Any number of processes
/// may do so at once.
pub fn install() -> Result<Libraries> {
    install_in_first_usable(&places())
}

/// Installs the libraries for servers, which root often starts as other users. Those must be able
/// to load them.
pub fn install_for_sdp() -> Result<Libraries> {
    let mut places = places();
    if geteuid().is_root() {
        places.sort_by_key(|place| !place.is_public());
    }
    install_in_first_usable(&places)
}

/// Whether `dir` is named like the [`Libraries::dir`] of any build and any user.
pub fn is_cached(dir: &Path) -> bool {
    let mut names = dir.iter().rev().map(OsStrExt::as_bytes);
    names.next().is_some_and(|hash| hash.len() == 16 && hash.iter().all(u8::is_ascii_hexdigit))
        && names.next().is_some_and(|name| name == b"softib" || name.starts_with(b"softib-cache-"))
}

pub fn is_cached_sdp(library: &Path) -> bool {
    library.ends_with(SDP) && library.parent().is_some_and(is_cached)
}

/// Writes the libraries to a directory of the user's choice, with the path of `executable` in them,
/// from which they start the daemon. Programs that have the old ones loaded are not disturbed.
pub fn export(dir: &Path, executable: &Path) -> Result<Vec<PathBuf>> {
    let path = executable.as_os_str().as_bytes();
    ensure!(path.len() < EXECUTABLE_ROOM, "the path of softib is too long");
    fs::create_dir_all(dir)?;
    let write = |(soname, bytes): &(&str, &[u8])| {
        let mut bytes = bytes.to_vec();
        let target = dir.join(soname);
        let is_place = |window: &[u8]| {
            window
                .strip_prefix(EXECUTABLE_MARK)
                .is_some_and(|room| room.iter().all(|byte| *byte == 0))
        };
        if let Some(place) =
            bytes.windows(EXECUTABLE_MARK.len() + EXECUTABLE_ROOM).position(is_place)
        {
            bytes[place + EXECUTABLE_MARK.len()..][..path.len()].copy_from_slice(path);
        }
        draft(dir, &bytes)?.persist(&target)?;
        unless_present(symlink(soname, target.with_extension("")))?;
        Ok(target.with_extension(""))
    };
    EMBEDDED.iter().map(write).collect()
}

fn draft(dir: &Path, bytes: &[u8]) -> io::Result<tempfile::NamedTempFile> {
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(bytes)?;
    file.as_file().set_permissions(Permissions::from_mode(MODE))?;
    file.as_file().sync_all()?;
    Ok(file)
}

/// Where a cache directory may go.
enum Place {
    /// In a directory of the user's own, which is made if need be.
    Home(PathBuf),
    /// In a directory that all users share.
    Shared(PathBuf),
}

fn places() -> Vec<Place> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let homes = [absolute("XDG_CACHE_HOME"), absolute("HOME").map(|home| home.join(".cache"))];
    let shared =
        absolute("TMPDIR").into_iter().chain(["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from));
    homes.into_iter().flatten().map(Place::Home).chain(shared.map(Place::Shared)).collect()
}

fn install_in_first_usable(places: &[Place]) -> Result<Libraries> {
    let mut reasons = String::new();
    for place in places {
        match place.install() {
            Ok(libraries) => return Ok(Libraries { passed_over: reasons, ..libraries }),
            Err(error) => reasons += &format!("\n  {}: {error:#}", place.cache().display()),
        }
    }
    bail!("found no directory for the libraries; set XDG_CACHE_HOME to one of yours{reasons}")
}

impl Place {
    fn cache(&self) -> PathBuf {
        match self {
            Self::Home(parent) => parent.join("softib"),
            Self::Shared(parent) => parent.join(format!("softib-cache-{}", geteuid().as_raw())),
        }
    }

    /// Whether every user can reach it.
    fn is_public(&self) -> bool {
        let (Self::Home(parent) | Self::Shared(parent)) = self;
        parent.ancestors().all(|dir| dir.metadata().is_ok_and(|dir| dir.mode() & 0o001 != 0))
    }

    fn install(&self) -> Result<Libraries> {
        let cache = self.cache();
        let special = cache.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte));
        ensure!(!special, "the loader cannot take a path with a space, ':', ';' or '$'");
        if let Self::Home(parent) = self {
            // Under `sudo -E`, root would otherwise leave its files in the user's home.
            let existing = parent.ancestors().find_map(|dir| dir.metadata().ok());
            ensure!(existing.is_some_and(|dir| is_mine(&dir)), "it is in another user's directory");
            DirBuilder::new().recursive(true).mode(0o700).create(parent)?;
        }
        claim_directory(&cache)?;
        let noexec = statvfs(&cache)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
        ensure!(!noexec, "its file system is mounted noexec");

        let dir = cache.join(CONTENT_HASH);
        claim_directory(&dir)?;
        for (soname, bytes) in EMBEDDED {
            extract(&dir, soname, bytes).with_context(|| format!("cannot write {soname}"))?;
        }
        Ok(Libraries { dir, passed_over: String::new() })
    }
}

/// Makes `dir`, or checks that nobody else can have put code in it.
fn claim_directory(dir: &Path) -> Result<()> {
    unless_present(DirBuilder::new().mode(MODE).create(dir))?;
    let found = fs::symlink_metadata(dir)?;
    ensure!(found.is_dir(), "it is not a directory");
    ensure!(is_mine(&found), "it belongs to another user");
    ensure!(found.mode() & 0o022 == 0, "other users can write to it");
    Ok(())
}

/// Each file is checked and replaced by itself, because cleaners of /tmp remove single files.
fn extract(dir: &Path, soname: &str, bytes: &[u8]) -> io::Result<()> {
    let path = dir.join(soname);
    let is_whole = || path.metadata().is_ok_and(|file| file.len() == bytes.len() as u64);
    if !is_whole() {
        let file = draft(dir, bytes)?;
        // Replacing a racer's copy is harmless, but profilers could not find its symbols.
        if !is_whole() {
            file.persist(&path)?;
        }
    }
    unless_present(symlink(soname, path.with_extension("")))
}

fn is_mine(file: &fs::Metadata) -> bool {
    file.uid() == geteuid().as_raw()
}

fn unless_present(creation: io::Result<()>) -> io::Result<()> {
    match creation {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_complete(libraries: &Libraries) {
        let paths = libraries.preload_paths(true);
        assert_eq!(paths.len(), 6);
        for (path, (_, bytes)) in paths.iter().zip(EMBEDDED) {
            assert!(fs::read(path).unwrap() == *bytes, "{} differs", path.display());
        }
        assert!(fs::read(libraries.dir().join("libibverbs.so")).unwrap() == EMBEDDED[1].1);
    }

    #[test]
    fn fifty_launchers_at_once_all_get_whole_libraries() {
        let home = tempfile::tempdir().unwrap();
        let place = Place::Home(home.path().join(".cache"));
        let start = std::sync::Barrier::new(50);
        std::thread::scope(|scope| {
            for _ in 0..50 {
                scope.spawn(|| {
                    start.wait();
                    assert_complete(&place.install().unwrap());
                });
            }
        });
        let entries = fs::read_dir(place.install().unwrap().dir()).unwrap().count();
        assert_eq!(entries, 2 * EMBEDDED.len(), "temporary files remain");
    }

    #[test]
    fn missing_and_truncated_files_are_restored() {
        let home = tempfile::tempdir().unwrap();
        let place = Place::Home(home.path().into());
        let paths = place.install().unwrap().preload_paths(true);
        fs::write(&paths[0], b"").unwrap();
        fs::remove_file(&paths[1]).unwrap();
        assert_complete(&place.install().unwrap());
    }

    #[test]
    fn unusable_places_are_passed_over_and_explained() {
        let scratch = tempfile::tempdir().unwrap();
        let shared = |name| {
            fs::create_dir(scratch.path().join(name)).unwrap();
            Place::Shared(scratch.path().join(name))
        };
        let places = ["a b", "linked", "open", "good"].map(shared);
        symlink(scratch.path(), places[1].cache()).unwrap();
        fs::create_dir(places[2].cache()).unwrap();
        fs::set_permissions(places[2].cache(), Permissions::from_mode(0o777)).unwrap();

        let libraries = install_in_first_usable(&places).unwrap();
        assert!(libraries.dir().starts_with(places[3].cache()));

        let message = install_in_first_usable(&places[..3]).unwrap_err().to_string();
        for reason in ["with a space", "not a directory", "other users can write"] {
            assert!(message.contains(reason), "{message}");
        }
    }
}
