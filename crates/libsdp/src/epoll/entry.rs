//! One socket in one epoll instance.

use std::ffi::{c_int, c_short};
use std::sync::Arc;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use rustix::io::Errno;
use softib_sdp_link::tcp;

use crate::guard::Watch;
use crate::socket::Socket;
use crate::{Fd, Result, attachment, table};

/// The upper half of the data in the kernel's entries that are ours. No pointer looks like it.
const TAG: u64 = 0x5d9a_e90c << 32;
pub const WAKER_KEY: Fd = -1;
/// The daemon's life sign.
pub const BELL_KEY: Fd = -2;
/// Added to an entry's key for its door.
pub const DOOR_BIT: Fd = 1 << 30;
/// What we always ask of TCP: something that has gone past the link.
pub const SENTINELS: c_short = libc::POLLIN | libc::POLLPRI | libc::POLLRDHUP;
pub const ONE_SHOT: u32 = libc::EPOLLONESHOT as u32;
pub const EDGE: u32 = libc::EPOLLET as u32;

pub fn tagged(key: Fd, events: u32) -> epoll_event {
    epoll_event { events, u64: TAG | u64::from(key as u32) }
}

pub fn key_of(event: &epoll_event) -> Option<Fd> {
    (event.u64 >> 32 << 32 == TAG).then_some(event.u64 as Fd)
}

pub fn control(epoll: Fd, operation: c_int, fd: Fd, event: epoll_event) -> Result<()> {
    let arguments =
        [epoll as usize, operation as usize, fd as usize, (&raw const event) as usize, 0];
    // SAFETY: the event is valid.
    unsafe { tcp::system_call(libc::SYS_epoll_ctl, arguments) }.map(drop)
}

/// Whether or not the kernel has the entry, and even if it is one that cannot be modified.
pub fn replace(epoll: Fd, fd: Fd, event: epoll_event) -> Result<()> {
    control(epoll, EPOLL_CTL_MOD, fd, event).or_else(|error| {
        if error == Errno::INVAL {
            control(epoll, EPOLL_CTL_DEL, fd, event)?;
        }
        control(epoll, EPOLL_CTL_ADD, fd, event)
    })
}

/// The state of a socket, as far as a change of it is an edge. Our own bookkeeping is none.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Edge {
    pub events: c_short,
    /// The bytes that SDP has brought.
    pub arrived: u64,
    pub refusals: u32,
    /// The kernel's counts of bytes written and received, when it last had something to say.
    pub tcp_bytes: [u64; 2],
}

/// A socket's registration with an epoll instance.
pub struct Entry {
    pub socket: Arc<Socket>,
    /// What the program gave.
    pub event: epoll_event,
    /// Otherwise the kernel has the program's own entry.
    pub is_emulated: bool,
    /// The program has deleted it. Keeping it makes deleting and adding again free.
    pub is_deleted: bool,
    /// A one-shot entry that has fired.
    pub is_spent: bool,
    pub is_queued: bool,
    pub tcp_stirred: bool,
    /// What our own entry in the kernel asks for, if there is one.
    pub from_tcp: Option<c_short>,
    /// Its place among the hot entries.
    pub hot_at: Option<usize>,
    /// A further descriptor that the kernel watches for it.
    pub bell: Option<Fd>,
    hears_daemon: bool,
    /// What was last found, and last reported as an edge.
    pub watch: Option<Watch>,
    pub last_edge: Option<Edge>,
}

impl Entry {
    pub fn new(socket: Arc<Socket>, event: epoll_event) -> Self {
        Self {
            socket,
            event,
            is_emulated: false,
            is_deleted: false,
            is_spent: false,
            is_queued: false,
            tcp_stirred: false,
            from_tcp: None,
            hot_at: None,
            bell: None,
            hears_daemon: false,
            watch: None,
            last_edge: None,
        }
    }

    /// The table does not know the numbers of a socket that has been retired.
    fn has_number(&self, key: Fd) -> bool {
        table::holds(key, &self.socket) || self.socket.retired_as(key)
    }

    pub fn wanted(&self) -> c_short {
        self.event.events as c_short
    }

    /// Our entry is edge-triggered: we look at the socket again for as long as it is ready.
    pub fn ask_kernel_for(&mut self, epoll: Fd, key: Fd, events: c_short) -> Result<()> {
        if self.from_tcp != Some(events) && self.has_number(key) {
            replace(epoll, key, tagged(key, u32::from(events as u16) | EDGE))?;
            self.from_tcp = Some(events);
        }
        Ok(())
    }

    /// A door's number may have been another's before. Closing one takes it from the kernel.
    #[inline]
    pub fn listen_to(&mut self, epoll: Fd, key: Fd, bell: Option<Fd>) {
        self.bell = bell;
        if let Some(bell) = bell {
            let key = if attachment::life_sign() == Some(bell) { BELL_KEY } else { key | DOOR_BIT };
            if key != BELL_KEY || !std::mem::replace(&mut self.hears_daemon, true) {
                let _ = replace(epoll, bell, tagged(key, libc::EPOLLIN as u32 | EDGE));
            }
        }
    }

    pub fn give_back_to_kernel(&mut self, epoll: Fd, key: Fd) {
        // No call disables an entry, so a spent one keeps our tag until the program modifies it.
        let event = if self.is_spent { tagged(key, ONE_SHOT) } else { self.event };
        let _ = match self.is_deleted {
            // The number has been closed, and may be another file's by now.
            _ if !self.has_number(key) => Ok(()),
            true => control(epoll, EPOLL_CTL_DEL, key, self.event),
            false => replace(epoll, key, event),
        };
        (self.is_emulated, self.from_tcp) = (false, None);
    }
}
