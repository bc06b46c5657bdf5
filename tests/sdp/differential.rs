//! The seeded random programs of `tests/sdp/differential`, on the kernel and under SDP.
//!
//! `scripts/differential` runs further seeds, and replays one.

use crate::counter;
use crate::support::Fabric;

/// Runs seeds from `first` on, and gives the share of their bytes that took SDP.
fn compare(options: Option<&str>, first: u64) -> f64 {
    let fabric = Fabric::new();
    let program = fabric.compile_with("tests/sdp/differential", &["-O2", "-D_FORTIFY_SOURCE=2"]);
    fabric.ok("up");
    let mut command = fabric.command(fabric.home().join(program));
    command.args(["compare", &first.to_string(), "32"]);
    if let Some(options) = options {
        let launcher = fabric.softib(&format!("sdp {options} --"));
        command.arg(launcher.get_program()).args(launcher.get_args());
    }
    let output = fabric.spawn(&mut command).for_suite().success();
    let read: u64 = output.stdout.split_whitespace().next_back().unwrap().parse().unwrap();
    counter(&fabric, "rx_bytes") as f64 / read as f64
}

/// Hand-overs and calls past the hooks leave much on TCP, as they should.
const GOOD_SHARE: f64 = 0.2;

#[test]
fn kernel_tcp_agrees_with_itself() {
    assert_eq!(compare(None, 0), 0.0);
}

#[test]
fn agrees_in_the_default_mode() {
    assert!(compare(Some(""), 0) > GOOD_SHARE);
}

#[test]
fn agrees_from_the_first_byte() {
    assert!(compare(Some("--eager"), 100) > GOOD_SHARE);
}

#[test]
fn agrees_in_mode_sdp() {
    assert!(compare(Some("--mode sdp"), 200) > GOOD_SHARE);
}
