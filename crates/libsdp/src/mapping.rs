//! A socket's link in this process: mapping it, and giving it to the daemon.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use softib_control::{SdpBridge, SdpMessage, SdpSocket};
use softib_sdp_link::{EndFlags, Link, LinkMemory, Reason, tcp, waker};
use softib_shm::Sealed;

use crate::attachment::{self, Attachment};
use crate::bell::OwnBell;
use crate::guard::Guard;
use crate::settings::choices;
use crate::{absence, patience, vfork};

/// Linux allows a process 65,530 mappings by default, and the program needs some.
const MOST_LINKS: usize = 32_768;
/// The part of a limit on address space that links may take.
const SHARE_OF_LIMIT: u64 = 16;
const FETCH_PATIENCE: Duration = Duration::from_millis(100);

static LINKS: AtomicUsize = AtomicUsize::new(0);

/// Each link of a socket takes the place of the last, so a thread may look at it without a lock.
#[derive(Default)]
pub struct Mapping {
    memory: OnceLock<Sealed<LinkMemory>>,
    /// That of the link that is there, or zero.
    serial: AtomicU64,
    /// That of one that could not be had.
    missed: AtomicU64,
    /// The token under which the daemon knows that this process has it.
    pub holder: AtomicU64,
}

impl Mapping {
    #[inline]
    pub fn serial(&self) -> u64 {
        self.serial.load(Acquire)
    }

    #[inline]
    pub fn link(&self) -> Option<Link<'_>> {
        let serial = Some(self.serial()).filter(|serial| *serial != 0)?;
        Some(Link::new(self.memory.get()?, serial))
    }

    pub fn map(&self, file: &OwnedFd, serial: u64) -> Result<(), Reason> {
        let memory = Sealed::map(file).map_err(|_| Reason::Limit)?;
        match self.memory.get() {
            Some(place) => place.replace(memory).map_err(|_| Reason::Limit)?,
            None => {
                let _ = self.memory.set(memory);
                LINKS.fetch_add(1, Relaxed);
            }
        }
        self.serial.store(serial, Release);
        Ok(())
    }

    /// Lets go of the link, and tells the daemon.
    pub fn release(&self) {
        if self.serial() != 0 && !vfork::is_child() {
            attachment::release(self.serial.swap(0, Release));
            self.holder.store(0, Relaxed);
            self.memory.get().inspect(|memory| memory.blank());
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        LINKS.fetch_sub(self.memory.get().is_some().into(), Relaxed);
    }
}

pub fn is_memory_used_up(attachment: &Attachment) -> bool {
    attachment.board.memory_in_use.load(Relaxed) >= choices().sdp.memory
}

/// What stands in the way of one more link.
pub fn check_limits(attachment: &Attachment) -> Result<(), Reason> {
    let links = LINKS.load(Relaxed) + 1;
    let needed = (links * size_of::<LinkMemory>()) as u64 * SHARE_OF_LIMIT;
    if is_memory_used_up(attachment) {
        Err(Reason::Memory)
    } else if links > MOST_LINKS
        || attachment.board.is_full.load(Relaxed) != 0
        || getrlimit(Resource::As).current.is_some_and(|limit| limit < needed)
    {
        Err(Reason::Limit)
    } else {
        Ok(())
    }
}

pub fn create_file() -> Result<OwnedFd, Reason> {
    Sealed::<LinkMemory>::create_file(c"softib-sdp").map_err(|_| Reason::Limit)
}

impl Guard<'_> {
    /// Makes `file` the end's link, of which it has the half `side`. The end has yet to join.
    pub fn adopt_link(
        &mut self,
        (file, side): (&OwnedFd, u64),
        addresses: [SocketAddr; 2],
        bridge: Option<SdpBridge>,
    ) -> Result<(), Reason> {
        let (end, mapping) = (self.end, &self.socket.mapping);
        let attachment = Attachment::current().ok_or(Reason::Unavailable)?;
        let record = self.socket.record.get().ok_or(Reason::Limit)?;
        let inode = rustix::fs::fstat(tcp::borrow(self.fd)).map_or(0, |status| status.st_ino);
        let serial = waker::random() & !1 | side;
        mapping.map(file, serial)?;
        mapping.holder.store(attachment.token.into(), Relaxed);
        end.keeper.store(attachment::nonce(), Relaxed);
        end.offered_at.store(absence::now(), Relaxed);
        end.offered_after.store(end.calls.load(Relaxed), Relaxed);
        end.attach(serial, if bridge.is_some() { EndFlags::BRIDGED } else { EndFlags::empty() });
        self.find_link();
        let socket = SdpSocket {
            index: record.index as u32,
            cookie: record.cookie,
            inode,
            addresses,
            is_passive: end.has(EndFlags::PASSIVE),
            is_shared: record.is_shared(),
            bridge,
        };
        let linked = self.linked.ok_or(Reason::Limit)?;
        linked.link.own().keeper.store(attachment.keeper, Relaxed);
        linked.stir();
        if !attachment::tell(SdpMessage::Linked(serial, socket), &[record.file(), file.as_fd()]) {
            self.drop_link(Reason::Unavailable);
            return Err(Reason::Unavailable);
        }
        Ok(())
    }

    /// For a link that another holder of the socket has made, or ended.
    #[cold]
    pub fn catch_up(&mut self, serial: u64) {
        let mapping = &self.socket.mapping;
        mapping.release();
        if serial == 0 || vfork::is_child() || mapping.missed.swap(serial, Relaxed) == serial {
            return;
        }
        Attachment::get();
        // The daemon may hear us before it has read the channel of the link's maker.
        let mut file = None;
        patience::wait_while(FETCH_PATIENCE, || {
            let answer = attachment::ask(SdpMessage::Fetch(serial), Some(tcp::borrow(self.fd)));
            file = answer.and_then(|mut answer| answer.descriptors.pop());
            file.is_none() && attachment::is_kept(self.end)
        });
        if file.is_none_or(|file| mapping.map(&file, serial).is_err()) {
            // The others take the connection back to TCP, and this holder is like one without hooks.
            self.end.ask_to_leave(Reason::Forked);
            self.end.stir(&OwnBell);
            attachment::tell(SdpMessage::Ring(serial), &[]);
        }
    }
}
