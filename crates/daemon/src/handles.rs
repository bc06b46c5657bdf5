//! Names for things that live in the daemon, and that several of its parts mention.
//!
//! Calls and records in shared memory have bare numbers, which get their type as they come in.

use std::fmt;

/// Defines handles that a program knows as 32 bits.
macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(pub u32);

        impl From<$name> for u32 {
            fn from(handle: $name) -> Self {
                handle.0
            }
        }

        impl fmt::LowerHex for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    )*};
}

handles! {
    /// Names an open device, and the FIFO of its asynchronous events.
    ContextId,
    /// Names a protection domain.
    PdId,
    /// Names a completion channel, and its FIFO.
    CompletionChannelId,
    /// Names a CQ: its index, with a generation above that.
    CqId,
    /// Names a receive queue: an SRQ, or a QP's own, which has the QP's index.
    ReceiveQueueId,
    /// Names a memory region or a window, by the part of its key that never changes.
    KeyIndex,
    /// Names one process's opening of an XRC domain.
    OpeningId,
}

impl KeyIndex {
    pub fn of(key: u32) -> Self {
        Self(key >> 8)
    }
}

/// Names an injected fault, or an outage that one has caused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FaultId(pub u32);

/// Names one end of an SDP link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LinkSerial(pub u64);
