//! Why a connection is on TCP.

use crate::coded::coded;

coded! {
    /// Why a connection is on TCP. Those from `Rule` on keep it there.
    Reason {
        Young: "it has not carried enough traffic yet",
        Waiting: "its peer has not offered SDP yet",
        Unawaited: "the program has not been seen to wait for it through libc",
        Standard: "it is a standard stream",
        Inherited: "another program inherited it, and it has carried too little since",
        Unread: "bytes lay unread on SDP, so a reader past libc may be waiting for them",
        PeerUnread: "its peer left bytes unread on SDP",
        PeerLeft: "its peer went back to TCP, or has closed",
        Owner: "the process that offers SDP for its peer is not of the user who owns that socket",
        Unavailable: "its process has no daemon, or the daemon is stopped",
        Limit: "its process or the daemon is short of descriptors or address space",
        Memory: "the fabric's connections have reached their cap on memory",
        Refused: "nothing there listens for SDP",
        Unanswered: "its Hello was not answered: is the peer under softib sdp with --link roce and that --addr, and UDP port 4791 open?",
        Mtu: "its peer's network interface has a smaller MTU",
        Rule: "its mode is tcp",
        Remote: "its peer is on another host or in another network namespace",
        PeerSilent: "its peer never offered SDP: it is not under softib sdp, or stays on TCP for a reason of its own",
        PeerPinned: "its peer went back to TCP for good",
        Unidentified: "sock_diag does not show its peer's socket: that has gone, its address is translated, or the kernel lacks inet_diag",
        Option: "a socket option or flag needs the kernel's TCP",
        Shutdown: "it was shut down",
        Urgent: "urgent data was sent",
        Forked: "it was in use, or not yet connected, during a fork",
        Orphaned: "an epoll instance has it under a descriptor that has been closed",
        Namespace: "its process changed its network namespace",
        Sandbox: "its process installed a seccomp filter",
        Firewall: "its TCP packets stopped getting through",
        PeerUnseen: "its peer wrote to it past libc",
        Unseen: "it was read or written past libc, or by another program",
        Stdio: "it was given to stdio, or made a standard stream",
        Exec: "it was handed to another program",
        Passed: "it was passed over a Unix socket",
        Asynchronous: "it entered an io_uring, or POSIX AIO",
        Closed: "it was closed",
        Corrupt: "it was reset: its shared memory held garbage",
        Broken: "it was reset: its packets got no answer, or a daemon that carried them has gone",
        Stranded: "it was reset: it was handed on with bytes unread, which its peer could not repeat on TCP",
    }
}

impl Reason {
    /// Whether the connection never moves again.
    pub fn is_lasting(self) -> bool {
        self as u32 >= Self::Rule as u32
    }

    /// Whether most of its bytes go where no hook counts them.
    pub fn hides_bytes(self) -> bool {
        (Self::Unseen as u32..=Self::Asynchronous as u32).contains(&(self as u32))
    }

    /// What the other end gives as its reason.
    pub fn for_peer(self) -> Self {
        match self {
            Self::Unread => Self::PeerUnread,
            Self::PeerUnread => Self::Unread,
            Self::Unseen => Self::PeerUnseen,
            Self::PeerUnseen => Self::Unseen,
            Self::Firewall | Self::Memory => self,
            Self::Closed => Self::PeerLeft,
            _ if self.is_lasting() => Self::PeerPinned,
            _ => Self::PeerLeft,
        }
    }

    /// Its name in JSON.
    pub fn key(self) -> String {
        let mut key = String::new();
        for letter in format!("{self:?}").chars() {
            if letter.is_ascii_uppercase() && !key.is_empty() {
                key.push('_');
            }
            key.push(letter.to_ascii_lowercase());
        }
        key
    }
}
