//! librdmacm's `rdma_*` functions. The daemon has each id's state; here are the C structs, the
//! QPs and CQs that an id owns, and synchronous operation.
//!
//! Exports rely on the caller for what the man pages ask: pointers to arguments are valid. Ids and
//! channels are looked up, and a call keeps its id alive, because the event that it causes may
//! make another thread destroy the id before the call has returned.

pub mod addressing;
mod addrinfo;
pub mod channel;
pub mod connection;
pub mod devices;
mod endpoint;
pub mod event;
pub mod id;
mod multicast;
pub mod options;
pub mod queues;
mod socket_address;

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use softib_control::{Failure, IdHandle};
use softib_preload::lock;

use crate::verbs::attachment::Attachment;
use crate::verbs::minus_one_on_failure;
use channel::Channel;
use id::Id;

/// A process's part of the connection manager.
#[derive(Default)]
pub struct Cm {
    tables: Mutex<Tables>,
    devices: Mutex<FxHashMap<u32, devices::Opened>>,
    /// These stay open too, for the ids and objects that still use them.
    removed_devices: Mutex<Vec<devices::Opened>>,
    /// A program that retries in a loop gets each explanation once.
    last_explanation: Mutex<String>,
    /// They are here so that a forked child starts with none.
    pub rsockets: softib_rsockets::Table,
}

#[derive(Default)]
struct Tables {
    /// These two go by the address that C has.
    channels: FxHashMap<usize, Arc<Channel>>,
    ids: FxHashMap<usize, Arc<Id>>,
    handles: FxHashMap<IdHandle, Arc<Id>>,
    last_number: u32,
}

impl Cm {
    /// The addresses of the contexts and domains that are librdmacm's own, not the program's.
    pub fn own_objects(&self) -> Vec<usize> {
        lock(&self.devices)
            .values()
            .chain(&*lock(&self.removed_devices))
            .flat_map(|opened| [opened.context.addr(), opened.pd.addr(), opened.xrcd.addr()])
            .collect()
    }
}

fn explain(attachment: &Attachment, cause: &str) {
    let mut last = lock(&attachment.cm.last_explanation);
    if !cause.is_empty() && *last != cause {
        cause.clone_into(&mut last);
        attachment.session.explain(cause);
    }
}

/// Nearly every function returns 0, or -1 and sets `errno`.
fn zero_on_success(
    verb: softib_checker::Verb,
    call: impl FnOnce() -> Result<(), Failure>,
) -> c_int {
    minus_one_on_failure(verb, || call().map(|()| 0))
}

/// For the functions that return nothing, and have no verb of their own in the trace.
fn silently(call: impl FnOnce()) {
    crate::errno::preserved(|| crate::instrumentation::untraced(call));
}

/// The error of one of our own exports that has set `errno`.
fn last_failure() -> Failure {
    std::io::Error::from_raw_os_error(crate::errno::get()).into()
}

fn created<T>(pointer: *mut T) -> Result<*mut T, Failure> {
    if pointer.is_null() { Err(last_failure()) } else { Ok(pointer) }
}
