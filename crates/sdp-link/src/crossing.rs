//! The daemon as the other end of a link whose bytes go on as packets.
//!
//! The bytes cross as SDP's Data messages, under its credits. Two messages that take no credit
//! copy the rest of each link to the other host: SuspComm has an end's announcement, and follows the
//! bytes before it; SuspCommAck has the head of the ring that it reads.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use softib_sdp::{LARGEST_PAYLOAD, Message, Stream, WINDOW};
use softib_shm::byte_ring::{Head, RING_BYTES, Unread};
use softib_shm::{Interest, Subscriber};
use softib_wire::sdp::{Bsdh, Buffers, mid};

use crate::link::{Announcement, Half, Link};
use crate::{Counter, Histogram, Reason, Statistics};

/// Less than this of reading is told only now and then.
const REPORT_BYTES: u32 = 2 << 10;
/// The daemon's place among a link's waiters.
const DAEMON: Subscriber = Subscriber { waker: 1, key: 0 };

/// A message from the network that is not SDP, or a link that the program has spoilt.
#[derive(Debug)]
pub struct Garbage;

/// The daemon's state as the stand-in for a link's distant end.
pub struct Crossing {
    stream: Stream,
    /// What the other host has been told.
    told: Announcement,
    told_head: Head,
    /// What it has told us: its end's announcement, and the count at which that moved.
    theirs: (Announcement, u64),
}

/// Its header has no sequence number, so `small` goes in that place.
fn without_credit(mid: u8, small: u32, large: u64) -> Vec<u8> {
    let length = (Bsdh::LENGTH + size_of_val(&large)) as u32;
    [&Bsdh { mid, length, mseq: small, ..Bsdh::default() }.emit()[..], &large.to_be_bytes()]
        .concat()
}

/// Whether nothing more will become of the ring that this half writes.
fn is_settled(half: &Half) -> bool {
    let has_ended = |unread: Unread| {
        let is_complete = half.announcement().is_done_repeating();
        unread.head.is_marked() && (unread.length() == 0 || is_complete)
    };
    half.ring.observe().map_or(true, has_ended)
}

impl Crossing {
    pub const LONGEST_MESSAGE: usize = Bsdh::LENGTH + LARGEST_PAYLOAD as usize;

    /// Starts a crossing. `peer` is from the distant end's Hello or HelloAck.
    pub fn new(peer: Buffers) -> Self {
        let (told, told_head, theirs) = Default::default();
        Self { stream: Stream::new(peer), told, told_head, theirs }
    }

    pub fn is_peer_leaving(&self) -> bool {
        self.theirs.0.has(Announcement::LEAVING)
    }

    /// Whether our side waits for the other host to mark a ring.
    pub fn awaits_answer(&self, link: Link) -> bool {
        let lacks_mark = |half: &Half| !half.ring.head().is_marked();
        (self.told.has(Announcement::RECALLING | Announcement::SEALING) && lacks_mark(link.own()))
            || (self.told.has(Announcement::LEAVING) && lacks_mark(link.theirs()))
    }

    /// Whether the program has read bytes that the other host does not know of, or may do so
    /// without a word.
    pub fn has_news_to_come(&self, link: Link) -> bool {
        let ring = &link.theirs().ring;
        !self.told_head.is_marked() && ring.tail().position() != self.told_head.position()
    }

    /// Whether both directions are back on TCP, and the other host has been told.
    pub fn is_over(&self, link: Link) -> bool {
        is_settled(link.own())
            && is_settled(link.theirs())
            && self.told == link.own().announcement()
            && self.told_head.is_marked()
    }

    /// Shows a program that has just come what the other host has said so far.
    pub fn present(&self, link: Link) {
        let (announcement, tcp_bytes) = self.theirs;
        let proxy = link.theirs();
        proxy.cpu.store(u32::MAX, Relaxed);
        proxy.tcp_bytes.store(tcp_bytes, Relaxed);
        proxy.announce(Announcement::ANSWERED);
        proxy.copy_announcement(announcement);
        if announcement.has(Announcement::RECALLING) {
            proxy.ring.mark(Head::RECALLED);
        } else if announcement.has(Announcement::SEALING) {
            proxy.ring.mark(Head::SEALED);
        }
    }

    /// Has the program say when its announcement changes, although nothing can cross yet.
    pub fn await_announcement(link: Link) {
        link.theirs().waiters().subscribe(DAEMON, Interest::NEWS);
    }

    /// The other host has a message that [`Self::collect`] gave.
    pub fn note_acknowledged(link: Link, message: &[u8]) {
        if let Some((header, payload)) = message.split_first_chunk()
            && Bsdh::from_bytes(*header).mid == mid::DATA
        {
            link.theirs().acknowledged.fetch_add(payload.len() as u32, Relaxed);
        }
    }

    /// Nothing further will cross.
    pub fn finish(link: Link, reason: Reason) {
        link.theirs().announce_with(Announcement::BROKEN, reason);
    }

    /// Gives each message that is due. With `is_thorough`, even a little reading is told.
    pub fn collect(
        &mut self,
        link: Link,
        is_thorough: bool,
        statistics: &Statistics,
        mut each: impl FnMut(Vec<u8>),
    ) -> Result<(), Garbage> {
        let inbound = &link.theirs().ring;
        let unreported = inbound.tail().position().wrapping_sub(self.told_head.position());
        link.theirs().waiters().subscribe(DAEMON, Interest::of(true, unreported >= REPORT_BYTES));
        link.theirs().low_water.store(RING_BYTES, Relaxed);

        let head = inbound.head();
        let newly_read = head.position().wrapping_sub(self.told_head.position());
        if newly_read > unreported {
            return Err(Garbage);
        }
        let is_due = is_thorough || head.is_marked() || newly_read >= REPORT_BYTES;
        if head != self.told_head && is_due {
            self.stream.consume(newly_read.into());
            self.told_head = head;
            each(without_credit(mid::SUSP_COMM_ACK, 0, head.0));
        }

        // In this order, so that the announcement follows all that was posted before it.
        let announcement = link.own().announcement();
        let tail = link.own().ring.tail();
        let after_bytes = Announcement::RECALLING | Announcement::SEALING | Announcement::REPEATED;
        let tell =
            |told: &mut Announcement, announcement: Announcement, each: &mut dyn FnMut(Vec<u8>)| {
                if std::mem::replace(told, announcement) != announcement {
                    each(without_credit(
                        mid::SUSP_COMM,
                        announcement.0,
                        link.own().tcp_bytes.load(Relaxed),
                    ));
                }
            };
        if !self.told.has(after_bytes) {
            let unsent = Unread::between(Head(self.stream.sent_bytes as u32 as u64), tail);
            let unsent = unsent.map_err(|_| Garbage)?;
            if unsent.length() > 0 {
                // The move may have come between the two loads.
                let early = Announcement(announcement.0 & !after_bytes | Announcement::MOVED);
                tell(&mut self.told, early, &mut each);
            }
            if !self.send_bytes(link, unsent, statistics, &mut each) {
                return Ok(());
            }
        }
        if announcement.has(after_bytes) {
            self.stream.shut_down();
        }
        self.send_controls(statistics, &mut each);
        let moved = self.told.0 & Announcement::MOVED;
        tell(&mut self.told, Announcement(announcement.0 | moved), &mut each);
        Ok(())
    }

    /// False if some wait for credits.
    fn send_bytes(
        &mut self,
        link: Link,
        mut unsent: Unread,
        statistics: &Statistics,
        each: &mut impl FnMut(Vec<u8>),
    ) -> bool {
        loop {
            if self.stream.is_cramped(unsent.length() as usize) {
                self.stream.ask_for_window(WINDOW);
            }
            self.send_controls(statistics, each);
            let Some(message) = self.stream.next_data(unsent.length() as usize) else {
                return unsent.length() == 0;
            };
            let mut bytes = Vec::with_capacity(message.header.length as usize);
            bytes.extend(message.header.emit());
            link.with_bytes(unsent.offset(), message.payload(), |from, length| {
                // SAFETY: the part is in the ring, and stays as it is until its reader has had it.
                bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(from, length) });
            });
            self.stream.note_sent(&message);
            unsent.head = unsent.head.after(message.payload());
            each(bytes);
        }
    }

    /// The programs count the messages that have a payload.
    fn send_controls(&mut self, statistics: &Statistics, each: &mut impl FnMut(Vec<u8>)) {
        while let Some(message) = self.stream.next_control() {
            let mut bytes = message.header.emit().to_vec();
            if message.header.length as usize > Bsdh::LENGTH {
                bytes.extend(message.size.to_be_bytes());
            }
            self.stream.note_sent(&message);
            statistics.add(Counter::for_message(message.header.mid), 1);
            statistics.add(Counter::PostSendCredits, (message.header.mid == mid::DATA).into());
            each(bytes);
        }
    }

    /// Takes a message from the other host. `link` is `None` until the connection is accepted.
    /// Gives what the program's sleepers may have waited for.
    pub fn deliver(
        &mut self,
        link: Option<Link>,
        bytes: &[u8],
        statistics: &Statistics,
        now: u64,
    ) -> Result<Interest, Garbage> {
        let (header, rest) = bytes.split_first_chunk().ok_or(Garbage)?;
        let header = Bsdh::from_bytes(*header);
        if header.length as usize != bytes.len() {
            return Err(Garbage);
        }
        let word = rest.first_chunk().copied().map(u64::from_be_bytes).ok_or(Garbage);
        let interest = match header.mid {
            mid::SUSP_COMM => {
                self.theirs = (Announcement(header.mseq), word?);
                link.inspect(|link| self.present(*link));
                Interest::NEWS
            }
            mid::SUSP_COMM_ACK => {
                let (ring, head) = (&link.ok_or(Garbage)?.own().ring, Head(word?));
                let sent = (self.stream.sent_bytes as u32).wrapping_sub(ring.head().position());
                if head.position().wrapping_sub(ring.head().position()) > sent {
                    return Err(Garbage);
                }
                ring.set_head(head);
                if head.is_marked() { Interest::NEWS } else { Interest::ROOM }
            }
            _ => {
                let size = rest.first_chunk().copied().map_or(0, u32::from_be_bytes);
                let (message, credits) = (Message { header, size }, self.stream.credits());
                self.stream.handle(&message).map_err(|_| Garbage)?;
                statistics.record(Histogram::CreditsBeforeUpdate, credits.into());
                if message.payload() == 0 {
                    return Ok(Interest(0));
                }
                Self::post(link.ok_or(Garbage)?.reversed(), rest, now)?;
                Interest::BYTES
            }
        };
        fence(SeqCst);
        Ok(interest)
    }

    fn post(proxy: Link, mut payload: &[u8], now: u64) -> Result<(), Garbage> {
        let (ring, length) = (&proxy.own().ring, payload.len() as u32);
        let unread = ring.observe().map_err(|_| Garbage)?;
        if unread.head.is_marked() || unread.length() + length > RING_BYTES {
            return Err(Garbage);
        }
        let start = proxy.place_for(length);
        proxy.with_bytes(start.offset(), length, |to, length| {
            // SAFETY: the parts are in the ring, and together as long as the payload.
            unsafe { to.copy_from_nonoverlapping(payload.as_ptr(), length) };
            payload = &payload[length..];
        });
        ring.post(start, length, None, now);
        Ok(())
    }
}
