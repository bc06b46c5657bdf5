//! The daemon's side of a link whose messages go on as packets.
//!
//! The daemon holds no stream. It passes messages between the program's end and an RC connection,
//! and a proxy end shows the program what its peer would have put in shared memory. Two messages
//! that take no credit say the rest: SuspCommAck, after how many bytes of TCP a side has moved to
//! SDP, unless that is none; and SuspComm, that it is back on TCP, and how much it has read.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use softib_sdp::{LARGEST_PAYLOAD, Message};
use softib_wire::sdp::{Bsdh, mid};

use crate::end::{Handle, flag};
use crate::link::{INLINE_BYTES, Link, Phase, Posted, RING_BYTES, should_rewind};
use crate::waker::Interest;

const PROGRAM: usize = 0;
const PROXY: usize = 1;
/// In SuspComm's count: the side has shut down its writing.
const WRITE_SHUT: u64 = 1 << 63;
/// In the same: its socket has gone, so the count is final.
const CLOSED: u64 = 1 << 62;

/// How far one direction has got.
#[derive(Default)]
struct Flow {
    mseq: u32,
    position: u64,
    /// The position that is at the start of the byte ring.
    base: u64,
    has_moved: bool,
    is_sealed: bool,
}

/// A message from the network that is not SDP.
pub struct Garbage;

#[derive(Default)]
pub struct Crossing {
    outgoing: Flow,
    incoming: Flow,
}

fn notice(mid: u8, count: u64) -> Vec<u8> {
    let header =
        Bsdh { mid, length: (Bsdh::LENGTH + size_of_val(&count)) as u32, ..Bsdh::default() };
    [&header.emit()[..], &count.to_be_bytes()].concat()
}

/// Whether the stream cannot do without it.
fn is_news(message: &Message) -> bool {
    message.payload() > 0 || matches!(message.header.mid, mid::DISCONN | mid::ABORT_CONN)
}

impl Crossing {
    pub const LONGEST_MESSAGE: usize = Bsdh::LENGTH + LARGEST_PAYLOAD as usize;

    pub fn is_peer_sealed(&self) -> bool {
        self.incoming.is_sealed
    }

    pub fn is_sealed(&self) -> bool {
        self.outgoing.is_sealed
    }

    /// Gives each message that the program has posted. `is_closed` says that its socket has gone.
    pub fn collect(&mut self, end: Handle, is_closed: bool, mut each: impl FnMut(Vec<u8>)) {
        let (Some((link, _)), Some(proxy), false) = (end.link(), end.peer(), self.is_sealed())
        else {
            return;
        };
        proxy.end.asked.store(0, SeqCst);
        fence(SeqCst);
        let (own, flow) = (link.side(PROGRAM), &mut self.outgoing);
        // Having had the lock, no call that began before the peer's SuspComm is under way.
        let seals = is_closed
            || own.phase() == Phase::Sealed
            || (self.incoming.is_sealed && end.try_lock().is_some());
        while let Some(posted) = link.posted(PROGRAM, flow.mseq.wrapping_add(1)) {
            if is_news(&posted.message) && !std::mem::replace(&mut flow.has_moved, true) {
                let count = Some(own.tcp_bytes.load(Relaxed)).filter(|count| *count > 0);
                count.into_iter().for_each(|count| each(notice(mid::SUSP_COMM_ACK, count)));
            }
            each(flow.take(link, &posted));
            if !self.incoming.is_sealed {
                link.side(PROXY).progress.read_bytes.store(flow.position, Release);
            }
        }
        if seals {
            flow.is_sealed = true;
            let shut = if own.write_shut.load(Acquire) != 0 { WRITE_SHUT } else { 0 };
            let closed = if is_closed && !link.is_reverted() { CLOSED } else { 0 };
            each(notice(mid::SUSP_COMM, own.progress.read_bytes.load(Acquire) | shut | closed));
        }
    }

    /// Gives the program a message from its peer.
    pub fn deliver(&mut self, end: Handle, bytes: &[u8]) -> Result<(), Garbage> {
        let (header, rest) = bytes.split_first_chunk().ok_or(Garbage)?;
        let (header, (link, _), flow) =
            (Bsdh::from_bytes(*header), end.link().ok_or(Garbage)?, &mut self.incoming);
        let (proxy, count) =
            (link.side(PROXY), rest.first_chunk().copied().map(u64::from_be_bytes));
        let mut moves_after = |count| {
            if !std::mem::replace(&mut flow.has_moved, true) {
                proxy.tcp_bytes.store(count, Relaxed);
                proxy.set_phase(Phase::Sdp);
            }
        };
        match header.mid {
            _ if header.length as usize != bytes.len() || flow.is_sealed => return Err(Garbage),
            mid::SUSP_COMM_ACK => moves_after(count.ok_or(Garbage)?),
            mid::SUSP_COMM => {
                let count = count.ok_or(Garbage)?;
                if count & CLOSED != 0 {
                    end.end.set_flag(flag::PEER_CLOSED, true);
                }
                link.revert();
                proxy.progress.read_bytes.store(count & !(WRITE_SHUT | CLOSED), Release);
                proxy.write_shut.fetch_or((count & WRITE_SHUT != 0).into(), SeqCst);
                proxy.set_phase(Phase::Sealed);
                flow.is_sealed = true;
                end.end.give_reason(crate::Reason::PeerLeft);
                end.stir();
            }
            _ if header.mseq != flow.mseq.wrapping_add(1) => return Err(Garbage),
            _ => {
                let message = Message {
                    header,
                    size: rest.first_chunk().copied().map_or(0, u32::from_be_bytes),
                };
                if is_news(&message) {
                    moves_after(0);
                }
                proxy.write_shut.fetch_or((header.mid == mid::DISCONN).into(), SeqCst);
                flow.post(link, message, &rest[..message.payload() as usize]);
                proxy.note_extent(flow.position - flow.base, end.region);
                fence(SeqCst);
                end.signal(Interest::of(is_news(&message), end.end.starved.load(Relaxed) != 0));
                if header.flags & Bsdh::OOB_PRESENT != 0 {
                    end.signal_urgent();
                }
            }
        }
        Ok(())
    }

    /// The peer is known to be linked too.
    pub fn go_live(end: Handle) {
        if let Some((link, _)) = end.link().filter(|(link, _)| !link.has_gone_live()) {
            link.go_live_if(true);
            end.stir();
        }
    }

    /// Has the messages arrive, and be answered, though the program is busy elsewhere.
    pub fn interrupt(end: Handle) {
        end.end.asked.store(1, SeqCst);
        drop(end.try_lock());
    }

    /// Nothing more will cross. Unless the peer had sent all, the program gets a reset.
    pub fn finish(end: Handle) {
        match end.link() {
            Some((link, _)) if !link.has_gone_live() => {
                link.revert();
                link.side(PROXY).set_phase(Phase::Sealed);
            }
            Some((link, _)) if link.side(PROXY).phase() != Phase::Sealed => {
                end.end.set_flag(flag::BROKEN, true)
            }
            _ => {}
        }
        end.stir();
    }
}

impl Flow {
    fn take(&mut self, link: Link, Posted { message, rewinds, inline }: &Posted) -> Vec<u8> {
        let length = message.payload().min(LARGEST_PAYLOAD) as usize;
        let mut bytes = Vec::with_capacity(Bsdh::LENGTH + length);
        bytes.extend(message.header.emit());
        self.base = if *rewinds { self.position } else { self.base };
        match inline.get(..length) {
            _ if matches!(message.header.mid, mid::CH_RCV_BUF | mid::CH_RCV_BUF_ACK) => {
                bytes.extend(message.size.to_be_bytes())
            }
            Some(payload) => bytes.extend(payload),
            None => link.with_bytes(PROGRAM, self.position - self.base, length, |from, length| {
                // SAFETY: the part is in the ring, and the program leaves it alone until the peer has it.
                bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(from, length) });
            }),
        }
        (self.mseq, self.position) = (self.mseq.wrapping_add(1), self.position + length as u64);
        bytes
    }

    fn post(&mut self, link: Link, message: Message, mut payload: &[u8]) {
        let (length, offset) = (payload.len(), (self.position - self.base) % RING_BYTES as u64);
        let rewinds = should_rewind(offset, length, link.side(PROGRAM), self.position);
        self.base = if rewinds { self.position } else { self.base };
        let mut inline = [0; INLINE_BYTES];
        match inline.get_mut(..length) {
            Some(room) => room.copy_from_slice(payload),
            None => link.with_bytes(PROXY, self.position - self.base, length, |to, length| {
                // SAFETY: the parts are in the ring, and together as long as the payload.
                unsafe { to.copy_from_nonoverlapping(payload.as_ptr(), length) };
                payload = &payload[length..];
            }),
        }
        link.post(PROXY, Posted { message, rewinds, inline });
        (self.mseq, self.position) = (message.header.mseq, self.position + length as u64);
        link.side(PROXY).progress.sent_bytes.store(self.position, Relaxed);
    }
}
