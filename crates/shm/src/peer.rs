//! Copying to and from the memory of another process.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{Mode, OFlags};
use rustix::process::DumpableBehavior;

use crate::descriptor::GuardedFd;
use crate::{Buffer, Gate, Identity};

/// The most that one system call copies, which bounds how long a revocation waits.
pub(crate) const CHUNK: u64 = 4 << 20;
const CACHE_LINE: u64 = 64;

/// Up to this length the kernel copies faster through a descriptor than by pid.
const SHORT_COPY: usize = 8 << 10;
/// How many peers' descriptors a process keeps for that. Users have only 1,024.
const SHORTCUTS: usize = 64;

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToPeer,
    FromPeer,
}

/// One copy between a buffer of this process and an address of another.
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

/// Why a copy failed.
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

/// A way to reach another process's memory.
pub enum PeerMemory {
    /// `process_vm_readv` and `process_vm_writev`.
    Pid(Process),
    /// The peer's `/proc/self/mem`, which stays with the program that opened it. It is slower for
    /// long copies, but whoever is handed it needs no right to trace the peer.
    Descriptor(GuardedFd),
}

/// Another process, known by its pid and by proof that the pid is still its own.
pub struct Process {
    pid: i32,
    identity: Identity,
    /// Its descriptor, once a short copy has wanted that.
    shortcut: OnceLock<Option<Box<PeerMemory>>>,
}

static OPEN_SHORTCUTS: AtomicUsize = AtomicUsize::new(0);

impl Process {
    #[cold]
    fn open_shortcut(&self) -> Option<Box<PeerMemory>> {
        if OPEN_SHORTCUTS.load(Relaxed) >= SHORTCUTS {
            return None;
        }
        let path = format!("/proc/{}/mem", self.pid);
        let flags = OFlags::RDWR | OFlags::CLOEXEC;
        let file = rustix::fs::open(path, flags, Mode::empty()).ok()?;
        let memory = PeerMemory::Descriptor(GuardedFd::new(file).ok()?).proven(self.identity)?;
        OPEN_SHORTCUTS.fetch_add(1, Relaxed);
        Some(Box::new(memory))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(Some(_)) = self.shortcut.get() {
            OPEN_SHORTCUTS.fetch_sub(1, Relaxed);
        }
    }
}

impl PeerMemory {
    /// The way by `pid`, which is taken on trust.
    pub fn at_pid(pid: i32, identity: Identity) -> Self {
        Self::Pid(Process { pid, identity, shortcut: OnceLock::new() })
    }

    /// The faster way, if the kernel allows it and `pid` is the process meant.
    pub fn by_pid(pid: i32, identity: Identity) -> Option<Self> {
        Self::at_pid(pid, identity).proven(identity)
    }

    fn proven(self, identity: Identity) -> Option<Self> {
        let mut cookie = [0; 8];
        self.read(identity.cookie_address, &mut cookie).ok()?;
        (u64::from_ne_bytes(cookie) == identity.cookie).then_some(self)
    }

    /// The fastest way for `length` bytes of pinned pages, whose protection it may ignore.
    #[inline]
    pub fn for_pinned(&self, length: usize) -> &Self {
        match self {
            Self::Pid(process) if length <= SHORT_COPY => {
                process.shortcut.get_or_init(|| process.open_shortcut()).as_deref().unwrap_or(self)
            }
            _ => self,
        }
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
            let parts = |base: u64| [[base, first], [base.wrapping_add(first), length - first]];
            let (vectors, count) = match self {
                // The kernel finds the memory once, and stops at the first piece that is missing.
                // So the witness keeps the copy out of a program that `exec` has just started.
                Self::Pid(process) => {
                    let [body, last] = parts(peer);
                    ([[process.identity.witness(), 1], body, last], 2)
                }
                Self::Descriptor(_) => {
                    let [body, last] = parts(own);
                    ([body, last, [0; 2]], 1)
                }
            };
            let (result, spoiled) = gate
                .pass(vectors, allowed, |gated| {
                    // SAFETY: `own` lies in the buffer, and `gated` covers at most `length` bytes.
                    unsafe {
                        self.system_call(
                            transfer.direction,
                            gated.as_ptr().cast(),
                            count + usize::from(split),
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
            Self::Pid(Process { pid, .. }) => {
                let number =
                    if writing { libc::SYS_process_vm_writev } else { libc::SYS_process_vm_readv };
                let mut witness = 0u8;
                let own = [[(&raw mut witness).expose_provenance() as u64, 1], [own, length]];
                // SAFETY: the kernel checks every address; the caller vouches for the rest.
                unsafe {
                    libc::syscall(
                        number,
                        i64::from(*pid),
                        own.as_ptr(),
                        own.len(),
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
        let by_pid = matches!(self, Self::Pid(_));
        match u64::try_from(result) {
            Ok(1) if by_pid => Err(CopyError::Unmapped),
            Ok(copied) => Ok(copied.saturating_sub(by_pid.into())),
            Err(_) => Err(match io::Error::last_os_error().raw_os_error() {
                Some(libc::ESRCH) => CopyError::Gone,
                Some(libc::EFAULT) if by_pid => CopyError::Gone,
                Some(libc::EPERM | libc::EACCES | libc::ENOSYS | libc::EBADF) => {
                    CopyError::Forbidden
                }
                _ => CopyError::Unmapped,
            }),
        }
    }
}
