//! Copying to and from the memory of another process.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{Mode, OFlags};
use rustix::process::DumpableBehavior;

use crate::descriptor::GuardedFd;
use crate::{Buffer, Gate};

/// The most that one system call copies, which bounds how long a revocation waits.
pub(crate) const CHUNK: u64 = 4 << 20;
const CACHE_LINE: u64 = 64;

/// Lets others prove that a pid is this process, in their pid namespace too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub cookie_address: u64,
    pub cookie: u64,
}

impl Identity {
    /// Draws a new cookie, so that a forked child differs from its parent.
    pub fn renew() -> io::Result<Self> {
        static COOKIE: AtomicU64 = AtomicU64::new(0);
        let mut bytes = [0; 8];
        rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())?;
        let cookie = u64::from_ne_bytes(bytes);
        COOKIE.store(cookie, Relaxed);
        Ok(Self { cookie_address: COOKIE.as_ptr().expose_provenance() as u64, cookie })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToPeer,
    FromPeer,
}

#[derive(Clone, Copy, Debug)]
pub struct Transfer<'a> {
    pub direction: Direction,
    pub own: Buffer<'a>,
    pub peer_address: u64,
    /// Whether the last byte must land after all the others.
    pub ordered: bool,
}

impl Transfer<'_> {
    /// The parts before, within and after these addresses of the peer's. Any may be empty.
    pub fn cut(mut self, within: std::ops::Range<u64>) -> [Self; 3] {
        [within.start, within.end, u64::MAX].map(|end| {
            let own = self.own.split_off(end.saturating_sub(self.peer_address) as usize);
            let part = Self { own, ordered: self.ordered && self.own.length() == 0, ..self };
            self.peer_address = self.peer_address.wrapping_add(own.length() as u64);
            part
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CopyError {
    #[error("permission for the copy was withdrawn")]
    Revoked,
    #[error("the process is gone")]
    Gone,
    #[error("the memory is not mapped, or not with those rights")]
    Unmapped,
    #[error("the kernel does not allow this way of copying")]
    Forbidden,
}

pub enum PeerMemory {
    /// `process_vm_readv` and `process_vm_writev`.
    Pid(i32),
    /// The `/proc/self/mem` that the peer opened. Slower, but it needs no right to trace the peer.
    Descriptor(GuardedFd),
}

impl PeerMemory {
    /// The way by `pid`, which is taken on trust.
    pub fn at_pid(pid: i32, _identity: Identity) -> Self {
        Self::Pid(pid)
    }

    /// The faster way, if the kernel allows it and `pid` is the process meant.
    pub fn by_pid(pid: i32, identity: Identity) -> Option<Self> {
        let memory = Self::Pid(pid);
        let mut cookie = [0; 8];
        memory.read(identity.cookie_address, &mut cookie).ok()?;
        (u64::from_ne_bytes(cookie) == identity.cookie).then_some(memory)
    }

    /// The descriptor that this process hands to its fabric.
    pub fn open_own() -> io::Result<OwnedFd> {
        let open_for =
            |path, access| rustix::fs::open(path, access | OFlags::CLOEXEC, Mode::empty());
        // With a read-only /proc, only `process_vm_writev` can write.
        let open_at = |path| match open_for(path, OFlags::RDWR) {
            Err(rustix::io::Errno::ROFS) => open_for(path, OFlags::RDONLY),
            opened => opened,
        };
        // `/proc/self` is the main thread, which may have exited. Some sandboxes have no other.
        let open = || open_at(c"/proc/thread-self/mem").or_else(|_| open_at(c"/proc/self/mem"));
        match open() {
            // After a change of uid the file belongs to root until the process is dumpable again.
            Err(rustix::io::Errno::ACCESS) => {
                rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
                let opened = open();
                rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
                Ok(opened?)
            }
            opened => Ok(opened?),
        }
    }

    fn read(&self, peer_address: u64, into: &mut [u8]) -> Result<(), CopyError> {
        let transfer = Transfer {
            direction: Direction::FromPeer,
            own: into.into(),
            peer_address,
            ordered: false,
        };
        self.copy(transfer, &Gate::default(), &|| true)
    }

    /// Copies while `allowed` holds. Once the gate has been revoked and `allowed` is false, no
    /// further byte moves.
    pub fn copy(
        &self,
        transfer: Transfer<'_>,
        gate: &Gate,
        allowed: &dyn Fn() -> bool,
    ) -> Result<(), CopyError> {
        let total = transfer.own.length() as u64;
        let mut done = 0;
        while done < total {
            let length = (total - done).min(CHUNK);
            let own = transfer.own.address() + done;
            let peer = transfer.peer_address.wrapping_add(done);
            // One copy may store in any order, so the last cache line gets an iovec of its own.
            let last_line = peer.wrapping_add(length - 1) % CACHE_LINE + 1;
            let split = transfer.ordered && done + length == total && last_line < length;
            let first = if split { length - last_line } else { length };
            let base = if matches!(self, Self::Pid(_)) { peer } else { own };
            let vectors = [[base, first], [base.wrapping_add(first), length - first]];
            let (result, spoiled) = gate
                .pass(vectors, allowed, |gated| {
                    // SAFETY: `own` lies in the buffer, and `gated` covers at most `length` bytes.
                    unsafe {
                        self.system_call(
                            transfer.direction,
                            gated.as_ptr().cast(),
                            1 + usize::from(split),
                            own,
                            peer,
                            length,
                        )
                    }
                })
                .ok_or(CopyError::Revoked)?;
            match result {
                Err(_) if spoiled => {}
                Ok(0) => return Err(CopyError::Gone),
                copied => done += copied?,
            }
        }
        Ok(())
    }

    /// Raw system calls, because libc's `pwritev` is a cancellation point.
    ///
    /// # Safety
    /// `gated` points to `count` iovecs; `own` and `length` lie in a [`Buffer`].
    unsafe fn system_call(
        &self,
        direction: Direction,
        gated: *const libc::iovec,
        count: usize,
        own: u64,
        peer: u64,
        length: u64,
    ) -> Result<u64, CopyError> {
        let writing = direction == Direction::ToPeer;
        let result = match self {
            Self::Pid(pid) => {
                let number =
                    if writing { libc::SYS_process_vm_writev } else { libc::SYS_process_vm_readv };
                let own = [own, length];
                // SAFETY: the kernel checks every address; the caller vouches for the rest.
                unsafe {
                    libc::syscall(
                        number,
                        i64::from(*pid),
                        own.as_ptr(),
                        1usize,
                        gated,
                        count,
                        0usize,
                    )
                }
            }
            Self::Descriptor(file) => {
                let number = if writing { libc::SYS_pwritev } else { libc::SYS_preadv };
                // SAFETY: as above.
                unsafe {
                    libc::syscall(number, i64::from(file.as_raw_fd()), gated, count, peer, 0usize)
                }
            }
        };
        u64::try_from(result).map_err(|_| match io::Error::last_os_error().raw_os_error() {
            Some(libc::ESRCH) => CopyError::Gone,
            Some(libc::EPERM | libc::EACCES | libc::ENOSYS | libc::EBADF) => CopyError::Forbidden,
            _ => CopyError::Unmapped,
        })
    }
}
