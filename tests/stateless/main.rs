//! The exports that need no device, called by C programs that were linked with rdma-core.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

const LIBRARIES: [&str; 5] = ["ibverbs", "rdmacm", "ibumad", "mlx5", "efa"];

/// A compiled program, in a directory that is also its working directory.
struct Program(TempDir);

impl Program {
    fn compile(source: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let source =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/stateless").join(source);
        let mut compiler = Command::new("cc");
        compiler.args(["-Wall", "-Werror", "-Wl,-z,now", "-o"]).arg(dir.path().join("program"));
        // With libc first, as when verbs is an indirect dependency, no definition follows a hook.
        stdout(compiler.arg(source).arg("-lc").args(LIBRARIES.map(|name| format!("-l{name}"))));
        Self(dir)
    }

    /// Runs it with the libraries in `library_path`, or with the system's if that is empty.
    fn run(&self, library_path: &str) -> String {
        let mut command = Command::new(self.0.path().join("program"));
        stdout(command.current_dir(&self.0).env("LD_LIBRARY_PATH", library_path))
    }
}

fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn names_and_conversions_agree_with_rdma_core() {
    let program = Program::compile("answers.c");
    let (ours, theirs) = (program.run(env!("OUT_DIR")), program.run(""));
    let (our_library, ours) = ours.split_once('\n').unwrap();
    let (their_library, theirs) = theirs.split_once('\n').unwrap();
    assert_ne!(our_library, their_library);
    for (ours, theirs) in ours.lines().zip(theirs.lines()) {
        assert_eq!(ours, theirs);
    }
    assert_eq!(ours.lines().count(), theirs.lines().count());
}

#[test]
fn functions_not_built_fail_as_their_man_pages_say() {
    assert_eq!(Program::compile("unsupported.c").run(env!("OUT_DIR")), "all refused\n");
}
