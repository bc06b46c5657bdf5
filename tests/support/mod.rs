//! Runs the `softib` command as a user would: unprivileged, on a fabric of the test's own.
//!
//! ```ignore
//! let fabric = Fabric::polling();
//! assert!(fabric.ok("run -- ibv_devices").contains("softib0"));
//!
//! let port = Port::free();
//! let server = format!("run -- ibv_rc_pingpong -p {port}");
//! let [_, client] = fabric.pair(&port, &server, &format!("{server} 127.0.0.1"));
//! ```
//!
//! A command line is split at white space. A failing test prints what its last processes wrote.

#![allow(dead_code, unused_imports, reason = "each test binary uses a different part")]

mod holdings;
mod port;
mod process;
pub mod steered;

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::{DirBuilderExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use tempfile::TempDir;

pub use holdings::Holdings;
pub use port::Port;
use process::Log;
pub use process::{Output, Process, wait_until};
pub use rustix::process::Signal;

/// The workspace's directory.
pub const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const NOBODY: u32 = 65534;
const LOGS_SHOWN: usize = 4;

/// A fabric and a home directory, both removed on drop.
pub struct Fabric {
    home: TempDir,
    logs: RefCell<Vec<Log>>,
    cores: Option<File>,
}

impl Fabric {
    /// A fabric for programs that mostly sleep. Such tests run side by side.
    pub fn new() -> Self {
        let home = tempfile::Builder::new().prefix("softib-test-").tempdir().unwrap();
        let fabric = Self { home, logs: RefCell::default(), cores: None };
        DirBuilder::new().mode(0o700).create(fabric.dir()).unwrap();
        if is_root() {
            for dir in [fabric.home(), &fabric.dir()] {
                chown(dir, Some(NOBODY), Some(NOBODY)).unwrap();
            }
        }

        // The build directory may be closed to the test's user. A copy is left to another
        // process, as a descriptor of ours could leak into a fork and make the exec fail.
        let built = env!("CARGO_BIN_EXE_softib");
        if fs::hard_link(built, fabric.binary()).is_err() {
            tool(Command::new("install").args(["-m", "755", built]).arg(fabric.binary()));
        }
        fabric
    }

    /// A fabric for programs that busy-poll. Two of those fill a small machine, so this waits
    /// until no other polling fabric exists: a test can hold only one.
    pub fn polling() -> Self {
        let cores = File::create(concat!(env!("CARGO_TARGET_TMPDIR"), "/cores.lock")).unwrap();
        cores.lock().unwrap();
        let mut fabric = Self::new();
        fabric.cores = Some(cores);
        fabric
    }

    /// The programs' HOME and working directory.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    /// The directory that `--fabric` names.
    pub fn dir(&self) -> PathBuf {
        self.home().join("fabric")
    }

    /// The `softib` binary, where the test's user can run it.
    pub fn binary(&self) -> PathBuf {
        self.home().join("softib")
    }

    /// Runs `softib LINE`, which must succeed, and returns its standard output.
    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        self.start(line).success().stdout
    }

    /// Starts `softib LINE`.
    pub fn start(&self, line: &str) -> Process<'_> {
        self.spawn(&mut self.softib(line))
    }

    /// Runs a server and, once it listens on `port`, its client. Both must succeed.
    #[track_caller]
    pub fn pair(&self, port: &Port, server: &str, client: &str) -> [Output; 2] {
        let mut server = self.start(server);
        server.wait_until_listening(port);
        let mut ends = [server, self.start(client)];
        // One end's failure would often leave the other waiting for ever.
        wait_until("both ends to finish", || {
            let [server, client] = ends.each_mut().map(Process::has_succeeded);
            server && client
        });
        ends.map(Process::success)
    }

    /// `softib LINE` on this fabric, to adjust before [`Self::spawn`].
    pub fn softib(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = self.command(self.binary());
        command.args(words.next()).arg("--fabric").arg(self.dir()).args(words);
        command
    }

    /// Any program, as the test's user and with none of the caller's environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.home())
            .stdin(std::process::Stdio::null())
            .env_clear()
            .env("PATH", "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin")
            .env("HOME", self.home())
            .env("XDG_CACHE_HOME", self.home().join(".cache"))
            .env("XDG_RUNTIME_DIR", self.home())
            .env("TMPDIR", self.home());
        if is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// Starts a command, with its output going to files.
    pub fn spawn(&self, command: &mut Command) -> Process<'_> {
        let log = Log::new(command);
        self.logs.borrow_mut().push(log.clone());
        Process::spawn(command, log)
    }

    /// Compiles a C file or a directory of them, named relative to [`ROOT`], against the system's
    /// libibverbs. Returns the program's name for a command line.
    pub fn compile(&self, source: &str) -> String {
        self.compile_with(source, &["-lrdmacm", "-libverbs"])
    }

    /// `arguments` go to the compiler, which runs in [`ROOT`].
    pub fn compile_with(&self, source: &str, arguments: &[&str]) -> String {
        let source = Path::new(ROOT).join(source);
        let program = format!("./{}", source.file_stem().unwrap().display());
        let mut cc = Command::new("cc");
        cc.current_dir(ROOT).args(["-Wall", "-Wextra", "-Werror", "-O1", "-g", "-pthread"]);
        let files = match source.read_dir() {
            Ok(entries) => entries
                .map(|entry| entry.unwrap().path())
                .filter(|path| path.extension() == Some("c".as_ref()))
                .collect(),
            Err(_) => vec![source.clone()],
        };
        cc.args(files).args(arguments);
        if source.is_dir() {
            let built = build_once(cc);
            tool(
                Command::new("install")
                    .args(["-m", "755"])
                    .arg(built)
                    .arg(self.home().join(&program)),
            );
        } else {
            tool(cc.arg("-o").arg(self.home().join(&program)));
        }
        program
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        let logs = self.logs.take();
        if std::thread::panicking() {
            logs[logs.len().saturating_sub(LOGS_SHOWN)..].iter().for_each(|log| eprintln!("{log}"));
        }
        let down = self.start("down").try_finish();
        if !std::thread::panicking() {
            let log = &self.logs.borrow()[0];
            assert!(down.is_some_and(|status| status.success()), "{log}");
        }
    }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// A suite takes seconds to compile, so the tests of one run share the program.
fn build_once(mut cc: Command) -> PathBuf {
    static BUILT: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(format!("{cc:?}"));
    let name = format!("{}-{hash:x}", env!("CARGO_CRATE_NAME"));
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    if !built.contains(&path) {
        tool(cc.arg("-o").arg(&path));
        built.push(path.clone());
    }
    path
}

/// Runs a build tool as the caller.
fn tool(command: &mut Command) {
    let log = Log::new(command);
    let status = Process::spawn(command, log.clone()).try_finish();
    assert!(status.is_some_and(|status| status.success()), "{log}");
}
