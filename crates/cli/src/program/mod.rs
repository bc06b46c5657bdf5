//! Tells from a program's file whether the loader will preload the libraries into it.

mod loading;

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{NativeEndian, ReadCache};
use rustix::fs::{Access, Mode, StatVfsMountFlags, access, getxattr, statvfs};
use rustix::process::{getgid, getuid};

pub use loading::examine;

/// The kernel's limits on scripts: how many may interpret each other, and the first line's length.
const SCRIPTS: usize = 5;
const FIRST_LINE: usize = 256;

/// Why a program will run without softib, or not at all.
#[derive(Debug, thiserror::Error)]
#[error("{} {kind}", file.display())]
pub struct Obstacle {
    /// The program, a script's interpreter, or a library of theirs.
    file: PathBuf,
    kind: Kind,
}

const UNATTACHED: &str = "so it will not load softib's libraries";

#[derive(Debug, thiserror::Error)]
enum Kind {
    #[error("is statically linked, {UNATTACHED}")]
    Static,
    #[error("is setuid, {UNATTACHED}")]
    Setuid,
    #[error("is setgid, {UNATTACHED}")]
    Setgid,
    #[error("has file capabilities, {UNATTACHED}")]
    Capabilities,
    #[error("is built for another architecture, {UNATTACHED}")]
    Foreign,
    #[error("uses musl, {UNATTACHED}")]
    Musl,
    #[error("has libibverbs linked in statically, so it will not see softib's devices")]
    StaticVerbs,
    #[error("will not start:\n{0}")]
    Unloadable(String),
    #[error("starts, but will end if it calls one of these functions:\n{0}")]
    LacksFunctions(String),
}

impl Obstacle {
    /// What the user can do about it.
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
            Kind::StaticVerbs => "Link it with the shared libibverbs and librdmacm.",
            Kind::Unloadable(_) | Kind::LacksFunctions(_) => {
                "Install what is missing. If it is a function or version of rdma-core's, the \
                 program needs a newer softib, or to be built again."
            }
        }
    }

    /// Whether the program may work all the same.
    pub fn is_risk(&self) -> bool {
        matches!(self.kind, Kind::LacksFunctions(_))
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
    let file = binary_behind(program);
    let kind = privilege(&file).or_else(|| linkage(&file))?;
    Some(Obstacle { file, kind })
}

/// The program itself, or the interpreter that the kernel runs for a script.
fn binary_behind(program: &Path) -> PathBuf {
    let chain = std::iter::successors(interpreter(program), |file| interpreter(file));
    chain.take(SCRIPTS).last().unwrap_or_else(|| program.to_owned())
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
    if let Some(loader) = loader_of(path) {
        return loader.to_string_lossy().contains("/ld-musl").then_some(Kind::Musl);
    }
    let file = &ReadCache::new(File::open(path).ok()?);
    let mut is_library = false;
    for segment in segments(file)? {
        let entries = segment.dynamic(NativeEndian, file).ok()?.unwrap_or_default();
        is_library |= entries.iter().any(|entry| entry.tag32(NativeEndian) == Some(elf::DT_SONAME));
    }
    // The loader itself names no loader either.
    (!is_library).then_some(Kind::Static)
}

fn loader_of(path: &Path) -> Option<PathBuf> {
    let file = &ReadCache::new(File::open(path).ok()?);
    let mut segments = segments(file)?.iter();
    let name = segments.find_map(|segment| segment.interpreter(NativeEndian, file).ok()?)?;
    Some(OsStr::from_bytes(name).into())
}

fn segments(file: &ReadCache<File>) -> Option<&[ProgramHeader64<NativeEndian>]> {
    FileHeader64::<NativeEndian>::parse(file).ok()?.program_headers(NativeEndian, file).ok()
}

/// ELF's class, byte order and machine.
fn architecture(path: &Path) -> Option<[u8; 4]> {
    let start = start_of(path).filter(|start| start.starts_with(&elf::ELFMAG))?;
    Some([4, 5, 18, 19].map(|offset| start[offset]))
}
