//! Counting and tracing what goes over SDP: for `softib stat`, and in the kernel's own counters.

use std::sync::atomic::Ordering::Relaxed;

use softib_sdp::BUFFERS;
use softib_sdp_link::tcp::{self, field};
use softib_sdp_link::{Counter, EndFlags, EventKind, Histogram, Linked, Outbound, Statistics};
use softib_shm::byte_ring::{ByteRing, INLINE_BYTES, RING_BYTES};
use softib_wire::sdp::{Bsdh, mid};

use crate::absence;
use crate::attachment::Attachment;
use crate::buffers::Buffers;
use crate::guard::Guard;

/// About what the peer's receive buffer would hold, and TCP would have seen acknowledged.
const PEERS_BUFFER: u32 = 64 << 10;

#[inline]
pub fn count(work: impl FnOnce(&Statistics)) {
    if let Some(attachment) = Attachment::current() {
        work(attachment.statistics());
    }
}

#[inline]
pub fn count_write(buffers: &Buffers) {
    let is_short = buffers.remaining <= INLINE_BYTES;
    count(|statistics| {
        statistics.add(Counter::SendCalls, 1);
        for length in buffers.lengths() {
            statistics.record(Histogram::SegmentLength, length as u64);
            statistics
                .add(if is_short { Counter::BcopySegments } else { Counter::BzcopySegments }, 1);
        }
    });
}

/// A ring's room, as credits.
fn credits(ring: &ByteRing) -> u32 {
    let unread = ring.observe().map_or(0, |unread| unread.length());
    (RING_BYTES - unread) / (RING_BYTES / BUFFERS)
}

/// Adds bytes that were sent and received on SDP to a `struct tcp_info`, as far as `info` has it.
pub fn add_to_tcp_info(info: &mut [u8], [sent, received]: [u64; 2]) {
    let counts =
        [(field::BYTES_ACKED, sent), (field::BYTES_SENT, sent), (field::BYTES_RECEIVED, received)];
    for (offset, more) in counts {
        if let Some(word) = info.get_mut(offset..).and_then(<[u8]>::first_chunk_mut) {
            *word = u64::from_ne_bytes(*word).wrapping_add(more).to_ne_bytes();
        }
    }
}

impl Guard<'_> {
    /// While the trace is off, this costs one load.
    #[inline]
    pub fn trace(&self, kind: EventKind, linked: Linked, length: u32) {
        if let Some(attachment) = Attachment::current()
            && attachment.board.is_tracing.load(Relaxed) != 0
        {
            self.add_to_trace(attachment, kind, linked, length);
        }
    }

    #[cold]
    fn add_to_trace(&self, attachment: &Attachment, kind: EventKind, linked: Linked, length: u32) {
        let link = if kind == EventKind::Sent { linked.link } else { linked.link.reversed() };
        let header = Bsdh {
            mid: mid::DATA,
            flags: 0,
            bufs: credits(&link.theirs().ring) as u16,
            length: length + Bsdh::LENGTH as u32,
            mseq: link.own().ring.posts(),
            mseq_ack: link.theirs().ring.posts(),
        };
        let addresses = [tcp::local_address(self.fd), tcp::peer_address(self.fd)];
        let ports = addresses.map(|address| address.map_or(0, |address| address.port()));
        attachment.ledger.trace.add(kind, ports, header, [credits(&linked.link.own().ring); 2]);
    }

    /// The bytes on SDP that TCP would still have in its send buffer.
    pub fn unsent(&self) -> u32 {
        let end = self.end;
        let is_on_ring = matches!(end.outbound(), Outbound::Ring | Outbound::Ending);
        let Some(Linked { link, .. }) = self.linked.filter(|_| is_on_ring) else { return 0 };
        let Ok(unread) = link.own().ring.observe() else { return 0 };
        let mut unsent =
            unread.length().saturating_sub(PEERS_BUFFER.min(end.window.load(Relaxed) / 2));
        if end.has(EndFlags::BRIDGED) {
            let acknowledged = link.theirs().acknowledged.load(Relaxed);
            unsent = unsent.max(unread.tail.position().wrapping_sub(acknowledged));
        }
        unsent.min(unread.length())
    }

    /// Makes the kernel's `struct tcp_info` tell of what has gone over SDP too.
    pub fn amend_tcp_info(&mut self, info: &mut [u8]) {
        let (end, unsent, (arrived, _)) = (self.end, self.unsent(), self.ring_bytes());
        let [written, read] = end.sdp_bytes.each_ref().map(|bytes| bytes.load(Relaxed));
        add_to_tcp_info(info, [written.saturating_sub(unsent.into()), read + arrived]);
        let mut amend = |offset: usize, change: &dyn Fn(u32) -> u32| {
            if let Some(word) = info.get_mut(offset..).and_then(<[u8]>::first_chunk_mut) {
                *word = change(u32::from_ne_bytes(*word)).to_ne_bytes();
            }
        };
        amend(field::NOT_SENT, &|bytes| bytes.saturating_add(unsent));
        let [sent_at, mut received_at] = end.active_at.each_ref().map(|time| time.load(Relaxed));
        if let Some(ring) = self.linked.map(|linked| &linked.link.theirs().ring) {
            received_at = received_at.max(ring.stamp_after(ring.posts()));
        }
        let times = [
            (field::LAST_DATA_SENT, sent_at),
            (field::LAST_DATA_RECEIVED, received_at),
            (field::LAST_ACK_RECEIVED, sent_at.max(received_at)),
        ];
        for (offset, time) in times.into_iter().filter(|(_, time)| *time != 0) {
            let milliseconds = absence::now().saturating_sub(time) / 1_000_000;
            amend(offset, &|kernels| u64::from(kernels).min(milliseconds) as u32);
        }
    }
}
