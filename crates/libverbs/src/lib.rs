//! The C exports of the drop-in libraries.
//!
//! The `softib` command's build script links this archive into `libibverbs.so.1`. Every
//! `#[unsafe(no_mangle)]` function is exported, those of the crates in [`hosts`] too: under the
//! version that `exports.txt` gives it, or without one. Calls from inside the library, the standard
//! library's included, reach our own exports first, so code that must avoid a hook uses
//! `softib_preload::next!` or a raw system call.
//!
//! The library is built with `panic = "abort"`, so no panic unwinds into C.

#[macro_use]
extern crate softib_checker;

mod c_heap;
mod descriptors;
mod hosts;
mod instrumentation;
mod rdmacm;
mod stateless;
mod umad;
mod unsupported;
mod verbs;

use softib_preload::{Heap, Zone, errno};

#[global_allocator]
static HEAP: Heap = Heap::new(Zone::new(1));

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

extern "C" fn at_load() {
    HEAP.show_to_leak_sanitizer();
}
