//! ibv_{rc,uc,ud,srq}_pingpong.

use crate::support::{Fabric, Output, Port};

const ITERATIONS: usize = 1000;

/// Runs a program between two nodes, and checks both ends' reports.
fn pingpong(fabric: &Fabric, options: &str, program: &str, size: usize) -> [Output; 2] {
    let port = Port::free();
    let end = |node| {
        format!("run --require-traffic --node {node} {options} -- {program} -s {size} -p {port}")
    };
    let ends = fabric.pair(&port, &end("a"), &format!("{} 127.0.0.1", end("b")));
    ends.iter().for_each(|end| check_report(end, size));
    ends
}

fn check_report(end: &Output, size: usize) {
    assert!(end.stdout.contains(&format!("\n{} bytes in ", 2 * size * ITERATIONS)));
    assert!(end.stdout.contains(&format!("\n{ITERATIONS} iters in ")));
    // With -c, a mismatch is printed but leaves the exit status alone.
    assert!(!end.stdout.contains("invalid data"));
    assert_eq!(end.stderr, "");
}

/// The tests that each program takes. `$large` is a size that spans pages, where it can.
macro_rules! suite {
    ($name:ident, $program:literal, $large:expr) => {
        mod $name {
            use super::*;

            #[test]
            fn polls() {
                let fabric = Fabric::polling();
                for size in [1, 1024, $large] {
                    pingpong(&fabric, "", $program, size);
                }
            }

            #[test]
            fn sleeps_on_events() {
                pingpong(&Fabric::polling(), "", concat!($program, " -e"), 4096);
            }

            #[test]
            fn checks_its_buffer() {
                let fabric = Fabric::polling();
                pingpong(&fabric, "", concat!($program, " -c"), $large);
                pingpong(&fabric, "", concat!($program, " -c -e"), $large);
            }

            #[test]
            fn runs_on_infiniband() {
                pingpong(&Fabric::polling(), "--link ib", concat!($program, " -c"), 4096);
            }

            #[test]
            fn runs_on_roce() {
                let program = concat!($program, " -c -g 1");
                let [server, _] = pingpong(&Fabric::polling(), "--link roce", program, 4096);
                assert!(server.stdout.contains("remote address: LID 0x0000"));
                assert!(server.stdout.contains("GID ::ffff:"));
            }

            #[test]
            fn takes_either_gid_on_any() {
                let fabric = Fabric::polling();
                for (index, gid) in [(0, "GID fe80::"), (1, "GID ::ffff:")] {
                    let program = format!("{} -c -g {index}", $program);
                    let [server, _] = pingpong(&fabric, "--link any", &program, 4096);
                    assert!(server.stdout.contains(gid));
                }
            }
        }
    };
}

suite!(rc, "ibv_rc_pingpong", 65_536);
suite!(uc, "ibv_uc_pingpong", 65_536);
suite!(ud, "ibv_ud_pingpong", 4096);
suite!(srq, "ibv_srq_pingpong", 65_536);

#[test]
fn rc_posts_through_the_wr_interface() {
    pingpong(&Fabric::polling(), "", "ibv_rc_pingpong -N -c", 4096);
}

#[test]
fn rc_reads_completion_timestamps() {
    for end in pingpong(&Fabric::polling(), "", "ibv_rc_pingpong -t", 4096) {
        let label = "Max receive completion clock cycles = ";
        let cycles = end.stdout.lines().find_map(|line| line.strip_prefix(label)).unwrap();
        assert_ne!(cycles.parse::<u64>().unwrap(), 0);
    }
}

#[test]
fn srq_with_255_qps_needs_no_options() {
    let (fabric, port) = (Fabric::polling(), Port::free());
    let server = format!("run -- ibv_srq_pingpong --num-qp=255 --port={port}");
    for end in fabric.pair(&port, &server, &format!("{server} localhost")) {
        check_report(&end, 4096);
    }
}

/// In 2005 this command failed at random from 248 QPs up.
#[test]
#[ignore = "long"]
fn srq_with_255_qps_passes_50_times_between_two_nodes() {
    let (fabric, port) = (Fabric::polling(), Port::fixed(19872));
    let end = |node| {
        format!(
            "run --require-traffic --node {node} --device mthca0 -- \
             ibv_srq_pingpong --port=19872 --ib-dev=mthca0 --ib-port=1 --num-qp=255"
        )
    };
    for _ in 0..50 {
        for end in fabric.pair(&port, &end("a"), &format!("{} 127.0.0.1", end("b"))) {
            check_report(&end, 4096);
            assert_eq!(end.stdout.matches("remote address:").count(), 255);
        }
    }
}
