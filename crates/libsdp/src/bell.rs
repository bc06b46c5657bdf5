//! How this process wakes others, and the sockets with which it tries abstract names.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::net::SocketType;
use softib_control::SdpMessage;
use softib_sdp_link::{Bell, tcp, waker};
use softib_shm::descriptor::GuardedFd;
use softib_shm::{SpinLock, Subscriber};

use crate::{attachment, signals, vfork};

/// Wakes other processes through this one's datagram socket.
pub struct OwnBell;

/// An unbound datagram socket of this network namespace.
pub static SENDER: SpinLock<Option<Arc<GuardedFd>>> = SpinLock::new(None);

pub fn with_sender<R>(work: impl FnOnce(BorrowedFd) -> R) -> R {
    let sender = signals::deferring(|| {
        let mut sender = SENDER.lock();
        if sender.is_none() && !vfork::is_child() {
            let socket = waker::unix_socket(SocketType::DGRAM).ok();
            *sender = socket.and_then(|socket| GuardedFd::beyond_limit(socket).ok()).map(Arc::new);
        }
        sender.clone()
    });
    work(sender.as_deref().map_or(tcp::borrow(-1), AsFd::as_fd))
}

impl Bell for OwnBell {
    fn knock(&self, sleeper: Subscriber) {
        with_sender(|sender| waker::knock(sender, sleeper));
    }

    fn ring_bridge(&self, serial: u64) {
        // A forked child may have no channel yet, and the daemon waits for this one ring.
        attachment::Attachment::follow_parent();
        attachment::tell(SdpMessage::Ring(serial), &[]);
    }
}
