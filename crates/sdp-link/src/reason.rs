//! Why a connection is on TCP.

use strum::{EnumMessage, FromRepr, IntoStaticStr, VariantArray};

/// Why a connection is on TCP. Those from `Rule` on keep it there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumMessage, FromRepr, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    #[strum(message = "it has not carried enough traffic yet")]
    Young,
    #[strum(message = "its peer has not offered SDP yet")]
    Waiting,
    #[strum(message = "the program has not been seen to wait for it through libc")]
    Unawaited,
    #[strum(message = "it is a standard stream")]
    Standard,
    #[strum(message = "another program inherited it, and it has carried too little since")]
    Inherited,
    #[strum(message = "bytes lay unread on SDP, so a reader past libc may be waiting for them")]
    Unread,
    #[strum(message = "its peer left bytes unread on SDP")]
    PeerUnread,
    #[strum(message = "its peer went back to TCP, or has closed")]
    PeerLeft,
    #[strum(
        message = "the process that offers SDP for its peer is not of the user who owns that socket"
    )]
    Owner,
    #[strum(message = "its process has no daemon, or the daemon is stopped")]
    Unavailable,
    #[strum(message = "its process or the daemon is short of descriptors or address space")]
    Limit,
    #[strum(message = "the fabric's connections have reached their cap on memory")]
    Memory,
    #[strum(message = "nothing there listens for SDP")]
    Refused,
    #[strum(
        message = "its Hello was not answered: is the peer under softib sdp with --link roce and that --addr, and UDP port 4791 open?"
    )]
    Unanswered,
    #[strum(message = "its peer's network interface has a smaller MTU")]
    Mtu,
    #[strum(message = "its mode is tcp")]
    Rule,
    #[strum(message = "its peer is on another host or in another network namespace")]
    Remote,
    #[strum(
        message = "its peer never offered SDP: it is not under softib sdp, or stays on TCP for a reason of its own"
    )]
    PeerSilent,
    #[strum(message = "its peer went back to TCP for good")]
    PeerPinned,
    #[strum(
        message = "sock_diag does not show its peer's socket: that has gone, its address is translated, or the kernel lacks inet_diag"
    )]
    Unidentified,
    #[strum(message = "a socket option or flag needs the kernel's TCP")]
    Option,
    #[strum(message = "it was shut down")]
    Shutdown,
    #[strum(message = "urgent data was sent")]
    Urgent,
    #[strum(message = "it was in use, or not yet connected, during a fork")]
    Forked,
    #[strum(message = "an epoll instance has it under a descriptor that has been closed")]
    Orphaned,
    #[strum(message = "its process changed its network namespace")]
    Namespace,
    #[strum(message = "its process installed a seccomp filter")]
    Sandbox,
    #[strum(message = "its TCP packets stopped getting through")]
    Firewall,
    #[strum(message = "its peer wrote to it past libc")]
    PeerUnseen,
    #[strum(message = "it was read or written past libc, or by another program")]
    Unseen,
    #[strum(message = "it was given to stdio, or made a standard stream")]
    Stdio,
    #[strum(message = "it was handed to another program")]
    Exec,
    #[strum(message = "it was passed over a Unix socket")]
    Passed,
    #[strum(message = "it entered an io_uring, or POSIX AIO")]
    Asynchronous,
    #[strum(message = "it was closed")]
    Closed,
    #[strum(message = "it was reset: its shared memory held garbage")]
    Corrupt,
    #[strum(
        message = "it was reset: its packets got no answer, or a daemon that carried them has gone"
    )]
    Broken,
    #[strum(
        message = "it was reset: it was handed on with bytes unread, which its peer could not repeat on TCP"
    )]
    Stranded,
}

impl Reason {
    pub const ALL: &[Self] = Self::VARIANTS;

    /// The reason that shared memory holds as `code`. Garbage counts as the first.
    #[inline]
    pub fn from_code(code: u32) -> Self {
        Self::from_repr(code as usize).unwrap_or(Self::Young)
    }

    /// Its clause in `softib status` and in the log.
    pub fn text(self) -> &'static str {
        self.get_message().unwrap_or(self.into())
    }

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
        <&str>::from(self).into()
    }
}
