//! Finds this node's tree. Looking at it does not make a process a member of the fabric.

use std::ffi::{CStr, CString};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use rustix::fs::Access;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::Resource;
use softib_control::{
    self as control, Call, Connection, Failure, Location, Reply, Settings, variables,
};
use softib_preload::errno;
use softib_shm::ARENA_BYTES;

use crate::host::HOST;

/// How long a listing waits for a daemon before it leaves our entries out.
const LISTING_PATIENCE: Duration = Duration::from_secs(1);
/// The same for a path of ours, which then does not exist.
const PATH_PATIENCE: Duration = Duration::from_secs(10);

/// Where this node's tree is, if it has one.
pub enum View {
    At(&'static CStr),
    /// No daemon runs. The one that a path of ours starts will show this many adapters.
    Expected(usize),
    Absent,
}

/// Starts no daemon.
pub fn for_listing() -> View {
    errno::preserved(|| {
        if (HOST.is_attached)() {
            return (HOST.attach)().map_or(View::Absent, View::At);
        }
        let Ok(settings) = Settings::from_environment() else { return View::Absent };
        match ask(&settings, false, LISTING_PATIENCE) {
            Ok(root) => View::At(root),
            Err(error) if is_not_running(&error) && could_start(&settings.location) => {
                View::Expected(settings.devices.len().max(1))
            }
            Err(_) => View::Absent,
        }
    })
}

/// The tree's root, with its counters up to date if asked. Starts the daemon if need be.
pub fn root(with_counters: bool) -> Option<&'static CStr> {
    errno::preserved(|| {
        // Such a fabric is this process's alone, and could not be found a second time.
        let is_own = || std::env::var(variables::FABRIC).is_ok_and(|it| it == Location::PRIVATE);
        if (HOST.is_attached)() || is_own() {
            let root = (HOST.attach)()?;
            if with_counters {
                (HOST.call)(&Call::WriteCounters);
            }
            return Some(root);
        }
        let settings = Settings::from_environment().ok()?;
        match ask(&settings, with_counters, PATH_PATIENCE) {
            Err(error) if is_not_running(&error) => {
                let mut daemon =
                    Connection::open_or_start(&settings.location, &settings.executable).ok()?;
                let (reply, _) = daemon.join_node(&call(&settings, with_counters), &[]).ok()?;
                root_in(&settings, reply)
            }
            outcome => outcome.ok(),
        }
    })
}

fn call(settings: &Settings, with_counters: bool) -> Call {
    Call::View {
        node_settings: settings.node_settings.clone(),
        devices: settings.devices.clone(),
        with_counters,
    }
}

/// Unlike a [`Connection`], gives up on a daemon that does not answer.
fn ask(settings: &Settings, with_counters: bool, patience: Duration) -> io::Result<&'static CStr> {
    let socket = connect(&settings.location, patience)?;
    let mut scratch = Vec::new();
    if control::receive::<String>(&socket, &mut scratch)?.body != control::greeting() {
        return Err(ErrorKind::Unsupported.into());
    }
    control::send(&socket, &call(settings, with_counters), &[])?;
    let reply: Result<Reply, Failure> = control::receive(&socket, &mut scratch)?.body;
    root_in(settings, reply.map_err(io::Error::other)?).ok_or(ErrorKind::InvalidData.into())
}

fn connect(location: &Location, patience: Duration) -> io::Result<OwnedFd> {
    let home = location.open_home()?;
    let kind = SocketType::SEQPACKET;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)?;
    for direction in [Timeout::Send, Timeout::Recv] {
        set_socket_timeout(&socket, direction, Some(patience))?;
    }
    let address = Location::socket_address(&home)?;
    rustix::io::retry_on_intr(|| rustix::net::connect(&socket, &address))?;
    Ok(socket)
}

/// Or is just leaving.
fn is_not_running(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
    [NotFound, ConnectionRefused, ConnectionReset, BrokenPipe, UnexpectedEof]
        .contains(&error.kind())
}

/// What is listed should exist. A daemon needs a home, and a file as large as the fabric's memory.
fn could_start(location: &Location) -> bool {
    let home = location.home();
    let mut places =
        home.ancestors().skip(1).take(2).map(|dir| rustix::fs::access(dir, Access::WRITE_OK));
    places.find(|outcome| *outcome != Err(rustix::io::Errno::NOENT)) == Some(Ok(()))
        && rustix::process::getrlimit(Resource::Fsize)
            .maximum
            .is_none_or(|limit| limit >= ARENA_BYTES)
}

fn root_in(settings: &Settings, reply: Reply) -> Option<&'static CStr> {
    static LAST: AtomicPtr<CString> = AtomicPtr::new(std::ptr::null_mut());
    let Reply::View(name) = reply else { return None };
    let root =
        CString::new(settings.location.home().join(name).into_os_string().into_vec()).ok()?;
    // SAFETY: it is null or leaked.
    if let Some(last) = unsafe { LAST.load(Acquire).as_ref() }.filter(|last| **last == root) {
        return Some(last);
    }
    let root: &'static CString = Box::leak(Box::new(root));
    LAST.store(std::ptr::from_ref(root).cast_mut(), Release);
    Some(root)
}
