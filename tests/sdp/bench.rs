//! `softib bench stream` and `softib bench integrity`.

use serde_json::Value;

use crate::support::{Fabric, Output};

fn report(line: &str) -> Value {
    serde_json::from_str(&Fabric::polling().ok(&format!("bench {line} --json"))).unwrap()
}

/// `--native` preloads nothing, so every connection is the kernel's.
fn without_libsdp(line: &str) -> Output {
    let fabric = Fabric::polling();
    let mut command = fabric.command(fabric.binary());
    fabric.spawn(command.args(["bench", "--native"]).args(line.split_whitespace())).finish()
}

#[test]
fn stream_measures_both_ends() {
    let report = report("stream --transport tcp -s 4097 -n 300");
    assert!(report["sdp"].is_null());
    let tcp = &report["tcp"];
    for end in [&tcp["sender"], &tcp["receiver"]] {
        assert_eq!(end["bytes"], 4097 * 300);
        let number = |name: &str| end[name].as_f64().unwrap();
        let megabits = number("mbit_per_second") * number("seconds");
        assert!((megabits - number("bytes") * 8e-6).abs() < 1e-6, "{end}");
        assert!(number("cpu_seconds") > 0.0 && number("calls") >= 300.0, "{end}");
    }
    assert!(tcp["kernel_tcp_bytes"].as_u64().unwrap() >= tcp["payload_bytes"].as_u64().unwrap());
}

#[test]
fn integrity_runs_the_fixed_and_random_exchanges_in_both_modes() {
    let report = report("integrity --transport tcp -n 500 --seed 7");
    let number = |name: &str| report["tcp"][name].as_u64().unwrap();
    assert_eq!(report["seed"], 7);
    assert_eq!(number("exchanges"), 1037 + 500);
    assert_eq!(number("bytes"), number("payload_bytes"));
    assert!(number("bcopy_writes") > 500 && number("bzcopy_writes") > 2000, "{report}");
}

#[test]
fn stream_shows_tcp_and_sdp_side_by_side() {
    let report = report("stream -n 500");
    assert_eq!(report["sdp"]["receiver"]["bytes"], 500 * 128_000);
    assert_eq!(report["sdp"]["kernel_tcp_bytes"], 0);
    assert_eq!(report["tcp"]["receiver"]["bytes"], 500 * 128_000);
}

#[test]
fn a_million_exchanges_over_sdp_have_no_byte_wrong() {
    let fabric = Fabric::polling();
    fabric.ok("up");
    let report = crate::json(&fabric, "bench integrity --transport sdp -n 1000000 --json");
    assert_eq!(report["sdp"]["exchanges"], 1_001_037);
    assert_eq!(report["sdp"]["kernel_tcp_bytes"], 0);
    for mode in ["bcopy_segments", "bzcopy_segments"] {
        assert!(crate::counter(&fabric, mode) > 1_000_000, "{mode}");
    }
}

#[test]
fn a_run_that_the_kernel_carried_is_never_shown_as_sdp() {
    for (option, shows_tcp) in [("", true), ("--transport both", true), ("--transport sdp", false)]
    {
        let output = without_libsdp(&format!("stream -n 10 {option}"));
        assert_eq!(output.status.code(), Some(1));
        assert!(output.stderr.contains("the SDP run failed: it was not on SDP"), "{output:?}");
        assert!(!output.stdout.contains("SDP"), "{output:?}");
        assert_eq!(output.stdout.contains("Mbit/s"), shows_tcp, "{output:?}");
    }
}

#[test]
fn mistakes_are_explained() {
    for (line, complaint) in [
        ("stream -s 8,16", "stream takes one size"),
        ("stream --seed 2", "--seed applies only to integrity"),
        ("integrity -s 8", "--size does not apply to integrity"),
        ("integrity 127.0.0.1", "take neither HOST nor --listen"),
        ("lat --transport tcp", "--transport applies only to stream and integrity"),
    ] {
        let output = without_libsdp(line);
        assert!(output.status.code() == Some(1) && output.stderr.contains(complaint), "{output:?}");
    }
}
