//! The receiving end of a run's [`Mailbox`].

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::RecvFlags;
use softib_checker::Mailbox;
use softib_control::swap_signal_mask;
use tempfile::TempPath;

const LONGEST_DATAGRAM: usize = 256 << 10;
/// More than a socket queues, yet a flood cannot keep the reader for ever.
const AT_ONCE: usize = 1 << 14;

/// Receives the records that processes send instead of writing them.
pub struct Listener {
    shared: Arc<Shared>,
    _file: Option<TempPath>,
}

struct Shared {
    mailbox: Mailbox,
    sockets: Vec<UnixDatagram>,
    received: Mutex<Vec<u8>>,
}

impl Listener {
    /// Binds the mailbox's sockets, and starts to receive on them.
    pub fn start(mailbox: Mailbox, journal: &Path) -> io::Result<Self> {
        let nameless = UnixDatagram::unbound()?;
        rustix::net::bind(&nameless, &Mailbox::abstract_address(journal)?)?;
        // There may be no /dev/shm.
        let (named, file) = bind_for_all(&Mailbox::path(journal)).ok().unzip();
        let sockets = named.into_iter().chain([nameless]).collect();
        let shared = Arc::new(Shared { mailbox, sockets, received: Mutex::default() });

        // A socket may queue only ten, and senders must not wait while findings are being shown.
        // Signals are for the main thread, which forwards them.
        let own = shared.clone();
        let mask = swap_signal_mask(u64::MAX);
        let thread = std::thread::Builder::new().spawn(move || own.follow());
        swap_signal_mask(mask);
        thread.map(|_| Self { shared, _file: file })
    }

    /// All that has been sent since the last call.
    pub fn take(&self) -> Vec<u8> {
        std::mem::take(&mut self.shared.receive())
    }
}

impl Shared {
    fn follow(&self) {
        let mut sockets: Vec<_> =
            self.sockets.iter().map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
        while retry_on_intr(|| poll(&mut sockets, None)).is_ok() {
            drop(self.receive());
        }
    }

    fn receive(&self) -> MutexGuard<'_, Vec<u8>> {
        let mut received = self.received.lock().unwrap_or_else(PoisonError::into_inner);
        let mut datagram = Vec::with_capacity(LONGEST_DATAGRAM);
        for socket in &self.sockets {
            for _ in 0..AT_ONCE {
                datagram.clear();
                let room = rustix::buffer::spare_capacity(&mut datagram);
                if rustix::net::recv(socket, room, RecvFlags::DONTWAIT).is_err() {
                    break;
                }
                received.extend(datagram.strip_prefix(&self.mailbox.key).unwrap_or_default());
            }
        }
        received
    }
}

fn bind_for_all(path: &Path) -> io::Result<(UnixDatagram, TempPath)> {
    let bound = (UnixDatagram::bind(path)?, TempPath::try_from_path(path)?);
    fs::set_permissions(path, Permissions::from_mode(0o622))?;
    Ok(bound)
}
