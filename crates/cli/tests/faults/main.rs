//! Faults on demand and `--limits`, as a program sees them.

mod calls;
mod connections;
mod limits;
mod objects;
mod outages;
mod requests;
#[path = "../support/mod.rs"]
mod support;

use std::io::Write;
use std::process::{Command, Stdio};

use support::{Fabric, Output, Process, wait_until};

/// Retries run out after about 0.1 s.
const BRIEF: u8 = 12;
const FOR_EVER: u8 = 0;

/// A fabric with client.c built, which is on the direct link or on the packet link.
struct Bench {
    fabric: Fabric,
    link: &'static str,
}

impl Bench {
    fn direct() -> Self {
        let fabric = Fabric::new();
        fabric.compile("tests/faults/client.c");
        fabric.ok("up");
        Self { fabric, link: "" }
    }

    fn packets() -> Self {
        let fabric = Fabric::new();
        fabric.compile("tests/faults/client.c");
        fabric.ok("up --faults drop=0");
        Self { fabric, link: "drop=0," }
    }

    /// A client that has made no call yet.
    fn start(&self, options: &str) -> Client<'_> {
        let options = options.replace("--faults ", &format!("--faults {}", self.link));
        self.spawn(&mut self.fabric.softib(&format!("run {options} -- ./client")))
    }

    fn spawn(&self, command: &mut Command) -> Client<'_> {
        Client { process: self.fabric.spawn(command.stdin(Stdio::piped())), answers: 0, ends: 0 }
    }

    /// A client whose first device is open.
    #[track_caller]
    fn client(&self, options: &str) -> Client<'_> {
        let mut client = self.start(options);
        client.expect("open 0");
        client
    }

    /// Clients on the nodes a and b, with a connection. `options` are the first one's.
    #[track_caller]
    fn pair(&self, options: &str, timeout: u8) -> [Client<'_>; 2] {
        let (mut a, mut b) = (self.client(&format!("--node a {options}")), self.client("--node b"));
        a.connect(&mut b, "rc", timeout);
        [a, b]
    }

    #[track_caller]
    fn fault(&self, arguments: &str) -> String {
        self.fabric.ok(&format!("fault {arguments}"))
    }
}

/// Defines a test on each link for each of these functions, which take a `Bench`.
macro_rules! on_both_links {
    ($($name:ident)+) => {$(
        mod $name {
            #[test]
            fn direct() {
                super::$name(&crate::Bench::direct());
            }

            #[test]
            fn packets() {
                super::$name(&crate::Bench::packets());
            }
        }
    )+};
}
use on_both_links;

struct Client<'a> {
    process: Process<'a>,
    answers: usize,
    ends: usize,
}

impl Client<'_> {
    #[track_caller]
    fn ask(&mut self, line: &str) -> String {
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
    fn expect(&mut self, script: &str) {
        for step in script.split(';').map(str::trim) {
            let (line, answer) = step.split_once(" -> ").unwrap_or((step, "ok"));
            assert_eq!(self.ask(line), answer, "for `{line}` in `{script}`");
        }
    }

    /// Gives each a further QP, and gives the number of this one's.
    #[track_caller]
    fn connect(&mut self, peer: &mut Client, kind: &str, timeout: u8) -> String {
        let [own, other] = [self.ask(&format!("qp {kind}")), peer.ask(&format!("qp {kind}"))];
        self.expect(&format!("connect {} {other} {timeout}", self.ends));
        peer.expect(&format!("connect {} {own} {timeout}", peer.ends));
        (self.ends, peer.ends) = (self.ends + 1, peer.ends + 1);
        own.split(' ').next().unwrap().to_owned()
    }

    /// The `count`th SEND on a connection, which must get through.
    #[track_caller]
    fn reaches(&mut self, peer: &mut Client, end: usize, count: usize) {
        peer.expect(&format!("recv {end}"));
        self.expect(&format!("send {end}; poll {end} -> SUCCESS {count}"));
        peer.expect(&format!("poll {end} -> SUCCESS 0"));
    }

    #[track_caller]
    fn exit(mut self) -> Output {
        writeln!(self.process.stdin(), "exit").unwrap();
        self.process.success()
    }
}
