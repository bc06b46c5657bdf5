//! Buffers that the library allocates, and the registration call that covers all others.

use std::ffi::{c_int, c_void};
use std::ptr;

use softib_abi::{ibv_mr, ibv_pd};
use softib_control::Failure;

use super::domains::Pd;
use super::memory::ibv_reg_mr_iova2;
use super::object::{Object, State};
use super::{argument, errno_of, null_on_failure, require, unsupported};
use crate::errno;

const HAS_IOVA: u64 = 1 << 0;
const HAS_ADDR: u64 = 1 << 1;
const HAS_BUF: u64 = 1 << 5;

/// The attributes of [`ibv_reg_mr_ex`].
///
/// Newer than the headers against which `softib_abi` is checked.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct RegionAttributes {
    length: usize,
    access: c_int,
    comp_mask: u64,
    iova: u64,
    addr: *mut c_void,
}

/// What follows [`RegionAttributes`] in releases that have `HAS_BUF`.
#[repr(C)]
struct WithBuffer {
    head: RegionAttributes,
    fd: c_int,
    fd_offset: u64,
    dmah: *mut c_void,
    buf: *mut c_void,
}

struct Buffer {
    pd: *mut ibv_pd,
    start: *mut c_void,
    size: usize,
}

impl State for Buffer {
    type Public = u8;
    const NAME: &str = "buffer";

    fn handle(_public: &u8) -> Option<u32> {
        None
    }
}

/// Allocates a buffer that can be registered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_alloc_buf(
    pd: *mut ibv_pd,
    size: usize,
    handle: *mut *mut c_void,
) -> *mut c_void {
    null_on_failure(verb!(ibv_alloc_buf), || {
        let context = Object::<Pd>::live(pd)?.context;
        require(size > 0 && !handle.is_null(), "size is 0, or buf is null")?;
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel chooses the place.
        let start = unsafe { libc::mmap(ptr::null_mut(), size, rights, kind, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(Failure::new(libc::ENOMEM, format!("size: {size} bytes cannot be mapped")));
        }
        // SAFETY: the caller passes room for the handle.
        unsafe { *handle = Object::create(context, 0, 0, Buffer { pd, start, size }).cast() };
        Ok(start)
    })
}

/// Frees a buffer of [`ibv_alloc_buf`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_free_buf(handle: *mut c_void) {
    errno_of(verb!(ibv_free_buf), || {
        let Buffer { start, size, .. } = **Object::<Buffer>::live(handle)?;
        // SAFETY: it is live, this is its last use, and the mapping is its own.
        unsafe {
            Object::<Buffer>::destroy(handle, |_| true);
            libc::munmap(start, size);
        }
        Ok(())
    });
}

/// Would export a buffer as a dma-buf, which is not supported.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_export_buf_dmabuf_fd(_handle: *mut c_void) -> c_int {
    errno::set(libc::ENODATA);
    -1
}

fn check_within(
    handle: *mut c_void,
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
) -> Result<(), Failure> {
    let buffer = Object::<Buffer>::live(handle)?;
    require(buffer.pd == pd, "pd is not the one that the buffer came from")?;
    let end =
        addr.addr().checked_sub(buffer.start.addr()).and_then(|from| from.checked_add(length));
    require(end.is_some_and(|end| end <= buffer.size), "addr and length reach beyond the buffer")
}

fn refused(failure: Failure) -> *mut ibv_mr {
    null_on_failure(verb!(ibv_reg_mr), || Err(failure))
}

/// Registers part of a buffer of [`ibv_alloc_buf`].
#[unsafe(no_mangle)]
pub extern "C" fn ibv_reg_buf_mr(
    pd: *mut ibv_pd,
    handle: *mut c_void,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut ibv_mr {
    check_within(handle, pd, addr, length).map_or_else(refused, |()| {
        ibv_reg_mr_iova2(pd, addr, length, addr.addr() as u64, access as u32)
    })
}

/// Registers memory from a struct of attributes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_mr_ex(
    pd: *mut ibv_pd,
    attributes: *mut RegionAttributes,
) -> *mut ibv_mr {
    let checked = || {
        // SAFETY: the caller passes valid attributes.
        let asked = *unsafe { argument(attributes) }?;
        if asked.comp_mask & !(HAS_IOVA | HAS_ADDR | HAS_BUF) != 0 {
            return Err(unsupported("a region on a dma-buf or with a DMA handle"));
        }
        require(asked.comp_mask & HAS_ADDR != 0, "comp_mask must name addr")?;
        if asked.comp_mask & HAS_BUF != 0 {
            // SAFETY: a program that sets the bit has the field.
            let buffer = unsafe { (*attributes.cast::<WithBuffer>()).buf };
            check_within(buffer, pd, asked.addr, asked.length)?;
        }
        Ok(asked)
    };
    checked().map_or_else(refused, |RegionAttributes { length, access, comp_mask, iova, addr }| {
        let iova = if comp_mask & HAS_IOVA != 0 { iova } else { addr.addr() as u64 };
        ibv_reg_mr_iova2(pd, addr, length, iova, access as u32)
    })
}
