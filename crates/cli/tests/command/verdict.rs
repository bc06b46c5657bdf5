//! A run under `--check` never passes because its findings were lost.

use crate::assert_fails;
use crate::support::Fabric;

const ERROR_FOUND: i32 = 66;
const ERRORS: [(&str, &str); 2] =
    [("frees_a_posted_buffer", "freed-while-posted"), ("overruns_a_cq", "cq-overrun")];

fn with_cases() -> Fabric {
    let fabric = Fabric::new();
    fabric.compile("tests/command/guest.c");
    fabric
}

fn with_full_tmpdir(line: &str) -> String {
    format!(
        "mkdir -p full; unshare -rm sh -ec 'mount -t tmpfs -o size=4k none full
         head -c 4096 /dev/zero >full/all; softib up; TMPDIR=$PWD/full {line}'"
    )
}

#[test]
fn findings_arrive_although_the_journal_is_full() {
    let fabric = with_cases();
    for (case, rule) in ERRORS {
        let run = fabric.shell(&with_full_tmpdir(&format!("softib run --check ./guest {case}")));
        let output = assert_fails(run, ERROR_FOUND, rule);
        assert!(output.stderr.contains("guest.c:"), "no stack in {output:?}");
    }
    fabric.script(&with_full_tmpdir("softib run --check ./guest reuses_queues"));
}

#[test]
fn findings_arrive_although_the_journal_is_removed() {
    let fabric = with_cases();
    let removing = |program: &str| {
        fabric.shell(&format!("softib run --check sh -c 'rm softib-journal-*; {program}'"))
    };
    for (case, rule) in ERRORS {
        assert_fails(removing(&format!("./guest {case}")), ERROR_FOUND, rule);
        let elsewhere = removing(&format!("softib run --fabric private ./guest {case}"));
        assert_fails(elsewhere, 1, "an error was found, but");
    }
    removing("./guest prefetches").success();
}

#[test]
fn findings_arrive_although_no_descriptor_is_left() {
    let fabric = with_cases();
    let run = fabric.start("run --check ./guest frees_it_with_no_descriptor_left");
    assert_fails(run, ERROR_FOUND, "freed-while-posted");
}

#[test]
fn an_error_that_cannot_arrive_fails_the_run() {
    let fabric = with_cases();
    for (case, _) in ERRORS {
        let line = format!("softib run --check softib run --fabric private ./guest {case}");
        assert_fails(fabric.shell(&with_full_tmpdir(&line)), 1, "an error was found, but");
    }
}

#[test]
fn a_report_that_cannot_be_written_fails_the_run() {
    let fabric = with_cases();
    for report in ["/dev/full", "absent/report"] {
        let run = fabric.start(&format!("run --report {report} ./guest frees_a_posted_buffer"));
        assert_fails(run, 1, "cannot write the report");
    }
}
