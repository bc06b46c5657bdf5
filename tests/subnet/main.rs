//! OpenSM, the InfiniBand diagnostics and libibumad, on the fabric that carries the data.

mod data;
mod diagnostics;
mod opensm;
#[path = "../support/mod.rs"]
mod support;
mod topologies;

use std::fs;

use serde_json::Value;
use support::{Fabric, Process, wait_until};

/// Four leaves of two adapters each on ports 1 and 2, and two spines on their ports 3 and 4.
const SMALL_TREE: &str = "--topology fat-tree:8:4";

impl Fabric {
    fn with(options: &str) -> Self {
        let fabric = Self::new();
        fabric.ok(&format!("up {options}"));
        fabric
    }

    /// Runs a tool on the first node.
    #[track_caller]
    fn tool(&self, line: &str) -> String {
        let output = self.start(&format!("run -- {line}")).success();
        assert_eq!(output.stderr, "", "from {line}");
        output.stdout
    }

    fn start_opensm(&self, node: &str, options: &str) -> Process<'_> {
        let mut command =
            self.softib(&format!("run --node {node} -- opensm -d2 -e -f {node}.log {options}"));
        self.spawn(command.env("OSM_TMP_DIR", self.home()).env("OSM_CACHE_DIR", self.home()))
    }

    /// Starts opensm, and waits until it has brought the subnet up.
    #[track_caller]
    fn opensm(&self, node: &str, options: &str) -> Process<'_> {
        let _ = fs::remove_file(self.home().join(format!("{node}.log")));
        let opensm = self.start_opensm(node, options);
        self.wait_for_log(node, "SUBNET UP", 1);
        opensm
    }

    fn log(&self, node: &str) -> String {
        fs::read_to_string(self.home().join(format!("{node}.log"))).unwrap_or_default()
    }

    #[track_caller]
    fn wait_for_log(&self, node: &str, text: &str, count: usize) {
        wait_until(&format!("{text} in opensm's log"), || {
            self.log(node).matches(text).count() >= count
        });
    }

    #[track_caller]
    fn lid(&self, node: &str) -> u16 {
        field(&self.ok(&format!("run --node {node} -- ibstat")), "Base lid").parse().unwrap()
    }

    #[track_caller]
    fn switch_lid(&self, name: &str) -> String {
        let switches = self.tool("ibswitches");
        let line = switches.lines().find(|line| line.contains(&format!("\"{name}\""))).unwrap();
        line.split_whitespace().nth_back(2).unwrap().to_owned()
    }

    #[track_caller]
    fn subnet(&self) -> Value {
        serde_json::from_str::<Value>(&self.ok("status --json")).unwrap()["subnet"].take()
    }
}

/// The value on a `NAME: VALUE` or `NAME:....VALUE` line.
#[track_caller]
fn field<'a>(text: &'a str, name: &str) -> &'a str {
    let value =
        text.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix([':', '.']));
    value.unwrap_or_else(|| panic!("no {name} in {text}")).trim_start_matches('.').trim()
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in {text}");
}

#[test]
fn libibumad_does_what_its_man_pages_say() {
    let fabric = Fabric::new();
    let program = fabric.compile_with("tests/subnet/umad.c", &["-libumad"]);
    assert_eq!(fabric.ok(&format!("run --device z0,a1 -- {program}")), "done\n");
}
