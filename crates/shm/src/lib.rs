//! Shared memory, rings, wake-ups and access to other processes' memory.
//!
//! Any process may be stopped or killed at any instruction, and may write garbage. So nothing here
//! waits for another process without a bound, and every index that is read from shared memory is
//! checked against a size held privately.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("softib needs 64-bit Linux");

mod arena;
mod buffer;
pub mod byte_ring;
mod checkpoint;
pub mod clock;
pub mod completion_ring;
pub mod descriptor;
mod doorbell;
mod gate;
mod identity;
mod lease;
mod lock;
#[cfg(loom)]
mod modelled;
mod notify;
mod page_file;
mod patience;
mod peer;
mod prefetch;
mod published;
pub mod receive_ring;
mod restartable;
mod sealed;
mod shared;
#[cfg(simulation)]
pub mod simulated;
mod waiters;
mod watched;

pub use arena::{ARENA_BYTES, Arena, Table};
pub use buffer::Buffer;
pub use checkpoint::Checkpoint;
pub use doorbell::Doorbell;
pub use gate::{Gate, Gates, Passage};
pub use identity::Identity;
pub use lease::{Holder, Lease};
pub use lock::{SpinGuard, SpinLock, elide_locks_while_single_threaded, is_single_threaded};
pub use notify::{Firing, Notifier};
pub use page_file::{MappedShare, PAGE_FILE_BYTES, PageFile, SHARES, Share};
pub use patience::Patience;
pub use peer::{CopyError, Direction, PeerMemory, Transfer};
pub use prefetch::{prefetch, prefetch_for_write};
pub use published::Published;
pub use sealed::Sealed;
pub use shared::{Line, Shared};
pub use waiters::{Interest, Subscriber, Waiters};
pub use watched::Watched;

/// The atomics that shared structures are made of: loom's when model checking, and the
/// simulator's in a simulation.
pub mod atomic {
    #[cfg(loom)]
    pub use crate::modelled::{AtomicU32, AtomicU64};
    #[cfg(simulation)]
    pub use crate::simulated::{AtomicU32, AtomicU64};
    #[cfg(loom)]
    pub use loom::sync::atomic::{Ordering, fence};
    #[cfg(not(any(loom, simulation)))]
    pub use std::sync::atomic::{AtomicU32, AtomicU64};
    #[cfg(not(loom))]
    pub use std::sync::atomic::{Ordering, fence};

    /// Keeps a preceding `SeqCst` read-modify-write ahead of the loads that follow.
    /// On x86 that instruction is a full barrier already.
    #[inline(always)]
    pub fn fence_after_update() {
        if cfg!(all(target_arch = "x86_64", not(loom))) {
            std::sync::atomic::compiler_fence(Ordering::SeqCst);
        } else {
            fence(Ordering::SeqCst);
        }
    }
}
