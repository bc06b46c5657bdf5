//! The findings of a whole run: which are shown, and when. Also `fault-never-fired`.

use std::collections::{BTreeSet, HashSet};
use std::hash::BuildHasher;

use crate::{Finding, Rule, Severity};

/// Merges, suppresses and counts the findings of all of a run's processes.
#[derive(Default)]
pub struct Tally {
    suppressed: Vec<Rule>,
    unfired: BTreeSet<String>,
    /// Hashes of identities.
    seen: HashSet<u64>,
    /// Those that are shown at the end, in the order of their first coming.
    sums: Vec<Finding>,
    /// By severity.
    shown: [u64; 3],
    hidden: u64,
}

impl Tally {
    /// A tally for a run that hides the `suppressed` rules, and expects `faults` to fire.
    pub fn new(suppressed: Vec<Rule>, faults: impl IntoIterator<Item = String>) -> Self {
        Self { suppressed, unfired: faults.into_iter().collect(), ..Self::default() }
    }

    /// Notes that an injected fault has fired.
    pub fn fired(&mut self, fault: &str) {
        self.unfired.remove(fault);
    }

    /// Takes a finding, and gives it back if it is to be shown now.
    pub fn add(&mut self, finding: Finding) -> Option<Finding> {
        if !finding.adds_up() {
            return self.admit(&finding).then_some(finding);
        }
        match self.sums.iter_mut().find(|sum| sum.identity() == finding.identity()) {
            Some(sum) => {
                sum.count += finding.count;
                sum.lost += finding.lost;
            }
            None => self.sums.push(finding),
        }
        None
    }

    /// Gives what is to be shown at the end of the run, the gravest first.
    pub fn conclude(&mut self) -> Vec<Finding> {
        let mut last = std::mem::take(&mut self.sums);
        for fault in std::mem::take(&mut self.unfired) {
            let message = format!("the fault {fault} never fired");
            let finding = Finding::new(Rule::FaultNeverFired, message);
            last.push(finding.with_variant(&fault).about(fault));
        }
        last.sort_by_key(|finding| finding.severity);
        last.retain(|finding| self.admit(finding));
        last
    }

    /// Counts a finding, unless it is a repeat. True if it is to be shown.
    fn admit(&mut self, finding: &Finding) -> bool {
        let identity = self.seen.hasher().hash_one(finding.identity());
        if !self.seen.insert(identity) {
            return false;
        }
        if self.suppressed.contains(&finding.rule) {
            self.hidden += 1;
            return false;
        }
        self.shown[finding.severity as usize] += 1;
        true
    }

    /// How many errors have been shown.
    pub fn errors(&self) -> u64 {
        self.shown[Severity::Error as usize]
    }

    /// The counts in words, such as "1 error, 2 notes". `None` if there was no finding.
    pub fn summary(&self) -> Option<String> {
        let mut parts = Vec::new();
        for severity in [Severity::Error, Severity::Warning, Severity::Note] {
            match self.shown[severity as usize] {
                0 => {}
                1 => parts.push(format!("1 {severity}")),
                count => parts.push(format!("{count} {severity}s")),
            }
        }
        if self.hidden > 0 {
            parts.push(format!("{} suppressed", self.hidden));
        }
        if parts.is_empty() { None } else { Some(parts.join(", ")) }
    }
}
