//! Programs under AddressSanitizer, gdb and Valgrind.

#[path = "../support/mod.rs"]
mod support;

use serde_json::Value;
use support::Fabric;

const GDB: &str = "gdb -q -nx -batch -return-child-result";
/// Reading libc's inlined frames would take most of the time.
const VALGRIND: &str = "valgrind -q --error-exitcode=9 --leak-check=full --read-inline-info=no";

fn with_client(options: &[&str]) -> Fabric {
    let fabric = Fabric::new();
    fabric
        .compile_with("tests/debuggers/client.c", &[options, &["-lrdmacm", "-libverbs"]].concat());
    // The counters must outlast the program.
    fabric.ok("up");
    fabric
}

#[track_caller]
fn assert_used_sdp(fabric: &Fabric) {
    let stat: Value = serde_json::from_str(&fabric.ok("stat --sdp --json")).unwrap();
    assert!(stat["counters"]["rx_bytes"].as_u64().unwrap() > 100_000, "{stat}");
}

#[test]
fn address_sanitizer_finds_only_the_programs_own_leaks() {
    let fabric = with_client(&["-fsanitize=address"]);
    for launcher in ["run", "sdp"] {
        assert_eq!(fabric.start(&format!("{launcher} -- ./client sound")).success().stderr, "");
    }
    assert_used_sdp(&fabric);
    let report = fabric.start("run -- ./client leaking").finish().stderr;
    assert!(report.contains("detected memory leaks"), "{report}");
}

#[test]
fn valgrind_finds_nothing_in_a_sound_program() {
    let fabric = with_client(&[]);
    let output = fabric.start(&format!("sdp -- {VALGRIND} ./client sound")).success();
    assert_eq!((&*output.stdout, &*output.stderr), ("done\n", ""));
    assert_used_sdp(&fabric);
}

#[test]
fn gdb_stops_in_both_libraries_and_the_program_goes_on() {
    let fabric = with_client(&[]);
    let mut gdb = fabric.softib(&format!("sdp -- {GDB}"));
    for order in ["tbreak ibv_dereg_mr", "run", "bt", "tbreak recv", "continue", "bt", "continue"] {
        gdb.args(["-ex", order]);
    }
    let output = fabric.spawn(gdb.args(["--args", "./client", "sound"])).success().stdout;
    for expected in ["libibverbs.so.1", " main ", "libsdp.so.1", " take ", "done\n"] {
        assert!(output.contains(expected), "no {expected:?} in {output}");
    }
    assert_used_sdp(&fabric);
}
