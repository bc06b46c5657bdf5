//! A `vfork` child, which has its parent's memory but descriptors and signal actions of its own.
//!
//! The table and the handlers stay the parent's, so the child's hooks change neither. A socket that
//! the child prepares for its next program goes back to TCP, which the parent sees in its end.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use softib_sdp_link::{Reason, tcp};

use crate::socket::{Phase, Socket};
use crate::{Fd, errno, escape, signals, table};

thread_local! {
    /// The process that has called `vfork` on this thread, until that is seen to have gone on.
    static PARENT: Cell<u32> = const { Cell::new(0) };
}

#[inline]
pub fn is_child() -> bool {
    PARENT.get() != 0 && is_still_child()
}

#[cold]
fn is_still_child() -> bool {
    note_parent_runs();
    PARENT.get() != 0
}

/// Or a forked child would take itself for that of an earlier `vfork`.
pub fn note_parent_runs() {
    if PARENT.get() != 0 && PARENT.get() == std::process::id() {
        PARENT.set(0);
    }
}

/// Gives libc's `vfork`. The child has no say in which descriptors it inherits without asking.
extern "C" fn prepare() -> unsafe extern "C" fn() -> libc::pid_t {
    if !signals::is_deferring() && !is_child() {
        errno::preserved(escape::escape_inheritable);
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
    socket.enrolled().is_none_or(|end| tcp::cookie(fd) == Some(end.cookie.load(Relaxed)))
}

/// For a descriptor that the child means its next program to have.
pub fn hand_on(fd: Fd, reason: Reason) {
    let Some(socket) = table::socket(fd) else { return };
    errno::preserved(|| {
        table::with(|table| {
            if matches!(socket.phase(), Phase::Unconnected | Phase::Fresh) {
                socket.set_phase(table, Phase::Plain);
            }
        });
        escape::hand_back(&[(&socket, fd)], reason);
    });
}
