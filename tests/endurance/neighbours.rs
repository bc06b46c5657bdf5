//! Programs that take all there is or write garbage, and a daemon that dies.

use rustix::process::{Pid, kill_process};

use crate::support::{Fabric, Process, Signal, wait_until};
use crate::{conclude, seed, setting};

const SLACK_KIB: u64 = 32 << 10;

fn start<'a>(fabric: &'a Fabric, descriptors: u32, arguments: &str) -> Process<'a> {
    let mut program =
        fabric.start_limited(descriptors, &format!("run -- ./neighbours {arguments}"));
    program.wait_for_output("ready");
    program
}

/// Two processes that stream to each other, and check at their end that they still can.
pub fn bystanders(fabric: &Fabric) -> Process<'_> {
    fabric.program("neighbours");
    start(fabric, 1024, "bystand")
}

/// `descriptors` are the daemon's and the hoarder's.
fn hoard(what: &str, descriptors: [u32; 2], meanwhile: impl FnOnce(&Fabric)) -> String {
    let fabric = Fabric::new();
    let before = fabric.baseline(descriptors[0]);
    let bystanders = bystanders(&fabric);
    let hoarder = start(&fabric, descriptors[1], &format!("hoard {what}"));
    meanwhile(&fabric);
    conclude(bystanders);
    let complaints = conclude(hoarder).stderr;
    fabric.wait_for_baseline(&before, SLACK_KIB);
    complaints
}

#[test]
fn when_shared_memory_runs_out_only_new_queues_fail() {
    let complaints = hoard("memory", [1024; 2], |fabric| drop(fabric.ok("run ibv_devinfo")));
    assert!(complaints.contains("shared memory has no room"), "{complaints}");
}

#[test]
fn a_program_that_runs_out_of_descriptors_harms_nobody() {
    let complaints = hoard("descriptors", [1024, 64], |fabric| drop(fabric.ok("run ibv_devinfo")));
    assert_eq!(complaints, "");
}

#[test]
fn a_daemon_that_runs_out_of_descriptors_says_so() {
    let complaints = hoard("descriptors", [64, 1024], |fabric| {
        let newcomer = fabric.start("run ibv_devinfo").finish();
        assert!(!newcomer.status.success() && newcomer.stderr.contains("no descriptor left"));
    });
    assert!(complaints.contains("the daemon has no descriptor left"), "{complaints}");
}

fn scribble(launcher: &str, arguments: &str, slack_kib: u64) {
    let fabric = Fabric::new();
    let (program, before) = (fabric.program("neighbours"), fabric.baseline(1024));
    let (daemon, rounds) = (fabric.status()["daemon_pid"].clone(), setting("SOFTIB_ROUNDS", 20));
    let line = format!("{launcher} --quiet -- {program} scribble {arguments} {} {rounds}", seed());
    fabric.start(&line).for_suite().success();
    assert_eq!(fabric.status()["daemon_pid"], daemon);
    fabric.wait_for_baseline(&before, slack_kib);
}

#[test]
fn garbage_in_a_peers_queues_harms_no_other_queue() {
    scribble("run", "verbs own", SLACK_KIB);
}

#[test]
fn garbage_anywhere_in_shared_memory_crashes_nobody() {
    // Stray bells make the daemon read records that were never used.
    scribble("run", "verbs anywhere", 1 << 20);
}

#[test]
fn garbage_in_an_sdp_connection_harms_no_other() {
    scribble("sdp --mode sdp", "sdp own", SLACK_KIB);
}

#[test]
fn garbage_in_what_an_sdp_process_tells_its_daemon_crashes_nobody() {
    scribble("sdp --mode sdp", "sdp anywhere", SLACK_KIB);
}

#[test]
fn the_daemons_end_reaches_those_who_poll_and_those_who_sleep() {
    for is_killed in [true, false] {
        let fabric = Fabric::polling();
        fabric.program("neighbours");
        let waiters = ["polling", "sleeping", "selecting"]
            .map(|way| start(&fabric, 1024, &format!("outlive {way}")));
        if is_killed {
            let daemon = fabric.status()["daemon_pid"].as_i64().unwrap();
            kill_process(Pid::from_raw(daemon as i32).unwrap(), Signal::KILL).unwrap();
            wait_until("the daemon to die", || fabric.status()["running"] == false);
        } else {
            fabric.ok("down");
        }
        conclude(bystanders(&fabric));
        waiters.into_iter().for_each(|waiter| drop(waiter.success()));
    }
}
