//! Feeds a Hello and then SDP messages to the daemon's side of a real link, while a program reads
//! and writes at the other. Each side must get just the other's bytes, until the program writes
//! garbage over the link. From then on, nothing may panic or leave the link's memory.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use softib_sdp::{LARGEST_PAYLOAD, WINDOW};
use softib_sdp_link::{Announcement, Crossing, Link, LinkMemory, Statistics};
use softib_shm::byte_ring::{Head, RING_BYTES};
use softib_shm::{Interest, Sealed};
use softib_wire::sdp::{Bsdh, Buffers, Hello, HelloAck, mid};

static MEMORY: LazyLock<Sealed<LinkMemory>> = LazyLock::new(zeroed);
static STATISTICS: LazyLock<Sealed<Statistics>> = LazyLock::new(zeroed);

fn zeroed<T: softib_shm::Shared>() -> Sealed<T> {
    Sealed::map(Sealed::<T>::create_file(c"fuzz").unwrap()).unwrap()
}

/// Everything in the link but the rings' bytes.
fn control_words() -> &'static [AtomicU64] {
    let words = 2 * size_of_val(Link::new(&MEMORY, 0).own()) / size_of::<u64>();
    // SAFETY: the link starts with its two halves, which are made of atomics.
    unsafe { std::slice::from_raw_parts(std::ptr::from_ref(&**MEMORY).cast(), words) }
}

/// A prime, so that bytes which are out of place by a page or a ring differ.
const PERIOD: usize = 251;
static PATTERN: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..WINDOW as usize + PERIOD).map(|index| (index % PERIOD) as u8).collect());

/// What both streams hold from `position` on.
fn pattern(position: u32, length: usize) -> &'static [u8] {
    &PATTERN[position as usize % PERIOD..][..length]
}

fn size(input: &mut Unstructured) -> Result<u32> {
    Ok(match input.arbitrary::<u8>()? {
        small @ ..128 => small.into(),
        near @ ..240 => 4096 - u32::from(near % 64),
        _ => input.int_in_range(0..=LARGEST_PAYLOAD)?,
    })
}

struct Bridge {
    /// As the program sees it.
    link: Link<'static>,
    crossing: Crossing,
    /// For each direction: the newest message, and the bytes so far.
    delivered: (u32, u32),
    collected: (u32, u32),
    is_spoilt: bool,
}

impl Bridge {
    fn read(&self, most: u32) -> Option<()> {
        let ring = &self.link.theirs().ring;
        let unread = ring.unread().inspect_err(|_| assert!(self.is_spoilt)).ok()?;
        let (mut position, length) = (unread.head.position(), unread.length().min(most));
        let _ = (ring.inline(unread), ring.stamp_after(most));
        self.link.reversed().with_bytes(unread.offset(), length, |start, length| {
            // SAFETY: the part is in the ring, and no other thread writes there.
            let bytes = unsafe { std::slice::from_raw_parts(start, length) }.to_vec();
            assert!(self.is_spoilt || bytes == pattern(position, length), "wrong at {position}");
            position = position.wrapping_add(length as u32);
        });
        ring.consume(unread.head, unread.head.after(length)).ok().map(drop)
    }

    fn write(&self, most: u32) -> Option<()> {
        let ring = &self.link.own().ring;
        let length = most.min(RING_BYTES - ring.observe().ok()?.length());
        let tail = self.link.place_for(length);
        let mut position = tail.position();
        self.link.with_bytes(tail.offset(), length, |start, length| {
            // SAFETY: the part is in the ring.
            unsafe { start.copy_from(pattern(position, length).as_ptr(), length) };
            position = position.wrapping_add(length as u32);
        });
        ring.post(tail, length, None, 0);
        self.link.theirs().signal(Interest::BYTES, drop);
        Some(())
    }

    /// `None` if the daemon would end the connection.
    fn forge(&mut self, input: &mut Unstructured, is_wild: bool) -> Option<()> {
        let (mid, [flags, bufs, lag]) = input.arbitrary::<(u8, [u8; 3])>().ok()?;
        let mid = if mid < 64 { mid % 16 } else { mid::DATA };
        let body = match mid {
            mid::DATA => pattern(self.delivered.1, size(input).ok()? as usize),
            _ => input.bytes(usize::from(flags >> 4)).ok()?,
        };
        let mut header = Bsdh {
            mid,
            flags,
            bufs: bufs.into(),
            length: (Bsdh::LENGTH + body.len()) as u32,
            mseq: self.delivered.0 + 1,
            mseq_ack: self.collected.0.wrapping_sub((lag / 4).into()),
        };
        if is_wild {
            header = Bsdh { mid, ..Bsdh::from_bytes(input.arbitrary().ok()?) };
        }
        let message = [&header.emit(), body].concat();
        self.crossing.deliver(Some(self.link), &message, &STATISTICS, 0).ok()?;
        if !matches!(mid, mid::SUSP_COMM | mid::SUSP_COMM_ACK) {
            self.delivered.0 += 1;
            self.delivered.1 += if mid == mid::DATA { body.len() as u32 } else { 0 };
        }
        Some(())
    }

    fn collect(&mut self, is_thorough: bool) -> Option<()> {
        let outcome = self.crossing.collect(self.link, is_thorough, &STATISTICS, |message| {
            let (header, body) = message.split_first_chunk().unwrap();
            let header = Bsdh::from_bytes(*header);
            assert!(header.length as usize == message.len());
            assert!(message.len() <= Crossing::LONGEST_MESSAGE);
            if !matches!(header.mid, mid::SUSP_COMM | mid::SUSP_COMM_ACK) {
                self.collected.0 += 1;
                assert_eq!(header.mseq, self.collected.0);
            }
            if header.mid == mid::DATA {
                let is_right = body == pattern(self.collected.1, body.len());
                assert!(self.is_spoilt || is_right, "wrong bytes were sent");
                self.collected.1 += body.len() as u32;
            }
        });
        let _ = (self.crossing.is_over(self.link), self.crossing.awaits_answer(self.link));
        outcome.inspect_err(|_| assert!(self.is_spoilt)).ok()
    }

    fn spoil(&mut self, input: &mut Unstructured, is_near_miss: bool) -> Option<()> {
        let word = input.choose(control_words()).ok()?;
        let garbage = match is_near_miss {
            true => word.load(Relaxed) ^ 1 << (input.arbitrary::<u8>().ok()? % 64),
            false => input.arbitrary().ok()?,
        };
        word.store(garbage, Relaxed);
        self.is_spoilt = true;
        Some(())
    }

    fn step(&mut self, input: &mut Unstructured) -> Option<()> {
        let control: u8 = input.arbitrary().ok()?;
        let (is_set, own) = (control & 0x80 != 0, self.link.own());
        let has_ended = own.announcement().has(Announcement::RECALLING | Announcement::SEALING);
        match control & 0xf {
            0..6 => self.forge(input, control >> 4 == 0xf)?,
            6 => self.spoil(input, is_set)?,
            7 | 8 => self.collect(is_set)?,
            9 | 10 => self.read(size(input).ok()?)?,
            11..14 if !has_ended => self.write(size(input).ok()?)?,
            14 => drop(own.announce(1 << ((control >> 4) % 9))),
            _ if is_set => drop(self.link.theirs().ring.mark(Head::RECALLED)),
            _ => own.nudge(),
        }
        Some(())
    }
}

fn check_greetings(data: &[u8]) {
    if let Some(hello) = Hello::parse(data) {
        assert_eq!(Hello::parse(&hello.emit()), Some(hello));
        if let (Some(buffers), (source, destination)) = (hello.buffers(), hello.ends()) {
            let again = Hello::new(source, destination, buffers);
            assert_eq!((again.buffers(), again.ends()), (hello.buffers(), hello.ends()));
        }
    }
    if let Some(buffers) = HelloAck::parse(data).and_then(|ack| ack.buffers()) {
        assert_eq!(HelloAck::new(buffers).buffers(), Some(buffers));
    }
}

pub fn check(data: &[u8]) {
    check_greetings(data);
    let mut input = Unstructured::new(data);
    let Ok((count, size)) = input.arbitrary() else { return };
    let Some(peer) = HelloAck::new(Buffers { count, size }).buffers() else { return };

    for word in control_words() {
        word.store(0, Relaxed);
    }
    let (link, crossing) = (Link::new(&MEMORY, 0), Crossing::new(peer));
    let (delivered, collected, is_spoilt) = Default::default();
    let mut bridge = Bridge { link, crossing, delivered, collected, is_spoilt };
    while !input.is_empty() && bridge.step(&mut input).is_some() {}
}
