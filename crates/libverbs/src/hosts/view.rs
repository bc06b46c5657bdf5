//! The process's attachment, as the view of `/sys` and `/dev` uses it.

use std::os::fd::OwnedFd;

use softib_control::{Call, Failure};
use softib_view::Host;

use crate::verbs::attachment::{Attachment, attached_session, sysfs_root};

// SAFETY: `softib_view` declares this name with this type.
#[unsafe(export_name = "softib_host_of_view")]
static HOST: Host =
    Host { is_attached: || Attachment::current().is_some(), attach: sysfs_root, call, open };

fn call(call: &Call) {
    if let Some(session) = attached_session() {
        let _ = session.call(call);
    }
}

fn open(call: &Call) -> Result<OwnedFd, Failure> {
    let (_, descriptor) =
        Attachment::get()?.session.create_with_descriptor(call, |_| Call::Ping)?;
    Ok(descriptor)
}
