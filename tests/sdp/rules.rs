//! Modes, `libsdp.conf`, and the library without the launcher.

use std::fs;
use std::process::Command;

use crate::support::Fabric;
use crate::{Echo, TALKED, under_sdp};

fn with_file(fabric: &Fabric, text: &str) -> Command {
    fs::write(fabric.home().join("libsdp.conf"), text).unwrap();
    let mut command = under_sdp(fabric, "");
    command.env("LIBSDP_CONFIG_FILE", "libsdp.conf");
    command
}

#[test]
fn both_moves_within_64_exchanges() {
    let fabric = Fabric::new();
    let through_kernel =
        Echo::start(&fabric, under_sdp(&fabric, ""), under_sdp(&fabric, "")).talk();
    assert!((100..=6400).contains(&through_kernel), "{through_kernel}");
}

#[test]
fn the_first_rule_that_matches_decides() {
    let fabric = Fabric::new();
    for (rules, through_kernel) in [
        ("use tcp client pyth* 127.0.0.0/8:*\nuse sdp client * *:*\n", TALKED),
        ("use tcp client perl *:*\nuse tcp client * *:1-99\nuse sdp client * *:*\n", 0),
        ("\u{feff}USE\tSDP\tConnect\t*\t127.0.0.1:* # as Windows saves it\r\n", 0),
    ] {
        let mut echo = Echo::start(&fabric, under_sdp(&fabric, ""), with_file(&fabric, rules));
        assert_eq!(echo.talk(), through_kernel, "{rules}");
    }
}

#[test]
fn simple_libsdp_skips_the_file() {
    let fabric = Fabric::new();
    let mut client = with_file(&fabric, "use tcp client * *:*\n");
    client.env("SIMPLE_LIBSDP", "");
    assert_eq!(Echo::start(&fabric, under_sdp(&fabric, ""), client).talk(), 0);
}

#[test]
fn the_log_goes_where_the_file_says() {
    let fabric = Fabric::new();
    let client = with_file(&fabric, "log min-level 7 destination file ./log\nuse sdp client * *:*");
    let mut echo = Echo::start(&fabric, under_sdp(&fabric, ""), client);
    echo.talk();
    let log = fs::read_to_string(fabric.home().join("log")).unwrap();
    assert!(log.contains(&format!("connects to 127.0.0.1:{} over SDP", echo.port)), "{log}");
    assert_eq!(echo.client.stderr(), "");
}

#[test]
fn a_wrong_line_is_refused_with_its_file_line_and_cause() {
    let fabric = Fabric::new();
    let output = fabric.spawn(&mut with_file(&fabric, "\nuse sdp client * *:70000\n")).finish();
    assert_eq!(output.status.code(), Some(2));
    assert!(output.stderr.contains("libsdp.conf:2: \"70000\" is not a port"), "{output:?}");
}

#[test]
fn a_peer_without_softib_gets_plain_tcp() {
    let fabric = Fabric::new();
    let plain = || fabric.command("python3");
    assert_eq!(Echo::start(&fabric, plain(), under_sdp(&fabric, "--eager")).talk(), TALKED);
    assert_eq!(Echo::start(&fabric, under_sdp(&fabric, ""), plain()).talk(), TALKED);
}

#[test]
fn mode_sdp_does_not_connect_to_a_peer_without_softib() {
    let fabric = Fabric::new();
    let echo = Echo::start(&fabric, fabric.command("python3"), under_sdp(&fabric, "--mode sdp"));
    assert!(echo.client.finish().stderr.contains("ConnectionRefusedError"));
}

#[test]
fn the_installed_library_needs_only_the_environment() {
    let fabric = Fabric::new();
    fabric.spawn(fabric.command(fabric.binary()).args(["install-libs", "lib"])).success();
    let bare = || {
        let mut python = fabric.command("python3");
        python.env("LD_PRELOAD", "libsdp.so").env("LD_LIBRARY_PATH", fabric.home().join("lib"));
        python.env("SOFTIB_FABRIC", fabric.dir()).env("SIMPLE_LIBSDP", "1");
        python
    };
    assert_eq!(Echo::start(&fabric, bare(), bare()).talk(), 0);
}
