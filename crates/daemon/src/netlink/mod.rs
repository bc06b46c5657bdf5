//! RDMA netlink. A program's socket is one end of a Unix socket pair, and the daemon has the other.

mod codes;
mod devices;
mod resources;

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;

use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use softib_control::{Failure, Reply};
use softib_wire::netlink::{Request, SocketName};

use crate::answer::Answer;
use crate::cm::Cm;
use crate::handles::AdapterId;
use crate::members::Member;
use crate::objects::Inventory;

/// Of the event loop.
pub const NETLINK_TOKEN: u64 = 1 << 61;
const LONGEST_REQUEST: usize = 8192;
const REQUESTS_PER_TURN: usize = 64;

struct Socket {
    end: OwnedFd,
    /// Those of the process that opened it, by device index.
    adapters: Vec<AdapterId>,
    default_port: u32,
    /// Datagrams that the socket has no room for. No request is read until they have gone.
    backlog: VecDeque<Vec<u8>>,
}

/// What the answers tell of.
pub struct View<'a> {
    pub objects: Inventory<'a>,
    pub cm: &'a Cm,
}

/// The daemon's ends of all netlink sockets.
pub struct Netlink {
    sockets: FxHashMap<u64, Socket>,
    /// Holds the sockets, by inode, and is itself in the event loop's.
    ready: OwnedFd,
}

impl Netlink {
    pub fn new(event_loop: &OwnedFd) -> io::Result<Self> {
        let ready = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(event_loop, &ready, EventData::new_u64(NETLINK_TOKEN), EventFlags::IN)?;
        Ok(Self { sockets: FxHashMap::default(), ready })
    }

    pub fn open(&mut self, member: &Member) -> Result<Answer, Failure> {
        let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::CLOEXEC);
        let (end, theirs) = rustix::net::socketpair(AddressFamily::UNIX, kind, flags, None)?;
        let (port, inode) = (member.config.pids[0] as u32, rustix::fs::fstat(&end)?.st_ino);
        let name = SocketName { port, inode }.emit();
        rustix::net::bind(&end, &SocketAddrUnix::new_abstract_name(&name)?)?;
        epoll::add(&self.ready, &end, EventData::new_u64(inode), EventFlags::IN)?;
        let adapters = member.adapters.clone();
        let socket = Socket { end, adapters, default_port: port, backlog: VecDeque::new() };
        self.sockets.insert(inode, socket);
        Ok(Answer { reply: Reply::Handle(0), descriptors: vec![theirs] })
    }

    /// Answers the requests that wait, and lets go of sockets that their programs have closed.
    pub fn serve(&mut self, view: &View) {
        let mut events = Vec::with_capacity(self.sockets.len() + 1);
        let at_once = Some(&rustix::time::Timespec::default());
        let _ = epoll::wait(&self.ready, rustix::buffer::spare_capacity(&mut events), at_once);
        for event in events {
            let inode = event.data.u64();
            let Some(mut socket) = self.sockets.remove(&inode) else { continue };
            if let Ok(()) | Err(Errno::AGAIN) = socket.serve(view) {
                let wanted =
                    if socket.backlog.is_empty() { EventFlags::IN } else { EventFlags::OUT };
                if epoll::modify(&self.ready, &socket.end, event.data, wanted).is_ok() {
                    self.sockets.insert(inode, socket);
                }
            }
        }
    }
}

impl Socket {
    fn serve(&mut self, view: &View) -> Result<(), Errno> {
        let mut datagram = [0; LONGEST_REQUEST];
        self.flush()?;
        for _ in 0..REQUESTS_PER_TURN {
            let (length, _) = rustix::net::recv(&self.end, &mut datagram, RecvFlags::DONTWAIT)?;
            if length == 0 {
                return Err(Errno::PIPE);
            }
            let port = self.port();
            for request in Request::parse_all(&datagram[..length]) {
                let outcome = view.answer_nldev(&self.adapters, &request);
                self.backlog.extend(request.answer(port, outcome.map_err(Errno::raw_os_error)));
            }
            self.flush()?;
        }
        Ok(())
    }

    fn port(&self) -> u32 {
        let bound = || {
            let address =
                SocketAddrUnix::try_from(rustix::net::getpeername(&self.end).ok()??).ok()?;
            SocketName::parse(address.abstract_name()?)
        };
        bound().map_or(self.default_port, |name| name.port)
    }

    fn flush(&mut self) -> Result<(), Errno> {
        while let Some(datagram) = self.backlog.front() {
            rustix::net::send(&self.end, datagram, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
            self.backlog.pop_front();
        }
        Ok(())
    }
}
