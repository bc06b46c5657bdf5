//! Counting successful messages.

use softib_shm::atomic::AtomicU64;
use softib_shm::atomic::Ordering::Relaxed;
use softib_shm::shared_struct;
use softib_wire::Mtu;

shared_struct! {
    /// Of one role of a QP. Concurrent datagram senders may lose a count.
    pub struct Traffic {
        messages: AtomicU64,
        bytes: AtomicU64,
        /// Request packets beyond each message's first.
        further_packets: AtomicU64,
        /// The part that READs and atomics bring back.
        fetched_bytes: AtomicU64,
        fetched_packets: AtomicU64,
    }
}

/// Payload in one direction. Acknowledgements and repeats do not count.
#[derive(Clone, Copy, Debug, Default)]
pub struct Flow {
    pub packets: u64,
    pub bytes: u64,
}

#[inline(always)]
fn add(counter: &AtomicU64, amount: u32) {
    counter.store(counter.load(Relaxed).wrapping_add(amount.into()), Relaxed);
}

impl Traffic {
    #[inline(always)]
    pub fn count(&self, bytes: u32, fetches: bool, mtu: Mtu) {
        add(&self.messages, 1);
        add(&self.bytes, bytes);
        if fetches {
            add(&self.fetched_bytes, bytes);
            add(&self.fetched_packets, mtu.packets(bytes));
        } else if bytes > Mtu::Bytes256.bytes() {
            add(&self.further_packets, mtu.packets(bytes) - 1);
        }
    }

    pub fn messages(&self) -> u64 {
        self.messages.load(Relaxed)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// From the requester to the responder, and back.
    pub fn flows(&self) -> [Flow; 2] {
        let fetched = self.fetched_bytes.load(Relaxed);
        [
            Flow {
                packets: self.messages().wrapping_add(self.further_packets.load(Relaxed)),
                bytes: self.bytes().saturating_sub(fetched),
            },
            Flow { packets: self.fetched_packets.load(Relaxed), bytes: fetched },
        ]
    }

    pub(super) fn clear(&self) {
        let Self { messages, bytes, further_packets, fetched_bytes, fetched_packets } = self;
        for counter in [messages, bytes, further_packets, fetched_bytes, fetched_packets] {
            counter.store(0, Relaxed);
        }
    }
}
