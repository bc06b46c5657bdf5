//! What every library that is preloaded into somebody else's program needs.

mod allocator;
pub mod descriptors;
pub mod errno;
pub mod next;
mod zone;

pub use allocator::Heap;
pub use zone::Zone;
