//! Names for things that live in the daemon, and that several of its parts mention.
//!
//! Calls and records in shared memory have bare numbers, which get their type as they come in.

use std::fmt;
use std::ops::{Index, IndexMut};

use softib_adapter::fabric::index_of;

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
    /// The number of a QP, of a program or of a bridge: its index, with an incarnation above that.
    Qpn,
    /// Names a receive queue: an SRQ, or a QP's own, which has the QP's index.
    ReceiveQueueId,
    /// Names a memory region or a window, by the part of its key that never changes.
    KeyIndex,
    /// Names one process's opening of an XRC domain.
    OpeningId,
}

impl Qpn {
    /// Where its record is. Bells and claims name it by that.
    pub fn index(self) -> u32 {
        index_of(self.0)
    }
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

/// Names an adapter, until the subnet is rebuilt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AdapterId(pub u16);

/// One value for each adapter.
pub struct ByAdapter<T>(Vec<T>);

impl<T> ByAdapter<T> {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn ids(&self) -> impl Iterator<Item = AdapterId> + Clone + use<T> {
        (0..self.0.len() as u16).map(AdapterId)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }

    pub fn get(&self, id: AdapterId) -> Option<&T> {
        self.0.get(usize::from(id.0))
    }

    /// The first adapter whose value is `wanted`.
    pub fn find(&self, wanted: impl Fn(&T) -> bool) -> Option<AdapterId> {
        self.0.iter().position(wanted).map(|index| AdapterId(index as u16))
    }

    pub fn map<U>(&self, convert: impl Fn(&T) -> U) -> ByAdapter<U> {
        ByAdapter(self.0.iter().map(convert).collect())
    }

    /// Adds the value of a new adapter.
    pub fn push(&mut self, value: T) -> AdapterId {
        self.0.push(value);
        AdapterId(self.0.len() as u16 - 1)
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}

impl<T> Default for ByAdapter<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Index<AdapterId> for ByAdapter<T> {
    type Output = T;

    fn index(&self, id: AdapterId) -> &T {
        &self.0[usize::from(id.0)]
    }
}

impl<T> IndexMut<AdapterId> for ByAdapter<T> {
    fn index_mut(&mut self, id: AdapterId) -> &mut T {
        &mut self.0[usize::from(id.0)]
    }
}
