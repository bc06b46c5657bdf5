//! The adapter: queues and keys in shared memory, and the direct link.
