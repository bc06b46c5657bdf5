//! The programs in examples/: the checker flags each faulty one, and none of the corrected ones.

#[path = "../support/mod.rs"]
mod support;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::Value;
use support::Fabric;

const DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples");
const ERROR_FOUND: i32 = 66;

/// Defines a test for each example, which is named as its file is but with underscores.
macro_rules! examples {
    ($($name:ident: $rule:literal, $severity:literal;)*) => {
        const TESTED: &[&str] = &[$(stringify!($name)),*];
        $(
            #[test]
            fn $name() {
                let file = file_of(stringify!($name));
                faulty_is_flagged(&file, $rule, $severity);
                corrected_is_clean(&file);
            }
        )*
    };
}

examples! {
    freed_while_posted: "freed-while-posted", "error";
    modified_while_posted: "modified-while-posted", "error";
    unmapped_while_registered: "unmapped-while-registered", "error";
    deregistered_while_posted: "deregistered-while-posted", "error";
    cq_overrun: "cq-overrun", "error";
    peer_not_ready: "peer-not-ready", "error";
    send_queue_full: "send-queue-full", "error";
    unacked_events: "unacked-events", "error";
    surplus_acks: "surplus-acks", "error";
    use_after_destroy: "use-after-destroy", "error";
    peer_not_ready_retried: "peer-not-ready", "warning";
    receiver_not_ready: "receiver-not-ready", "warning";
    mismatched_connection: "mismatched-connection", "warning";
    abandoned_send: "abandoned-send", "warning";
    failed_request: "failed-request", "warning";
    failed_call: "failed-call", "note";
    oversized_value: "oversized-value", "note";
    leaked_resource: "leaked-resource", "note";
    mad_freed_on_timeout: "freed-while-posted", "error";
    srq_pingpong_255: "cq-overrun", "error";
}

fn file_of(test: &str) -> String {
    format!("{}.c", test.replace('_', "-"))
}

/// An example that has run under the checker. Its fabric prints its output if the test fails.
struct Run {
    status: Option<i32>,
    stdout: String,
    findings: Vec<Value>,
    _fabric: Fabric,
}

impl Run {
    fn of(file: &str, flags: &[&str]) -> Self {
        // The faulty programs race with a request that the checker holds for only a moment.
        let fabric = Fabric::polling();
        let arguments = [flags, &["-libverbs"]].concat();
        let program = fabric.compile_with(&format!("{DIRECTORY}/{file}"), &arguments);
        let line = format!("run --check --report report.jsonl -- {program}");
        let output = fabric.start(&line).finish();
        let report = fs::read_to_string(fabric.home().join("report.jsonl")).expect("no report");
        let findings = report.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
        Self { status: output.status.code(), stdout: output.stdout, findings, _fabric: fabric }
    }
}

fn faulty_is_flagged(file: &str, rule: &str, severity: &str) {
    let run = Run::of(file, &[]);
    let findings = &run.findings;
    let finding = findings.iter().find(|f| f["rule"] == rule && f["severity"] == severity);
    let finding = finding.unwrap_or_else(|| panic!("no {severity} {rule} in {findings:#?}"));
    assert_eq!(run.status, Some(if severity == "error" { ERROR_FOUND } else { 0 }));

    assert!(is_text(&finding["message"]) && is_text(&finding["fix"]), "{finding:#}");
    assert!(list(&finding["objects"]).iter().all(is_text), "{finding:#}");
    let stacks = list(&finding["stacks"]);
    assert!(stacks.iter().all(|stack| is_text(&stack["what"])), "{finding:#}");
    let mut frames = stacks.iter().flat_map(|stack| list(&stack["frames"]));
    assert!(frames.any(|frame| is_in(frame, file)), "no frame in {file}: {finding:#}");

    let other = findings.iter().find(|f| f["severity"] == "error" && f["rule"] != rule);
    assert!(other.is_none(), "one mistake gave errors of two rules: {findings:#?}");
}

fn corrected_is_clean(file: &str) {
    let run = Run::of(file, &["-DFIXED"]);
    assert!(run.findings.is_empty(), "{:#?}", run.findings);
    assert_eq!(run.status, Some(0));
    assert!(!run.stdout.contains("completion:"), "a request failed: {}", run.stdout);
}

fn is_text(value: &Value) -> bool {
    value.as_str().is_some_and(|text| !text.is_empty())
}

#[track_caller]
fn list(value: &Value) -> &[Value] {
    value.as_array().expect("not a list")
}

fn is_in(frame: &Value, file: &str) -> bool {
    frame["file"].as_str().is_some_and(|path| Path::new(path).ends_with(file))
        && frame["line"].as_u64().is_some_and(|line| line > 0)
        && is_text(&frame["function"])
        && is_text(&frame["module"])
}

#[test]
fn every_example_is_tested_and_listed() {
    let names = fs::read_dir(DIRECTORY).unwrap().map(|entry| entry.unwrap().file_name());
    let files: BTreeSet<_> =
        names.map(|name| name.into_string().unwrap()).filter(|name| name.ends_with(".c")).collect();
    let tested: BTreeSet<_> = TESTED.iter().copied().map(file_of).collect();
    assert_eq!(files, tested);

    let readme = fs::read_to_string(format!("{DIRECTORY}/README.md")).unwrap();
    for file in files {
        assert!(readme.contains(&format!("]({file})")), "README.md lacks {file}");
    }
}
