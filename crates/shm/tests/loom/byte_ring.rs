//! A byte stream: its reader against its writer, a recall, a seal, and a sleeper's subscription.

use std::rc::Rc;

use loom::cell::Cell;
use softib_shm::byte_ring::{ByteRing, Head, INLINE_BYTES, RING_BYTES, Tail};
use softib_shm::{Interest, Subscriber, Waiters};

use crate::{explore, spawn};

/// Only the start of the ring. Each byte is its position in the stream, plus one.
#[derive(Default)]
struct Stream {
    ring: ByteRing,
    bytes: [Cell<u8>; 4],
    waiters: Waiters,
    /// Its five words multiply the schedules, so only one model has it.
    uses_inline: bool,
}

impl Stream {
    /// An empty ring starts again, over bytes that the reader has had.
    fn write(&self) {
        let tail = self.ring.tail();
        let is_empty = self.ring.head().position() == tail.position();
        let start = if is_empty { tail.rewound() } else { tail };
        let byte = start.position() as u8 + 1;
        self.bytes[start.offset() as usize].set(byte);
        self.ring.post(start, 1, self.uses_inline.then_some(&[byte; INLINE_BYTES]), 0);
    }

    /// What the reader may keep. With `ends`, it also ends the ring.
    fn read(&self, ends: bool) -> Vec<u8> {
        let unread = self.ring.unread().unwrap();
        if unread.head.is_recalled() {
            return Vec::new();
        }
        let taken = match self.uses_inline.then(|| self.ring.inline(unread)).flatten() {
            Some(inline) => inline[..unread.length() as usize].to_vec(),
            None => self.copy(unread.offset(), unread.length()),
        };
        let new =
            Head(unread.head.after(unread.length()).0 | if ends { Head::RECALLED } else { 0 });
        let is_kept = self.ring.consume(unread.head, new).unwrap();
        if is_kept { taken } else { Vec::new() }
    }

    fn copy(&self, offset: u32, length: u32) -> Vec<u8> {
        (offset..offset + length).map(|at| self.bytes[at as usize].get()).collect()
    }

    /// What the writer repeats on TCP.
    fn recall(&self) -> Vec<u8> {
        self.ring.mark(Head::RECALLED);
        let unread = self.ring.observe().unwrap();
        self.copy(unread.offset(), unread.length())
    }
}

#[test]
fn bytes_arrive_in_order_although_the_ring_starts_again() {
    explore(3, || {
        let stream = Rc::new(Stream::default());
        let writer = spawn(&stream, |stream| (0..3).for_each(|_| stream.write()));
        let mut read = [stream.read(false), stream.read(false)].concat();
        writer.join().unwrap();
        read.extend(stream.read(false));
        assert_eq!(read, [1, 2, 3]);
    });
}

#[test]
fn the_inline_copy_is_never_a_later_posts() {
    explore(2, || {
        let stream = Rc::new(Stream { uses_inline: true, ..Stream::default() });
        stream.write();
        let writer = spawn(&stream, Stream::write);
        let mut read = stream.read(false);
        writer.join().unwrap();
        read.extend(stream.read(false));
        assert_eq!(read, [1, 2]);
    });
}

#[test]
fn each_byte_is_either_read_or_recalled() {
    for reader_ends in [false, true] {
        explore(3, move || {
            let stream = Rc::new(Stream::default());
            let writer = spawn(&stream, |stream| {
                stream.write();
                stream.write();
                stream.recall()
            });
            let read = [stream.read(false), stream.read(reader_ends)].concat();
            assert_eq!([read, writer.join().unwrap()].concat(), [1, 2]);
        });
    }
}

#[test]
fn a_reader_cannot_end_a_sealed_ring_short_of_its_last_byte() {
    explore(3, || {
        let stream = Rc::new(Stream::default());
        let writer = spawn(&stream, |stream| {
            stream.write();
            stream.write();
            stream.ring.mark(Head::SEALED)
        });
        let mut read = stream.read(true);
        if writer.join().unwrap().is_recalled() {
            read.extend(stream.recall());
        } else {
            read.extend(stream.read(false));
        }
        assert_eq!(read, [1, 2]);
    });
}

#[test]
fn a_third_party_never_takes_a_moving_ring_for_corrupt() {
    explore(2, || {
        let stream = Rc::new(Stream::default());
        let writer = spawn(&stream, |stream| (0..2).for_each(|_| stream.write()));
        let reader = spawn(&stream, |stream| drop(stream.read(false)));
        assert!(stream.ring.observe().unwrap().length() <= 2);
        writer.join().unwrap();
        reader.join().unwrap();
    });
}

#[test]
fn a_sleeper_sees_the_post_or_is_woken() {
    const SLEEPER: Subscriber = Subscriber { waker: 7, key: 1 };
    // The second time, its subscription from an earlier wait is still there.
    for is_renewed in [false, true] {
        explore(4, move || {
            let stream = Rc::new(Stream::default());
            assert!(!is_renewed || stream.waiters.subscribe(SLEEPER, Interest::ROOM));
            let writer = spawn(&stream, |stream| {
                let mut woken = None;
                stream.write();
                stream.waiters.signal(Interest::BYTES, |sleeper| woken = Some(sleeper));
                woken
            });
            assert!(stream.waiters.subscribe(SLEEPER, Interest::BYTES));
            let has_seen = stream.ring.unread().unwrap().length() > 0;
            assert!(writer.join().unwrap() == Some(SLEEPER) || has_seen);
        });
    }
}

#[test]
fn a_lying_writer_cannot_lead_the_reader_out_of_the_ring() {
    for lie in [u64::MAX, u64::MAX << 32 | 5, RING_BYTES.into(), u64::from(RING_BYTES) + 1] {
        explore(3, move || {
            let stream = Rc::new(Stream::default());
            let liar = spawn(&stream, move |stream| {
                stream.ring.post(Tail(lie), 0, Some(&[0; INLINE_BYTES]), 0);
                stream.ring.set_head(Head(lie.rotate_left(7)));
            });
            if let Ok(unread) = stream.ring.unread() {
                assert!(unread.offset() < RING_BYTES && unread.length() <= RING_BYTES);
                let is_kept = stream.ring.consume(unread.head, unread.head.after(unread.length()));
                assert!(is_kept != Ok(false) || stream.ring.head().is_recalled());
            }
            liar.join().unwrap();
        });
    }
}
