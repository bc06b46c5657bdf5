//! A library with the private symbols of an rdma-core that is newer than this build.
//!
//! Vendors' libraries import those symbols, and so would not load without them. They use them only
//! on their own devices, so the names need no code behind them.

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{NativeEndian, ReadCache, ReadRef, elf};

use super::VERBS;

const PRIVATE: &[u8] = b"IBVERBS_PRIVATE_";

const FILE_HEADER: u64 = 64;
const PROGRAM_HEADER: u64 = 56;
const SYMBOL: u64 = 24;
const DYNAMIC_ENTRY: u64 = 16;
/// No smaller than any machine's pages.
const ALIGNMENT: u64 = 1 << 16;

type Names = BTreeSet<Vec<u8>>;

/// The library's bytes, unless `ours` has all that libibverbs has in `dirs` and in the usual places.
pub fn build(ours: &[u8], dirs: impl Iterator<Item = PathBuf>) -> Option<Vec<u8>> {
    let conda = std::env::var_os("CONDA_PREFIX").map(|prefix| Path::new(&prefix).join("lib"));
    let local = ["/usr/local/lib", "/usr/local/lib64"].map(PathBuf::from);
    let mut missing = Names::new();
    for dir in dirs.chain(conda).chain(local).chain(directory_of_libc()) {
        if let Ok(file) = File::open(dir.join(VERBS)) {
            let private = exports(&ReadCache::new(file), |version| version.starts_with(PRIVATE));
            missing.extend(private.unwrap_or_default());
        }
    }
    let missing = &missing - &exports(ours, <[u8]>::is_empty)?;
    (!missing.is_empty()).then(|| defining(&missing, ours))
}

fn directory_of_libc() -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` has filled `info` if it succeeds, and libc is never unloaded.
    let path = unsafe {
        // Unlike a function's, the address of this text is sure to be in libc.
        let found = libc::dladdr(libc::gnu_get_libc_version().cast(), info.as_mut_ptr()) != 0;
        found.then(|| CStr::from_ptr(info.assume_init().dli_fname))?
    };
    Some(Path::new(OsStr::from_bytes(path.to_bytes())).parent()?.to_owned())
}

/// The symbols that a library defines under a `wanted` version, which is empty if they have none.
fn exports<'a>(file: impl ReadRef<'a>, wanted: impl Fn(&[u8]) -> bool) -> Option<Names> {
    let header = elf::FileHeader64::<NativeEndian>::parse(file).ok()?;
    let sections = header.sections(NativeEndian, file).ok()?;
    let symbols = sections.symbols(NativeEndian, file, elf::SHT_DYNSYM).ok()?;
    let versions = sections.versions(NativeEndian, file).ok()??;
    // Read at once, and not name by name.
    let strings = sections.section(symbols.string_section()).ok()?.data(NativeEndian, file).ok()?;
    let mut names = Names::new();
    for (index, symbol) in symbols.enumerate() {
        let version = versions.version(versions.version_index(NativeEndian, index)).ok()?;
        // An absolute symbol only names a version.
        let is_defined = !matches!(symbol.st_shndx(NativeEndian), elf::SHN_UNDEF | elf::SHN_ABS);
        if is_defined && wanted(version.map_or(b"", |one| one.name())) {
            let name = strings.get(symbol.st_name(NativeEndian) as usize..)?;
            names.insert(CStr::from_bytes_until_nul(name).ok()?.to_bytes().to_owned());
        }
    }
    Some(names)
}

/// The least shared object that defines `names`, for the machine of the ELF file `model`.
fn defining(names: &Names, model: &[u8]) -> Vec<u8> {
    let count = names.len() as u32 + 1;
    let mut symbols = vec![0; SYMBOL as usize];
    let mut strings = vec![0];
    for name in names {
        symbols.extend((strings.len() as u32).to_ne_bytes());
        symbols.extend([elf::STB_GLOBAL << 4 | elf::STT_NOTYPE, elf::STV_DEFAULT]);
        // Any section, address and size will do, but for an address of zero.
        symbols.extend(1_u16.to_ne_bytes());
        symbols.extend([FILE_HEADER, 0].map(u64::to_ne_bytes).as_flattened());
        strings.extend(name.iter().chain(&[0]));
    }
    // One bucket, whose chain runs from the last symbol down to the null one.
    let hash = [1, count, count - 1, 0].into_iter().chain(0..count - 1);
    let hash: Vec<u8> = hash.flat_map(u32::to_ne_bytes).collect();

    let dynamic_at = FILE_HEADER + 3 * PROGRAM_HEADER;
    let dynamic_size = 6 * DYNAMIC_ENTRY;
    let symbols_at = dynamic_at + dynamic_size;
    let hash_at = symbols_at + symbols.len() as u64;
    let strings_at = hash_at + hash.len() as u64;

    // The identification, type, machine and version are the model's.
    let mut bytes = model[..24].to_vec();
    bytes.extend([0, FILE_HEADER, 0].map(u64::to_ne_bytes).as_flattened());
    bytes.extend(&model[48..52]);
    let sizes = [FILE_HEADER as u16, PROGRAM_HEADER as u16, 3, 0, 0, 0];
    bytes.extend(sizes.map(u16::to_ne_bytes).as_flattened());
    for (kind, at, size, alignment) in [
        (elf::PT_LOAD, 0, strings_at + strings.len() as u64, ALIGNMENT),
        (elf::PT_DYNAMIC, dynamic_at, dynamic_size, 8),
        // Without it the loader would make stacks executable.
        (elf::PT_GNU_STACK, 0, 0, 8),
    ] {
        bytes.extend([kind, elf::PF_R | elf::PF_W].map(u32::to_ne_bytes).as_flattened());
        bytes.extend([at, at, at, size, size, alignment].map(u64::to_ne_bytes).as_flattened());
    }
    for (tag, value) in [
        (elf::DT_SYMTAB, symbols_at),
        (elf::DT_SYMENT, SYMBOL),
        (elf::DT_HASH, hash_at),
        (elf::DT_STRTAB, strings_at),
        (elf::DT_STRSZ, strings.len() as u64),
        (elf::DT_NULL, 0),
    ] {
        bytes.extend([tag.into(), value].map(u64::to_ne_bytes).as_flattened());
    }
    [bytes, symbols, hash, strings].concat()
}
