//! Who is to be woken when a stream changes.
//!
//! A subscription lasts for one signal. Whoever can write here can make waiters of this one stream
//! wake too often or not at all, and nothing else.

use crate::atomic::Ordering::{Relaxed, SeqCst};
use crate::atomic::{AtomicU64, fence};
use crate::shared_struct;

const INTEREST_BITS: u32 = 3;
const KEY_BITS: u32 = 21;

/// What a waiter waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interest(pub u8);

impl Interest {
    pub const BYTES: Self = Self(1);
    pub const ROOM: Self = Self(2);
    /// Every waiter has this one.
    pub const NEWS: Self = Self(4);

    #[inline]
    pub fn of(bytes: bool, room: bool) -> Self {
        Self(u8::from(bytes) | u8::from(room) << 1 | Self::NEWS.0)
    }

    #[inline]
    pub fn includes(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

/// A waker, of 40 bits, and which of the things that it waits for this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subscriber {
    pub waker: u64,
    pub key: u32,
}

impl Subscriber {
    pub const WAKER_BITS: u32 = u64::BITS - KEY_BITS - INTEREST_BITS;

    fn bits(self) -> u64 {
        self.waker << KEY_BITS | u64::from(self.key % (1 << KEY_BITS))
    }

    fn of(slot: u64) -> Self {
        let bits = slot >> INTEREST_BITS;
        Self { waker: bits >> KEY_BITS, key: bits as u32 % (1 << KEY_BITS) }
    }
}

shared_struct! {
    /// A fixed table of the subscribers that wait on one stream.
    #[derive(Default)]
    pub struct Waiters {
        slots: [AtomicU64; 7],
    }
}

impl Waiters {
    /// Asks for `subscriber` to be woken. False if too many others wait. Look at the stream again
    /// before sleeping.
    pub fn subscribe(&self, subscriber: Subscriber, interest: Interest) -> bool {
        let wanted = subscriber.bits() << INTEREST_BITS | u64::from(interest.0);
        let take = |fits: fn(u64, u64) -> bool| {
            self.slots.iter().any(|slot| {
                let old = slot.load(Relaxed);
                fits(old >> INTEREST_BITS, subscriber.bits())
                    && slot.compare_exchange(old, old | wanted, SeqCst, Relaxed).is_ok()
            })
        };
        let is_subscribed = take(|old, own| old == own) || take(|old, _| old == 0);
        fence(SeqCst);
        is_subscribed
    }

    /// Withdraws all of a subscriber's interests.
    pub fn unsubscribe(&self, subscriber: Subscriber) {
        for slot in &self.slots {
            let old = slot.load(Relaxed);
            if old >> INTEREST_BITS == subscriber.bits() {
                let _ = slot.compare_exchange(old, 0, Relaxed, Relaxed);
            }
        }
    }

    /// Takes those who wait for `what`. A fence comes between the change and this.
    #[inline]
    pub fn signal(&self, what: Interest, mut wake: impl FnMut(Subscriber)) {
        for slot in &self.slots {
            if slot.load(Relaxed) & u64::from(what.0) != 0 {
                // Before the wake-up, after which the waiter may subscribe again at once.
                let taken = slot.swap(0, SeqCst);
                if taken != 0 {
                    wake(Subscriber::of(taken));
                }
            }
        }
    }

    pub fn clear(&self) {
        for slot in &self.slots {
            slot.store(0, Relaxed);
        }
    }
}
