//! Becoming a fabric's one daemon, and leaving nothing behind.

mod home;
mod watchdog;

use std::backtrace::Backtrace;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{fs, io};

use rustix::fs::{FlockOperation, Mode};
use rustix::process::{Resource, Rlimit};
use softib_control::{Location, greeting, swap_signal_mask};

use crate::server::Server;
use home::Home;
use watchdog::Watchdog;

/// As many as the kernel allows.
const BACKLOG: i32 = i32::MAX;

/// The limits that would end the daemon, or fail its work for other programs.
const LIMITS: [Resource; 9] = [
    Resource::As,
    Resource::Cpu,
    Resource::Data,
    Resource::Fsize,
    Resource::Memlock,
    Resource::Nofile,
    Resource::Nproc,
    Resource::Rttime,
    Resource::Stack,
];

/// Starts the daemon in the background, unless another one runs or is starting.
/// The process must have one thread, and no descriptor that it still needs.
pub fn start(location: &Location) -> io::Result<()> {
    lift_soft_limits();
    close_inherited()?;
    rustix::process::umask(Mode::RWXG | Mode::RWXO);
    let in_home = |error: io::Error| {
        io::Error::new(error.kind(), format!("{}: {error}", location.home().display()))
    };
    let Some(home) = Home::claim(location).map_err(in_home)? else { return Ok(()) };
    let listener =
        Server::listen(&home.directory).map_err(in_home).inspect_err(|_| home.remove())?;
    // SAFETY: there is one thread, so the child may do anything.
    match unsafe { libc::fork() } {
        0 => {}
        1.. => return Ok(()),
        _ => return Err(io::Error::last_os_error()).inspect_err(|_| home.remove()),
    }
    // Whoever started us reads stderr until it closes, so errors up to that point reach the user.
    let outcome = leave_caller().and_then(|signals| {
        // Clients learn the pid of whoever called `listen` last.
        rustix::net::listen(&listener, BACKLOG)?;
        let watchdog = Watchdog::start(&home, &listener)?;
        let mut server = Server::new(&home.path, listener, signals)?;
        log_failures(&home)?;
        let outcome = server.run().inspect_err(|error| eprintln!("{} failed: {error}", greeting()));
        watchdog.dismiss(&home.directory);
        home.remove();
        // Unlock first: a client that sees its connection close may start the next daemon at once.
        let _ = rustix::fs::flock(&home.directory, FlockOperation::Unlock);
        Ok(outcome.is_err())
    });
    let has_failed = outcome.unwrap_or_else(|error| {
        home.remove();
        eprintln!("{error}");
        true
    });
    std::process::exit(has_failed.into())
}

fn lift_soft_limits() {
    for resource in LIMITS {
        let maximum = rustix::process::getrlimit(resource).maximum;
        let _ = rustix::process::setrlimit(resource, Rlimit { current: maximum, maximum });
    }
}

/// Standard error also gets the runtime's last words, when memory or the stack runs out.
fn log_failures(home: &Home) -> io::Result<()> {
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{} {panic}\n{}", greeting(), Backtrace::force_capture());
    }));
    Ok(rustix::stdio::dup2_stderr(home.open_log()?)?)
}

/// Returns in a child that has only the standard streams, and ends the caller, which has one thread.
pub fn fork_into_background() -> io::Result<()> {
    close_inherited()?;
    swap_signal_mask(0);
    // SAFETY: there is one thread, so the child may do anything.
    match unsafe { libc::fork() } {
        0 => Ok(rustix::process::setsid().map(drop)?),
        1.. => std::process::exit(0),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A pipe that we kept open would make its reader wait for the daemon.
fn close_inherited() -> io::Result<()> {
    let names = fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    for number in names.filter_map(|name| name.parse::<i32>().ok()).collect::<Vec<_>>() {
        if number > rustix::stdio::stderr().as_raw_fd() {
            // SAFETY: nothing in this process owns these numbers.
            unsafe { libc::close(number) };
        }
    }
    Ok(())
}

/// Drops what would tie the daemon to the program that happened to start it.
/// Gives a descriptor that becomes readable when the daemon is told to end.
fn leave_caller() -> io::Result<OwnedFd> {
    rustix::process::setsid()?;
    std::env::set_current_dir("/")?;
    let _ = rustix::thread::set_name(c"softib-daemon");
    let mut everywhere = rustix::thread::CpuSet::new();
    (0..rustix::thread::CpuSet::MAX_CPU).for_each(|cpu| everywhere.set(cpu));
    let _ = rustix::thread::sched_setaffinity(None, &everywhere);

    // SAFETY: the set is initialised before it is read, and the new descriptor has no other owner.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigemptyset(&mut signals);
        // Under a low `ulimit -f` a file cannot be made, which should be an error and not death.
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
            libc::sigaddset(&mut signals, signal);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &signals, std::ptr::null_mut());
        match libc::signalfd(-1, &signals, libc::SFD_CLOEXEC) {
            -1 => Err(io::Error::last_os_error()),
            number => Ok(OwnedFd::from_raw_fd(number)),
        }
    }
}
