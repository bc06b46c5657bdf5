//! What rsockets need of the library that links them, beyond the C ABI.

use softib_abi::{ibv_context, ibv_pd};

use super::{Result, Table};

/// The library's side of rsockets: what belongs to the process, and the trace.
///
/// The library defines one as a static, with `#[unsafe(export_name = "softib_host_of_rsockets")]`.
/// The linker binds it, so it is there before any constructor, and LTO inlines its functions.
pub struct Host {
    /// Joins the fabric, unless the process has.
    pub attach: fn() -> Result<()>,
    /// The process's sockets, once it has joined. A forked child starts with none.
    pub table: fn() -> Option<&'static Table>,
    /// The first device and the PD that rdma_cm keeps open for it, for datagrams.
    pub default_device: fn() -> Result<(*mut ibv_context, *mut ibv_pd)>,
    /// Keeps this thread's verbs out of the trace, which shows only the program's calls.
    pub mute_trace: fn() -> Option<bool>,
    /// Undoes `mute_trace`, whose result it takes.
    pub restore_trace: fn(Option<bool>),
}

unsafe extern "Rust" {
    #[link_name = "softib_host_of_rsockets"]
    pub(crate) safe static HOST: Host;
}

/// Runs `body` with its verbs left out of the trace.
#[inline]
pub fn untraced<T>(body: impl FnOnce() -> T) -> T {
    let outer = (HOST.mute_trace)();
    let result = body();
    (HOST.restore_trace)(outer);
    result
}
