//! Who may be given a connection's memory: the user who owns the socket at its other end.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use softib_control::peer_credentials;
use softib_sdp_link::identity::Found;

const NO_USER: u32 = u32::MAX;
const USUAL_OVERFLOW_USER: u32 = 65_534;

/// The one as whom all users appear that this user namespace does not map.
static OVERFLOW_USER: AtomicU32 = AtomicU32::new(USUAL_OVERFLOW_USER);

/// For when /proc can be read, which may be no longer so after a `chroot`.
pub fn learn_surroundings() {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let user = if read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"]) {
        NO_USER
    } else {
        read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(USUAL_OVERFLOW_USER)
    };
    OVERFLOW_USER.store(user, Relaxed);
}

/// Whether the process at the other end of a Unix socket speaks for `peer`. Root does for anybody.
pub fn speaks_for(stream: impl AsFd, peer: &Found) -> bool {
    let Ok(libc::ucred { uid, .. }) = peer_credentials(stream) else { return false };
    uid != OVERFLOW_USER.load(Relaxed) && (uid == 0 || peer.owner == Some(uid))
}
