//! Waking those who sleep on a completion channel when the daemon ends, and removing its files.
//!
//! Other FIFOs end with their only writer. A completion channel's does not, because senders keep it
//! open, and they may be asleep too. So a child process waits for the daemon's death.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{Dir, FileType, Mode, OFlags};
use rustix::pipe::PipeFlags;
use rustix::process::{Pid, Signal, WaitOptions};
use softib_control::LAST_TOKEN;

use super::home::{Home, remove_private_remains};

/// The child process, `softib-watch`.
pub struct Watchdog {
    pid: Pid,
    _lifeline: OwnedFd,
}

impl Watchdog {
    /// The process must have one thread. The child shares the lock on `home`, so the next daemon
    /// cannot remove the channels before it has finished.
    pub fn start(home: &Home, listener: &OwnedFd) -> io::Result<Self> {
        let (watched, lifeline) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        // SAFETY: there is one thread, so the child may do anything.
        match unsafe { libc::fork() } {
            ..0 => Err(io::Error::last_os_error()),
            child => match Pid::from_raw(child) {
                Some(pid) => Ok(Self { pid, _lifeline: lifeline }),
                None => {
                    drop(lifeline);
                    wait_for_death(&watched, home, listener.as_fd())
                }
            },
        }
    }

    /// For a daemon that ends by itself, and so can do the work.
    pub fn dismiss(self, home: &OwnedFd) {
        let _ = rustix::process::kill_process(self.pid, Signal::KILL);
        let _ = rustix::process::waitpid(Some(self.pid), WaitOptions::empty());
        end_channels(home.as_fd());
    }
}

fn wait_for_death(watched: &OwnedFd, home: &Home, listener: BorrowedFd<'_>) -> ! {
    for number in [listener.as_raw_fd(), libc::STDERR_FILENO] {
        // SAFETY: this function never returns to their owners.
        unsafe { libc::close(number) };
    }
    let _ = rustix::thread::set_name(c"softib-watch");
    // A container that ends kills this process along with the daemon.
    remove_private_remains(home);
    let _ = rustix::io::retry_on_intr(|| rustix::io::read(watched, &mut [0; 1]));
    end_channels(home.directory.as_fd());
    home.remove();
    std::process::exit(0)
}

fn end_channels(home: BorrowedFd<'_>) {
    // One for each thread that may be waiting, and for its next calls.
    let tokens = [LAST_TOKEN.to_ne_bytes(); libc::PIPE_BUF / size_of::<u64>()];
    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW;
    for entry in Dir::read_from(home).into_iter().flatten().map_while(Result::ok) {
        if matches!(entry.file_type(), FileType::Fifo | FileType::Unknown)
            && let Ok(fifo) = rustix::fs::openat(home, entry.file_name(), flags, Mode::empty())
        {
            let _ = rustix::io::write(fifo, tokens.as_flattened());
        }
    }
}
