//! The exports that move bytes.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, MSG_WAITALL};
use libc::{iovec, msghdr, off_t, sockaddr, socklen_t};
use rustix::io::Errno;
use rustix::net::sockopt::Timeout;

use super::buffers::{Buffers, read_address, to_ip, write_address};
use super::socket::Socket;
use super::{Result, Table, blocking_export};

/// Runs the body of an export that may sleep on one rsocket.
fn on_socket<T: From<i8>>(number: c_int, body: impl FnOnce(&Socket) -> Result<T>) -> T {
    blocking_export(|| Table::lend(number, |socket| body(socket)))
}

/// Bytes that have moved count for more than the error that followed.
fn count(buffers: &Buffers<'_>, outcome: Result<()>) -> Result<usize> {
    if buffers.done() > 0 { Ok(buffers.done()) } else { outcome.map(|()| 0) }
}

fn send_stream(
    socket: &Socket,
    mut data: Buffers<'_>,
    flags: c_int,
    offset: Option<u64>,
) -> Result<usize> {
    loop {
        let outcome =
            socket.block(flags, Timeout::Send, |inner| inner.stream()?.send(&mut data, offset));
        if outcome.is_err() || data.left() == 0 {
            return count(&data, outcome);
        }
    }
}

fn receive_stream(socket: &Socket, mut buffers: Buffers<'_>, flags: c_int) -> Result<usize> {
    let wants_all = flags & MSG_WAITALL != 0;
    let peek = (flags & MSG_PEEK != 0).then(|| {
        if wants_all && flags & MSG_DONTWAIT == 0 && socket.blocks() { buffers.left() } else { 1 }
    });
    loop {
        match socket
            .block(flags, Timeout::Recv, |inner| inner.stream()?.receive(&mut buffers, peek))
        {
            Ok(1..) if wants_all && peek.is_none() && buffers.left() > 0 => {}
            outcome => return count(&buffers, outcome.map(drop)),
        }
    }
}

/// # Safety
/// `parts` has `count` readable buffers, and `to` is null or has its length.
unsafe fn send(
    socket: &Socket,
    (parts, count): (*const iovec, usize),
    flags: c_int,
    (to, length): (*const sockaddr, socklen_t),
) -> Result<isize> {
    // SAFETY: the caller's promise.
    let mut data = unsafe { Buffers::new(parts, count) }?;
    if flags & libc::MSG_OOB != 0 {
        return Err(Errno::OPNOTSUPP);
    }
    if socket.is_stream {
        return send_stream(socket, data, flags, None).map(|sent| sent as isize);
    }
    // SAFETY: the caller's promise.
    let to = (!to.is_null()).then(|| to_ip(&unsafe { read_address(to, length) }?)).transpose()?;
    socket.block(flags, Timeout::Send, |inner| {
        inner.datagrams()?.send(socket.kernel(), &mut data, to)
    })?;
    Ok(data.done() as isize)
}

/// Also gives the message's flags.
///
/// # Safety
/// `parts` has `count` writable buffers, and `from` is null or has its room.
unsafe fn receive(
    socket: &Socket,
    (parts, count): (*const iovec, usize),
    flags: c_int,
    (from, room): (*mut sockaddr, *mut socklen_t),
) -> Result<(isize, c_int)> {
    // SAFETY: the caller's promise.
    let mut buffers = unsafe { Buffers::new(parts, count) }?;
    if flags & (libc::MSG_OOB | libc::MSG_ERRQUEUE) != 0 {
        return Err(Errno::OPNOTSUPP);
    }
    let (sender, length, is_cut) = if socket.is_stream {
        (None, receive_stream(socket, buffers, flags)?, false)
    } else {
        let (sender, whole) = socket.block(flags, Timeout::Recv, |inner| {
            inner.datagrams()?.receive(&mut buffers, flags & MSG_PEEK != 0)
        })?;
        let length = if flags & MSG_TRUNC != 0 { whole } else { buffers.done() };
        (Some(socket.in_own_family(sender)), length, whole > buffers.done())
    };
    // SAFETY: the caller's promise.
    unsafe { write_address(sender, from, room) };
    Ok((length as isize, if is_cut { MSG_TRUNC } else { 0 }))
}

fn part(start: *const c_void, length: usize) -> iovec {
    iovec { iov_base: start.cast_mut(), iov_len: length }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rsendto(
    number: c_int,
    start: *const c_void,
    length: usize,
    flags: c_int,
    to: *const sockaddr,
    to_length: socklen_t,
) -> isize {
    // SAFETY: the caller passes a buffer, and an address or none.
    on_socket(number, |socket| unsafe {
        send(socket, (&part(start, length), 1), flags, (to, to_length))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rsend(
    number: c_int,
    start: *const c_void,
    length: usize,
    flags: c_int,
) -> isize {
    // SAFETY: the caller passes a buffer.
    unsafe { rsendto(number, start, length, flags, null(), 0) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rwrite(number: c_int, start: *const c_void, length: usize) -> isize {
    // SAFETY: the caller passes a buffer.
    unsafe { rsend(number, start, length, 0) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rwritev(number: c_int, parts: *const iovec, count: c_int) -> isize {
    // SAFETY: the caller passes that many buffers.
    on_socket(number, |socket| unsafe { send(socket, (parts, count as usize), 0, (null(), 0)) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rsendmsg(number: c_int, message: *const msghdr, flags: c_int) -> isize {
    // SAFETY: the caller passes a valid message.
    on_socket(number, |socket| unsafe {
        let message = message.as_ref().ok_or(Errno::FAULT)?;
        if message.msg_controllen > 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let to = (message.msg_name.cast_const().cast(), message.msg_namelen);
        send(socket, (message.msg_iov, message.msg_iovlen), flags, to)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rrecvfrom(
    number: c_int,
    start: *mut c_void,
    length: usize,
    flags: c_int,
    from: *mut sockaddr,
    room: *mut socklen_t,
) -> isize {
    on_socket(number, |socket| {
        // SAFETY: the caller passes a buffer, and room for an address or none.
        Ok(unsafe { receive(socket, (&part(start, length), 1), flags, (from, room)) }?.0)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rrecv(
    number: c_int,
    start: *mut c_void,
    length: usize,
    flags: c_int,
) -> isize {
    // SAFETY: the caller passes a buffer.
    unsafe { rrecvfrom(number, start, length, flags, null_mut(), null_mut()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rread(number: c_int, start: *mut c_void, length: usize) -> isize {
    // SAFETY: the caller passes a buffer.
    unsafe { rrecv(number, start, length, 0) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rreadv(number: c_int, parts: *const iovec, count: c_int) -> isize {
    let nobody = (null_mut(), null_mut());
    // SAFETY: the caller passes that many buffers.
    on_socket(
        number,
        |socket| Ok(unsafe { receive(socket, (parts, count as usize), 0, nobody) }?.0),
    )
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rrecvmsg(number: c_int, message: *mut msghdr, flags: c_int) -> isize {
    // SAFETY: the caller passes a valid message.
    on_socket(number, |socket| unsafe {
        let message = message.as_mut().ok_or(Errno::FAULT)?;
        let from = (message.msg_name.cast(), &raw mut message.msg_namelen);
        let (length, found) = receive(socket, (message.msg_iov, message.msg_iovlen), flags, from)?;
        message.msg_flags = found;
        message.msg_controllen = 0;
        Ok(length)
    })
}

/// With an `offset` of -1 the buffer's address is its offset.
#[unsafe(no_mangle)]
pub extern "C" fn riomap(
    number: c_int,
    start: *mut c_void,
    length: usize,
    rights: c_int,
    flags: c_int,
    offset: off_t,
) -> off_t {
    on_socket(number, |socket| {
        let offset = if offset == -1 { start.addr() as off_t } else { offset };
        if rights & !libc::PROT_WRITE != 0 || offset < 0 {
            return Err(Errno::INVAL);
        }
        let shared = (rights == libc::PROT_WRITE).then_some(offset as u64);
        socket.block(flags, Timeout::Send, |inner| inner.stream()?.map(start, length, shared))?;
        Ok(offset)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn riounmap(number: c_int, start: *mut c_void, length: usize) -> c_int {
    on_socket(number, |socket| {
        socket.block(0, Timeout::Send, |inner| inner.stream()?.unmap(start, length))?;
        Ok(0)
    })
}

/// In C its result is a `size_t`, which is -1 all the same on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn riowrite(
    number: c_int,
    start: *const c_void,
    length: usize,
    offset: off_t,
    flags: c_int,
) -> isize {
    on_socket(number, |socket| {
        let part = part(start, length);
        let offset = offset.try_into().map_err(|_| Errno::INVAL)?;
        // SAFETY: the caller passes a buffer.
        let data = unsafe { Buffers::new(&part, 1) }?;
        send_stream(socket, data, flags, Some(offset)).map(|sent| sent as isize)
    })
}
