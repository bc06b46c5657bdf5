//! SDP, through the command and through a bare `LD_PRELOAD`.

mod bench;
mod differential;
mod observing;
mod rules;
mod suite;
#[path = "../support/mod.rs"]
mod support;
mod surviving;

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;
use support::{Fabric, Port, Process};

/// What each talk echoes.
const TALKED: u64 = 1000 * 100;

fn json(fabric: &Fabric, line: &str) -> Value {
    serde_json::from_str(&fabric.ok(line)).unwrap()
}

fn counter(fabric: &Fabric, name: &str) -> u64 {
    json(fabric, "stat --sdp --json")["counters"][name].as_u64().unwrap()
}

/// `echo.py` under `softib sdp OPTIONS`.
fn under_sdp(fabric: &Fabric, options: &str) -> Command {
    fabric.softib(&format!("sdp {options} -- python3"))
}

/// A connection between two runs of `echo.py`, which stays open.
struct Echo<'a> {
    server: Process<'a>,
    client: Process<'a>,
    port: Port,
    talks: usize,
}

impl<'a> Echo<'a> {
    /// Both commands run Python.
    fn start(fabric: &'a Fabric, server: Command, client: Command) -> Self {
        let port = Port::free();
        let start = |mut python: Command, role| {
            python.args(["-uc", include_str!("echo.py"), role, &port.to_string()]);
            fabric.spawn(python.stdin(Stdio::piped()))
        };
        let mut server = start(server, "server");
        server.wait_for_output("listening");
        Self { server, client: start(client, "client"), port, talks: 0 }
    }

    /// Echoes [`TALKED`] bytes, and gives how many of them the client got from the kernel.
    fn talk(&mut self) -> u64 {
        self.talks += 1;
        self.client.stdin().write_all(b"\n").unwrap();
        self.client.wait_for_output(&format!("talk {} done", self.talks));
        let output = self.client.stdout();
        output.split_whitespace().nth_back(3).unwrap().parse().unwrap()
    }
}
