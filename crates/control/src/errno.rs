//! The names of the errnos that RDMA calls give.

macro_rules! named {
    ($($name:ident)*) => { &[$((stringify!($name), libc::$name)),*] };
}

const ERRNOS: &[(&str, i32)] = named!(
    EPERM ENOENT EINTR EIO ENXIO E2BIG EBADF EAGAIN ENOMEM
    EACCES EFAULT EBUSY EEXIST ENODEV EINVAL ENFILE EMFILE ENOSPC
    EPIPE ERANGE ENOSYS ENODATA EPROTO EOVERFLOW EMSGSIZE EPROTONOSUPPORT EOPNOTSUPP
    EAFNOSUPPORT EADDRINUSE EADDRNOTAVAIL ENETDOWN ENETUNREACH ECONNABORTED ECONNRESET ENOBUFS EISCONN
    ENOTCONN ETIMEDOUT ECONNREFUSED EHOSTUNREACH EREMOTEIO EDQUOT ENOTSUP EWOULDBLOCK
);

/// The name of an errno, such as `ENOMEM`, or else its number.
pub fn errno_name(errno: i32) -> String {
    let known = ERRNOS.iter().find(|(_, value)| *value == errno);
    known.map_or_else(|| errno.to_string(), |(name, _)| (*name).to_owned())
}

pub(super) fn parse_errno(text: &str) -> Result<i32, String> {
    let known = ERRNOS.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    let errno = known.map(|(_, value)| *value).or(text.parse().ok());
    errno.filter(|errno| (1..4096).contains(errno)).ok_or_else(|| {
        format!("{text:?} is not an errno: use a name such as ENOMEM, or its number")
    })
}
