//! Datagrams. The kernel's UDP socket holds the port, and carries them until UD is known to work.
//!
//! A datagram that comes over UDP is answered over UD. Whoever has lately heard from a peer over
//! UD sends to it that way. A peer that has restarted falls silent, and so is found afresh.

use std::collections::VecDeque;
use std::ffi::{c_int, c_short};
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, sockopt};
use softib_abi::*;

use super::buffers::Buffers;
use super::ffi::*;
use super::host::HOST;
use super::verbs::{Completions, Memory, created, post_receive, post_send, succeeded};
use super::{Result, checked};
use crate::envelope::{Envelope, Station, canonical};

const GRH_LENGTH: usize = size_of::<ibv_grh>();
const PORT: u8 = 1;
const HOP_LIMIT: u8 = 64;
/// The first slots of the memory are for receives, and the rest for sends.
const RECEIVES: usize = 128;
const SENDS: usize = 32;
const ROUTE_LIFETIME: Duration = Duration::from_secs(1);
const MOST_ROUTES: usize = 1024;
const LONGEST_UDP: usize = 65_507;
/// Beyond this, datagrams that the program has not read are dropped.
const MOST_QUEUED_BYTES: usize = 1 << 20;

struct Route {
    handle: *mut ibv_ah,
    station: Station,
    /// This socket, as the peer knows it.
    alias: SocketAddr,
    heard: Option<Instant>,
}

impl Route {
    fn is_fresh(&self) -> bool {
        self.heard.is_some_and(|heard| heard.elapsed() < ROUTE_LIFETIME)
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        // SAFETY: it is ours, and this library's requests keep a copy of their address.
        unsafe { ibv_destroy_ah(self.handle) };
    }
}

/// The UD QP and buffers of a datagram rsocket.
pub struct Datagrams {
    qp: *mut ibv_qp,
    pd: *mut ibv_pd,
    completions: Completions,
    memory: Memory,
    mtu: usize,
    station: Station,
    gid_index: u8,
    /// After a failure only UDP is left.
    has_device: bool,
    free_slots: Vec<usize>,
    routes: FxHashMap<SocketAddr, Route>,
    queue: VecDeque<(SocketAddr, Vec<u8>)>,
    queued_bytes: usize,
    scratch: Vec<u8>,
    pub peer: Option<SocketAddr>,
    pub error: Option<Errno>,
}

impl Datagrams {
    pub fn new() -> Result<Box<Self>> {
        let (context, pd) = (HOST.default_device)()?;
        let mut port = ibv_port_attr::default();
        // SAFETY: the device is open, and there is room for the result.
        succeeded(unsafe { ibv_query_port(context, PORT, &mut port) })?;
        let gid_at = |index: u8| {
            let mut gid = ibv_gid::default();
            // SAFETY: as above; both members of the union are plain bytes.
            unsafe {
                checked(ibv_query_gid(context, PORT, index.into(), &mut gid)).map(|_| gid.raw)
            }
        };
        // GID 1 is the node's address, if it has one.
        let gid_index = gid_at(1).is_ok_and(|gid| gid != [0; 16]).into();
        let mut random = [0; 4];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        // Q_Keys that have the top bit are privileged.
        let qkey = u32::from_ne_bytes(random) >> 1;
        let mtu = 128 << port.active_mtu.clamp(1, 5);
        let mut this = Box::new(Self {
            qp: std::ptr::null_mut(),
            pd,
            completions: Completions::new(context, (RECEIVES + SENDS) as u32)?,
            memory: Memory::new(pd, (RECEIVES + SENDS) * (GRH_LENGTH + mtu), 0)?,
            mtu,
            station: Station { qpn: 0, qkey, lid: port.lid, gid: gid_at(gid_index)? },
            gid_index,
            has_device: true,
            free_slots: (RECEIVES..RECEIVES + SENDS).collect(),
            routes: FxHashMap::default(),
            queue: VecDeque::new(),
            queued_bytes: 0,
            scratch: vec![0; LONGEST_UDP],
            peer: None,
            error: None,
        });
        this.open_qp()?;
        Ok(this)
    }

    fn open_qp(&mut self) -> Result<()> {
        let mut init = self.completions.qp_attributes(IBV_QPT_UD, SENDS as u32, RECEIVES as u32);
        // SAFETY: the attributes are whole, and a QP that was created can be read.
        unsafe {
            self.qp = created(ibv_create_qp(self.pd, &mut init))?;
            self.station.qpn = (*self.qp).qp_num;
        }
        for (qp_state, mask) in [
            (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
            (IBV_QPS_RTR, 0),
            (IBV_QPS_RTS, IBV_QP_SQ_PSN),
        ] {
            let qkey = self.station.qkey;
            let mut attributes =
                ibv_qp_attr { qp_state, qkey, port_num: PORT, ..Default::default() };
            let mask = (mask | IBV_QP_STATE) as c_int;
            // SAFETY: the attributes are whole.
            succeeded(unsafe { ibv_modify_qp(self.qp, &mut attributes, mask) })?;
        }
        (0..RECEIVES).try_for_each(|slot| self.post_receive(slot))
    }

    fn slot(&self, slot: usize, length: usize) -> std::ops::Range<usize> {
        let start = slot * (GRH_LENGTH + self.mtu);
        start..start + length
    }

    fn post_receive(&mut self, slot: usize) -> Result<()> {
        let piece = self.memory.piece(self.slot(slot, GRH_LENGTH + self.mtu));
        // SAFETY: the QP is live, and goes before the memory.
        unsafe { post_receive(self.qp, slot as u64, piece) }
    }

    /// Takes in what has happened, and says whether anything has.
    pub fn progress(&mut self, udp: BorrowedFd<'_>, woken: bool) -> bool {
        let mut scratch = std::mem::take(&mut self.scratch);
        let mut changed = false;
        for _ in 0..RECEIVES {
            match net::recvfrom(udp, &mut scratch[..], RecvFlags::DONTWAIT) {
                Ok((length, _, from)) => {
                    let from = from.and_then(|from| SocketAddr::try_from(from).ok());
                    from.inspect(|from| self.arrive(udp, &scratch[..length], Some(*from)));
                }
                Err(Errno::AGAIN) => break,
                Err(error) => self.error = Some(error),
            }
            changed = true;
        }
        if self.has_device {
            let outcome = self.take_completions(udp, woken, &mut scratch);
            self.has_device &= outcome.is_ok();
            changed |= outcome.unwrap_or(true);
        }
        self.scratch = scratch;
        changed
    }

    fn take_completions(
        &mut self,
        udp: BorrowedFd<'_>,
        woken: bool,
        scratch: &mut [u8],
    ) -> Result<bool> {
        let mut changed = woken && self.completions.take_event()?;
        // Bounded, or a fast sender could keep us here.
        for _ in 0..RECEIVES + SENDS {
            let Some(completion) = self.completions.next()? else { break };
            let slot = completion.wr_id as usize;
            changed = true;
            if completion.status != IBV_WC_SUCCESS {
                return Err(Errno::IO);
            } else if slot >= RECEIVES {
                self.free_slots.push(slot);
                continue;
            }
            let range = self.slot(slot, completion.byte_len as usize);
            let bytes = self.memory.bytes(range).get(GRH_LENGTH..).unwrap_or_default();
            let copy = &mut scratch[..bytes.len()];
            copy.copy_from_slice(bytes);
            self.post_receive(slot)?;
            self.arrive(udp, copy, None);
        }
        Ok(changed)
    }

    /// `source` is the kernel's word, for one that came over UDP.
    fn arrive(&mut self, udp: BorrowedFd<'_>, bytes: &[u8], source: Option<SocketAddr>) {
        let Some((envelope, payload)) = Envelope::parse(bytes) else { return };
        let from = source.map_or(envelope.from, canonical);
        if self.peer.is_some_and(|peer| peer != from) {
            return;
        }
        if self.has_device && self.learn(udp, from, &envelope).is_some() {
            match self.routes.get_mut(&from) {
                Some(route) if source.is_none() => route.heard = Some(Instant::now()),
                _ => _ = self.send_over_ud(from, None),
            }
        }
        if envelope.has_data && self.queued_bytes < MOST_QUEUED_BYTES {
            self.queued_bytes += Envelope::LENGTH + payload.len();
            self.queue.push_back((from, payload.to_vec()));
        }
    }

    fn learn(&mut self, udp: BorrowedFd<'_>, from: SocketAddr, envelope: &Envelope) -> Option<()> {
        let station = envelope.sender;
        let alias = envelope.to;
        if let Some(route) = self.routes.get_mut(&from).filter(|route| route.station == station) {
            route.alias = alias;
            return Some(());
        }
        // One member's answer must not become the route to a whole group.
        if from.ip().is_multicast() || sockopt::socket_broadcast(udp) == Ok(true) {
            return None;
        }
        if self.routes.len() >= MOST_ROUTES {
            self.routes.clear();
        }
        let mut address = ibv_ah_attr { dlid: station.lid, port_num: PORT, ..Default::default() };
        if self.station.lid == 0 {
            address.is_global = 1;
            address.grh.dgid = ibv_gid { raw: station.gid };
            address.grh.sgid_index = self.gid_index;
            address.grh.hop_limit = HOP_LIMIT;
        }
        // SAFETY: the attributes are whole.
        let handle = created(unsafe { ibv_create_ah(self.pd, &mut address) }).ok()?;
        self.routes.insert(from, Route { handle, station, alias, heard: None });
        Some(())
    }

    fn send_over_ud(&mut self, to: SocketAddr, data: Option<&mut Buffers<'_>>) -> Result<()> {
        let route = self.routes.get(&to).ok_or(Errno::HOSTUNREACH)?;
        let slot = self.free_slots.pop().ok_or(Errno::AGAIN)?;
        let envelope =
            Envelope { has_data: data.is_some(), sender: self.station, from: route.alias, to };
        let range = self.slot(slot, Envelope::LENGTH + data.as_ref().map_or(0, |data| data.left()));
        let (head, body) = self.memory.bytes(range.clone()).split_at_mut(Envelope::LENGTH);
        head.copy_from_slice(&envelope.emit());
        data.map(|data| data.drain(body));
        let mut request =
            ibv_send_wr { wr_id: slot as u64, opcode: IBV_WR_SEND, ..Default::default() };
        let Station { qpn: remote_qpn, qkey: remote_qkey, .. } = route.station;
        request.wr.ud = ibv_send_wr_ud { ah: route.handle, remote_qpn, remote_qkey };
        // SAFETY: the QP and the handle are live, and the slot is taken until the completion.
        let posted = unsafe { post_send(self.qp, request, self.memory.piece(range)) };
        posted.inspect_err(|_| self.has_device = false)
    }

    /// Sends one datagram, over UD if that is known to work, and else over UDP.
    pub fn send(
        &mut self,
        udp: BorrowedFd<'_>,
        data: &mut Buffers<'_>,
        named: Option<SocketAddr>,
    ) -> Result<()> {
        let to = named.map(canonical).or(self.peer).ok_or(Errno::DESTADDRREQ)?;
        self.error.take().map_or(Ok(()), Err)?;
        let length = Envelope::LENGTH + data.left();
        if self.has_device
            && length <= self.mtu
            && self.routes.get(&to).is_some_and(Route::is_fresh)
        {
            return self.send_over_ud(to, Some(data));
        }
        let bytes = self.scratch.get_mut(..length).ok_or(Errno::MSGSIZE)?;
        let (head, body) = bytes.split_at_mut(Envelope::LENGTH);
        head.copy_from_slice(
            &Envelope { has_data: true, sender: self.station, from: to, to }.emit(),
        );
        data.drain(body);
        let sent = match named {
            Some(named) => net::sendto(udp, bytes, SendFlags::DONTWAIT, &named),
            None => net::send(udp, bytes, SendFlags::DONTWAIT),
        };
        // One that the kernel has no room for is lost, as it could be further on.
        sent.map(drop).or_else(|error| if error == Errno::AGAIN { Ok(()) } else { Err(error) })
    }

    /// Gives the sender and the whole length.
    pub fn receive(
        &mut self,
        buffers: &mut Buffers<'_>,
        peek: bool,
    ) -> Result<(SocketAddr, usize)> {
        self.error.take().map_or(Ok(()), Err)?;
        let (from, payload) = self.queue.front().ok_or(Errno::AGAIN)?;
        let found = (*from, payload.len());
        buffers.fill(payload);
        if !peek {
            self.queue.pop_front();
            self.queued_bytes -= Envelope::LENGTH + found.1;
        }
        Ok(found)
    }

    /// The `poll` events that hold now.
    pub fn readiness(&self) -> c_short {
        let when = |holds, events| if holds { events } else { 0 };
        when(!self.queue.is_empty(), libc::POLLIN)
            | when(!self.has_device || !self.free_slots.is_empty(), libc::POLLOUT)
            | when(self.error.is_some(), libc::POLLERR)
    }

    /// Arms the CQ, and adds the descriptors on which to sleep. The caller adds the UDP socket.
    pub fn watch(&mut self, descriptors: &mut Vec<RawFd>) {
        self.has_device = self.has_device && self.completions.arm().is_ok();
        descriptors.extend(self.has_device.then(|| self.completions.descriptor()));
    }

    pub fn is_flushed(&self) -> bool {
        !self.has_device || self.free_slots.len() == SENDS
    }
}

impl Drop for Datagrams {
    fn drop(&mut self) {
        if !self.qp.is_null() {
            // SAFETY: it is ours, and this is its last use.
            unsafe { ibv_destroy_qp(self.qp) };
        }
    }
}
