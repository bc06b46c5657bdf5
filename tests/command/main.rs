//! The `softib` command as a user sees it.

mod bench;
mod daemon;
mod doctor;
mod env;
mod fabrics;
mod guest;
mod live_view;
mod manual;
mod packages;
mod require_traffic;
mod run;
mod status;
#[path = "../support/mod.rs"]
mod support;
mod sysfs;
mod usage;
mod verdict;

use std::fs;
use std::path::PathBuf;

use serde_json::Value;
use support::{Fabric, Output, Process};

impl Fabric {
    /// Starts a script that has `softib` on its PATH and this fabric in SOFTIB_FABRIC.
    fn shell(&self, script: &str) -> Process<'_> {
        let script = format!("PATH=$HOME:$PATH\n{script}");
        self.spawn(self.command("bash").args(["-ec", &script]).env("SOFTIB_FABRIC", self.dir()))
    }

    /// Runs a script, which must succeed, and returns its standard output.
    #[track_caller]
    fn script(&self, script: &str) -> String {
        self.shell(script).success().stdout
    }

    /// Starts a program that keeps a device open until it is dropped.
    #[track_caller]
    fn attach(&self, options: &str) -> Process<'_> {
        let mut watcher = self.start(&format!("run {options} -- ibv_asyncwatch"));
        watcher.wait_for_output("async event FD");
        watcher
    }

    #[track_caller]
    fn status(&self) -> Value {
        serde_json::from_str(&self.ok("status --json")).unwrap()
    }

    #[track_caller]
    fn daemon_pid(&self) -> i32 {
        self.status()["daemon_pid"].as_i64().expect("the fabric is not running") as i32
    }

    fn files(&self) -> Vec<PathBuf> {
        fs::read_dir(self.dir()).unwrap().map(|entry| entry.unwrap().path()).collect()
    }
}

#[track_caller]
fn assert_fails(process: Process, code: i32, complaint: &str) -> Output {
    let output = process.finish();
    assert_eq!(output.status.code(), Some(code), "{output:?}");
    assert!(output.stderr.contains(complaint), "no {complaint:?} in {output:?}");
    output
}

/// A zombie counts as gone: an orphan's is for init to reap.
fn is_alive(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// The value on ibv_devinfo's `NAME: VALUE` line.
#[track_caller]
fn field<'a>(info: &'a str, name: &str) -> &'a str {
    let value = info.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(':'));
    value.unwrap_or_else(|| panic!("no {name} in {info}")).trim()
}
