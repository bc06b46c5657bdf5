//! Starts a background process without becoming its parent.
//!
//! The caller is somebody else's program, which must get no SIGCHLD and find no child in `wait`.
//! A child that is cloned without an exit signal does neither, as long as it does not `exec`. So
//! such a *keeper* stands in between. A program that adopts orphans (the first process of a pid
//! namespace, or a subreaper) would get the process back, so its keeper adopts them first, and stays.
//!
//! The keeper is a copy of a process that may have threads, so it makes only system calls.

use std::ffi::{CString, OsStr, c_char, c_int, c_long};
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr;

use rustix::fs::{Access, Mode, OFlags, RawDir};
use rustix::io::{Errno, fcntl_dupfd_cloexec, retry_on_intr};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{self, Pid, Signal, WaitOptions};

/// A hidden subcommand of `softib` that forks into the background.
pub struct Background<'a> {
    pub executable: &'a Path,
    pub arguments: &'a [&'a str],
    /// Its standard input, output and error.
    pub streams: [BorrowedFd<'a>; 3],
    /// If there is one, the keeper stays for as long as this process lives, and holds it open.
    pub held: Option<OwnedFd>,
}

/// All that the children need, as they may not allocate.
struct Plan {
    path: CString,
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    streams: [OwnedFd; 3],
    held: Option<OwnedFd>,
    /// Takes the errno of a failure, and is closed when the subcommand has ended.
    report: OwnedFd,
    program: Pid,
}

/// Whether this process is a subreaper, or the first of its pid namespace.
pub fn adopts_orphans() -> bool {
    // Valgrind does not know that the kernel fills it, so it needs a value.
    let mut is_subreaper: c_int = 0;
    // SAFETY: the call writes one int.
    unsafe { libc::prctl(libc::PR_GET_CHILD_SUBREAPER, &mut is_subreaper) };
    is_subreaper != 0 || process::getpid().is_init()
}

impl Background<'_> {
    /// Returns when the subcommand has ended, and so has left its child in the background.
    pub fn start(self) -> io::Result<()> {
        let c_string = |text: &OsStr| CString::new(text.as_bytes());
        let words = [self.executable.as_os_str()].into_iter();
        let words = words.chain(self.arguments.iter().map(OsStr::new));
        let words = words.map(c_string).collect::<Result<Vec<_>, _>>()?;
        // Whatever else the program preloads or is told is not for a process that serves others.
        let search_path = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
        let variables = [CString::new([b"PATH=", search_path.as_bytes()].concat())?];
        let pointers = |texts: &[CString]| {
            texts.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect()
        };
        let (reports, report) = pipe_with(PipeFlags::CLOEXEC)?;
        // The program may have closed its standard streams, and so have left us their numbers.
        let [input, output, error] = self.streams.map(|stream| fcntl_dupfd_cloexec(stream, 3));
        let plan = Plan {
            path: c_string(find(self.executable, &search_path).as_os_str())?,
            arguments: pointers(&words),
            environment: pointers(&variables),
            streams: [input?, output?, error?],
            held: self.held,
            report: fcntl_dupfd_cloexec(&report, 3)?,
            program: process::getpid(),
        };
        drop(report);

        // None of the program's handlers may run in the keeper.
        let mask = swap_signal_mask(u64::MAX);
        // SAFETY: `keep` makes only system calls. Emulators allow no other exit signal than SIGCHLD.
        let keeper = match unsafe { fork(libc::CLONE_UNTRACED).or_else(|_| fork(libc::SIGCHLD)) } {
            Ok(None) => plan.keep(),
            outcome => outcome,
        };
        swap_signal_mask(mask);
        let keeper = keeper?;
        let stays = plan.held.is_some();
        drop(plan);

        let mut errno = Vec::new();
        std::fs::File::from(reports).read_to_end(&mut errno)?;
        if !stays {
            let any_kind = WaitOptions::from_bits_retain(libc::__WALL as u32);
            let _ = retry_on_intr(|| process::waitpid(keeper, any_kind));
        }
        errno.first().map_or(Ok(()), |errno| Err(io::Error::from_raw_os_error((*errno).into())))
    }
}

impl Plan {
    fn keep(&self) -> ! {
        if self.held.is_some() {
            let _ = process::set_child_subreaper(Some(process::getpid()));
        }
        // SAFETY: `run` makes only system calls.
        match unsafe { fork(libc::SIGCHLD) } {
            Ok(None) => self.run(),
            Ok(child) => _ = retry_on_intr(|| process::waitpid(child, WaitOptions::empty())),
            Err(errno) => self.fail(errno),
        }
        let Some(held) = &self.held else { exit() };
        let _ = process::setsid();
        let _ = process::chdir(c"/");
        let _ = rustix::thread::set_name(c"softib-keeper");
        let _ = process::set_parent_process_death_signal(Some(Signal::CHILD));
        if close_all_but(held).is_err() {
            exit();
        }
        // Leaving earlier would send a SIGCHLD after all, to a program that has called `exec`.
        while process::getppid() == Some(self.program) {
            while let Ok(Some(_)) = process::wait(WaitOptions::NOHANG) {}
            let wanted: u64 = 1 << (libc::SIGCHLD - 1);
            // A program that has changed its user may not signal us when it dies.
            let patience = libc::timespec { tv_sec: 10, tv_nsec: 0 };
            // SAFETY: the set has the size given, and the second pointer may be null.
            unsafe { libc::syscall(libc::SYS_rt_sigtimedwait, &wanted, 0usize, &patience, 8usize) };
        }
        exit()
    }

    fn run(&self) -> ! {
        let [input, output, error] = &self.streams;
        let placed = rustix::stdio::dup2_stdin(input)
            .and(rustix::stdio::dup2_stdout(output))
            .and(rustix::stdio::dup2_stderr(error));
        if let Err(errno) = placed {
            self.fail(errno);
        }
        let arguments = self.arguments.as_ptr();
        let environment = self.environment.as_ptr();
        // SAFETY: both lists have live strings, and end with a null pointer.
        unsafe { libc::syscall(libc::SYS_execve, self.path.as_ptr(), arguments, environment) };
        self.fail(last_errno())
    }

    fn fail(&self, errno: Errno) -> ! {
        let _ = rustix::io::write(&self.report, &[errno.raw_os_error() as u8]);
        exit()
    }
}

/// The file that `execvp` would run.
fn find(name: &Path, search_path: &OsStr) -> PathBuf {
    if name.as_os_str().as_bytes().contains(&b'/') {
        return name.into();
    }
    let mut files = std::env::split_paths(search_path).map(|dir| dir.join(name));
    files.find(|file| rustix::fs::access(file, Access::EXEC_OK).is_ok()).unwrap_or_default()
}

/// `None` in the child. libc's would run the program's fork handlers.
///
/// # Safety
/// The child makes only system calls.
unsafe fn fork(flags: i32) -> rustix::io::Result<Option<Pid>> {
    // SAFETY: the caller's promise. With no stack given, the child has a copy of ours.
    match unsafe {
        libc::syscall(libc::SYS_clone, c_long::from(flags), 0usize, 0usize, 0usize, 0usize)
    } {
        ..0 => Err(last_errno()),
        pid => Ok(Pid::from_raw(pid as i32)),
    }
}

/// Sets this thread's mask, and gives the one before.
pub fn swap_signal_mask(mask: u64) -> u64 {
    let mut before = 0u64;
    // SAFETY: both sets have the size given.
    unsafe {
        libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &mask, &mut before, 8usize)
    };
    before
}

fn close_all_but(kept: &OwnedFd) -> rustix::io::Result<()> {
    let listing = rustix::fs::open(c"/proc/self/fd", OFlags::DIRECTORY, Mode::empty())?;
    let mut room = [MaybeUninit::uninit(); 1024];
    let mut entries = RawDir::new(&listing, &mut room);
    while let Some(entry) = entries.next() {
        if let Ok(Ok(number)) = entry?.file_name().to_str().map(str::parse)
            && ![kept.as_raw_fd(), listing.as_raw_fd()].contains(&number)
        {
            // SAFETY: the keeper never returns to their owners.
            unsafe { rustix::io::close(number) };
        }
    }
    Ok(())
}

fn last_errno() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)
}

fn exit() -> ! {
    loop {
        // SAFETY: it takes no pointer. Sanitizers would do their work at exit in libc's `_exit`.
        unsafe { libc::syscall(libc::SYS_exit_group, 0usize) };
    }
}
