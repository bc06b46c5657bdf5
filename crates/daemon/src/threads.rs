//! Whether a member's thread could be inside a system call.

use std::ffi::CStr;
use std::os::fd::OwnedFd;

use rustix::fs::{Dir, Mode, OFlags};

/// A member's threads, as the scheduler sees them.
pub trait Threads {
    /// Whether a thread could be copying. `thread` is its id as the member sees it.
    fn is_running(&self, thread: u32) -> bool;
}

/// The `/proc/self/task` that a member opened. It serves whatever pid namespaces lie between.
pub struct TaskDirectory(pub OwnedFd);

impl Threads for TaskDirectory {
    fn is_running(&self, thread: u32) -> bool {
        let id = thread.to_string();
        if let Some(runs) = self.runs(&id, &id) {
            return runs;
        }
        // Its /proc is that of an outer namespace, where the thread has another name.
        let Ok(entries) = Dir::read_from(&self.0) else { return false };
        let name = |name: &CStr| name.to_string_lossy().into_owned();
        entries.flatten().find_map(|entry| self.runs(&name(entry.file_name()), &id)) == Some(true)
    }
}

impl TaskDirectory {
    /// `None` unless the entry `name` is the thread that knows itself as `id`.
    fn runs(&self, name: &str, id: &str) -> Option<bool> {
        let status = self.read(name, "status")?;
        let field = |key| status.lines().find_map(|line| line.strip_prefix(key));
        if field("NSpid:").unwrap_or(name).split_whitespace().next_back() != Some(id) {
            return None;
        }
        // A copy is in the state "running" or "disk sleep". So is a thread that cgroup v1 froze.
        Some(match field("State:")?.trim_start().chars().next() {
            Some('R') => true,
            Some('D') => !self.read(name, "wchan").is_some_and(|at| at.contains("refrigerator")),
            _ => false,
        })
    }

    fn read(&self, name: &str, file: &str) -> Option<String> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&self.0, format!("{name}/{file}"), flags, Mode::empty());
        let mut bytes = Vec::new();
        std::io::Read::read_to_end(&mut std::fs::File::from(file.ok()?), &mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}
