//! Memory that programs may pass to `free` themselves, as some do with what rdma-core gives them.

use std::ffi::c_void;
use std::ptr;

/// A copy of `items`, or null.
pub fn copy<T: Copy>(items: &[T]) -> *mut T {
    // SAFETY: the block has room for them, and is aligned for any C type.
    unsafe {
        let block = libc::calloc(items.len(), size_of::<T>()).cast::<T>();
        if !block.is_null() {
            block.copy_from_nonoverlapping(items.as_ptr(), items.len());
        }
        block
    }
}

/// A list that ends in null.
pub fn terminated<T>(items: impl IntoIterator<Item = *mut T>) -> rustix::io::Result<*mut *mut T> {
    let list = copy(&items.into_iter().chain([ptr::null_mut()]).collect::<Vec<_>>());
    if list.is_null() { Err(rustix::io::Errno::NOMEM) } else { Ok(list) }
}

/// Frees blocks by the name `free`: a direct call would miss a `free` in the executable.
///
/// # Safety
/// Each is null or from the C heap, and is not used afterwards.
pub unsafe fn free(blocks: &[*mut c_void]) {
    // SAFETY: `free` has this type, and the rest is the caller's promise.
    crate::errno::preserved(|| unsafe {
        let free: Option<unsafe extern "C" fn(*mut c_void)> =
            std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"free".as_ptr()));
        if let Some(free) = free {
            for block in blocks {
                free(*block);
            }
        }
    });
}
