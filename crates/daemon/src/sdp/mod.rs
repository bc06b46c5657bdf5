//! SDP. Programs meet each other without the daemon. It acts for those of its own user while they
//! are busy or stopped, keeps their statistics, and carries what goes as packets.

mod bridge;
mod bridging;
mod kept;
mod links;
mod loan;
mod messages;
mod process;
mod report;
mod returns;
mod status;
#[cfg(test)]
mod tests;
mod view;
mod watching;

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::epoll;
use softib_control::{Failure, SocketStatus, Tally};
use softib_management::cm::{CommId, IbCmEvent};
use softib_sdp_link::{Board, Reason, waker};
use softib_shm::Sealed;
use softib_transport::DropCause;
use softib_transport::packets::Verdict;
use softib_wire::packet::Header;

pub use view::{Event, Family, View};

use crate::answer::Answer;
use crate::clock::Chance;
use crate::handles::{AdapterId, LinkSerial, Qpn};
use crate::link::{Envelope, PacketLink};
use bridge::Bridges;
use links::{Links, publish};
use process::Process;
use report::History;

/// All that the daemon keeps for programs under libsdp.
pub struct Sdp {
    /// Of the processes' channels and wakers.
    epoll: OwnedFd,
    /// The board, open for reading only.
    board_file: OwnedFd,
    /// The node of each family. Its processes are no members.
    family_nodes: Vec<String>,
    last_process: u64,
    links: Links,
    bridges: Bridges,
    history: History,
    scratch: Vec<u8>,
}

impl Sdp {
    pub fn new(chance: Chance) -> io::Result<Self> {
        let file = Sealed::<Board>::create_file(c"softib-board")?;
        let board = Sealed::<Board>::map(&file)?;
        // It must differ between daemons, whatever their seeds.
        board.nonce.store(waker::random(), Relaxed);
        let board_file = std::fs::File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?.into();
        Ok(Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            board_file,
            family_nodes: Vec::new(),
            last_process: 0,
            links: Links::new(board),
            bridges: Bridges::new(chance),
            history: History::default(),
            scratch: Vec::new(),
        })
    }

    /// A descriptor that is readable when [`Self::serve`] has something to do.
    pub fn ready(&self) -> &OwnedFd {
        &self.epoll
    }

    /// Admits a family of processes, and answers with the board.
    pub fn attach(
        &mut self,
        namespace: u64,
        node: String,
        device: String,
    ) -> Result<(Family, Answer), Failure> {
        let answer = Answer::lending(&self.board_file)?;
        self.family_nodes.push(node.clone());
        Ok((Family { namespace, node, device }, answer))
    }

    pub fn detach(&mut self, family: &Family) {
        if let Some(index) = self.family_nodes.iter().rposition(|node| *node == family.node) {
            self.family_nodes.swap_remove(index);
        }
    }

    /// The node of each family and of each bridge.
    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.family_nodes.iter().map(String::as_str).chain(self.bridged_nodes())
    }

    pub fn bridged_nodes(&self) -> impl Iterator<Item = &str> {
        self.bridges.nodes()
    }

    /// Whether a socket may still need the daemon, although its process has gone.
    pub fn has_sockets(&self) -> bool {
        !self.links.kept.is_empty()
    }

    /// Tells the processes how the fabric is wired.
    pub fn publish_link_settings(&self, link: &PacketLink) {
        publish(&self.links.board.carries_all, link.carries_all());
        publish(&self.links.board.is_networked, link.addresses().next().is_some());
    }

    /// What each living process has moved for a `--require-traffic` run.
    pub fn traffic_of(&self, run: u64) -> impl Iterator<Item = Tally> {
        let processes = self.links.processes.values();
        processes.filter(move |process| process.details.run == run).map(Process::tally)
    }

    pub fn statuses(&self) -> Vec<SocketStatus> {
        status::rows(&self.links).into_iter().map(|row| row.status).collect()
    }

    pub fn make_round(&mut self, view: &mut View) {
        self.links.make_round(view);
    }

    /// Ends the loans whose sockets have been closed.
    pub fn advance_returns(&mut self, view: &mut View) {
        self.links.returns.advance(view.timers, &self.links.processes);
    }

    pub fn tend(&mut self, view: &mut View, serial: LinkSerial) {
        self.links.tend(view, serial);
    }

    /// Takes an event of a communication manager. False if it is not a bridge's.
    pub fn handle_cm_event(
        &mut self,
        view: &mut View,
        cm: (AdapterId, CommId),
        event: &IbCmEvent,
    ) -> bool {
        self.bridges.handle_cm_event(&mut self.links, view, cm, event)
    }

    pub fn has_bridge(&self, qpn: Qpn) -> bool {
        self.bridges.by_qpn.contains_key(&qpn)
    }

    pub fn bridge_numbers(&self) -> Vec<Qpn> {
        self.bridges.by_qpn.keys().copied().collect()
    }

    /// Takes a packet for a bridge.
    pub fn deliver(
        &mut self,
        view: &mut View,
        qpn: Qpn,
        envelope: &Envelope,
        packet: (&Header, &[u8]),
    ) -> Result<Verdict, DropCause> {
        self.bridges.deliver(&mut self.links, view, qpn, envelope, packet)
    }

    /// Moves a bridge on, if the QP is one's.
    pub fn cross_bridge(&mut self, view: &mut View, qpn: Qpn) {
        self.bridges.cross(&mut self.links, view, qpn);
    }

    /// Whether a bridge has bytes to send, or a close.
    pub fn has_unsent(&self) -> bool {
        let is_closing =
            |serial| self.links.kept.get(&serial).is_some_and(|it| it.holders.is_empty());
        let mut bridges = self.bridges.by_qpn.values();
        bridges.any(|bridge| !bridge.outgoing.is_empty() || bridge.link.is_some_and(is_closing))
    }

    pub fn end_bridges(&mut self, view: &mut View) {
        for qpn in self.bridge_numbers() {
            self.bridges.end(&mut self.links, view, qpn, Reason::Broken);
        }
    }
}
