//! The open devices that all ids of a process share, each with its default domains.

use std::ffi::c_int;

use softib_abi::*;
use softib_control::Failure;

use super::{created, lock};
use crate::c_heap;
use crate::verbs::attachment::Attachment;
use crate::verbs::device::{Context, ibv_open_device};
use crate::verbs::domains::{Pd, Xrcd, ibv_alloc_pd, open_xrcd};
use crate::verbs::null_on_failure;
use crate::verbs::object::Object;

/// A device that rdma_cm has opened, with its default domains.
#[derive(Clone, Copy, Default)]
pub struct Opened {
    pub context: *mut ibv_context,
    pub pd: *mut ibv_pd,
    /// Null until an id needs it.
    pub xrcd: *mut ibv_xrcd,
}

/// Gives a device that all ids share, and opens it at first use.
///
/// They stay open for good. What the program has closed all the same is made again.
pub fn open(attachment: &Attachment, index: u32) -> Result<Opened, Failure> {
    let device = attachment.devices.get(index as usize).ok_or(rustix::io::Errno::NODEV)?;
    let mut devices = lock(&attachment.cm.devices);
    let opened = devices.entry(index).or_default();
    if crate::instrumentation::unseen(|| Context::live(opened.context).is_err()) {
        // SAFETY: the device is the attachment's.
        opened.context = created(unsafe { ibv_open_device(device.pointer()) })?;
    }
    if Object::<Pd>::find(opened.pd).is_none() {
        opened.pd = created(ibv_alloc_pd(opened.context)).map_err(|failure| Failure {
            cause: format!("rdma_cm cannot allocate the device's default PD: {failure}"),
            ..failure
        })?;
    }
    Ok(*opened)
}

/// The XRC domain of the ids on an open device whose program names none.
pub fn xrc_domain(
    attachment: &Attachment,
    context: *mut ibv_context,
) -> Result<*mut ibv_xrcd, Failure> {
    let mut devices = lock(&attachment.cm.devices);
    let opened = devices.values_mut().find(|opened| opened.context == context);
    let opened = opened.ok_or(rustix::io::Errno::NODEV)?;
    if Object::<Xrcd>::find(opened.xrcd).is_none() {
        let comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        let mut init = ibv_xrcd_init_attr { comp_mask, fd: -1, oflags: libc::O_CREAT };
        // SAFETY: the attributes are whole, and the device is looked up.
        opened.xrcd = created(unsafe { open_xrcd(context, &mut init) })?;
    }
    Ok(opened.xrcd)
}

/// Sets aside a device that has been removed. Later ids open it afresh, should it come back.
pub fn retire(attachment: &Attachment, context: *mut ibv_context) {
    let mut devices = lock(&attachment.cm.devices);
    let removed = devices.extract_if(|_, opened| opened.context == context);
    lock(&attachment.cm.removed_devices).extend(removed.map(|(_, opened)| opened));
}

/// Lists the open devices that ids use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_get_devices(count: *mut c_int) -> *mut *mut ibv_context {
    let mut found = 0;
    let list = null_on_failure(verb!(rdma_get_devices), || {
        let attachment = Attachment::get()?;
        let contexts =
            attachment.present_devices().map(|device| Ok(open(attachment, device.index)?.context));
        let contexts: Vec<_> = contexts.collect::<Result<_, Failure>>()?;
        found = contexts.len();
        Ok(c_heap::terminated(contexts)?)
    });
    // SAFETY: `count` is null or valid.
    if let Some(count) = unsafe { count.as_mut() } {
        *count = found as c_int;
    }
    list
}

/// Frees the list of `rdma_get_devices`. The devices stay open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_free_devices(list: *mut *mut ibv_context) {
    // SAFETY: it is null or came from `rdma_get_devices`.
    unsafe { c_heap::free(&[list.cast()]) }
}
