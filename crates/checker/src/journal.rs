//! The file through which a run's processes and daemons tell its `softib` command what they found.
//!
//! Appending never blocks, needs no descriptor to be kept, and outlasts a writer that is killed.
//! A record that the file does not take goes to the run's daemon. If that fails too, and the record
//! is an error, the file is marked, so that the run cannot pass.

use std::collections::HashSet;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::{Finding, Record, Severity};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Journal {
    pub path: PathBuf,
    /// False for a run that only wants to know which faults fired.
    pub checks: bool,
}

impl Journal {
    /// Set in the file's mode once an error was lost. That takes neither space nor a descriptor.
    pub const LOSS_MARK: Mode = Mode::XUSR;

    /// An empty file that takes the mark too, for a program may delete all that is in TMPDIR.
    pub fn twin_of(journal: &Path) -> PathBuf {
        Path::new("/dev/shm").join(journal.file_name().unwrap_or_default()).with_extension("twin")
    }

    fn write(&self, bytes: &[u8]) -> bool {
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        rustix::fs::open(&self.path, flags, Mode::empty())
            .and_then(|file| rustix::io::write(file, bytes))
            == Ok(bytes.len())
    }

    fn mark_loss(&self) {
        for file in [&self.path, &Self::twin_of(&self.path)] {
            let _ = rustix::fs::chmod(file, Mode::RUSR | Mode::WUSR | Self::LOSS_MARK);
        }
    }
}

/// The way for records that a journal's file did not take.
pub trait Detour: Send + Sync {
    /// False if the bytes will not reach the journal's reader.
    fn deliver(&self, journal: &Path, bytes: &[u8]) -> bool;
}

impl fmt::Debug for dyn Detour {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Detour")
    }
}

/// Those of all the runs that a process is part of.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Journals {
    pub list: Vec<Journal>,
    #[serde(skip)]
    reported: HashSet<u64, BuildHasherDefault<DefaultHasher>>,
    #[serde(skip)]
    detour: Option<Arc<dyn Detour>>,
}

impl Journals {
    /// Reads what `Display` writes.
    pub fn parse(text: &str) -> Self {
        let journal = |entry: &str| {
            let (kind, path) = entry.split_once('=')?;
            Some(Journal { path: path.into(), checks: kind == "check" })
        };
        Self { list: text.split(':').filter_map(journal).collect(), ..Self::default() }
    }

    #[must_use]
    pub fn with_detour(self, detour: Arc<dyn Detour>) -> Self {
        Self { detour: Some(detour), ..self }
    }

    pub fn checks(&self) -> bool {
        self.list.iter().any(|journal| journal.checks)
    }

    /// Drops a repeat. False if the finding is new and could not be written.
    pub fn report(&mut self, finding: &Finding) -> bool {
        let identity = self.reported.hasher().hash_one(finding.identity());
        (!finding.adds_up() && !self.reported.insert(identity))
            || self.append(&Record::Finding(finding.clone()))
    }

    pub fn append(&self, record: &Record) -> bool {
        // A zero ends each record and occurs in none, so one that is cut short harms no other.
        let mut bytes = vec![0];
        bytes.extend(postcard::to_allocvec_cobs(record).unwrap_or_default());
        let is_error =
            matches!(record, Record::Finding(finding) if finding.severity == Severity::Error);
        let mut all_have_it = true;
        for journal in &self.list {
            let by_detour = |detour: &Arc<dyn Detour>| detour.deliver(&journal.path, &bytes);
            if !journal.write(&bytes) && !self.detour.as_ref().is_some_and(by_detour) {
                all_have_it = false;
                if is_error {
                    journal.mark_loss();
                }
            }
        }
        all_have_it
    }

    /// Takes the whole records off the front of what has been read from a journal.
    pub fn take_records(bytes: &mut Vec<u8>) -> Vec<Record> {
        let whole = bytes.iter().rposition(|byte| *byte == 0).map_or(0, |last| last + 1);
        let pieces = bytes[..whole].split_inclusive_mut(|byte| *byte == 0);
        let records = pieces.filter_map(|piece| postcard::from_bytes_cobs(piece).ok()).collect();
        bytes.drain(..whole);
        records
    }
}

impl fmt::Display for Journals {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entry = |journal: &Journal| {
            let kind = if journal.checks { "check" } else { "faults" };
            format!("{kind}={}", journal.path.display())
        };
        formatter.write_str(&self.list.iter().map(entry).collect::<Vec<_>>().join(":"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_that_was_cut_short_harms_no_other() {
        let record = |text: &str| postcard::to_allocvec_cobs(&Record::Fired(text.into())).unwrap();
        let (torn, whole, growing) = (record("torn"), record("whole"), record("growing"));
        let mut bytes = [&torn[..3], &[0], &whole, &growing[..4]].concat();
        let records = Journals::take_records(&mut bytes);
        assert!(matches!(&records[..], [Record::Fired(text)] if text == "whole"), "{records:?}");
        bytes.extend(&growing[4..]);
        let records = Journals::take_records(&mut bytes);
        assert!(matches!(&records[..], [Record::Fired(text)] if text == "growing"), "{records:?}");
    }
}
