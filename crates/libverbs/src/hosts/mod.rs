//! What this library does for the crates that it links. Each states its needs as a `Host`.
//!
//! The statics' names start with `softib_host_`, which the version script hides.

mod pinning;
mod rsockets;
mod view;
