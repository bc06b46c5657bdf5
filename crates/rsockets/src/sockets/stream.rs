//! A connection over an RC QP.

use std::ffi::{c_short, c_void};
use std::ops::Range;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use libc::{POLLERR, POLLHUP, POLLIN, POLLOUT, POLLRDHUP};
use rustix::io::Errno;
use softib_abi::*;

use super::Result;
use super::buffers::Buffers;
use super::endpoint::{Endpoint, Event};
use super::options::Sizes;
use super::verbs::{Completions, Memory, Region, post_receive, post_send};
use crate::flow::{Flow, Greeting, Message, RESERVE, Ring};
use crate::mappings::{Mapping, Mappings, SLOTS};

/// So that the peer can read one part while the next is on its way.
const LONGEST_WRITE: usize = 1 << 16;
/// Reading the CM's channel is a system call, which a program that never sleeps makes this often.
const EVENT_INTERVAL: Duration = Duration::from_millis(1);
const TABLE_LENGTH: usize = SLOTS * Mapping::LENGTH;
/// The id of a receive. That of a send is the number of its bytes.
const RECEIVE: u64 = u64::MAX;

/// How far a stream's connection has got.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Connecting,
    Open,
    /// The peer has closed in good order, and does not know of any later bytes.
    Left,
    Broken,
}

/// The endpoint comes first, as its QP must go before the CQ and the memory.
pub struct Stream {
    pub endpoint: Endpoint,
    completions: Completions,
    /// The ring, and then the table that the peer writes its mappings to.
    inbox: Memory,
    outbox: Memory,
    staged: Ring,
    flow: Flow,
    peer: Option<Greeting>,
    send_depth: u32,
    in_flight: u32,
    pub phase: Phase,
    has_opened: bool,
    /// Is reported once.
    pub error: Option<Errno>,
    reading_over: bool,
    writing_over: bool,
    peer_ended: bool,
    /// `End`, `Close` or `Reset`, until the send queue has room for it.
    farewell: Option<Message>,
    parting: bool,
    next_look: Instant,
    own_mappings: Vec<Option<(Mapping, Region)>>,
    peer_mappings: Mappings,
}

impl Stream {
    /// Accepts the request that brought `peer`, or else connects.
    pub fn start(endpoint: Endpoint, sizes: Sizes, peer: Option<Greeting>) -> Result<Box<Self>> {
        let rdma_cm_id { verbs, pd, .. } = *endpoint.public();
        let sends = sizes.sends + RESERVE;
        let receives = sizes.receives + RESERVE;
        let inbox = Memory::new(pd, sizes.inbox + TABLE_LENGTH, IBV_ACCESS_REMOTE_WRITE)?;
        let own = Greeting {
            address: inbox.piece(0..0).addr,
            key: inbox.region.public().rkey,
            ring: sizes.inbox as u32,
            receives: sizes.receives,
        };
        let mut this = Box::new(Self {
            endpoint,
            completions: Completions::new(verbs, sends + receives)?,
            inbox,
            outbox: Memory::new(pd, sizes.outbox, 0)?,
            staged: Ring::new(sizes.outbox),
            flow: Flow::new(&own),
            peer,
            send_depth: sizes.sends,
            in_flight: 0,
            phase: Phase::Connecting,
            has_opened: false,
            error: None,
            reading_over: false,
            writing_over: false,
            peer_ended: false,
            farewell: None,
            parting: false,
            next_look: Instant::now(),
            own_mappings: Vec::new(),
            peer_mappings: Mappings::default(),
        });
        this.endpoint.create_qp(this.completions.qp_attributes(IBV_QPT_RC, sends, receives))?;
        (0..receives).try_for_each(|_| this.post_receive())?;
        this.endpoint.greet(&own, peer.is_some())?;
        Ok(this)
    }

    /// Takes in what has happened, and says whether anything has.
    pub fn progress(&mut self, woken: bool) -> bool {
        self.try_progress(woken).unwrap_or_else(|error| {
            self.fail(error);
            true
        })
    }

    fn try_progress(&mut self, woken: bool) -> Result<bool> {
        let mut changed = false;
        let now = Instant::now();
        if woken || self.phase == Phase::Connecting || now >= self.next_look {
            self.next_look = now + EVENT_INTERVAL;
            while self.is_live() && self.take_cm_event()? {
                changed = true;
            }
        }
        if self.phase == Phase::Open {
            changed |= woken && self.completions.take_event()?;
            changed |= self.take_completions()?;
            self.send_controls();
        }
        Ok(changed)
    }

    /// Whether the connection was ever made.
    pub fn has_opened(&self) -> bool {
        self.has_opened
    }

    fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Connecting | Phase::Open)
    }

    fn take_cm_event(&mut self) -> Result<bool> {
        match self.endpoint.next_event()? {
            None => return Ok(false),
            Some(Event::Established(greeting)) => {
                self.peer = self.peer.or(greeting);
                self.flow.meet(&self.peer.ok_or(Errno::CONNREFUSED)?);
                self.phase = Phase::Open;
                self.has_opened = true;
            }
            Some(Event::Disconnected) => {
                // Its last messages came first. Without a `Close` among them, bytes may be missing.
                self.take_completions()?;
                self.fail(Errno::CONNRESET);
            }
            Some(_) => {}
        }
        Ok(true)
    }

    fn take_completions(&mut self) -> Result<bool> {
        let mut any = false;
        while self.phase == Phase::Open
            && let Some(completion) = self.completions.next()?
        {
            any = true;
            match (completion.status, completion.wr_id) {
                (IBV_WC_SUCCESS, RECEIVE) => {
                    self.post_receive()?;
                    let message = Message::parse(u32::from_be(completion.imm_data));
                    message.and_then(|message| self.handle(message)).ok_or(Errno::PROTO)?;
                }
                (IBV_WC_SUCCESS, bytes) => {
                    self.in_flight -= 1;
                    self.staged.free(bytes as usize);
                }
                (IBV_WC_RETRY_EXC_ERR, _) => return Err(Errno::TIMEDOUT),
                _ => return Err(Errno::CONNRESET),
            }
        }
        Ok(any)
    }

    /// `None` if the peer has broken the rules.
    fn handle(&mut self, message: Message) -> Option<()> {
        self.flow.received(message)?;
        match message {
            Message::Mapping(slot) => {
                let slot = Some(slot as usize).filter(|slot| *slot < SLOTS)?;
                let start = self.flow.incoming.capacity() + slot * Mapping::LENGTH;
                let mapping = Mapping::parse(self.inbox.bytes(start..start + Mapping::LENGTH))?;
                self.peer_mappings.set(slot, mapping);
            }
            Message::End => self.peer_ended = true,
            Message::Close => {
                self.peer_ended = true;
                self.phase = Phase::Left;
                self.endpoint.disconnect();
            }
            Message::Reset => self.fail(Errno::CONNRESET),
            Message::Data(_) | Message::BytesFreed(_) | Message::ReceivesFreed(_) => {}
        }
        Some(())
    }

    fn fail(&mut self, error: Errno) {
        if self.phase == Phase::Open {
            self.endpoint.disconnect();
        }
        if self.is_live() {
            self.phase = Phase::Broken;
            self.error = Some(error);
        }
    }

    fn post_receive(&mut self) -> Result<()> {
        // SAFETY: the QP is live, and the request has no buffer.
        unsafe { post_receive(self.endpoint.public().qp, RECEIVE, ibv_sge::default()) }
    }

    /// Writes the next `length` bytes of the outbox.
    fn post(&mut self, length: usize, (address, rkey): (u64, u32), message: Option<Message>) {
        let start = self.staged.vacant().start;
        let mut request = ibv_send_wr { wr_id: length as u64, ..Default::default() };
        request.wr.rdma = ibv_send_wr_rdma { remote_addr: address, rkey };
        (request.opcode, request.imm_data) = match message {
            Some(message) => (IBV_WR_RDMA_WRITE_WITH_IMM, message.emit().to_be()),
            None => (IBV_WR_RDMA_WRITE, 0),
        };
        let piece = self.outbox.piece(start..start + length);
        // SAFETY: the QP is live, and the bytes stay staged until the request completes.
        if let Err(error) = unsafe { post_send(self.endpoint.public().qp, request, piece) } {
            return self.fail(error);
        }
        self.in_flight += 1;
        self.staged.fill(length);
        if let Some(message) = message {
            self.flow.sent(message);
        }
    }

    fn in_peer_inbox(&self, offset: usize) -> (u64, u32) {
        let peer = self.peer.unwrap_or_default();
        (peer.address.wrapping_add(offset as u64), peer.key)
    }

    fn send_controls(&mut self) {
        while self.phase == Phase::Open && self.in_flight < self.send_depth + RESERVE {
            let credits = if self.parting { None } else { self.flow.due() };
            let Some(message) = self.farewell.take().or(credits) else { break };
            self.post(0, self.in_peer_inbox(0), Some(message));
        }
    }

    /// The part of the outbox that the next request can use.
    fn room(&self) -> Range<usize> {
        let may_post = self.phase == Phase::Open && self.in_flight < self.send_depth;
        if may_post { self.staged.vacant() } else { 0..0 }
    }

    /// Moves up to `most` bytes to the outbox.
    fn stage(&mut self, buffers: &mut Buffers<'_>, most: usize) -> usize {
        let room = self.room();
        let length = room.len().min(most).min(LONGEST_WRITE);
        buffers.drain(self.outbox.bytes(room.start..room.start + length))
    }

    /// Sends what can go at once: into the stream, or to an offset of the peer's mappings.
    pub fn send(&mut self, buffers: &mut Buffers<'_>, offset: Option<u64>) -> Result<()> {
        if self.writing_over || self.phase == Phase::Broken {
            return Err(self.take_error(buffers).unwrap_or(Errno::PIPE));
        }
        if self.phase == Phase::Left && buffers.left() > 0 {
            // As in TCP, the first bytes after the peer's close seem to go.
            buffers.skip_all();
            self.phase = Phase::Broken;
        }
        let before = buffers.done();
        while buffers.left() > 0 {
            let (most, target) = match offset {
                Some(offset) => {
                    let offset = offset.saturating_add(buffers.done() as u64);
                    let mapping = self.peer_mappings.find(offset).ok_or(Errno::INVAL)?;
                    (
                        mapping.length.try_into().unwrap_or(usize::MAX),
                        (mapping.address, mapping.key),
                    )
                }
                None => (self.flow.window().len(), self.in_peer_inbox(self.flow.window().start)),
            };
            let length = self.stage(buffers, most);
            if length == 0 {
                return if buffers.done() > before { Ok(()) } else { Err(Errno::AGAIN) };
            }
            self.post(length, target, offset.is_none().then_some(Message::Data(length as u32)));
        }
        Ok(())
    }

    /// A call that has moved bytes reports those, and leaves the error to the next.
    fn take_error(&mut self, buffers: &Buffers<'_>) -> Option<Errno> {
        self.error.take_if(|_| buffers.done() == 0)
    }

    fn is_at_end(&self) -> bool {
        self.reading_over || self.peer_ended || self.phase == Phase::Broken
    }

    /// Gives 0 at the end of the stream. With `peek`, it waits for so many bytes and leaves them.
    pub fn receive(&mut self, buffers: &mut Buffers<'_>, peek: Option<usize>) -> Result<usize> {
        let ring = &self.flow.incoming;
        // The peer may have no credit for more than three quarters of the ring.
        let least = peek.unwrap_or(1).min(buffers.left()).min(ring.capacity() / 2);
        if ring.length() < least && !self.is_at_end() {
            return Err(Errno::AGAIN);
        }
        if ring.length() == 0 && !self.peer_ended {
            return self.take_error(buffers).map_or(Ok(0), Err);
        }
        let mut length = buffers.fill(self.inbox.bytes(ring.occupied(0)));
        length += buffers.fill(self.inbox.bytes(ring.occupied(length)));
        if peek.is_none() {
            self.flow.consumed(length);
            self.send_controls();
        }
        Ok(length)
    }

    /// The `poll` events that hold now.
    pub fn readiness(&self) -> c_short {
        let writing_over = self.writing_over || self.phase == Phase::Broken;
        let has_room = !self.room().is_empty() && !self.flow.window().is_empty();
        [
            (POLLIN, self.flow.incoming.length() > 0),
            (POLLIN | POLLRDHUP, self.is_at_end()),
            (POLLOUT, has_room || writing_over || self.phase == Phase::Left),
            (POLLHUP, writing_over && self.is_at_end()),
            (POLLERR, self.error.is_some()),
        ]
        .into_iter()
        .fold(0, |all, (events, hold)| if hold { all | events } else { all })
    }

    /// Adds the descriptors that become readable when there is progress to make.
    pub fn watch(&mut self, descriptors: &mut Vec<RawFd>) {
        if self.phase == Phase::Open {
            match self.completions.arm() {
                Ok(()) => descriptors.push(self.completions.descriptor()),
                Err(error) => self.fail(error),
            }
        }
        descriptors.extend(self.is_live().then(|| self.endpoint.descriptor()));
    }

    /// Ends reading, writing or both. The peer is told of the end of writing.
    pub fn shut_down(&mut self, reading: bool, writing: bool) {
        self.reading_over |= reading;
        if writing && !std::mem::replace(&mut self.writing_over, true) {
            self.farewell = Some(Message::End);
            self.send_controls();
        }
    }

    /// Tells the peer that this end goes. True once it has that, and all that came before.
    pub fn part(&mut self, abruptly: bool) -> bool {
        if !std::mem::replace(&mut self.parting, true) {
            let resets = abruptly || self.flow.incoming.length() > 0;
            self.farewell = Some(if resets { Message::Reset } else { Message::Close });
            self.writing_over = true;
            self.send_controls();
        }
        self.phase != Phase::Open || self.in_flight == 0
    }

    /// Registers a buffer, and if it has an offset tells the peer.
    pub fn map(&mut self, start: *mut c_void, length: usize, offset: Option<u64>) -> Result<()> {
        let address = start.expose_provenance() as u64;
        let shared = offset.map_or(0, |_| length as u64);
        let mut mapping = Mapping { offset: offset.unwrap_or(0), length: shared, address, key: 0 };
        let mut others = self.own_mappings.iter().flatten().filter(|(other, _)| other.length > 0);
        if offset.is_some() && others.any(|(other, _)| other.overlaps(&mapping)) {
            return Err(Errno::INVAL);
        }
        let slot = self.own_mappings.iter().take_while(|slot| slot.is_some()).count();
        if slot == SLOTS {
            return Err(Errno::NOMEM);
        }
        self.can_announce()?;
        let access = offset.map_or(0, |_| IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
        let region = Region::new(self.endpoint.public().pd, start, length, access)?;
        mapping.key = region.public().rkey;
        self.announce(slot, mapping);
        self.own_mappings.resize_with(self.own_mappings.len().max(slot + 1), || None);
        self.own_mappings[slot] = Some((mapping, region));
        Ok(())
    }

    /// Withdraws a mapping of `riomap`.
    pub fn unmap(&mut self, start: *mut c_void, length: usize) -> Result<()> {
        let slot = self.own_mappings.iter().position(|slot| {
            let region = slot.as_ref().map(|(_, region)| region.public());
            region.is_some_and(|region| region.addr == start && region.length == length)
        });
        let slot = slot.ok_or(Errno::INVAL)?;
        match self.can_announce() {
            Ok(()) => self.announce(slot, Mapping::default()),
            Err(Errno::AGAIN) => return Err(Errno::AGAIN),
            Err(_) => {}
        }
        self.own_mappings[slot] = None;
        Ok(())
    }

    fn can_announce(&mut self) -> Result<()> {
        if self.parting || !self.is_live() {
            return Err(Errno::NOTCONN);
        }
        // An empty outbox can start afresh, so the record need not wrap.
        if self.staged.length() == 0 {
            self.staged = Ring::new(self.staged.capacity());
        }
        let can = self.flow.has_credit() && self.room().len() >= Mapping::LENGTH;
        if can { Ok(()) } else { Err(Errno::AGAIN) }
    }

    fn announce(&mut self, slot: usize, mapping: Mapping) {
        let start = self.room().start;
        self.outbox.bytes(start..start + Mapping::LENGTH).copy_from_slice(&mapping.emit());
        let table = self.peer.unwrap_or_default().ring as usize;
        let target = self.in_peer_inbox(table + slot * Mapping::LENGTH);
        self.post(Mapping::LENGTH, target, Some(Message::Mapping(slot as u32)));
    }
}
