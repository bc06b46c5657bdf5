//! `syscall`, by which allocators and runtimes reach the same calls under their numbers.

use libc::{c_int, c_long, c_void};

use crate::arena_locks::perhaps_held;
use crate::mappings::{advising, mapping, moving_break, remapping, unmapping};
use crate::protection::{SAME_KEY, protecting};
use crate::shared_segments::{attaching, detaching};

/// The arguments are variadic in C, and arrive where named ones would.
///
/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn syscall(
    number: c_long,
    address: *mut c_void,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    let Some(next) = next!(syscall as unsafe extern "C" fn(c_long, ...) -> c_long) else {
        return softib_preload::errno::fail(libc::ENOSYS, -1);
    };
    // SAFETY: the caller's arguments, unchanged. Not libc's function of that name: a library that
    // patches those ends up here.
    let call = move || unsafe { next(number, address, b, c, d, e, f) };
    let status = move || call() as c_int;
    let pointer = move || call() as *mut c_void;
    // SAFETY: each function gets the call that it is for, and that call's arguments.
    unsafe {
        match number {
            libc::SYS_munmap => perhaps_held(|| unmapping(address, b, status)).into(),
            libc::SYS_mmap => perhaps_held(|| mapping(address, b, d as _, pointer)) as _,
            libc::SYS_mremap => remapping(address, b, c, d as _, e as _, pointer) as _,
            libc::SYS_madvise => perhaps_held(|| advising(address, b, c as _, status)).into(),
            libc::SYS_brk => perhaps_held(|| moving_break(address.addr(), call)),
            libc::SYS_mprotect => protecting(address, b, c as _, SAME_KEY, status).into(),
            libc::SYS_pkey_mprotect => protecting(address, b, c as _, d as _, status).into(),
            libc::SYS_shmdt => detaching(address, status).into(),
            libc::SYS_shmat => attaching(address as _, b as _, c as _, pointer) as _,
            _ => call(),
        }
    }
}
