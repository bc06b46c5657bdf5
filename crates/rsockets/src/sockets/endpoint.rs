//! An rdma_cm id with an event channel of its own.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::ptr;

use rustix::io::Errno;
use softib_abi::*;

use super::ffi::*;
use super::verbs::{created, never_block, succeeded};
use super::{Result, checked, wait};
use crate::flow::Greeting;

const RESOLVE_TIMEOUT_MS: c_int = 2000;
/// For RNR it means "for ever".
const RETRIES: u8 = 7;

/// An rdma_cm event, reduced to what an rsocket needs of it.
pub enum Event {
    /// Dropping the endpoint rejects it. There is no greeting if the peer is not an rsocket.
    Request(Result<Endpoint>, Option<Greeting>),
    Established(Option<Greeting>),
    Disconnected,
    Other,
}

/// Owns an rdma_cm id and its event channel.
pub struct Endpoint {
    id: *mut rdma_cm_id,
    channel: *mut rdma_event_channel,
}

impl Endpoint {
    pub fn new() -> Result<Self> {
        let mut this = Self { id: ptr::null_mut(), channel: ptr::null_mut() };
        this.open_channel()?;
        // SAFETY: there is room for the result.
        checked(unsafe {
            rdma_create_id(this.channel, &mut this.id, ptr::null_mut(), RDMA_PS_TCP)
        })?;
        Ok(this)
    }

    /// A connection must outlive its listener's channel.
    fn adopt(id: *mut rdma_cm_id) -> Result<Self> {
        let mut this = Self { id, channel: ptr::null_mut() };
        this.open_channel()?;
        // SAFETY: both are ours.
        checked(unsafe { rdma_migrate_id(id, this.channel) })?;
        Ok(this)
    }

    fn open_channel(&mut self) -> Result<()> {
        self.channel = created(rdma_create_event_channel())?;
        // SAFETY: it has just been opened.
        unsafe { never_block(self.descriptor()) }
    }

    pub fn descriptor(&self) -> RawFd {
        // SAFETY: it lives until the drop.
        unsafe { (*self.channel).fd }
    }

    pub fn public(&self) -> &rdma_cm_id {
        // SAFETY: it lives until the drop, and only calls that take `&mut self` change it.
        unsafe { &*self.id }
    }

    pub fn local(&self) -> SocketAddress {
        SocketAddress(self.public().route.addr.src_storage)
    }

    pub fn remote(&self) -> SocketAddress {
        SocketAddress(self.public().route.addr.dst_storage)
    }

    pub fn switch(&mut self, name: c_int, on: bool) -> Result<()> {
        self.set_option(RDMA_OPTION_ID, name, &c_int::from(on).to_ne_bytes())
    }

    fn set_option(&mut self, level: c_int, name: c_int, value: &[u8]) -> Result<()> {
        // SAFETY: the value has that length.
        checked(unsafe {
            rdma_set_option(self.id, level, name, value.as_ptr().cast(), value.len())
        })
        .map(drop)
    }

    pub fn bind(&mut self, address: &SocketAddress) -> Result<()> {
        // SAFETY: a storage holds a whole address.
        checked(unsafe { rdma_bind_addr(self.id, (&raw const address.0).cast()) }).map(drop)
    }

    pub fn listen(&mut self, backlog: c_int) -> Result<()> {
        // SAFETY: the id is live.
        checked(unsafe { rdma_listen(self.id, backlog) }).map(drop)
    }

    /// Resolves the address and the route of `peer`. It waits, but only for the daemon. `route` is
    /// empty, or the program's choice of path.
    pub fn resolve(&mut self, peer: &SocketAddress, route: &[u8]) -> Result<()> {
        let peer = (&raw const peer.0).cast();
        // SAFETY: a storage holds a whole address.
        checked(unsafe { rdma_resolve_addr(self.id, ptr::null(), peer, RESOLVE_TIMEOUT_MS) })?;
        self.await_event()?;
        match route {
            // SAFETY: the id is live.
            [] => _ = checked(unsafe { rdma_resolve_route(self.id, RESOLVE_TIMEOUT_MS) })?,
            _ => self.set_option(RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, route)?,
        }
        self.await_event()
    }

    fn await_event(&mut self) -> Result<()> {
        while self.next_event()?.is_none() {
            match wait::poll(&mut [wait::readable(self.descriptor())], None) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// An event that tells of a failure is an error.
    pub fn next_event(&mut self) -> Result<Option<Event>> {
        let mut pointer = ptr::null_mut();
        // SAFETY: there is room for the result.
        match checked(unsafe { rdma_get_cm_event(self.channel, &mut pointer) }) {
            Err(Errno::AGAIN) => return Ok(None),
            outcome => outcome?,
        };
        // SAFETY: the event and its private data live until it is acknowledged. An RC id's
        // parameters are those of a connection.
        let (event, greeting) = unsafe {
            let event = *pointer;
            let data = event.param.conn.private_data;
            let length = event.param.conn.private_data_len;
            let data = (length > 0).then(|| std::slice::from_raw_parts(data.cast(), length.into()));
            let greeting = data.and_then(Greeting::parse);
            rdma_ack_cm_event(pointer);
            (event, greeting)
        };
        succeeded(event.errno())?;
        Ok(Some(match event.event {
            RDMA_CM_EVENT_CONNECT_REQUEST => Event::Request(Self::adopt(event.id), greeting),
            RDMA_CM_EVENT_ESTABLISHED => Event::Established(greeting),
            RDMA_CM_EVENT_DISCONNECTED => Event::Disconnected,
            _ => Event::Other,
        }))
    }

    pub fn create_qp(&mut self, mut attributes: ibv_qp_init_attr) -> Result<()> {
        // SAFETY: the attributes are whole, and their CQs are looked up.
        checked(unsafe { rdma_create_qp(self.id, ptr::null_mut(), &mut attributes) }).map(drop)
    }

    /// Connects, or accepts.
    pub fn greet(&mut self, greeting: &Greeting, accepts: bool) -> Result<()> {
        let data = greeting.emit();
        let parameters = rdma_conn_param {
            private_data: data.as_ptr().cast(),
            private_data_len: data.len() as u8,
            retry_count: RETRIES,
            rnr_retry_count: RETRIES,
            ..Default::default()
        };
        let call = if accepts { rdma_accept } else { rdma_connect };
        // SAFETY: the private data has that length.
        checked(unsafe { call(self.id, &parameters) }).map(drop)
    }

    pub fn disconnect(&mut self) {
        // SAFETY: the id is live.
        unsafe { rdma_disconnect(self.id) };
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // SAFETY: they are ours, and this is their last use.
        unsafe {
            if !self.id.is_null() {
                rdma_destroy_qp(self.id);
                rdma_destroy_id(self.id);
            }
            rdma_destroy_event_channel(self.channel);
        }
    }
}
