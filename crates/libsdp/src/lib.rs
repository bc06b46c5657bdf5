//! libsdp: moves a program's TCP connections onto SDP.
//!
//! The program's descriptor stays a real, connected TCP socket, so addresses, options and closing
//! on death come from the kernel. Only the bytes go another way. Where in doubt, do as Linux's TCP.
//!
//! Locks are taken in this order, and always with signals deferred: the table's, an epoll
//! instance's, an end's, and then those of the doors and the attachment. The library is built with `panic = "abort"`.

#[macro_use]
extern crate softib_preload;

mod absence;
mod attachment;
mod bell;
mod buffers;
mod closing;
mod connecting;
mod counters;
mod course;
mod door;
mod epoll;
mod escape;
mod greeting;
mod guard;
mod hooks;
mod inflow;
mod lifecycle;
mod listening;
mod loan;
mod mapping;
mod notes;
mod offer;
mod options;
mod outflow;
mod patience;
mod polling;
mod readiness;
mod records;
mod settings;
mod signals;
mod sleep;
mod socket;
mod spin;
mod table;
mod transfer;
mod trust;
mod uring;
mod vfork;

use softib_preload::{Heap, Zone, errno};

#[global_allocator]
static HEAP: Heap = Heap::new(Zone::new(2));

/// A descriptor's number.
type Fd = libc::c_int;
type Result<T> = rustix::io::Result<T>;

/// It indexes an end's pairs of counts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Send,
    Receive,
}

/// The error of a libc call that has just failed.
fn last_error() -> rustix::io::Errno {
    rustix::io::Errno::from_raw_os_error(errno::get())
}
