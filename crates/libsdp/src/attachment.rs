//! This process's way to its fabric's SDP memory, taken at its first connection.
//!
//! A forked child keeps it. If the daemon dies, connections that are on SDP stay there, and new
//! ones stay on TCP.

use std::os::fd::{AsFd, OwnedFd};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use softib_adapter::control::{Call, Connection, Failure, Reply, SdpCall, SdpRequest, Settings};
use softib_sdp_link::{EndState, Handle, Region, datagram_socket};
use softib_shm::SpinLock;
use softib_shm::descriptor::GuardedFd;

use crate::settings::{choices, level, log};
use crate::{Fd, errno, identity, signals, tcp};

/// A daemon that takes longer counts as dead: the program must go on.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Attachment {
    pub region: Region,
    /// Epoll instances, of connections and of listeners, that nobody waits on. The kernel drops an
    /// entry with its socket's last descriptor, which is how the daemon learns of that.
    registries: [GuardedFd; 2],
    settings: &'static Settings,
    pub uid: u32,
    is_lost: AtomicBool,
}

static CURRENT: AtomicPtr<Attachment> = AtomicPtr::new(ptr::null_mut());
/// Set when attaching has failed, or SDP would not be safe in this process.
static REFUSED: AtomicBool = AtomicBool::new(false);
/// With the process that opened it.
type Control = (Connection, u32);
/// A child keeps its parent's until it needs one, which keeps the daemon running.
pub static CONTROL: SpinLock<Option<Control>> = SpinLock::new(None);

fn with_patience(connection: Connection) -> Result<Control, Failure> {
    set_socket_timeout(&connection, Timeout::Recv, Some(PATIENCE))?;
    Ok((connection, std::process::id()))
}

impl Attachment {
    #[inline]
    pub fn current() -> Option<&'static Self> {
        // SAFETY: it is null or leaked.
        unsafe { CURRENT.load(Acquire).as_ref() }
    }

    /// One that new connections can use.
    pub fn usable() -> Option<&'static Self> {
        Self::current().filter(|current| !current.is_lost.load(Relaxed) && !REFUSED.load(Relaxed))
    }

    /// With `start`, also starts the daemon.
    pub fn get(start: bool) -> Option<&'static Self> {
        if Self::current().is_none() && !REFUSED.load(Relaxed) {
            errno::preserved(|| signals::deferring(|| Self::attach_once(start)));
        }
        Self::usable()
    }

    #[cold]
    fn attach_once(start: bool) {
        let mut control = CONTROL.lock();
        if Self::current().is_some() || REFUSED.load(Relaxed) {
            return;
        }
        match Self::attach(start) {
            Ok(Some((attachment, connection))) => {
                *control = Some(connection);
                CURRENT.store(Box::leak(Box::new(attachment)), Release);
            }
            Ok(None) => {}
            Err(failure) => {
                REFUSED.store(true, Relaxed);
                log(level::WARNING, format_args!("connections stay on TCP: {failure}"));
            }
        }
    }

    fn attach(start: bool) -> Result<Option<(Self, Control)>, Failure> {
        let settings = choices().fabric.as_ref().map_err(Failure::clone)?;
        let connection = match start {
            true => Some(Connection::open_or_start(&settings.location, &settings.executable)?),
            false => Connection::open(&settings.location)?,
        };
        let Some(mut control) = connection.map(with_patience).transpose()? else { return Ok(None) };
        let namespace = rustix::fs::stat("/proc/thread-self/ns/net")?.st_ino;
        let sender = datagram_socket()?;
        let (reply, descriptors) = control.0.take_seat(
            &Call::AttachSdp { namespace, seat: settings.seat.clone() },
            &[sender.as_fd()],
        )?;
        let Reply::Count(nonce) = reply else { return Err(Failure::unexpected(&reply)) };
        let [file, doorbell, connections, listeners] =
            <[OwnedFd; 4]>::try_from(descriptors).map_err(|_| rustix::io::Errno::MFILE)?;
        let attachment = Self {
            region: Region::open(nonce, file, sender, doorbell)?,
            registries: [GuardedFd::new(connections)?, GuardedFd::new(listeners)?],
            settings,
            uid: rustix::process::geteuid().as_raw(),
            is_lost: AtomicBool::new(false),
        };
        Ok(Some((attachment, control)))
    }

    /// For a process that has become another user's, which must hold nothing of this fabric.
    pub fn leave(&self) {
        let mut control = CONTROL.lock();
        CURRENT.store(ptr::null_mut(), Release);
        *control = None;
        self.region.detach();
        softib_shm::descriptor::close_all();
    }

    /// Whether connections that are made from now on must stay on TCP.
    pub fn refuse(refused: bool) {
        REFUSED.store(refused, Relaxed);
    }

    pub fn call(&self, request: SdpRequest) -> Result<Reply, Failure> {
        let gone = || Failure::new(libc::EIO, "the fabric's daemon is gone");
        let exchange = || {
            let mut control = CONTROL.lock();
            if self.is_lost.load(Relaxed) {
                return Err(gone());
            }
            if control.as_ref().is_none_or(|(_, opener)| *opener != std::process::id()) {
                *control = Some(with_patience(
                    Connection::open(&self.settings.location)?.ok_or_else(gone)?,
                )?);
            }
            let (node, device) =
                (self.settings.seat.node.clone(), self.settings.devices.first().cloned());
            let call = Call::Sdp(SdpCall { region: self.region.nonce, node, device, request });
            control.as_mut().ok_or_else(gone)?.0.call(&call)
        };
        errno::preserved(|| signals::deferring(exchange)).inspect_err(|failure| {
            if failure.is_fatal() && !self.is_lost.swap(true, Relaxed) {
                log(level::WARNING, format_args!("new connections stay on TCP: {failure}"));
            }
        })
    }

    /// A record for the socket, which lasts as long as any process has that open.
    pub fn new_end(&'static self, fd: Fd, state: EndState) -> Option<Handle<'static>> {
        let handle = self.region.allocate()?;
        if self.register(fd, handle, state == EndState::Listening).is_none() {
            self.region.free(handle);
            return None;
        }
        handle.end.set_state(state);
        Some(handle)
    }

    /// The daemon then frees the socket's record, and it can have another.
    pub fn unregister(&self, fd: Fd) {
        let _ = epoll::delete(&self.registries[0], tcp::borrow(fd));
    }

    pub fn register(&self, fd: Fd, handle: Handle, listens: bool) -> Option<()> {
        handle.end.pid.store(std::process::id(), Relaxed);
        handle.end.run.store(self.settings.runs.last().copied().unwrap_or(0), Relaxed);
        handle.end.cookies[0].store(identity::cookie(fd)?, Relaxed);
        let data = EventData::new_u64(handle.id.into());
        epoll::add(
            &self.registries[usize::from(listens)],
            tcp::borrow(fd),
            data,
            EventFlags::ONESHOT,
        )
        .ok()
    }
}
