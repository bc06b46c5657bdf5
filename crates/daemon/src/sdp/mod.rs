//! SDP. Programs meet each other without the daemon. It acts for those of its own user while they
//! are busy or stopped, keeps their statistics, and carries what goes as packets.

mod bridge;
mod bridging;
mod kept;
mod loan;
mod processes;
mod report;
mod status;
mod watching;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Weak;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::event::epoll;
use softib_control::{Failure, NodeSettings, Reply};
use softib_management::cm::CommId;
use softib_sdp_link::{Board, EndPage, Event, Statistics, Totals, waker};
use softib_shm::Sealed;

use crate::registry::{Answer, Registry};
use bridge::Bridge;
use kept::Kept;
use processes::Process;

/// A node's name and a device's. An index would not outlast a change of the fabric's link.
type AdapterName = (String, String);

/// What a process has in common with the children that it forks.
#[derive(Clone)]
pub struct Family {
    /// The inode of its network namespace.
    namespace: u64,
    adapter: AdapterName,
}

pub struct Sdp {
    /// Of the processes' channels and wakers.
    pub epoll: OwnedFd,
    board: Sealed<Board>,
    /// It is open for reading only.
    board_file: OwnedFd,
    processes: FxHashMap<u64, Process>,
    last_process: u64,
    /// By the inodes of their files.
    pages: FxHashMap<u64, Weak<Sealed<EndPage>>>,
    /// By serial.
    kept: FxHashMap<u64, Kept>,
    /// How many of those have a file open.
    kept_files: usize,
    /// Those to look at in the next round.
    unsettled: FxHashSet<u64>,
    /// Links that wait for a bridge, and bridges that wait for a link, by own and peer's address.
    offers: FxHashMap<[SocketAddr; 2], u64>,
    hellos: FxHashMap<[SocketAddr; 2], u32>,
    /// By QP number.
    bridges: FxHashMap<u32, Box<Bridge>>,
    bridges_by_cm: FxHashMap<(usize, CommId), u32>,
    /// The one that the daemon's UDP sockets are in.
    own_namespace: u64,
    /// Of the messages that only bridges send.
    statistics: Statistics,
    /// Of the processes that are gone, and of all at the last reset.
    ended: Totals,
    at_reset: Totals,
    /// Of the processes that are gone.
    old_events: Vec<Event>,
    scratch: Vec<u8>,
}

/// Sets a switch on the board. Every process reads those, so one that stays is not written.
fn publish(switch: &AtomicU32, is_on: bool) {
    if switch.load(Relaxed) != u32::from(is_on) {
        switch.store(is_on.into(), Relaxed);
    }
}

impl Sdp {
    pub fn new() -> io::Result<Self> {
        let file = Sealed::<Board>::create_file(c"softib-board")?;
        let board = Sealed::<Board>::map(&file)?;
        board.nonce.store(waker::random(), Relaxed);
        let board_file = std::fs::File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?.into();
        Ok(Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            board,
            board_file,
            processes: FxHashMap::default(),
            last_process: 0,
            pages: FxHashMap::default(),
            kept: FxHashMap::default(),
            kept_files: 0,
            unsettled: FxHashSet::default(),
            offers: FxHashMap::default(),
            hellos: FxHashMap::default(),
            bridges: FxHashMap::default(),
            bridges_by_cm: FxHashMap::default(),
            own_namespace: rustix::fs::stat("/proc/self/ns/net")
                .map_or(0, |namespace| namespace.st_ino),
            statistics: Statistics::default(),
            ended: Totals::default(),
            at_reset: Totals::default(),
            old_events: Vec::new(),
            scratch: Vec::new(),
        })
    }

    pub fn bridge_count(&self) -> usize {
        self.bridges.len()
    }

    pub fn bridges_of(&self, node: &str) -> usize {
        self.bridges.values().filter(|bridge| bridge.node == node).count()
    }

    /// Whether a socket may still need the daemon, although its process has gone.
    pub fn has_sockets(&self) -> bool {
        !self.kept.is_empty()
    }
}

impl Registry {
    /// Answered with the board.
    pub fn attach_sdp(
        &mut self,
        namespace: u64,
        node_settings: NodeSettings,
        device: Option<String>,
    ) -> Result<(Family, Answer), Failure> {
        self.join_node(&node_settings, false)?;
        let device = self.subnet.devices_of(&node_settings.node, device.as_slice())?.swap_remove(0);
        // A Hello from another host needs an adapter to arrive at.
        self.adapter(&node_settings.node, &device)?;
        let answer =
            Answer { reply: Reply::Done, descriptors: vec![self.sdp.board_file.try_clone()?] };
        self.socket_users.push(node_settings.node.clone());
        self.publish_link_settings();
        Ok((Family { namespace, adapter: (node_settings.node, device) }, answer))
    }

    pub fn detach_sdp(&mut self, family: &Family) {
        self.release_node(&family.adapter.0);
    }

    /// Tells the processes how the fabric is wired.
    pub fn publish_link_settings(&self) {
        let (board, is_networked) = (&self.sdp.board, self.link.addresses().next().is_some());
        publish(&board.carries_all, self.link.carries_all());
        publish(&board.is_networked, is_networked);
    }

    fn release_node(&mut self, node: &str) {
        let nodes = &mut self.socket_users;
        nodes.iter().rposition(|used| used == node).map(|index| nodes.swap_remove(index));
        self.plan_closing_sockets();
    }
}
