//! Taking a descriptor from a process that is busy or stopped, for as long as a recall takes.
//!
//! That needs the right to trace the process. Where Yama or seccomp withholds it, the process
//! lends its sockets instead, for as long as they have traffic.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use softib_sdp_link::{Ledger, tcp, waker};

use super::processes::Process;

impl Process {
    /// Whether the pid still stands for the program that has the ledger. It may since have become
    /// a set-user-id one, or another process altogether.
    fn is_itself(&self) -> bool {
        let (challenge, mut found) = (waker::random(), 0u64);
        self.ledger.challenge.store(challenge, SeqCst);
        let offset = std::mem::offset_of!(Ledger, challenge) as u64;
        let address = self.details.ledger_address.wrapping_add(offset) as usize;
        let own = libc::iovec { iov_base: (&raw mut found).cast(), iov_len: size_of_val(&found) };
        let theirs = libc::iovec { iov_base: std::ptr::without_provenance_mut(address), ..own };
        // SAFETY: the kernel fills our variable, and checks the other address itself.
        unsafe { libc::process_vm_readv(self.pid, &own, 1, &theirs, 1, 0) };
        found == challenge
    }

    fn take_descriptor(&self, fd: RawFd) -> Result<OwnedFd, Errno> {
        let process = pidfd_open(Pid::from_raw(self.pid).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
        let taken = pidfd_getfd(process, fd, PidfdGetfdFlags::empty());
        if self.is_itself() { taken } else { Err(Errno::PERM) }
    }

    /// Tells the process whether it has to lend.
    pub fn test_borrowing(&self) {
        // Only one who may borrow learns that a descriptor is not open.
        let may_borrow = self.take_descriptor(RawFd::MAX).err() == Some(Errno::BADF);
        self.ledger.can_be_borrowed_from.store(may_borrow.into(), SeqCst);
    }

    /// The socket with this cookie, if the process has it under that number.
    pub fn borrow(&self, fd: RawFd, cookie: u64) -> Option<OwnedFd> {
        let socket = self.take_descriptor(fd).inspect_err(|_| self.test_borrowing()).ok()?;
        (tcp::cookie(socket.as_raw_fd()) == Some(cookie)).then_some(socket)
    }
}
