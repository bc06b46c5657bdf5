//! Makes signals reach a program, and end this process, as if softib were not in between.

use std::ffi::c_int;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Child, Command, ExitStatus};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, mem, ptr};

use nix::sys::signal::Signal::{
    SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2,
};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use rustix::process::{
    DumpableBehavior, getpid, getppid, set_dumpable_behavior, set_parent_process_death_signal,
};

use crate::findings::Findings;

const FORWARDED: [Signal; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust's runtime ignores SIGPIPE before `main`, so only a constructor sees what was inherited.
#[used]
// SAFETY: the section holds functions of this type, and this one needs nothing initialised.
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it.
        let inherited = unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(libc::SIGPIPE, ptr::null(), &mut action);
            action.sa_sigaction
        };
        SIGPIPE_WAS_IGNORED.store(inherited == libc::SIG_IGN, Relaxed);
    }
    note
};

/// Gives the program the SIGPIPE that softib inherited; `Command` would reset it.
pub fn pass_on_sigpipe(command: &mut Command) {
    let restore = || {
        set_ignored(libc::SIGPIPE, SIGPIPE_WAS_IGNORED.load(Relaxed));
        Ok(())
    };
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(restore) };
}

/// Stops ignoring SIGCHLD, which loses children's statuses. Returns whether it was ignored.
pub fn keep_child_statuses() -> bool {
    set_ignored(libc::SIGCHLD, false)
}

/// Holds this process's termination signals for a child.
pub struct Forwarder(SignalFd);

impl Forwarder {
    /// Call it before spawning `command`, so that no signal falls in between.
    pub fn new(command: &mut Command) -> io::Result<Self> {
        let held: SigSet = FORWARDED.into_iter().chain([SIGCHLD]).collect();
        let inherited_mask = held.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let sigchld_was_ignored = keep_child_statuses();
        let parent = getpid();
        let restore = move || {
            // SIGKILL cannot be forwarded.
            set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
            if getppid() != Some(parent) {
                return Err(rustix::io::Errno::SRCH.into());
            }
            set_ignored(libc::SIGCHLD, sigchld_was_ignored);
            Ok(inherited_mask.thread_set_mask()?)
        };
        // SAFETY: the closure only makes system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(restore) };
        Ok(Self(SignalFd::with_flags(&held, SfdFlags::SFD_CLOEXEC)?))
    }

    /// Shows `findings` as they come.
    pub fn wait(
        self,
        mut child: Child,
        mut findings: Option<&mut Findings>,
    ) -> io::Result<ExitStatus> {
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            if let Some(findings) = &mut findings {
                findings.follow_until_readable(&self.0)?;
            }
            let Some(received) = self.0.read_signal()? else { continue };
            let signal = Signal::try_from(received.ssi_signo as c_int)?;
            // The terminal sends its keys to the whole process group, so the child has them.
            let typed = matches!(signal, SIGINT | SIGQUIT) && received.ssi_code == libc::SI_KERNEL;
            if signal != SIGCHLD && !typed {
                // This fails only if the child has become another user's.
                let _ = kill(Pid::from_raw(child.id() as i32), signal);
            }
        }
    }
}

/// Ends this process with a child's exit status or fatal signal.
pub fn end_like(status: ExitStatus) -> ! {
    let Some(number) = status.signal() else { process::exit(status.code().unwrap_or(1)) };
    // A core file of ours would replace the program's.
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    set_ignored(number, false);
    if let Ok(signal) = Signal::try_from(number) {
        let _ = SigSet::from(signal).thread_unblock();
    }
    // SAFETY: the signal has its default action, so no handler runs.
    unsafe { libc::raise(number) };
    process::exit(128 + number)
}

/// Returns whether the signal was ignored before.
fn set_ignored(signal: c_int, ignored: bool) -> bool {
    let action = if ignored { libc::SIG_IGN } else { libc::SIG_DFL };
    // SAFETY: neither action runs any code.
    unsafe { libc::signal(signal, action) == libc::SIG_IGN }
}
