//! What libsdp and the daemon share of an SDP connection.
//!
//! - [`Link`]: the memory of one connection, which its two ends have. Neither trusts the other.
//! - [`End`]: the state of one socket, which only the processes that hold it, and their daemon, have.
//! - [`Linked`]: an end with its link: waking, leaving, and the recall of unread bytes.
//! - [`Crossing`]: the daemon as the other end of a link whose bytes go on as packets.
//! - [`Ledger`] and [`Board`]: what a process tells its daemon, and the daemon all its processes.

pub mod advert;
mod crossing;
mod end;
pub mod identity;
mod ledger;
mod link;
mod linked;
mod mutex;
mod path_check;
mod reason;
mod recall;
mod statistics;
pub mod tcp;
mod trace;
pub mod waker;

pub use crossing::{Crossing, Garbage};
pub use end::{End, EndFlags, EndPage, EndState, Outbound};
pub use ledger::{Board, DESCRIPTORS, Ledger, Note};
pub use link::{Announcement, IDLE_RING_BYTES, Link, LinkMemory};
pub use linked::{Bell, Linked};
pub use mutex::Locked;
pub use reason::Reason;
pub use recall::{Means, Recall};
pub use statistics::{Counter, Histogram, Statistics, Totals};
pub use trace::{Event, EventKind};
