//! Hooks on libc that give a program what the kernel would: descriptors that it can't close by
//! accident, and registered pages that outlive their mapping.
//!
//! An adapter pins pages, so a key goes on naming them when the program has let them go. We can't
//! pin. Instead, whatever would take registered pages away first sets them aside and tells the
//! daemon their new address.
//!
//! Not seen: system calls made without libc, and what other processes do to a shared file.

mod arena_locks;
mod aside;
mod census;
mod coverage;
mod descriptors;
mod exposed;
mod freeze;
mod glibc;
mod heap;
mod mappings;
mod maps;
mod pages;
mod posts;
mod protection;
mod regions;
mod rehome;
mod shared_segments;
pub mod sharing;
mod system_call;
mod thread_exit;
mod trimming;
mod unloading;
mod watch;

pub use maps::{has_shared, is_mapped};
pub use regions::Region;
pub use watch::{
    after_fork_in_child, check_release, deregistered, registered, release_places, rights_changed,
};
