//! Asks the dynamic loader what it would make of a program under softib, as `ldd -r` does.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use object::read::elf::ElfFile64;
use object::{NativeEndian, Object, ObjectSection, ObjectSymbol, ReadCache};

use super::{Kind, Obstacle, binary_behind, loader_of, obstacle};
use crate::environment;
use crate::libraries::VERBS;

/// One missing library leaves all its symbols undefined.
const LINES_SHOWN: usize = 8;

/// What the loader finds.
#[derive(Default)]
struct Trace {
    libraries: Vec<PathBuf>,
    /// Libraries and versions that are missing, then symbols.
    complaints: Vec<String>,
}

/// Looks further than [`obstacle`], and takes longer. None of the program's code runs.
pub fn examine(program: &Path) -> Result<Option<Obstacle>> {
    if let Some(obstacle) = obstacle(program) {
        return Ok(Some(obstacle));
    }
    let file = binary_behind(program);
    let Some(loader) = loader_of(&file) else { return Ok(None) };
    let found = |file: &Path, kind| Ok(Some(Obstacle { file: file.to_owned(), kind }));
    if !loader.exists() {
        return found(&file, Kind::Unloadable(format!("{}: not found", loader.display())));
    }
    // Any other loader might not know that it is only being asked.
    if !loader.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"ld-linux")) {
        return Ok(None);
    }

    let at_start = Trace::of(&loader, &file, false)?;
    if !at_start.complaints.is_empty() {
        return found(&file, Kind::Unloadable(at_start.summary()));
    }
    if holds_verbs(&file) {
        return found(&file, Kind::StaticVerbs);
    }
    // Ours take the place of functions that a library exports.
    let hides_verbs = |library: &&PathBuf| holds_verbs(library) && !exports_verbs(library);
    if let Some(library) = at_start.libraries.iter().find(hides_verbs) {
        return found(library, Kind::StaticVerbs);
    }
    let when_called = Trace::of(&loader, &file, true)?;
    if !when_called.complaints.is_empty() {
        return found(&file, Kind::LacksFunctions(when_called.summary()));
    }
    Ok(None)
}

impl Trace {
    /// `binds_all` includes the functions that would be looked up only when they are called.
    fn of(loader: &Path, program: &Path, binds_all: bool) -> Result<Self> {
        let mut command = Command::new(loader);
        // `$ORIGIN` is where the file itself lies.
        command.arg(program.canonicalize()?).stdin(Stdio::null());
        command.envs(environment::for_loader(false)?);
        command.envs([("LD_TRACE_LOADED_OBJECTS", "1"), ("LD_WARN", "1")]);
        if binds_all {
            command.env("LD_BIND_NOW", "1");
        }
        let output =
            command.output().with_context(|| format!("cannot run {}", loader.display()))?;
        let mut trace = Self::default();
        for stream in [&output.stdout, &output.stderr] {
            for line in String::from_utf8_lossy(stream).lines() {
                trace.read(line.trim());
            }
        }
        trace.complaints.sort_by_key(|line| line.starts_with("undefined symbol"));
        if !output.status.success() && trace.complaints.is_empty() {
            trace.complaints.push(format!("the loader ended with {}", output.status));
        }
        Ok(trace)
    }

    fn read(&mut self, line: &str) {
        if let Some((names, _address)) = line.rsplit_once(" (0x") {
            self.libraries.push(names.rsplit(" => ").next().unwrap_or(names).into());
        } else if let Some(name) = line.strip_suffix(" => not found") {
            self.complaints.push(format!("{name}: not found"));
        } else if let Some(start) = line.find(": version `") {
            self.complaints.push(line[start + 2..].to_owned());
        } else if line.starts_with("undefined symbol") {
            self.complaints.push(line.replace("\t(", " (required by "));
        } else if let Some((_, cause)) = line.split_once("error while loading shared libraries: ") {
            self.complaints.push(cause.to_owned());
        }
    }

    fn summary(mut self) -> String {
        self.complaints.dedup();
        let more = self.complaints.len().saturating_sub(LINES_SHOWN);
        self.complaints.truncate(LINES_SHOWN);
        if more > 0 {
            self.complaints.push(format!("and {more} more"));
        }
        self.complaints.join("\n")
    }
}

/// Whether rdma-core's libibverbs is inside the file. Its messages show even without symbols.
fn holds_verbs(path: &Path) -> bool {
    // Put together here, or softib would find it in itself.
    let message = format!("{}: Warning: ", VERBS.trim_end_matches(".so.1"));
    test_elf(path, |elf| {
        let constants = elf.section_by_name(".rodata").and_then(|section| section.data().ok());
        constants.is_some_and(|bytes| memchr::memmem::find(bytes, message.as_bytes()).is_some())
    })
}

fn exports_verbs(path: &Path) -> bool {
    test_elf(path, |elf| {
        let mut defined = elf.dynamic_symbols().filter(ObjectSymbol::is_definition);
        defined.any(|symbol| symbol.name() == Ok("ibv_get_device_list"))
    })
}

/// False for a file that cannot be read or understood.
fn test_elf(
    path: &Path,
    test: impl FnOnce(&ElfFile64<NativeEndian, &ReadCache<File>>) -> bool,
) -> bool {
    File::open(path)
        .is_ok_and(|file| ElfFile64::parse(&ReadCache::new(file)).is_ok_and(|elf| test(&elf)))
}
