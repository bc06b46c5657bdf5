//! What every library that is preloaded into somebody else's program needs.

mod allocator;
pub mod descriptors;
pub mod errno;
pub mod next;
mod reserve;
pub mod signals;
mod zone;

pub use allocator::Heap;
pub use zone::Zone;

/// A panic aborts these libraries, so none of their locks is ever poisoned.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
