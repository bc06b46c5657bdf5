//! Loom's atomics, made to explore every order of accesses.
//!
//! Loom looks for a race only between a write and the last access before it. A thread that loads
//! and then swaps hides every earlier reader that way, and most schedules are never tried. So
//! each access here first stores to a shadow that nobody reads, which races but orders nothing.

use loom::sync::atomic::{self, AtomicBool, Ordering};

macro_rules! shadowed {
    ($($name:ident($integer:ty)),*) => {$(
        #[derive(Default)]
        pub struct $name {
            value: atomic::$name,
            shadow: AtomicBool,
        }

        impl $name {
            pub fn new(value: $integer) -> Self {
                Self { value: atomic::$name::new(value), shadow: AtomicBool::default() }
            }
        }

        impl std::ops::Deref for $name {
            type Target = atomic::$name;

            fn deref(&self) -> &Self::Target {
                self.shadow.store(true, Ordering::Relaxed);
                &self.value
            }
        }
    )*};
}

shadowed!(AtomicU32(u32), AtomicU64(u64));
