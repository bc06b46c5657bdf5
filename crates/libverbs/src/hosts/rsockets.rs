//! The process's attachment, as rsockets use it beside the C ABI.

use rustix::io::{Errno, Result};
use softib_abi::{ibv_context, ibv_pd};
use softib_control::Failure;
use softib_rsockets::{Host, to_errno};

use crate::instrumentation;
use crate::rdmacm::devices;
use crate::verbs::attachment::Attachment;

// SAFETY: `softib_rsockets` declares this name with this type.
#[unsafe(export_name = "softib_host_of_rsockets")]
static HOST: Host = Host {
    attach: || Attachment::get().map(drop).map_err(errno_of),
    table: || Attachment::current().map(|attachment| &attachment.cm.rsockets),
    default_device,
    mute_trace: instrumentation::mute_trace,
    restore_trace: instrumentation::restore_trace,
};

fn errno_of(failure: Failure) -> Errno {
    to_errno(failure.errno)
}

fn default_device() -> Result<(*mut ibv_context, *mut ibv_pd)> {
    let attachment = Attachment::get().map_err(errno_of)?;
    let device = attachment.present_devices().next().ok_or(Errno::NODEV)?;
    let opened = devices::open(attachment, device.index).map_err(errno_of)?;
    Ok((opened.context, opened.pd))
}
