//! The control messages of `sendmsg` and `recvmsg`.

use std::ffi::c_int;

use libc::msghdr;
use softib_sdp_link::Reason;

use crate::escape::escape_descriptor;
use crate::{Fd, errno, lifecycle, signals, vfork};

/// The descriptors that a message carries.
///
/// # Safety
/// The header and its control data are valid.
unsafe fn rights(header: *const msghdr) -> Vec<Fd> {
    let mut numbers = Vec::new();
    // SAFETY: the caller's promise; each message is checked to lie within the data.
    unsafe {
        let end = (*header).msg_control.addr().saturating_add((*header).msg_controllen);
        let mut message = libc::CMSG_FIRSTHDR(header).cast_const();
        while let Some(control) = (!message.is_null()).then(|| message.read_unaligned()) {
            if (control.cmsg_level, control.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                let length = control.cmsg_len.min(end - message.addr());
                let count = length.saturating_sub(libc::CMSG_LEN(0) as usize) / size_of::<Fd>();
                for index in 0..count {
                    numbers.push(libc::CMSG_DATA(message).cast::<Fd>().add(index).read_unaligned());
                }
            }
            message = libc::CMSG_NXTHDR(header, message);
        }
    }
    numbers
}

/// The receiver of a passed descriptor may be any program.
///
/// # Safety
/// As for [`rights`].
pub unsafe fn escape_rights(header: *const msghdr) {
    // SAFETY: the caller's promise.
    for fd in unsafe { rights(header) } {
        escape_descriptor(fd, Reason::Passed);
    }
}

/// # Safety
/// The kernel has just filled the header.
#[inline]
pub unsafe fn take_up_rights(header: *const msghdr) {
    // SAFETY: the caller's promise.
    let numbers = unsafe { rights(header) };
    if !numbers.is_empty() && !signals::is_deferring() && !vfork::is_child() {
        errno::preserved(|| lifecycle::take_up(&numbers));
    }
}

/// Makes TCP_INQ's message the header's control data, or leaves it none.
///
/// # Safety
/// The header and its control data can be written to.
#[inline]
pub unsafe fn give_queue_hint(header: *mut msghdr, hint: Option<c_int>) {
    // SAFETY: the caller's promise; the message is written only if it fits.
    unsafe {
        let (room, size) = ((*header).msg_controllen, size_of::<c_int>() as u32);
        (*header).msg_controllen = 0;
        let Some(hint) = hint else { return };
        let (message, cmsg_len) =
            ((*header).msg_control.cast::<libc::cmsghdr>(), libc::CMSG_LEN(size) as usize);
        if message.is_null() || room < cmsg_len {
            (*header).msg_flags |= libc::MSG_CTRUNC;
            return;
        }
        message.write_unaligned(libc::cmsghdr {
            cmsg_len,
            cmsg_level: libc::SOL_TCP,
            cmsg_type: libc::TCP_CM_INQ,
        });
        libc::CMSG_DATA(message).cast::<c_int>().write_unaligned(hint);
        (*header).msg_controllen = room.min(libc::CMSG_SPACE(size) as usize);
    }
}
