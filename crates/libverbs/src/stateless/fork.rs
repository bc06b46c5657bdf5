//! Fork protection, which has nothing to do here.
//!
//! An adapter holds physical pages, which copy-on-write can take from the parent. softib reaches
//! memory by virtual address, so a registration always stays with the process that made it.

use libc::{c_int, c_void};
use softib_abi::IBV_FORK_UNNEEDED;

/// Prepares for `fork`, which needs nothing here.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_fork_init() -> c_int {
    0
}

/// Tells whether `fork` needs preparing for.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_is_fork_initialized() -> u32 {
    IBV_FORK_UNNEEDED
}

/// Would keep a range from forked children, which is not needed here.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_dontfork_range(_base: *mut c_void, _size: usize) -> c_int {
    0
}

/// Undoes [`ibv_dontfork_range`].
#[unsafe(no_mangle)]
pub extern "C" fn ibv_dofork_range(_base: *mut c_void, _size: usize) -> c_int {
    0
}
