//! Keeps the program from closing or overwriting descriptors of ours.

use libc::{c_int, c_uint};
use softib_preload::descriptors;

macro_rules! guarded {
    ($($name:ident($($parameter:ident: $type:ty),*) $(-> $result:ty)?;)+) => {$(
        /// # Safety
        /// As for libc's.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($parameter: $type),*) $(-> $result)? {
            // SAFETY: the caller's promise.
            unsafe { descriptors::$name($($parameter),*) }
        }
    )+};
}

guarded! {
    close(number: c_int) -> c_int;
    close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int;
    closefrom(first: c_int);
    dup2(source: c_int, target: c_int) -> c_int;
    dup3(source: c_int, target: c_int, flags: c_int) -> c_int;
}
