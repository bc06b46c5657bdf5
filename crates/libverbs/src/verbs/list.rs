//! Lists of pointers that end in null, and that C gives back to be freed.

use std::ptr;

pub fn terminated<T>(items: Vec<*mut T>) -> *mut *mut T {
    // Programs shuffle and shorten a list, so its length is kept in front of it.
    let length = ptr::without_provenance_mut(items.len() + 2);
    let stored: Box<[_]> = [length].into_iter().chain(items).chain([ptr::null_mut()]).collect();
    Box::into_raw(stored).cast::<*mut T>().wrapping_add(1)
}

/// # Safety
/// `list` is null or came from [`terminated`], and is not used afterwards.
pub unsafe fn free<T>(list: *mut *mut T) {
    if !list.is_null() {
        // SAFETY: the caller's promise.
        drop(unsafe {
            Box::from_raw(ptr::slice_from_raw_parts_mut(list.sub(1), (*list.sub(1)).addr()))
        });
    }
}
