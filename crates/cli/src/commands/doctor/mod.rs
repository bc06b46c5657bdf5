//! `softib doctor`.

mod checks;
pub mod probe;

use std::ffi::OsString;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::options::FabricOption;
use crate::{output, signals};

#[derive(clap::Args)]
pub struct Args {
    /// Also check that this program will load softib's libraries
    #[arg(value_hint = clap::ValueHint::CommandName)]
    program: Option<OsString>,

    #[command(flatten)]
    fabric: FabricOption,

    /// Print the findings as one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    works: bool,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
struct Finding {
    result: Verdict,
    detail: String,
    advice: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// softib works, but more slowly or with less room.
    Warning,
    /// softib, or the program, cannot work.
    Failure,
}

impl Finding {
    fn ok(detail: impl Into<String>) -> Self {
        Self { result: Verdict::Ok, detail: detail.into(), advice: None }
    }

    fn warning(detail: impl Into<String>, advice: &'static str) -> Self {
        Self { result: Verdict::Warning, detail: detail.into(), advice: Some(advice) }
    }

    fn failure(error: impl Into<anyhow::Error>, advice: &'static str) -> Self {
        let detail = format!("{:#}", error.into());
        Self { result: Verdict::Failure, detail, advice: Some(advice) }
    }
}

pub fn main(args: Args) -> Result<()> {
    signals::keep_child_statuses();
    let mut checks = checks::all(&args.fabric.resolve()?);
    let passes = |check: &Check| check.finding.result != Verdict::Failure;
    let softib_works = checks.iter().all(passes);
    checks.extend(args.program.as_deref().map(checks::program));
    let works = checks.iter().all(passes);
    if args.json {
        output::print_json(&Report { works, checks })?;
    } else {
        output::print(output::align(&checks.iter().map(rows).collect::<String>()))?;
    }
    ensure!(softib_works, "softib cannot work here until the failures are mended");
    ensure!(works, "softib works here, but this program cannot use it");
    Ok(())
}

fn rows(Check { name, finding }: &Check) -> String {
    let verdict = match finding.result {
        Verdict::Ok => "ok",
        Verdict::Warning => "warning",
        Verdict::Failure => "FAILURE",
    };
    let lines: Vec<_> = finding.detail.lines().chain(finding.advice).map(output::escape).collect();
    format!("{verdict}\t{}\t{}\n", name.replace('_', " "), lines.join("\n\t\t"))
}
