//! Large numbers, sudden deaths and bad neighbours. docs/endurance.md says what must survive them.

mod chaos;
mod control;
mod neighbours;
mod scale;
#[path = "../support/mod.rs"]
mod support;

use std::io::Write;
use std::process::Stdio;

use serde_json::Value;
use support::{Fabric, Holdings, Process};

/// A number from the environment, for the long forms of the tests.
fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

fn seed() -> u64 {
    setting("SOFTIB_SEED", 1)
}

impl Fabric {
    /// Compiles one of the programs of these tests.
    fn program(&self, source: &str) -> String {
        self.compile(&format!("tests/endurance/{source}"))
    }

    /// Starts `softib LINE`, whose program stops at checkpoints. It can have `descriptors`.
    fn start_limited(&self, descriptors: u32, line: &str) -> Process<'_> {
        let mut command = self.command("prlimit");
        command.arg(format!("--nofile={descriptors}")).arg(self.binary());
        command.args(self.softib(line).get_args());
        self.spawn(command.stdin(Stdio::piped()))
    }

    fn status(&self) -> Value {
        serde_json::from_str(&self.ok("status --json")).unwrap()
    }

    /// Starts a daemon that stays, so that its death cannot go unnoticed.
    fn baseline(&self, descriptors: u32) -> Holdings {
        self.start_limited(descriptors, "up").success();
        Holdings::baseline(self)
    }

    #[track_caller]
    fn wait_for_baseline(&self, before: &Holdings, slack_kib: u64) {
        before.wait_for_return(self, |now| {
            now.sockets <= before.sockets + 1
                && now.resident_kib <= before.resident_kib + slack_kib
                && now.shared_kib <= before.shared_kib + slack_kib
        });
    }
}

/// Lets a program go on from its checkpoint, to a good end.
#[track_caller]
fn conclude(mut program: Process) -> support::Output {
    writeln!(program.stdin()).unwrap();
    program.success()
}
