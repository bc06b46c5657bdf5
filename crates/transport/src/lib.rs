//! The rules of the InfiniBand transport, with no I/O and no clock.
