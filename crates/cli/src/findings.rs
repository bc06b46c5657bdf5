//! Collects a run's findings from its journal, and shows each once.

mod inbox;
mod listener;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::Serialize;
use softib_checker::{Finding, Frame, Journal, Journals, Record, Rule, Severity, Site};
use softib_control::{Call, Connection, variables};

use crate::options::Choices;
use crate::output::{self, escape};
use crate::symbols::{Symbol, Symbols};
use inbox::Inbox;

/// Nothing waits for a finding but a person, and inotify's instances are scarce.
const PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// A line of the report. Users rely on the field names.
#[derive(Serialize)]
struct Line<'a> {
    rule: &'a str,
    severity: Severity,
    message: String,
    pid: i32,
    program: &'a str,
    objects: &'a [String],
    stacks: Vec<Stack<'a>>,
    fix: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    count: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lost_ns: Option<u128>,
}

#[derive(Serialize)]
struct Stack<'a> {
    what: &'a str,
    frames: Vec<Symbol>,
}

/// The checker's findings of one run.
pub struct Findings {
    inbox: Inbox,
    report: Option<(PathBuf, File)>,
    report_error: Option<io::Error>,
    checks: bool,
    suppressed: Vec<Rule>,
    unfired: BTreeSet<String>,
    stacks: HashMap<Site, Vec<Frame>>,
    symbols: Symbols,
    seen: HashSet<u64, RandomState>,
    /// Those that are shown at the end, in the order of their first coming.
    sums: Vec<Finding>,
    /// By severity.
    shown: [u64; 3],
    hidden: u64,
}

impl Findings {
    /// Has the program and its children write to a journal of this run's.
    pub fn collect(
        command: &mut Command,
        daemon: &mut Connection,
        choices: &Choices,
    ) -> Result<Self> {
        let inbox = Inbox::open(daemon)?;
        let mut journals = Journals::parse(&std::env::var(variables::JOURNALS).unwrap_or_default());
        journals.list.push(Journal {
            path: inbox.path().into(),
            checks: choices.checking.is_on,
            mailbox: inbox.mailbox,
        });
        command.env(variables::JOURNALS, journals.to_string());
        let create = |path: PathBuf| {
            File::create(&path)
                .with_context(|| format!("cannot write the report {path:?}"))
                .map(|file| (path, file))
        };
        Ok(Self {
            inbox,
            report: choices.checking.report.clone().map(create).transpose()?,
            report_error: None,
            checks: choices.checking.is_on,
            suppressed: choices.checking.suppressed.clone(),
            unfired: choices.own_faults().iter().map(ToString::to_string).collect(),
            stacks: HashMap::new(),
            symbols: Symbols::default(),
            seen: HashSet::new(),
            sums: Vec::new(),
            shown: [0; 3],
            hidden: 0,
        })
    }

    /// Shows findings as they come, until `other` is readable.
    pub fn follow_until_readable(&mut self, other: impl AsFd) -> io::Result<()> {
        while rustix::io::retry_on_intr(|| {
            rustix::event::poll(&mut [PollFd::new(&other, PollFlags::IN)], Some(&PERIOD))
        })? == 0
        {
            self.read()?;
        }
        Ok(())
    }

    fn read(&mut self) -> io::Result<()> {
        for record in self.inbox.take_records()? {
            match record {
                Record::Stack(site, frames) => drop(self.stacks.insert(site, frames)),
                Record::Fired(fault) => drop(self.unfired.remove(&fault)),
                Record::Finding(_) if !self.checks => {}
                Record::Finding(finding) if finding.adds_up() => {
                    match self.sums.iter_mut().find(|sum| sum.identity() == finding.identity()) {
                        Some(sum) => {
                            (sum.count, sum.lost) =
                                (sum.count + finding.count, sum.lost + finding.lost)
                        }
                        None => self.sums.push(finding),
                    }
                }
                Record::Finding(finding) => self.show(&finding),
            }
        }
        Ok(())
    }

    fn frames(&mut self, site: Site) -> Vec<Symbol> {
        let frames = self.stacks.get(&site).into_iter().flatten();
        let mut symbols: Vec<_> = frames.flat_map(|frame| self.symbols.resolve(frame)).collect();
        symbols
            .truncate(symbols.iter().position(Symbol::is_main).map_or(usize::MAX, |main| main + 1));
        symbols
    }

    fn show(&mut self, finding: &Finding) {
        let Finding { rule, severity, count, lost, .. } = *finding;
        if !self.seen.insert(self.seen.hasher().hash_one(finding.identity())) {
            return;
        }
        if self.suppressed.contains(&rule) {
            return self.hidden += 1;
        }
        self.shown[severity as usize] += 1;
        let lost = (rule == Rule::ReceiverNotReady).then_some(lost);
        let sum = match (count, lost.filter(|lost| *lost >= Duration::from_micros(10))) {
            (1, None) => String::new(),
            (_, None) => format!(" ({count} times)"),
            (1, Some(lost)) => format!(" ({lost:.1?} lost)"),
            (_, Some(lost)) => format!(" ({count} times, {lost:.1?} lost)"),
        };
        let line = Line {
            rule: rule.id(),
            severity,
            message: format!("{}{sum}", finding.message),
            pid: finding.pid,
            program: &finding.program,
            objects: &finding.objects,
            stacks: finding
                .stacks
                .iter()
                .map(|(what, site)| Stack { what, frames: self.frames(*site) })
                .collect(),
            fix: finding.fix.as_deref().unwrap_or(rule.fix()),
            count: finding.adds_up().then_some(count),
            lost_ns: lost.map(|lost| lost.as_nanos()),
        };
        output::warn(describe(&line));
        if let Some((_, file)) = &mut self.report {
            let written = serde_json::to_string(&line)
                .map_err(io::Error::from)
                .and_then(|json| file.write_all((json + "\n").as_bytes()));
            self.report_error = self.report_error.take().or(written.err());
        }
    }

    /// Gives the number of errors.
    pub fn conclude(mut self, daemon: &mut Connection) -> Result<u64> {
        // A daemon that is gone has written what it knew.
        let _ = daemon.call(&Call::Conclude(self.inbox.path().into()));
        self.read().context("cannot read the findings")?;
        let mut last = std::mem::take(&mut self.sums);
        last.extend(std::mem::take(&mut self.unfired).into_iter().map(|fault| {
            Finding {
                variant: fault.clone(),
                ..Finding::new(Rule::FaultNeverFired, format!("the fault {fault} never fired"))
                    .about(fault)
            }
        }));
        last.sort_by_key(|finding| finding.severity);
        for finding in last.iter() {
            self.show(finding);
        }
        let counts = self
            .shown
            .into_iter()
            .zip(["error", "warning", "note"])
            .filter(|(count, _)| *count > 0);
        let mut parts: Vec<_> = counts
            .map(|(count, kind)| format!("{count} {kind}{}", if count == 1 { "" } else { "s" }))
            .collect();
        parts.extend((self.hidden > 0).then(|| format!("{} suppressed", self.hidden)));
        if self.checks && !parts.is_empty() {
            output::warn(format_args!("findings: {}", parts.join(", ")));
        }
        if let Some((error, (path, _))) = self.report_error.zip(self.report) {
            return Err(error).with_context(|| format!("cannot write the report {path:?}"));
        }
        let errors = self.shown[Severity::Error as usize];
        if self.checks && errors == 0 {
            self.inbox.check_complete()?;
        }
        Ok(errors)
    }
}

fn describe(line: &Line) -> String {
    let mut lines = vec![format!("{}: {}: {}", line.severity, line.rule, line.message)];
    lines.extend((line.pid != 0).then(|| format!("  in pid {}, {}", line.pid, line.program)));
    for Stack { what, frames } in line.stacks.iter().filter(|stack| !stack.frames.is_empty()) {
        lines.push(format!("  {what}:"));
        lines.extend(
            frames.iter().enumerate().map(|(depth, frame)| format!("    #{depth} {frame}")),
        );
    }
    lines.push(format!("  fix: {}", line.fix));
    lines.iter().map(|line| escape(line)).collect::<Vec<_>>().join("\n")
}
