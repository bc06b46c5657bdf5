//! Verbs, rdma_cm and SDP traffic, while its processes are killed and stopped.

use std::time::Duration;

use crate::support::{Fabric, Port};
use crate::{seed, setting};

const KILLS: u64 = 1200;
/// A freed number rests behind 1,024 others, and so their records stay.
const SLACK_KIB: u64 = 16 << 10;

#[test]
fn survivors_go_on_with_the_right_bytes_and_nothing_is_left() {
    chaos("");
}

#[test]
#[ignore = "long"]
fn so_they_do_with_shared_pages() {
    chaos("--share-memory");
}

fn chaos(options: &str) {
    let (seconds, duty) = (setting("SOFTIB_CHAOS_SECONDS", 0), setting("SOFTIB_CHAOS_DUTY", 100));
    let fabric = Fabric::new();
    let (program, before) = (fabric.program("chaos"), fabric.baseline(1024));
    let [moving, eager] = [Port::free(), Port::free()];
    let rules = fabric.home().join("libsdp.conf");
    std::fs::write(&rules, format!("use sdp server * *:{eager}\n")).unwrap();

    let arguments = format!("{} {KILLS} {seconds} {duty} {moving} {eager}", seed());
    let mut command = fabric.softib(&format!("sdp --quiet {options} -- {program} {arguments}"));
    let chaos = fabric.spawn(command.env("LIBSDP_CONFIG_FILE", rules));
    let report = chaos.lasting(Duration::from_secs(seconds)).success().stdout;
    fabric.wait_for_baseline(&before, SLACK_KIB);

    let sdp: serde_json::Value = serde_json::from_str(&fabric.ok("stat --sdp --json")).unwrap();
    let on_sdp = sdp["counters"]["rx_bytes"].as_u64().unwrap() >> 20;
    println!("{report}{on_sdp} MiB went over SDP");
    assert!(on_sdp > 0);
}
