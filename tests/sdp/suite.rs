//! The socket suite, on the kernel and with the move to SDP at different moments.

use crate::counter;
use crate::support::Fabric;

/// Gives how many bytes took SDP.
fn run(launcher: &str, warm: Option<&str>) -> u64 {
    run_cases("", launcher, warm, &[])
}

/// `link` has the options that belong to the whole fabric.
fn run_cases(link: &str, launcher: &str, warm: Option<&str>, cases: &[&str]) -> u64 {
    let fabric = Fabric::new();
    let harness = ["tests/conformance/harness.c", "tests/conformance/runner.c"];
    let flags = [&harness[..], &["-O2", "-D_FORTIFY_SOURCE=2"]].concat();
    let suite = fabric.compile_with("tests/sdp/sockets", &flags);
    fabric.ok(&format!("up {link}"));
    let mut command = match launcher {
        "" => fabric.command(fabric.home().join(suite)),
        _ => fabric.softib(&format!("{launcher} {link} -- {suite}")),
    };
    if !link.is_empty() {
        command.env("DISTANT", "1");
    }
    let output = fabric
        .spawn(command.args(cases).envs(warm.map(|warm| ("WARM", warm))))
        .for_suite()
        .finish();
    let failures: Vec<_> = output.stdout.lines().filter(|line| line.starts_with("FAIL")).collect();
    assert!(output.status.success(), "{failures:#?}");
    let passed = output.stdout.lines().filter(|line| line.starts_with("PASS")).count();
    assert!(passed >= if cases.is_empty() { 373 } else { cases.len() });
    counter(&fabric, "rx_bytes")
}

const MUCH: u64 = 50 << 20;

#[test]
fn kernel_tcp_passes() {
    assert_eq!(run("", None), 0);
}

#[test]
fn passes_on_fresh_connections() {
    assert!(run("sdp", None) > MUCH);
}

#[test]
fn passes_when_the_move_comes_in_mid_case() {
    assert!(run("sdp", Some("7")) > MUCH);
}

#[test]
fn passes_after_the_move() {
    assert!(run("sdp", Some("full")) > MUCH);
}

#[test]
fn passes_from_the_first_byte() {
    assert!(run("sdp --eager", None) > MUCH);
}

#[test]
fn passes_on_the_packet_link() {
    assert!(run_cases("--faults drop=0", "sdp --mode sdp", None, &[]) > MUCH);
}

#[test]
fn survives_the_moves_under_faults() {
    let link = "--link roce --faults drop=0.2%,dup=1%,reorder=1%,corrupt=0.1%";
    assert!(run_cases(link, "sdp", None, &["stress.duplex"]) > MUCH / 10);
}

#[test]
fn passes_in_mode_sdp() {
    assert!(run("sdp --mode sdp", None) > MUCH);
}
