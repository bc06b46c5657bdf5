//! Builds the drop-in libraries, and writes the Rust source that embeds them in the command.
//!
//! A Rust `cdylib` cannot version its symbols, so a nested Cargo builds a static archive and the C
//! linker makes the shared libraries of it. Embedding them makes `cargo install` enough.

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::hash::{DefaultHasher, Hasher};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Providers and some programs import symbols `@IBVERBS_PRIVATE_<N>`, where N differs by release.
/// An empty node for each N, and those symbols without a version, satisfy them all.
const PRIVATE_VERSIONS: RangeInclusive<u32> = 17..=128;

const SDP: &str = "libsdp.so.1";

/// Rust's own symbols. `local: *` would also hide the exports that have no version.
const HIDDEN: &str = "_ZN*; _R*; __rust*; rust_*; anon.*; DW.ref.*;";

/// The hooks that `patchable.c` exports.
const PATCHABLE: [&str; 9] =
    ["mmap", "mmap64", "munmap", "mremap", "madvise", "brk", "sbrk", "shmat", "shmdt"];
/// The version of those that `dlsym` finds.
const LOOKUP_VERSION: &str = "SOFTIB_LOOKUP";

/// Clippy links nothing, so it need not wait for the libraries. Nothing else can compile this.
const FOR_CLIPPY: &str = r#"
#[cfg(not(clippy))]
compile_error!("the libraries were left out because CLIPPY_ARGS is set");
const CONTENT_HASH: &str = "";
static EMBEDDED: &[(&str, &[u8])] = &[];
"#;

/// A section of `exports.txt`.
struct Library<'a> {
    soname: &'a str,
    versions: Vec<Version<'a>>,
}

struct Version<'a> {
    name: &'a str,
    symbols: Vec<&'a str>,
}

fn main() {
    let out = PathBuf::from(variable("OUT_DIR"));
    let source = match watched_variable("CLIPPY_ARGS") {
        Some(_) => FOR_CLIPPY.to_owned(),
        None => build_libraries(&out),
    };
    fs::write(out.join("embedded.rs"), source).expect("OUT_DIR is writable");
}

fn build_libraries(out: &Path) -> String {
    let package = PathBuf::from(variable("CARGO_MANIFEST_DIR"));
    let workspace = package.ancestors().nth(2).expect("this package is in crates/");
    let table = workspace.join("crates/libverbs/exports.txt");
    for input in [&table, &workspace.join("Cargo.toml"), &workspace.join("Cargo.lock")] {
        watch(input);
    }
    let table = fs::read_to_string(table).expect("exports.txt is readable");
    let libraries = parse_exports(&table);

    let [verbs, sdp] = build_archives(workspace, &out.join("target"));
    for archive in [&verbs, &sdp] {
        watch_sources(&archive.with_extension("d"));
    }
    link_real(&libraries, &verbs, &workspace.join("crates/libverbs/patchable.c"), out);
    link_sdp(&sdp, &workspace.join("crates/libsdp/variadic.c"), out);
    for facade in &libraries[1..] {
        link_facade(facade, &libraries[0], out);
    }
    embedding(&libraries, out)
}

fn parse_exports(table: &str) -> Vec<Library<'_>> {
    let mut libraries = Vec::new();
    for word in table.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace)
    {
        if let Some(soname) = word.strip_prefix('[').and_then(|word| word.strip_suffix(']')) {
            libraries.push(Library { soname, versions: Vec::new() });
            continue;
        }
        let versions =
            &mut libraries.last_mut().expect("exports.txt starts with a library").versions;
        match word.strip_suffix(':') {
            Some(name) => versions.push(Version { name, symbols: Vec::new() }),
            None => versions.last_mut().expect("a version precedes its symbols").symbols.push(word),
        }
    }
    libraries
}

/// The target directory has to be a separate one, as the outer Cargo holds the lock on its own.
fn build_archives(workspace: &Path, target_dir: &Path) -> [PathBuf; 2] {
    let target = variable("TARGET");
    // Cancelling a thread unwinds through our frames, even though panics do not.
    let flags = variable("CARGO_ENCODED_RUSTFLAGS") + "\x1f-Cforce-unwind-tables=yes";
    run(Command::new(variable("CARGO"))
        .current_dir(workspace)
        .args(["build", "--package=softib-libverbs", "--package=softib-libsdp"])
        .args(["--profile=preload", "--target", &target])
        .env("CARGO_TARGET_DIR", target_dir)
        .env("CARGO_BUILD_BUILD_DIR", target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.trim_start_matches('\x1f'))
        .env_remove("RUSTC_WORKSPACE_WRAPPER"));
    ["verbs", "sdp"]
        .map(|name| target_dir.join(&target).join(format!("preload/libsoftib_lib{name}.a")))
}

/// Watches what Cargo's make-style dependency file names, and those packages' manifests.
fn watch_sources(dependency_file: &Path) {
    let rule = fs::read_to_string(dependency_file).expect("Cargo writes a dependency file");
    let rule = rule.trim_end().replace("\\ ", "\0");
    let mut inputs = BTreeSet::new();
    for source in rule.split(' ').skip(1).map(|word| PathBuf::from(word.replace('\0', " "))) {
        inputs.extend(
            source.ancestors().map(|dir| dir.join("Cargo.toml")).find(|file| file.exists()),
        );
        inputs.insert(source);
    }
    for input in &inputs {
        watch(input);
    }
}

/// Links the first library, which holds the functions of all.
fn link_real(libraries: &[Library], archive: &Path, patchable: &Path, out: &Path) {
    let versions = || libraries.iter().flat_map(|library| &library.versions);
    let libc_version = first_libc_version();
    // A reference without a version binds to the first node.
    let mut script = format!("{libc_version} {{ }};\n{LOOKUP_VERSION} {{ }};\n");
    for Version { name, symbols } in versions() {
        writeln!(script, "{name} {{ global: {}; }};", symbols.join("; ")).unwrap();
    }
    for number in PRIVATE_VERSIONS {
        let hidden = if number == *PRIVATE_VERSIONS.end() {
            format!("local: {HIDDEN} __wrap_*; patchable_*; softib_host_*;")
        } else {
            String::new()
        };
        writeln!(script, "IBVERBS_PRIVATE_{number} {{ {hidden} }};").unwrap();
    }

    let mut linker = linker(libraries[0].soname, &script, out);
    for number in PRIVATE_VERSIONS {
        linker.arg(format!("-Wl,--defsym,verbs_register_driver_{number}=verbs_register_driver"));
    }
    watch(patchable);
    linker.args(["-O2", "-fPIC"]).arg(patchable);
    linker.arg(format!("-DLIBC_VERSION={libc_version:?}"));
    linker.arg(format!("-DLOOKUP_VERSION={LOOKUP_VERSION:?}"));
    linker.arg(format!("-DNAMES={}", PATCHABLE.map(|name| format!("EXPORT({name})")).join(" ")));
    // Our own calls go straight to the hooks.
    linker.args(PATCHABLE.map(|name| format!("-Wl,--wrap={name}")));
    finish_link(linker, archive);
}

/// The version that glibc gives its oldest functions on the target.
fn first_libc_version() -> &'static str {
    match (&*variable("CARGO_CFG_TARGET_ARCH"), &*variable("CARGO_CFG_TARGET_ENDIAN")) {
        ("x86_64", _) => "GLIBC_2.2.5",
        ("aarch64", _) | ("powerpc64", "little") => "GLIBC_2.17",
        ("powerpc64", _) => "GLIBC_2.3",
        ("s390x" | "sparc64", _) => "GLIBC_2.2",
        ("riscv64", _) => "GLIBC_2.27",
        ("loongarch64", _) => "GLIBC_2.36",
        (other, _) => panic!("the symbol version of glibc's munmap on {other} is not known"),
    }
}

fn link_sdp(archive: &Path, variadic: &Path, out: &Path) {
    watch(variadic);
    let mut linker = linker(SDP, &format!("{{ local: {HIDDEN} }};"), out);
    linker.args(["-O2", "-fPIC", "-fno-builtin"]).arg(variadic);
    finish_link(linker, archive);
}

fn finish_link(mut linker: Command, archive: &Path) {
    // Nothing refers to the exports, so the linker would take nothing from the archive.
    linker.arg("-Wl,--whole-archive").arg(archive).arg("-Wl,--no-whole-archive");
    linker.args(["-Wl,--as-needed", "-lgcc_s", "-lutil", "-lrt", "-lpthread", "-lm", "-ldl"]);
    linker.arg("-Wl,--gc-sections,-Bsymbolic-functions,-z,defs,-z,nodelete,-z,relro,-z,now");
    // The symbol table stays, for perf and debuggers.
    if watched_variable("CARGO_PROFILE_PRELOAD_DEBUG").is_none() {
        linker.arg("-Wl,--strip-debug");
    }
    run(&mut linker);
}

/// Links a library that has only its name, its version nodes and a dependency on the real one.
fn link_facade(facade: &Library, real: &Library, out: &Path) {
    let script: String =
        facade.versions.iter().map(|version| format!("{} {{ }};\n", version.name)).collect();
    run(linker(facade.soname, &script, out).args([
        "-nostdlib",
        "-Wl,--no-as-needed,-rpath,$ORIGIN",
        real.soname,
    ]));
}

fn linker(soname: &str, version_script: &str, out: &Path) -> Command {
    fs::write(out.join(format!("{soname}.map")), version_script).expect("OUT_DIR is writable");
    let mut linker = Command::new(env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".into()));
    linker.current_dir(out).args(["-shared", "-o", soname]);
    linker.arg(format!(
        "-Wl,-soname,{soname},--version-script,{soname}.map,--build-id,-z,noexecstack"
    ));
    linker
}

fn embedding(libraries: &[Library], out: &Path) -> String {
    let mut hasher = DefaultHasher::new();
    let mut source = "static EMBEDDED: &[(&str, &[u8])] = &[\n".to_owned();
    // libsdp sees a `close` first, and passes it on.
    for soname in [SDP].into_iter().chain(libraries.iter().map(|library| library.soname)) {
        let path = out.join(soname);
        hasher.write(&fs::read(&path).expect("the linker wrote the library"));
        writeln!(source, "    ({soname:?}, include_bytes!({path:?})),").unwrap();
    }
    format!("{source}];\nconst CONTENT_HASH: &str = \"{:016x}\";\n", hasher.finish())
}

fn run(command: &mut Command) {
    let program = command.get_program().display().to_string();
    let status = command.status().unwrap_or_else(|error| panic!("cannot run {program}: {error}"));
    assert!(status.success(), "{program} failed to build the drop-in libraries ({status})");
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("Cargo should set {name}: {error}"))
}

fn watched_variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok()
}

fn watch(path: &Path) {
    println!("cargo::rerun-if-changed={}", path.display());
}
