//! The shared memory of SDP connections.
//!
//! An SDP queue pair belongs to its connection, not to a process: all of its state is here, so that
//! `dup`, `fork` and threads share it as they share a socket, and it outlives its creator and the
//! daemon.
//!
//! - [`Region`]: the memory of one network namespace.
//! - [`End`]: one socket, from when it might move to SDP.
//! - [`Link`]: the queue pair and the buffers between two ends.
//! - [`Session`]: drives an end's [`softib_sdp::Stream`], under its lock.
//! - [`Crossing`]: the daemon's side of a link whose messages go on as packets.
//! - [`Waker`]: what a thread or an epoll instance sleeps on.

mod carrier;
mod crossing;
mod end;
mod link;
mod mutex;
mod region;
mod session;
mod statistics;
mod trace;
mod waker;

pub use crossing::{Crossing, Garbage};
pub use end::{End, EndId, EndState, Handle, Reason, flag};
pub use link::{Link, Phase, Side};
pub use region::{ENDS, LINKS, Region};
pub use session::{Guard, Session, Stalled, Watch};
pub use statistics::{Counter, Histogram, Totals};
pub use trace::{Event, EventKind};
pub use waker::{Interest, KEYS, Waker, datagram_socket};
