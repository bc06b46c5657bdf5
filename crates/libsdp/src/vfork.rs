//! A `vfork` child, which has its parent's memory but descriptors and signal actions of its own.
//!
//! The table and the handlers stay the parent's, so the child's hooks change neither. A socket that
//! the child prepares for its next program goes back to TCP, which the parent sees in its end.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use softib_sdp_link::Reason;

use crate::escape::{self, Unread};
use crate::socket::{Phase, Socket};
use crate::{Fd, errno, identity, signals, table};

type Numbered = (Fd, Arc<Socket>);

thread_local! {
    /// The process that has called `vfork` on this thread, until that is seen to have gone on.
    static PARENT: Cell<u32> = const { Cell::new(0) };
    /// The descriptors whose unread bytes a program without this library would miss.
    static HANDED_ON: ManuallyDrop<RefCell<Vec<Numbered>>> =
        const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

#[inline]
pub fn is_child() -> bool {
    PARENT.get() != 0 && is_still_child()
}

#[cold]
fn is_still_child() -> bool {
    let is_child = PARENT.get() != std::process::id();
    if !is_child {
        PARENT.set(0);
    }
    is_child
}

/// Gives libc's `vfork`. The child has no say in which descriptors it inherits without asking.
extern "C" fn prepare() -> unsafe extern "C" fn() -> libc::pid_t {
    if !signals::is_deferring() && !is_child() {
        errno::preserved(|| table::with(|table| escape::escape_inheritable(table, Unread::Relay)));
        HANDED_ON.with(|list| list.take());
    }
    if PARENT.get() == 0 {
        PARENT.set(std::process::id());
    }
    next!(vfork as unsafe extern "C" fn() -> libc::pid_t).unwrap_or(libc::fork)
}

/// It jumps to libc's, because the child would overwrite a frame of ours.
///
/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub unsafe extern "C" fn vfork() -> libc::pid_t {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("push rax", "call {}", "pop rcx", "jmp rax", sym prepare);
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        "stp x29, x30, [sp, -16]!", "bl {}", "ldp x29, x30, [sp], 16", "mov x16, x0", "br x16",
        sym prepare
    );
}

/// Whether the child's descriptor is still the connection that its parent has under that number.
pub fn still_has(fd: Fd, socket: &Socket) -> bool {
    let is_same = |cookie| identity::cookie(fd) == Some(cookie);
    socket.enrolled().is_none_or(|handle| is_same(handle.end.cookies[0].load(Relaxed)))
}

/// Runs a call of the child's that gives the next program `source`, and returns under which number.
pub fn handing_on(source: Fd, target: Option<Fd>, hand_on: impl FnOnce() -> Fd) -> Fd {
    let Some(socket) = table::socket(source) else { return hand_on() };
    let unread = if target == Some(libc::STDIN_FILENO) { Unread::Relay } else { Unread::Leave };
    errno::preserved(|| {
        table::with(|table| match (socket.phase(), socket.enrolled()) {
            (Phase::Unconnected | Phase::Fresh, _) => socket.set_phase(table, Phase::Plain),
            (_, Some(handle)) => drop(escape::hand_back(handle, &[source], Reason::Exec, unread)),
            _ => {}
        })
    });
    let number = hand_on();
    if number > libc::STDERR_FILENO {
        HANDED_ON.with(|list| list.borrow_mut().push((number, socket)));
    }
    number
}

/// For a child whose next program will not have this library.
pub fn before_plain_exec() {
    let handed_on = HANDED_ON.with(|list| list.take());
    table::with(|_| {
        for (_, socket) in &handed_on {
            let is_its =
                |(fd, other): &&Numbered| Arc::ptr_eq(other, socket) && still_has(*fd, socket);
            let numbers: Vec<_> = handed_on.iter().filter(is_its).map(|(fd, _)| *fd).collect();
            match (socket.phase(), socket.handle()) {
                (Phase::Listening, Some(handle)) => handle.return_to_tcp(Reason::Exec),
                (Phase::Enrolled, Some(handle)) if !numbers.is_empty() => {
                    escape::hand_back(handle, &numbers, Reason::Exec, Unread::Relay);
                }
                _ => {}
            }
        }
    });
}
