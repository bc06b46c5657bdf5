//! Hooks on libc that give a program what the kernel would: descriptors that it can't close by
//! accident, and registered pages that outlive their mapping.
//!
//! An adapter pins pages, so a key goes on naming them when the program has let them go. We can't
//! pin. Instead, whatever would take registered pages away first sets them aside and tells the
//! daemon their new address.
//!
//! Not seen: system calls made without libc's wrappers, and libc's calls to itself outside `free`,
//! `realloc` and `malloc_trim`.

mod aside;
mod coverage;
mod descriptors;
mod freeze;
mod glibc;
mod heap;
mod mappings;
mod maps;
mod pages;
mod rehome;
mod shared_segments;
pub mod sharing;
mod watch;

pub use maps::is_mapped;
pub use watch::{after_fork_in_child, check_release, deregistered, registered};
