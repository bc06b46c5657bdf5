//! Programs whose every call the test chooses.

use std::io::Write;
use std::process::{Command, Stdio};

use super::{Fabric, Output, Process, wait_until};

/// Retries run out after about 0.1 s.
pub const BRIEF: u8 = 12;
pub const FOR_EVER: u8 = 0;

/// A fabric with steered.c built, which is on the direct link or on the packet link.
pub struct Bench {
    pub fabric: Fabric,
    pub link: &'static str,
}

impl Bench {
    pub fn direct() -> Self {
        Self::up("")
    }

    pub fn packets() -> Self {
        Self { link: "drop=0,", ..Self::up("--faults drop=0") }
    }

    pub fn up(options: &str) -> Self {
        let fabric = Fabric::new();
        fabric.compile("tests/support/steered.c");
        fabric.ok(&format!("up {options}"));
        Self { fabric, link: "" }
    }

    /// A client that has made no call yet.
    pub fn start(&self, options: &str) -> Client<'_> {
        let options = options.replace("--faults ", &format!("--faults {}", self.link));
        self.spawn(&mut self.fabric.softib(&format!("run {options} -- ./steered")))
    }

    pub fn spawn(&self, command: &mut Command) -> Client<'_> {
        Client { process: self.fabric.spawn(command.stdin(Stdio::piped())), answers: 0, ends: 0 }
    }

    /// A client whose first device is open.
    #[track_caller]
    pub fn client(&self, options: &str) -> Client<'_> {
        let mut client = self.start(options);
        client.expect("open 0");
        client
    }

    /// Clients on the nodes a and b, with a connection. `options` are the first one's.
    #[track_caller]
    pub fn pair(&self, options: &str, timeout: u8) -> [Client<'_>; 2] {
        let (mut a, mut b) = (self.client(&format!("--node a {options}")), self.client("--node b"));
        a.connect(&mut b, "rc", timeout);
        [a, b]
    }

    #[track_caller]
    pub fn fault(&self, arguments: &str) -> String {
        self.fabric.ok(&format!("fault {arguments}"))
    }
}

pub struct Client<'a> {
    pub process: Process<'a>,
    answers: usize,
    pub ends: usize,
}

impl Client<'_> {
    #[track_caller]
    pub fn ask(&mut self, line: &str) -> String {
        writeln!(self.process.stdin(), "{line}").unwrap();
        self.answers += 1;
        wait_until(&format!("an answer to `{line}`"), || {
            self.process.stdout().matches('\n').count() == self.answers
                || !self.process.is_running()
        });
        let answer = self.process.stdout().lines().nth(self.answers - 1).map(str::to_owned);
        answer.unwrap_or_else(|| panic!("the client ended at `{line}`"))
    }

    /// Takes `LINE -> ANSWER; ...`, where the answer is "ok" unless it is given.
    #[track_caller]
    pub fn expect(&mut self, script: &str) {
        for step in script.split(';').map(str::trim) {
            let (line, answer) = step.split_once(" -> ").unwrap_or((step, "ok"));
            assert_eq!(self.ask(line), answer, "for `{line}` in `{script}`");
        }
    }

    /// Gives each a further QP, and gives the number of this one's.
    #[track_caller]
    pub fn connect(&mut self, peer: &mut Client, kind: &str, timeout: u8) -> String {
        let [own, other] = [self.ask(&format!("qp {kind}")), peer.ask(&format!("qp {kind}"))];
        self.expect(&format!("connect {} {other} {timeout}", self.ends));
        peer.expect(&format!("connect {} {own} {timeout}", peer.ends));
        (self.ends, peer.ends) = (self.ends + 1, peer.ends + 1);
        own.split(' ').next().unwrap().to_owned()
    }

    /// The `count`th SEND on a connection, which must get through.
    #[track_caller]
    pub fn reaches(&mut self, peer: &mut Client, end: usize, count: usize) {
        peer.expect(&format!("recv {end}"));
        self.expect(&format!("send {end}; poll {end} -> SUCCESS {count}"));
        peer.expect(&format!("poll {end} -> SUCCESS 0"));
    }

    #[track_caller]
    pub fn exit(mut self) -> Output {
        writeln!(self.process.stdin(), "exit").unwrap();
        self.process.success()
    }
}
