//! Shared memory, rings, wake-ups and access to other processes' memory.
