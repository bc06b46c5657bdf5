//! The positions of a byte stream from one process to another that it does not trust.
//!
//! The writer moves the tail and the reader the head. Either may end the ring with a mark on the
//! head, whose one update says exactly which bytes the reader has had. Nobody waits for anybody, and
//! any value of any word is safe: offsets stay within the ring, or the ring counts as corrupt.

use crate::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::atomic::{AtomicU64, fence};
use crate::{Line, shared_struct};

pub const RING_BYTES: u32 = 2 << 20;
/// A post of up to this many bytes has a copy in the tail's cache line.
pub const INLINE_BYTES: usize = 40;
const INLINE_WORDS: usize = INLINE_BYTES / 8;
const STAMPS: u32 = 8;

/// The other side has broken the rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

/// How far the writer has got: an offset in the ring, above a position in the stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tail(pub u64);

impl Tail {
    #[inline]
    pub fn position(self) -> u32 {
        self.0 as u32
    }

    #[inline]
    pub fn offset(self) -> u32 {
        (self.0 >> 32) as u32 % RING_BYTES
    }

    /// The same position at the start of the ring, which must be empty.
    #[inline]
    #[must_use]
    pub fn rewound(self) -> Self {
        Self(self.position().into())
    }

    /// The tail after `length` further bytes.
    #[inline]
    #[must_use]
    pub fn after(self, length: u32) -> Self {
        let offset = self.offset().wrapping_add(length) % RING_BYTES;
        Self(u64::from(offset) << 32 | u64::from(self.position().wrapping_add(length)))
    }
}

/// How far the reader has got: marks, above a position in the stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head(pub u64);

impl Head {
    /// The reader takes no further byte from the ring. The writer repeats the rest elsewhere.
    pub const RECALLED: u64 = 1 << 32;
    /// The tail moves no further, and the reader takes what is before it.
    pub const SEALED: u64 = 1 << 33;

    #[inline]
    pub fn position(self) -> u32 {
        self.0 as u32
    }

    #[inline]
    pub fn is_recalled(self) -> bool {
        self.0 & Self::RECALLED != 0
    }

    #[inline]
    pub fn is_marked(self) -> bool {
        self.0 & (Self::RECALLED | Self::SEALED) != 0
    }

    /// The head after `length` further bytes, with the same marks.
    #[inline]
    #[must_use]
    pub fn after(self, length: u32) -> Self {
        Self(self.0 >> 32 << 32 | u64::from(self.position().wrapping_add(length)))
    }
}

/// The bytes between a head and a tail, which fit in the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unread {
    pub head: Head,
    pub tail: Tail,
}

impl Unread {
    /// What lies from `head` to `tail`, unless that is more than the ring holds.
    #[inline]
    pub fn between(head: Head, tail: Tail) -> Result<Self, Corrupt> {
        let unread = Self { head, tail };
        if unread.length() <= RING_BYTES { Ok(unread) } else { Err(Corrupt) }
    }

    #[inline]
    pub fn length(self) -> u32 {
        self.tail.position().wrapping_sub(self.head.position())
    }

    /// The offset in the ring of the first unread byte.
    #[inline]
    pub fn offset(self) -> u32 {
        self.tail.offset().wrapping_sub(self.length()) % RING_BYTES
    }
}

shared_struct! {
    /// The newest post, in one cache line.
    #[derive(Default)]
    struct Post {
        tail: AtomicU64,
        /// Its number, above the end and the length of what `inline` holds.
        tag: AtomicU64,
        stamp: AtomicU64,
        inline: [AtomicU64; INLINE_WORDS],
    }

    /// The shared positions of a ring of bytes with one writer and one reader.
    #[derive(Default)]
    pub struct ByteRing {
        post: Line<Post>,
        head: Line<AtomicU64>,
        /// The times of the last posts, by their numbers.
        stamps: Line<[AtomicU64; STAMPS as usize]>,
    }
}

#[inline]
fn inline_tag(end: Tail, length: u32) -> u32 {
    end.position() << 8 | length
}

impl ByteRing {
    #[inline]
    pub fn tail(&self) -> Tail {
        Tail(self.post.tail.load(Acquire))
    }

    #[inline]
    pub fn head(&self) -> Head {
        Head(self.head.load(Acquire))
    }

    /// Fetches the line that a post will write, which its reader has probably taken.
    #[inline]
    pub fn prepare_post(&self) {
        crate::prefetch_for_write(&*self.post);
    }

    /// What the reader has yet to read. If the head is sealed, the tail is the last.
    #[inline]
    pub fn unread(&self) -> Result<Unread, Corrupt> {
        let head = self.head();
        Unread::between(head, self.tail())
    }

    /// What was unread at one moment, or less, for a third party under whom head and tail may move.
    pub fn observe(&self) -> Result<Unread, Corrupt> {
        let tail = self.tail();
        let head = self.head();
        let is_overtaken = head.position().wrapping_sub(tail.position())
            <= self.tail().position().wrapping_sub(tail.position());
        Unread::between(head, if is_overtaken { Tail(head.position().into()) } else { tail })
    }

    /// How many posts there have been.
    #[inline]
    pub fn posts(&self) -> u32 {
        (self.post.tag.load(Relaxed) >> 32) as u32
    }

    /// Publishes `length` bytes that have been put in the ring at `start`, and gives the post's
    /// number. `inline` repeats them, if they are few. The writer's later loads follow the post.
    #[inline]
    pub fn post(
        &self,
        start: Tail,
        length: u32,
        inline: Option<&[u8; INLINE_BYTES]>,
        stamp: u64,
    ) -> u32 {
        let post = &*self.post;
        let end = start.after(length);
        let number = self.posts().wrapping_add(1);
        self.stamps[(number % STAMPS) as usize].store(stamp, Relaxed);
        let tag = u64::from(number) << 32;
        post.tag.store(tag, Relaxed);
        if let Some(inline) = inline {
            fence(Release);
            for (word, bytes) in post.inline.iter().zip(inline.as_chunks().0) {
                word.store(u64::from_ne_bytes(*bytes), Relaxed);
            }
            post.tag.store(tag | u64::from(inline_tag(end, length)), Release);
        }
        post.stamp.store(stamp, Relaxed);
        post.tail.store(end.0, Release);
        fence(SeqCst);
        number
    }

    /// The unread bytes, if they are just those that the tail's cache line has.
    #[inline]
    pub fn inline(&self, unread: Unread) -> Option<[u8; INLINE_BYTES]> {
        let tag = self.post.tag.load(Acquire);
        let length = unread.length();
        if length as usize > INLINE_BYTES || tag as u32 != inline_tag(unread.tail, length) {
            return None;
        }
        let mut inline = [0; INLINE_BYTES];
        for (bytes, word) in inline.as_chunks_mut().0.iter_mut().zip(&self.post.inline) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        fence(Acquire);
        (self.post.tag.load(Relaxed) == tag).then_some(inline)
    }

    /// When the post after number `seen` was made, or the oldest that is remembered.
    pub fn stamp_after(&self, seen: u32) -> u64 {
        let newest = self.posts();
        match newest.wrapping_sub(seen).min(STAMPS) {
            0 | 1 => self.post.stamp.load(Relaxed),
            count => self.stamps[(newest.wrapping_sub(count - 1) % STAMPS) as usize].load(Relaxed),
        }
    }

    /// Moves the head from `old` to `new`, which may have a mark. False if the other side has
    /// recalled the bytes first. The reader's later loads follow the update.
    #[inline]
    pub fn consume(&self, old: Head, new: Head) -> Result<bool, Corrupt> {
        let mut outcome = self.head.compare_exchange(old.0, new.0, SeqCst, SeqCst);
        if outcome == Err(old.0 | Head::SEALED) {
            // The tail that the reader has seen may not be the last, so it cannot end the ring.
            if new.is_recalled() {
                return Ok(false);
            }
            let [old, new] = [old, new].map(|head| head.0 | Head::SEALED);
            outcome = self.head.compare_exchange(old, new, SeqCst, SeqCst);
        }
        crate::atomic::fence_after_update();
        match outcome {
            Ok(_) => Ok(true),
            Err(found) if Head(found).is_recalled() => Ok(false),
            Err(_) => Err(Corrupt),
        }
    }

    /// Marks the head, which is given as it is afterwards. A recall outweighs a seal.
    pub fn mark(&self, mark: u64) -> Head {
        Head(self.head.fetch_or(mark, SeqCst) | mark)
    }

    /// Overwrites the head, for one who stands in for a distant reader.
    pub fn set_head(&self, head: Head) {
        self.head.store(head.0, SeqCst);
    }
}
