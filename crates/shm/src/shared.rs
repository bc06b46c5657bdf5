//! Which types may live in shared memory.

use crate::atomic::{AtomicU32, AtomicU64};

/// A type that stays valid whatever another process writes over it, at any time.
///
/// # Safety
/// It must have a fixed layout and consist of atomic integers and padding only.
/// Declare such structs with [`shared_struct!`](crate::shared_struct).
pub unsafe trait Shared: Sync {}

// SAFETY: an atomic integer.
unsafe impl Shared for std::sync::atomic::AtomicU8 {}
// SAFETY: an atomic integer.
unsafe impl Shared for AtomicU32 {}
// SAFETY: an atomic integer.
unsafe impl Shared for AtomicU64 {}
// SAFETY: an atomic integer. SDP's records keep the plain ones, and are not simulated.
#[cfg(simulation)]
unsafe impl Shared for std::sync::atomic::AtomicU32 {}
// SAFETY: as above.
#[cfg(simulation)]
unsafe impl Shared for std::sync::atomic::AtomicU64 {}
// SAFETY: arrays add nothing to their elements.
unsafe impl<T: Shared, const N: usize> Shared for [T; N] {}
// SAFETY: `repr(C)` around one shared field.
unsafe impl<T: Shared> Shared for Line<T> {}

/// Keeps data with different writers apart. It takes two cache lines, which processors fetch in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Line<T>(T);

impl<T> std::ops::Deref for Line<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// Declares `repr(C)` structs whose fields are all [`Shared`], and so are they.
#[macro_export]
macro_rules! shared_struct {
    ($(
        $(#[$meta:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$field_meta:meta])* $field_visibility:vis $field:ident: $type:ty,)*
        }
    )*) => {$(
        $(#[$meta])*
        #[repr(C)]
        $visibility struct $name {
            $($(#[$field_meta])* $field_visibility $field: $type,)*
        }
        // SAFETY: `repr(C)`, and the bounds admit only shared fields.
        unsafe impl $crate::Shared for $name where $($type: $crate::Shared,)* {}
    )*};
}
