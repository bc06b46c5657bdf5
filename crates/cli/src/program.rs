//! Tells from a program's file whether the loader will preload the libraries into it.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use object::elf::{self, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{NativeEndian, ReadCache};
use rustix::fs::{Access, Mode, StatVfsMountFlags, access, getxattr, statvfs};
use rustix::process::{getgid, getuid};

/// The kernel's limits on scripts: how many may interpret each other, and the first line's length.
const SCRIPTS: usize = 5;
const FIRST_LINE: usize = 256;

/// Why a program will run without softib.
#[derive(Debug, thiserror::Error)]
#[error("{} {kind}, so it will not load softib's libraries", file.display())]
pub struct Obstacle {
    /// The program, or a script's interpreter.
    file: PathBuf,
    kind: Kind,
}

#[derive(Debug, thiserror::Error)]
enum Kind {
    #[error("is statically linked")]
    Static,
    #[error("is setuid")]
    Setuid,
    #[error("is setgid")]
    Setgid,
    #[error("has file capabilities")]
    Capabilities,
    #[error("is built for another architecture")]
    Foreign,
    #[error("uses musl")]
    Musl,
}

impl Obstacle {
    pub fn advice(&self) -> &'static str {
        match self.kind {
            Kind::Static => {
                "Link it dynamically. If it only starts other programs, they are not affected."
            }
            Kind::Setuid | Kind::Setgid | Kind::Capabilities => {
                "Run a plain copy, as softib needs no privilege, or change user first: \
                 `sudo softib run -- PROGRAM`."
            }
            Kind::Foreign | Kind::Musl => "Build it for softib's architecture, and for glibc.",
        }
    }
}

/// The file that `execvp` would run.
pub fn find(name: &OsStr) -> Option<PathBuf> {
    let can_run = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if name.as_bytes().contains(&b'/') {
        return Some(name.into()).filter(can_run);
    }
    let path = env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    env::split_paths(&path).map(|dir| dir.join(name)).find(can_run)
}

/// A file that cannot be read or understood gets the benefit of the doubt.
pub fn obstacle(program: &Path) -> Option<Obstacle> {
    let chain = std::iter::successors(Some(program.to_owned()), |file| interpreter(file));
    let file = chain.take(SCRIPTS + 1).last()?;
    let kind = privilege(&file).or_else(|| linkage(&file))?;
    Some(Obstacle { file, kind })
}

fn interpreter(script: &Path) -> Option<PathBuf> {
    let start = start_of(script)?;
    let line = start.strip_prefix(b"#!")?.split(|byte| b"\n\0".contains(byte)).next()?;
    let name = line.split(|byte| b" \t".contains(byte)).find(|word| !word.is_empty())?;
    Some(PathBuf::from(OsStr::from_bytes(name))).filter(|path| path.is_file())
}

fn start_of(path: &Path) -> Option<[u8; FIRST_LINE]> {
    let mut start = [0; FIRST_LINE];
    File::open(path).ok()?.read_at(&mut start, 0).ok()?;
    Some(start)
}

/// The loader ignores `LD_PRELOAD` when the exec gains a privilege.
fn privilege(path: &Path) -> Option<Kind> {
    if statvfs(path).ok()?.f_flag.contains(StatVfsMountFlags::NOSUID) {
        return None;
    }
    let file = path.metadata().ok()?;
    let may_change_ids = rustix::thread::no_new_privs() != Ok(true);
    let has = |bits| may_change_ids && Mode::from_raw_mode(file.mode()).contains(bits);
    if has(Mode::SUID) && file.uid() != getuid().as_raw() {
        Some(Kind::Setuid)
    } else if has(Mode::SGID | Mode::XGRP) && file.gid() != getgid().as_raw() {
        Some(Kind::Setgid)
    } else {
        let has_capabilities = getxattr(path, "security.capability", &mut [0; 64][..]).is_ok();
        (has_capabilities && !getuid().is_root()).then_some(Kind::Capabilities)
    }
}

fn linkage(path: &Path) -> Option<Kind> {
    if architecture(path)? != architecture("/proc/self/exe".as_ref())? {
        return Some(Kind::Foreign);
    }
    let file = &ReadCache::new(File::open(path).ok()?);
    let header = FileHeader64::<NativeEndian>::parse(file).ok()?;
    let mut is_library = false;
    for segment in header.program_headers(NativeEndian, file).ok()? {
        if let Some(loader) = segment.interpreter(NativeEndian, file).ok()? {
            return String::from_utf8_lossy(loader).contains("/ld-musl").then_some(Kind::Musl);
        }
        let entries = segment.dynamic(NativeEndian, file).ok()?.unwrap_or_default();
        is_library |= entries.iter().any(|entry| entry.tag32(NativeEndian) == Some(elf::DT_SONAME));
    }
    // The loader itself names no loader either.
    (!is_library).then_some(Kind::Static)
}

/// ELF's class, byte order and machine.
fn architecture(path: &Path) -> Option<[u8; 4]> {
    let start = start_of(path).filter(|start| start.starts_with(&elf::ELFMAG))?;
    Some([4, 5, 18, 19].map(|offset| start[offset]))
}
