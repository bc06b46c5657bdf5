//! A run under `--check` never passes because its findings were lost.

use crate::assert_fails;
use crate::support::Fabric;

const ERROR_FOUND: i32 = 66;
const ERRORS: [(&str, &str); 2] =
    [("frees_a_posted_buffer", "freed-while-posted"), ("overruns_a_cq", "cq-overrun")];

fn with_cases() -> Fabric {
    let fabric = Fabric::new();
    fabric.compile("tests/command/guest.c");
    // In a network namespace of its own, this leaves a program no socket of the run's.
    fabric.script(
        r#"echo 'mount -t tmpfs none /dev/shm; softib run --fabric private "$@"' >cut_off"#,
    );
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
        assert_fails(elsewhere, ERROR_FOUND, rule);
    }
    removing("./guest prefetches").success();
}

#[test]
fn findings_arrive_although_no_descriptor_is_left() {
    let fabric = with_cases();
    let run = fabric.start("run --check ./guest frees_it_with_no_descriptor_left");
    assert_fails(run, ERROR_FOUND, "freed-while-posted");
    let elsewhere = "softib run --fabric private ./guest frees_it_with_no_descriptor_left";
    let run = fabric.shell(&format!("softib run --check {elsewhere}"));
    assert_fails(run, ERROR_FOUND, "findings: 1 error");
}

#[test]
fn an_error_that_cannot_arrive_fails_the_run() {
    let fabric = with_cases();
    for (case, _) in ERRORS {
        let line = format!("softib run --check unshare -n sh -e ./cut_off ./guest {case}");
        assert_fails(fabric.shell(&with_full_tmpdir(&line)), 1, "an error was found, but");
    }
}

#[test]
fn a_process_that_can_tell_nobody_of_its_error_ends() {
    let fabric = with_cases();
    let run = |case: &str| {
        fabric.shell(&format!(
            "softib run --check sh -c 'rm softib-journal-*; unshare -rmn sh -e ./cut_off ./guest {case}'"
        ))
    };
    assert_fails(run("frees_a_posted_buffer"), ERROR_FOUND, "this process ends");
    run("prefetches").success();
}

#[test]
fn a_process_that_outlives_its_run_goes_on_after_an_error() {
    with_cases().script(
        "journals=$(softib run --check printenv SOFTIB_JOURNALS)
         SOFTIB_JOURNALS=$journals softib run ./guest frees_a_posted_buffer",
    );
}

#[test]
fn findings_arrive_from_other_namespaces() {
    let fabric = with_cases();
    for (case, rule) in ERRORS {
        for (namespaces, setup) in [("-rn", ":"), ("-rm", "mount -t tmpfs none /dev/shm")] {
            let run = fabric.shell(&format!(
                "softib run --check unshare {namespaces} sh -ec \
                 'rm softib-journal-*; {setup}; softib run --fabric private ./guest {case}'"
            ));
            let output = assert_fails(run, ERROR_FOUND, rule);
            assert!(output.stderr.contains("guest.c:"), "no stack in {output:?}");
        }
    }
}

#[test]
fn findings_arrive_after_a_change_of_user() {
    use std::os::unix::process::CommandExt;
    if !rustix::process::geteuid().is_root() {
        return eprintln!("skipped: only root can change its user");
    }
    let fabric = with_cases();
    fabric.script("chmod 755 .");
    for (case, rule) in ERRORS {
        let mut command = fabric.command(fabric.binary());
        command.uid(0).gid(0).args(["run", "--fabric", "private", "--check"]);
        command.args(["setpriv", "--reuid=65534", "./guest", case]);
        let output = assert_fails(fabric.spawn(&mut command), ERROR_FOUND, rule);
        assert!(output.stderr.contains("guest.c:"), "no stack in {output:?}");
    }
}

#[test]
fn a_record_without_the_runs_key_is_ignored() {
    with_cases().script(
        r#"softib run --check sh -c 'rm softib-journal-*
           SOFTIB_JOURNALS=check.1.${SOFTIB_JOURNALS#check.*.} \
           softib run --fabric private ./guest frees_a_posted_buffer'"#,
    );
}

#[test]
fn a_limit_on_the_size_of_files_ends_no_program() {
    let fabric = with_cases();
    for (case, rule) in ERRORS {
        let run = fabric.start(&format!("run --check prlimit --fsize=0 ./guest {case}"));
        assert_fails(run, ERROR_FOUND, rule);
    }
    fabric.ok("run --check prlimit --fsize=0 ./guest prefetches");
    // Standard error is a file, and softib has something to explain.
    fabric.ok("run prlimit --fsize=0 ./guest overruns_a_cq");
}

#[test]
fn a_report_that_cannot_be_written_fails_the_run() {
    let fabric = with_cases();
    for report in ["/dev/full", "absent/report"] {
        let run = fabric.start(&format!("run --report {report} ./guest frees_a_posted_buffer"));
        assert_fails(run, 1, "cannot write the report");
    }
}
