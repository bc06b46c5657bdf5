//! The files that take a run's findings when its journal does not.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use softib_checker::Detour;

/// By the path of the journal.
#[derive(Default)]
pub struct Spares(Mutex<FxHashMap<PathBuf, File>>);

impl Spares {
    pub fn files(&self) -> MutexGuard<'_, FxHashMap<PathBuf, File>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Detour for Spares {
    fn deliver(&self, journal: &Path, bytes: &[u8]) -> bool {
        self.files().get_mut(journal).is_some_and(|file| file.write_all(bytes).is_ok())
    }
}
