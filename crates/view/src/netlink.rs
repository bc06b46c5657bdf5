//! RDMA netlink: a socket of that family is a Unix one to the daemon, and these hooks hide that.
//!
//! Such a socket is known by its peer's name, so there is no table to keep. Each hook calls the next
//! definition, and looks closer only if the result could be one of ours. On other sockets, sending
//! costs one more load and receiving a test of the address that was asked for.

use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::{c_int, c_void, msghdr, sockaddr, sockaddr_nl, socklen_t};
use rustix::io::FdFlags;
use rustix::net::{SocketAddrAny, SocketAddrUnix};
use softib_control::{Call, Failure};
use softib_preload::errno;
use softib_wire::netlink::SocketName;

use crate::host::HOST;

const ADDRESS_LENGTH: socklen_t = size_of::<sockaddr_nl>() as socklen_t;

/// By descriptor, modulo the length: whether it was one of ours when last seen.
static HINTS: [AtomicBool; 1024] = [const { AtomicBool::new(false) }; 1024];

/// Defines exports. In a body, `next` calls the next definition with the same arguments.
macro_rules! hooks {
    ($(fn $name:ident($next:ident, $($parameter:ident: $type:ty),+ $(,)?) -> $result:ty $body:block)+) => {$(
        /// # Safety
        /// As for the libc function of this name.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($parameter: $type),+) -> $result {
            let Some(found) = next!($name as unsafe extern "C" fn($($type),+) -> $result) else {
                return errno::fail(libc::ENOSYS, -1);
            };
            // SAFETY: the caller's arguments, with the caller's promises.
            let $next = move || unsafe { found($($parameter),+) };
            $body
        }
    )+};
}

hooks!(
    fn socket(next, family: c_int, kind: c_int, protocol: c_int) -> c_int {
        let plain = kind & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
        let is_rdma = (family, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA);
        if is_rdma
            && matches!(plain, libc::SOCK_RAW | libc::SOCK_DGRAM)
            && (HOST.attach)().is_some()
        {
            return open(kind).unwrap_or_else(|failure| errno::fail(failure.errno, -1));
        }
        next()
    }

    fn bind(next, fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
        // SAFETY: the caller's promise.
        unless_refused(fd, next, || unsafe { bind_port(fd, port_in(address, length)?) })
    }

    fn connect(next, fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
        // SAFETY: the caller's promise.
        unless_refused(fd, next, || unsafe { port_in(address, length).map(drop) })
    }

    // Netlink's options ask for notifications or for longer error messages, of which there are none.
    fn setsockopt(
        next,
        fd: c_int,
        level: c_int,
        _name: c_int,
        _value: *const c_void,
        _length: socklen_t,
    ) -> c_int {
        if level == libc::SOL_NETLINK { unless_refused(fd, next, || Ok(())) } else { next() }
    }

    fn getsockname(next, fd: c_int, address: *mut sockaddr, length: *mut socklen_t) -> c_int {
        // SAFETY: the caller's promise. After a success, the family has been written.
        unsafe {
            let room = room_at(address, length);
            let result = next();
            if result == 0
                && room >= ADDRESS_LENGTH
                && (&raw const (*address).sa_family).read_unaligned() == libc::AF_UNIX as u16
                && let Some(default) = peer_name(fd)
            {
                write_address(address, length, own_name(fd).unwrap_or(default).port);
            }
            result
        }
    }

    fn send(next, fd: c_int, _bytes: *const c_void, _size: usize, _flags: c_int) -> isize {
        sent(fd, next())
    }

    // The kernel ignores the address, as the socket is connected.
    fn sendto(
        next,
        fd: c_int,
        _bytes: *const c_void,
        _size: usize,
        _flags: c_int,
        _address: *const sockaddr,
        _length: socklen_t,
    ) -> isize {
        sent(fd, next())
    }

    fn sendmsg(next, fd: c_int, _header: *const msghdr, _flags: c_int) -> isize {
        sent(fd, next())
    }

    fn recvfrom(
        next,
        _fd: c_int,
        _bytes: *mut c_void,
        _size: usize,
        _flags: c_int,
        address: *mut sockaddr,
        length: *mut socklen_t,
    ) -> isize {
        // SAFETY: the caller's promise.
        unsafe { receive(address, length, next) }
    }

    fn __recvfrom_chk(
        next,
        _fd: c_int,
        _bytes: *mut c_void,
        _size: usize,
        _room: usize,
        _flags: c_int,
        address: *mut sockaddr,
        length: *mut socklen_t,
    ) -> isize {
        // SAFETY: the caller's promise.
        unsafe { receive(address, length, next) }
    }

    fn recvmsg(next, _fd: c_int, header: *mut msghdr, _flags: c_int) -> isize {
        if header.is_null() {
            return next();
        }
        // SAFETY: the caller's promise.
        unsafe { receive((*header).msg_name.cast(), &raw mut (*header).msg_namelen, next) }
    }
);

fn hint(fd: c_int) -> &'static AtomicBool {
    &HINTS[fd as usize % HINTS.len()]
}

#[cold]
fn open(kind: c_int) -> Result<c_int, Failure> {
    let socket = (HOST.open)(&Call::OpenNetlink)?;
    rustix::io::ioctl_fionbio(&socket, kind & libc::SOCK_NONBLOCK != 0)?;
    if kind & libc::SOCK_CLOEXEC == 0 {
        rustix::io::fcntl_setfd(&socket, FdFlags::empty())?;
    }
    let fd = socket.into_raw_fd();
    hint(fd).store(true, Relaxed);
    Ok(fd)
}

/// Makes a call that a Unix socket refuses. If that socket is ours, `emulate` has the last word.
#[inline]
fn unless_refused(
    fd: c_int,
    next: impl FnOnce() -> c_int,
    emulate: impl FnOnce() -> Result<(), c_int>,
) -> c_int {
    let before = errno::get();
    let result = next();
    let is_refused = result < 0 && matches!(errno::get(), libc::EINVAL | libc::EOPNOTSUPP);
    if !is_refused || peer_name(fd).is_none() {
        return result;
    }
    emulate().map_or_else(|code| errno::fail(code, -1), |()| errno::fail(before, 0))
}

/// Zero asks for any port id. A socket keeps the first that it gets.
fn bind_port(fd: c_int, port: u32) -> Result<(), c_int> {
    if let Some(bound) = own_name(fd) {
        return if port == bound.port { Ok(()) } else { Err(libc::EINVAL) };
    }
    let port = if port == 0 { std::process::id() } else { port };
    let bind = |socket| {
        let name = SocketName { port, inode: rustix::fs::fstat(socket)?.st_ino };
        rustix::net::bind(socket, &SocketAddrUnix::new_abstract_name(&name.emit())?)
    };
    bind(borrow(fd).ok_or(libc::EBADF)?).map_err(|error| error.raw_os_error())
}

/// The kernel has queued its answer when a send returns, and readers that do not wait rely on that.
#[inline]
fn sent(fd: c_int, result: isize) -> isize {
    #[cold]
    #[inline(never)]
    fn await_answer(fd: c_int) {
        if peer_name(fd).is_none() {
            hint(fd).store(false, Relaxed);
        } else if (HOST.attach)().is_some() {
            errno::preserved(|| (HOST.call)(&Call::ServeNetlink));
        }
    }
    if hint(fd).load(Relaxed) && result > 0 {
        await_answer(fd);
    }
    result
}

/// Makes what came from the daemon come from the kernel.
///
/// # Safety
/// `address` and `length` are null, or as `recvfrom` takes them.
#[inline]
unsafe fn receive(
    address: *mut sockaddr,
    length: *mut socklen_t,
    next: impl FnOnce() -> isize,
) -> isize {
    // SAFETY: the caller's promise. The bytes are read only if the kernel has written them.
    unsafe {
        let room = room_at(address, length);
        let result = next();
        if result >= 0 && room >= ADDRESS_LENGTH && length.read_unaligned() > ADDRESS_LENGTH {
            let [low, high, first, name @ ..] = address.cast::<[u8; 12]>().read();
            let is_unix = u16::from_ne_bytes([low, high]) == libc::AF_UNIX as u16;
            if is_unix && first == 0 && name == *SocketName::MARK {
                write_address(address, length, 0);
            }
        }
        result
    }
}

fn borrow(fd: c_int) -> Option<BorrowedFd<'static>> {
    // SAFETY: it is used only during the program's call, and at worst gives EBADF.
    (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })
}

fn peer_name(fd: c_int) -> Option<SocketName> {
    name_in(rustix::net::getpeername(borrow(fd)?).ok()??)
}

fn own_name(fd: c_int) -> Option<SocketName> {
    name_in(rustix::net::getsockname(borrow(fd)?).ok()?)
}

fn name_in(address: SocketAddrAny) -> Option<SocketName> {
    SocketName::parse(SocketAddrUnix::try_from(address).ok()?.abstract_name()?)
}

/// # Safety
/// `address` is null or readable for `length` bytes.
unsafe fn port_in(address: *const sockaddr, length: socklen_t) -> Result<u32, c_int> {
    if address.is_null() || length < ADDRESS_LENGTH {
        return Err(libc::EINVAL);
    }
    // SAFETY: the caller's promise.
    let address = unsafe { address.cast::<sockaddr_nl>().read_unaligned() };
    if address.nl_family == libc::AF_NETLINK as u16 {
        Ok(address.nl_pid)
    } else {
        Err(libc::EINVAL)
    }
}

/// # Safety
/// `length` is null or readable.
#[inline]
unsafe fn room_at(address: *mut sockaddr, length: *mut socklen_t) -> socklen_t {
    // SAFETY: the caller's promise.
    if address.is_null() || length.is_null() { 0 } else { unsafe { length.read_unaligned() } }
}

/// # Safety
/// `address` has room for a `sockaddr_nl`, and `length` is writable.
unsafe fn write_address(address: *mut sockaddr, length: *mut socklen_t, port: u32) {
    // SAFETY: the caller's promise; zeroes are an address.
    unsafe {
        let mut netlink: sockaddr_nl = std::mem::zeroed();
        netlink.nl_family = libc::AF_NETLINK as u16;
        netlink.nl_pid = port;
        address.cast::<sockaddr_nl>().write_unaligned(netlink);
        length.write_unaligned(ADDRESS_LENGTH);
    }
}
