//! The event channel, and its events as plain values.

use std::ffi::{CStr, c_void};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::{io, slice};

use anyhow::{Context, Result};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use softib_abi::*;

use crate::verbs::library::{Owned, Rdmacm, check};

/// Owns an rdma_cm event channel. It must outlive its ids.
pub struct EventChannel {
    raw: NonNull<rdma_event_channel>,
    pub(super) cm: Rdmacm,
}

/// A copy of an event that has been acknowledged.
pub struct Event {
    pub kind: u32,
    pub name: &'static str,
    pub status: i32,
    /// None for the listener, and so for a request.
    pub connection: Option<u32>,
    pub private_data: Vec<u8>,
    pub request: Option<Request>,
}

/// The id that came with a connection request. Dropping it rejects the request.
pub struct Request(pub(super) Owned<rdma_cm_id>);

impl EventChannel {
    pub(super) fn open() -> Result<Self> {
        let cm = Rdmacm::load()?;
        // SAFETY: it has no preconditions.
        let raw = NonNull::new(unsafe { (cm.rdma_create_event_channel)() })
            .ok_or_else(io::Error::last_os_error)
            .context("cannot create an rdma_cm event channel (is there an RDMA device?)")?;
        let channel = Self { raw, cm };
        fcntl_setfl(&channel, fcntl_getfl(&channel)? | OFlags::NONBLOCK)?;
        Ok(channel)
    }

    pub(super) fn create_id(&self, connection: Option<u32>) -> Result<Owned<rdma_cm_id>> {
        let mut id = ptr::null_mut();
        let context = context_of(connection);
        // SAFETY: the channel is live, `id` is ours to write, and the new id is ours alone.
        unsafe {
            check((self.cm.rdma_create_id)(self.raw.as_ptr(), &mut id, context, RDMA_PS_TCP))
                .and_then(|()| Owned::new(id, self.cm.rdma_destroy_id))
        }
        .context("cannot create an id")
    }

    /// The next event, if there is one now.
    pub fn take(&self) -> Result<Option<Event>> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is live and `raw` is ours to write.
        match check(unsafe { (self.cm.rdma_get_cm_event)(self.raw.as_ptr(), &mut raw) }) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            result => result.context("cannot get an rdma_cm event")?,
        }
        // SAFETY: the event, its id and its data are live until the acknowledgement. All our
        // ids are connected ones, whose events use `conn`.
        let (rdma_cm_event { id, event: kind, status, .. }, context, private_data) = unsafe {
            let conn = (*raw).param.conn;
            let data = NonNull::new(conn.private_data.cast::<u8>().cast_mut())
                .map(|data| slice::from_raw_parts(data.as_ptr(), conn.private_data_len.into()));
            (*raw, (*(*raw).id).context, data.unwrap_or_default().to_vec())
        };
        // SAFETY: this is the event's last use.
        check(unsafe { (self.cm.rdma_ack_cm_event)(raw) })
            .context("cannot acknowledge an event")?;

        let request = (kind == RDMA_CM_EVENT_CONNECT_REQUEST).then(|| {
            // SAFETY: a request brings a new id, which is ours to destroy.
            unsafe { Owned::new(id, self.cm.rdma_destroy_id) }.map(Request)
        });
        let connection = context.addr().checked_sub(1).map(u32::try_from).transpose()?;
        let name = self.name(kind);
        let request = request.transpose()?;
        Ok(Some(Event { kind, name, status, connection, private_data, request }))
    }

    /// What the library calls a kind of event.
    pub fn name(&self, kind: u32) -> &'static str {
        // SAFETY: it returns a static C string for any value, and is never unloaded.
        unsafe { CStr::from_ptr((self.cm.rdma_event_str)(kind)) }.to_str().unwrap_or("an event")
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is live, and keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: this is its last use, and its owner has destroyed the ids.
        unsafe { (self.cm.rdma_destroy_event_channel)(self.raw.as_ptr()) };
    }
}

/// An id's context is a number, so that an event finds its connection without a search.
pub(super) fn context_of(connection: Option<u32>) -> *mut c_void {
    ptr::without_provenance_mut(connection.map_or(0, |number| number as usize + 1))
}
