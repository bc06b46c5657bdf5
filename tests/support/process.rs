//! Child processes that are bounded in time and never outlive their test.

use std::marker::PhantomData;
use std::path::PathBuf;
use std::process::{Child, ChildStdin, Command, ExitStatus};
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::{NamedTempFile, TempPath};

use super::{Fabric, Port};

/// Only a hang takes this long, even on a loaded machine.
const PATIENCE: Duration = Duration::from_secs(120);
/// For hundreds of cases, each of which has a time limit of its own.
const SUITE_PATIENCE: Duration = Duration::from_secs(900);
const LINES_SHOWN: usize = 60;
const LONGEST_COMMAND: usize = 400;

/// Polls `condition`, and fails the test if it never holds.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(eventually(PATIENCE, condition), "waited {PATIENCE:?} for {what}");
}

fn eventually(patience: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > patience {
            return false;
        }
        // Looking less often as time passes leaves the cores to the programs.
        thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(1), PATIENCE / 2000));
    }
    true
}

/// What a finished process left.
#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// A child, killed with its descendants on drop, and so before its fabric goes down.
pub struct Process<'a> {
    child: Child,
    log: Log,
    patience: Duration,
    fabric: PhantomData<&'a Fabric>,
}

impl Process<'_> {
    pub(super) fn spawn(command: &mut Command, log: Log) -> Self {
        let [stdout, stderr] =
            log.files.each_ref().map(|path| fs::File::options().append(true).open(path).unwrap());
        let child = command.stdout(stdout).stderr(stderr).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot start {}: {error}", log.line));
        Self { child, log, patience: PATIENCE, fabric: PhantomData }
    }

    /// For a run of one of the C suites, which ends a case that hangs by itself.
    pub fn for_suite(self) -> Self {
        self.lasting(SUITE_PATIENCE - PATIENCE)
    }

    /// For a program that is meant to run this long.
    pub fn lasting(mut self, time: Duration) -> Self {
        self.patience = PATIENCE + time;
        self
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.status().is_none()
    }

    pub fn signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "{} has already ended", self.log.line);
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// The pipe of a command that was given `Stdio::piped()`.
    pub fn stdin(&mut self) -> &mut ChildStdin {
        self.child.stdin.as_mut().expect("standard input is not a pipe")
    }

    /// Standard output so far.
    pub fn stdout(&self) -> String {
        self.log.read(0)
    }

    /// Standard error so far.
    pub fn stderr(&self) -> String {
        self.log.read(1)
    }

    /// Waits for `text` on either output.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) {
        let printed = |this: &Self| this.stdout().contains(text) || this.stderr().contains(text);
        self.wait_for(&format!("print {text:?}"), printed);
    }

    #[track_caller]
    pub fn wait_until_listening(&mut self, port: &Port) {
        self.wait_for(&format!("listen on port {port}"), |_| port.is_listening());
    }

    /// Waits for the end, whatever the status.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        let Some(status) = self.try_finish() else { panic!("{} hangs", self.log.line) };
        Output { status, stdout: self.stdout(), stderr: self.stderr() }
    }

    /// Waits for the end, which must be a success.
    #[track_caller]
    pub fn success(mut self) -> Output {
        self.try_finish();
        assert!(self.has_succeeded(), "{} hangs", self.log.line);
        self.finish()
    }

    /// False while the process runs. Fails the test if it has failed.
    #[track_caller]
    pub(super) fn has_succeeded(&mut self) -> bool {
        let Some(status) = self.status() else { return false };
        assert!(status.success(), "{} ended with {status}", self.log.line);
        true
    }

    pub(super) fn try_finish(&mut self) -> Option<ExitStatus> {
        eventually(self.patience, || !self.is_running());
        self.status()
    }

    fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    #[track_caller]
    fn wait_for(&mut self, action: &str, done: impl Fn(&Self) -> bool) {
        eventually(self.patience, || done(self) || !self.is_running());
        assert!(
            done(self),
            "{} did not {action}; status {:?}",
            self.log.line.clone(),
            self.status()
        );
    }
}

impl Drop for Process<'_> {
    fn drop(&mut self) {
        if self.is_running() {
            kill_tree(Pid::from_child(&self.child));
            let _ = self.child.wait();
        }
    }
}

fn kill_tree(pid: Pid) {
    // Once stopped, it neither forks nor reaps, so its children's pids stay theirs.
    let _ = kill_process(pid, Signal::STOP);
    let tasks = fs::read_dir(format!("/proc/{}/task", pid.as_raw_nonzero()));
    for task in tasks.into_iter().flatten().flatten() {
        let children = fs::read_to_string(task.path().join("children")).unwrap_or_default();
        let children = children.split_whitespace().filter_map(|n| Pid::from_raw(n.parse().ok()?));
        children.for_each(kill_tree);
    }
    let _ = kill_process(pid, Signal::KILL);
}

/// A command line and its two outputs. Files never fill up, as pipes would.
#[derive(Clone)]
pub(super) struct Log {
    line: String,
    files: Rc<[TempPath; 2]>,
}

impl Log {
    pub(super) fn new(command: &Command) -> Self {
        let program = PathBuf::from(command.get_program());
        let words = program.file_name().into_iter().chain(command.get_args());
        let line = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let files = [(); 2].map(|()| NamedTempFile::new().unwrap().into_temp_path());
        let line = match line.char_indices().nth(LONGEST_COMMAND) {
            Some((end, _)) => format!("{} ...", &line[..end]),
            None => line,
        };
        Self { line: format!("`{line}`"), files: Rc::new(files) }
    }

    fn read(&self, stream: usize) -> String {
        String::from_utf8_lossy(&fs::read(&self.files[stream]).unwrap()).into_owned()
    }
}

impl fmt::Display for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "---- {}", self.line)?;
        for (stream, name) in ["out", "err"].into_iter().enumerate() {
            let text = self.read(stream);
            let skipped = text.lines().count().saturating_sub(LINES_SHOWN);
            if skipped > 0 {
                // The C suites report each case as it ends.
                let mut failures =
                    text.lines().take(skipped).filter(|line| line.starts_with("FAIL"));
                failures.try_for_each(|line| writeln!(f, "{name}| {line}"))?;
                writeln!(f, "{name}| ({skipped} earlier lines)")?;
            }
            text.lines().skip(skipped).try_for_each(|line| writeln!(f, "{name}| {line}"))?;
        }
        Ok(())
    }
}
