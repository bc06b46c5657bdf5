//! Becoming a fabric's one daemon, and leaving nothing behind.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, Mode};
use rustix::process::{Resource, Rlimit};
use softib_adapter::control::Location;

use crate::server::Server;
use crate::undertaker::Undertaker;

/// The fabric's directory, locked for as long as the daemon lives.
struct Home {
    path: PathBuf,
    directory: OwnedFd,
    /// The directory that the user named, if we made it.
    made: Option<PathBuf>,
}

/// Starts the daemon in the background, unless another one runs or is starting.
/// The process must have one thread, and no descriptor that it still needs.
pub fn start(location: &Location) -> io::Result<()> {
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
        let undertaker = Undertaker::hire(&home.directory, &listener)?;
        let mut server = Server::new(&home.path, listener, signals)?;
        rustix::stdio::dup2_stderr(fs::File::options().write(true).open("/dev/null")?)?;
        let outcome = server.run();
        undertaker.dismiss(&home.directory);
        home.remove();
        // Unlock first: a client that sees its connection close may start the next daemon at once.
        let _ = rustix::fs::flock(&home.directory, FlockOperation::Unlock);
        outcome
    });
    if let Err(error) = &outcome {
        home.remove();
        eprintln!("{error}");
    }
    std::process::exit(outcome.is_err().into())
}

/// Returns in a child that has only the standard streams, and ends the caller, which has one thread.
pub fn fork_into_background() -> io::Result<()> {
    close_inherited()?;
    // SAFETY: there is one thread, so the child may do anything.
    match unsafe { libc::fork() } {
        0 => Ok(rustix::process::setsid().map(drop)?),
        1.. => std::process::exit(0),
        _ => Err(io::Error::last_os_error()),
    }
}

impl Home {
    fn claim(location: &Location) -> io::Result<Option<Self>> {
        let create = |path: &Path| match fs::DirBuilder::new().mode(0o700).create(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            outcome => outcome.map(|()| true),
        };
        let made = match location {
            Location::Directory(path) => create(path)?.then(|| path.clone()),
            Location::Named(_) => None,
        };
        let path = location.home();
        let directory = match create(&path).and_then(|_| location.open_home()) {
            // A daemon that is leaving has just removed it. The client will try again.
            Err(error)
                if error.kind() == ErrorKind::NotFound
                    && !path.parent().is_some_and(Path::is_symlink) =>
            {
                return Ok(None);
            }
            outcome => outcome?,
        };
        match rustix::fs::flock(&directory, FlockOperation::NonBlockingLockExclusive) {
            Err(rustix::io::Errno::WOULDBLOCK) => return Ok(None),
            outcome => outcome?,
        }
        let locked = rustix::fs::fstat(&directory)?.st_ino;
        if rustix::fs::lstat(&path).map(|status| status.st_ino) != Ok(locked) {
            return Ok(None);
        }
        // What a killed daemon left.
        for entry in fs::read_dir(&path)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                fs::remove_dir_all(entry.path())?
            } else {
                fs::remove_file(entry.path())?
            }
        }
        Ok(Some(Self { path, directory, made }))
    }

    fn remove(&self) {
        let _ = fs::remove_dir_all(&self.path);
        if let Some(made) = &self.made {
            let _ = fs::remove_dir(made);
        }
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
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    // SAFETY: the set is initialised before it is read, and the new descriptor has no other owner.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigemptyset(&mut signals);
        // Under a low `ulimit -f` the arena cannot be made, which should be an error and not death.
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
