//! Options and flags. The kernel socket checks and keeps all but those of `SOL_RDMA`.

use std::ffi::{c_int, c_long, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET, socklen_t};
use rustix::io::Errno;
use rustix::net::sockopt;
use softib_abi::ibv_path_data;

use super::socket::State;
use super::{Result, Table, checked, export};
use crate::flow::{QUEUE_SIZES, RING_SIZES};
use crate::mappings::SLOTS;

const SOL_RDMA: c_int = 0x10000;
const RDMA_SQSIZE: c_int = 0;
const RDMA_RQSIZE: c_int = 1;
const RDMA_INLINE: c_int = 2;
const RDMA_IOMAPSIZE: c_int = 3;
const RDMA_ROUTE: c_int = 4;

/// The kernel starts a TCP socket with less, and counts on growing it.
const SMALLEST_OUTBOX: usize = 1 << 17;

/// The values of the `SOL_RDMA` options.
#[derive(Clone)]
pub struct RdmaOptions {
    sends: u32,
    receives: u32,
    /// These two are only reported back.
    inline: u32,
    mappings: u32,
    pub route: Vec<u8>,
}

/// The sizes of a stream's queues and buffers.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub sends: u32,
    pub receives: u32,
    pub inbox: usize,
    pub outbox: usize,
}

impl Default for RdmaOptions {
    fn default() -> Self {
        Self { sends: 128, receives: 512, inline: 0, mappings: 0, route: Vec::new() }
    }
}

impl RdmaOptions {
    /// The sizes that these options and the kernel socket's ask for.
    pub fn sizes(&self, kernel: BorrowedFd<'_>) -> Sizes {
        let (least, most) = RING_SIZES.into_inner();
        Sizes {
            sends: self.sends,
            receives: self.receives,
            inbox: sockopt::socket_recv_buffer_size(kernel).unwrap_or(0).clamp(least, most),
            outbox: sockopt::socket_send_buffer_size(kernel)
                .unwrap_or(0)
                .clamp(SMALLEST_OUTBOX, most),
        }
    }

    fn set(&mut self, name: c_int, value: &[u8]) -> Result<()> {
        let number =
            value.first_chunk().and_then(|bytes| c_int::from_ne_bytes(*bytes).try_into().ok());
        let number: Result<u32> = number.ok_or(Errno::INVAL);
        let (least, most) = QUEUE_SIZES.into_inner();
        match name {
            RDMA_SQSIZE => self.sends = number?.clamp(least, most),
            RDMA_RQSIZE => self.receives = number?.clamp(least, most),
            RDMA_INLINE => self.inline = number?,
            RDMA_IOMAPSIZE => self.mappings = number?.min(SLOTS as u32),
            RDMA_ROUTE if value.len().is_multiple_of(size_of::<ibv_path_data>()) => {
                self.route = value.to_vec();
            }
            RDMA_ROUTE => return Err(Errno::INVAL),
            _ => return Err(Errno::NOPROTOOPT),
        }
        Ok(())
    }

    fn get(&self, name: c_int) -> Result<Vec<u8>> {
        let number = match name {
            RDMA_SQSIZE => self.sends,
            RDMA_RQSIZE => self.receives,
            RDMA_INLINE => self.inline,
            RDMA_IOMAPSIZE => self.mappings,
            RDMA_ROUTE => return Ok(self.route.clone()),
            _ => return Err(Errno::NOPROTOOPT),
        };
        Ok(number.to_ne_bytes().into())
    }
}

/// Gives an accepted socket the options of its listener.
pub fn inherit(listener: BorrowedFd<'_>, accepted: BorrowedFd<'_>) {
    for (level, name) in [
        (SOL_SOCKET, libc::SO_KEEPALIVE),
        (SOL_SOCKET, libc::SO_LINGER),
        (SOL_SOCKET, libc::SO_OOBINLINE),
        (SOL_SOCKET, libc::SO_RCVTIMEO),
        (SOL_SOCKET, libc::SO_REUSEADDR),
        (SOL_SOCKET, libc::SO_SNDTIMEO),
        (IPPROTO_TCP, libc::TCP_NODELAY),
        (IPPROTO_IPV6, libc::IPV6_V6ONLY),
    ] {
        let mut value = [0u8; size_of::<libc::timeval>()];
        let mut length = value.len() as socklen_t;
        let value = value.as_mut_ptr();
        let from = listener.as_raw_fd();
        let to = accepted.as_raw_fd();
        // SAFETY: the value has that length, which the kernel only shortens.
        unsafe {
            if libc::syscall(libc::SYS_getsockopt, from, level, name, value, &raw mut length) == 0 {
                libc::syscall(libc::SYS_setsockopt, to, level, name, value, length);
            }
        }
    }
    // The kernel doubles what it is given.
    let _ = sockopt::socket_recv_buffer_size(listener)
        .and_then(|size| sockopt::set_socket_recv_buffer_size(accepted, size / 2));
    let _ = sockopt::socket_send_buffer_size(listener)
        .and_then(|size| sockopt::set_socket_send_buffer_size(accepted, size / 2));
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rsetsockopt(
    number: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: socklen_t,
) -> c_int {
    export(|| {
        let socket = Table::find(number)?;
        if level != SOL_RDMA {
            // SAFETY: the caller's arguments, which the kernel checks.
            let set =
                unsafe { libc::syscall(libc::SYS_setsockopt, number, level, name, value, length) };
            return checked(set).map(|_| 0);
        }
        if value.is_null() {
            return Err(Errno::FAULT);
        }
        // SAFETY: the caller passes that many bytes.
        let value = unsafe { std::slice::from_raw_parts(value.cast(), length as usize) };
        socket.with(|inner| match inner.state {
            // Its queues have been made.
            State::Stream(_) if name != RDMA_INLINE && name != RDMA_IOMAPSIZE => Err(Errno::ISCONN),
            _ => inner.options.set(name, value).map(|()| 0),
        })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rgetsockopt(
    number: c_int,
    level: c_int,
    name: c_int,
    out: *mut c_void,
    room: *mut socklen_t,
) -> c_int {
    export(|| {
        let socket = Table::find(number)?;
        if out.is_null() || room.is_null() {
            return Err(Errno::FAULT);
        }
        let bytes = |number: c_int| number.to_ne_bytes().to_vec();
        let value = match (level, name) {
            (SOL_RDMA, _) => socket.with(|inner| inner.options.get(name))?,
            (SOL_SOCKET, libc::SO_ERROR) => {
                bytes(socket.with(|inner| inner.take_error()).map_or(0, Errno::raw_os_error))
            }
            (SOL_SOCKET, libc::SO_ACCEPTCONN) => {
                bytes(socket.with(|inner| matches!(inner.state, State::Listening(_))).into())
            }
            _ => {
                // SAFETY: the caller's arguments, which the kernel checks.
                let got =
                    unsafe { libc::syscall(libc::SYS_getsockopt, number, level, name, out, room) };
                return checked(got).map(|_| 0);
            }
        };
        // SAFETY: the caller passes that much room.
        unsafe {
            *room = (*room).min(value.len() as socklen_t);
            out.cast::<u8>().copy_from(value.as_ptr(), *room as usize);
        }
        Ok(0)
    })
}

/// `argument` is variadic in C, and arrives where a named one would.
#[unsafe(no_mangle)]
pub extern "C" fn rfcntl(number: c_int, command: c_int, argument: c_long) -> c_int {
    export(|| {
        let _open = Table::find(number)?;
        if ![libc::F_GETFL, libc::F_SETFL, libc::F_GETFD, libc::F_SETFD].contains(&command) {
            return Err(Errno::OPNOTSUPP);
        }
        // SAFETY: these commands take no pointer.
        checked(unsafe { libc::syscall(libc::SYS_fcntl, number, command, argument) } as c_int)
    })
}
