//! Many rdma_cm connections, known by their numbers, that share everything they can.

mod events;
mod pool;

use std::ffi::{c_int, c_void};
use std::net::{IpAddr, SocketAddr};
use std::ptr;

use anyhow::{Context, Result, ensure};
use rustix::net::addr::SocketAddrArg;
use softib_abi::*;

use super::library::{Owned, check};
use crate::storm::Storm;
use events::EventChannel;
pub use events::{Event, Request};
pub use pool::{Half, Pool, Port};

const RESOLVE_TIMEOUT_MS: c_int = 10_000;
const MOST_RETRIES: u8 = 7;

/// One end of every connection. A method panics if given a connection that has no id.
pub struct Connections {
    /// Made with the first queue pair: until then, the device is unknown.
    pool: Option<Pool>,
    ids: Vec<Option<Owned<rdma_cm_id>>>,
    listener: Option<Owned<rdma_cm_id>>,
    pub events: EventChannel,
    storm: Storm,
}

impl Connections {
    pub fn new(storm: Storm) -> Result<Self> {
        let ids = (0..storm.connections).map(|_| None).collect();
        Ok(Self { pool: None, ids, listener: None, events: EventChannel::open()?, storm })
    }

    /// Listens on a free port, and returns it.
    pub fn listen(&mut self, address: IpAddr) -> Result<u16> {
        let cm = &self.events.cm;
        let id = self.events.create_id(None)?;
        let local = SocketAddr::new(address, 0).as_any();
        let backlog = self.storm.connections.try_into()?;
        // SAFETY: the id is live, and `local` is a socket address that lasts for the call.
        let port = unsafe {
            check((cm.rdma_bind_addr)(id.as_ptr(), local.as_ptr().cast()))
                .and_then(|()| check((cm.rdma_listen)(id.as_ptr(), backlog)))
                .map(|()| (cm.rdma_get_src_port)(id.as_ptr()))
        };
        let port = port.with_context(|| {
            format!("cannot listen on rdma_cm address {address} (see --cm-addr)")
        })?;
        self.listener = Some(id);
        Ok(u16::from_be(port))
    }

    pub fn create_id(&mut self, connection: u32) -> Result<()> {
        let id = self.events.create_id(Some(connection))?;
        self.insert(connection, id)
    }

    /// Gives a request's id the number that its later events will carry.
    pub fn adopt(&mut self, connection: u32, request: Request) -> Result<()> {
        // SAFETY: the id is live, and this field is the application's.
        unsafe { (*request.0.as_ptr()).context = events::context_of(Some(connection)) };
        self.insert(connection, request.0)
    }

    pub fn resolve_address(&mut self, connection: u32, server: SocketAddr) -> Result<()> {
        let resolve = self.events.cm.rdma_resolve_addr;
        let remote = server.as_any();
        let id = self.id(connection);
        let to = remote.as_ptr().cast();
        // SAFETY: the id is live, and `remote` is a socket address that lasts for the call.
        check(unsafe { resolve(id, ptr::null(), to, RESOLVE_TIMEOUT_MS) })
            .with_context(|| format!("cannot resolve {} (see --cm-addr)", server.ip()))
    }

    pub fn resolve_route(&mut self, connection: u32) -> Result<()> {
        let resolve = self.events.cm.rdma_resolve_route;
        // SAFETY: the id is live.
        check(unsafe { resolve(self.id(connection), RESOLVE_TIMEOUT_MS) })
            .context("cannot resolve the route (see --cm-addr)")
    }

    /// Creates a queue pair, and posts its first receive.
    pub fn create_qp(&mut self, connection: u32) -> Result<()> {
        let id = self.id(connection);
        // SAFETY: the id is live, and the library sets these only during our calls.
        let (context, port) = unsafe { ((*id).verbs, (*id).port_num) };
        ensure!(!context.is_null(), "the address belongs to no RDMA device (see --cm-addr)");
        let pool = match &mut self.pool {
            Some(pool) => pool,
            // SAFETY: the context lasts as long as the id, which outlives the pool by field order.
            empty => empty.insert(unsafe { Pool::new(context, port, self.storm) }?),
        };
        let (pd, mut init) = pool.qp_parts(context, connection)?;
        // SAFETY: the id, the domain and the queues are live; `drop` destroys the queue pair first.
        check(unsafe { (self.events.cm.rdma_create_qp)(id, pd, &mut init) })
            .context("cannot create a queue pair")?;
        self.post(connection, Half::Receive)
    }

    pub fn connect(&mut self, connection: u32, private_data: &[u8]) -> Result<()> {
        let mut offer = offer(private_data)?;
        // SAFETY: the id is live; `offer` and its data last for the call.
        check(unsafe { (self.events.cm.rdma_connect)(self.id(connection), &mut offer) })
            .context("cannot connect")
    }

    pub fn accept(&mut self, connection: u32, private_data: &[u8]) -> Result<()> {
        let mut offer = offer(private_data)?;
        // SAFETY: as in `connect`.
        check(unsafe { (self.events.cm.rdma_accept)(self.id(connection), &mut offer) })
            .context("cannot accept")
    }

    pub fn disconnect(&mut self, connection: u32) -> Result<()> {
        // SAFETY: the id is live.
        check(unsafe { (self.events.cm.rdma_disconnect)(self.id(connection)) })
            .context("cannot disconnect")
    }

    /// Posts one of a connection's two buffers.
    pub fn post(&mut self, connection: u32, half: Half) -> Result<()> {
        // SAFETY: the id is live, and the library sets this only during our calls.
        let qp = unsafe { (*self.id(connection)).qp };
        ensure!(!qp.is_null(), "there is no queue pair");
        // SAFETY: `create_qp` made it from this pool's parts.
        unsafe { self.pool().post(qp, connection, half) }
    }

    /// Panics if no queue pair has been created.
    pub fn pool(&mut self) -> &mut Pool {
        self.pool.as_mut().expect("the first queue pair made the pool")
    }

    /// Destroys the queue pairs, what they share, and the ids. Calls `progress` along the way.
    pub fn destroy(&mut self, mut progress: impl FnMut() -> Result<()>) -> Result<()> {
        for id in self.ids.iter().flatten().map(Owned::as_ptr) {
            // SAFETY: the id is live, and the library clears `qp` when it destroys it.
            unsafe {
                if !(*id).qp.is_null() {
                    (self.events.cm.rdma_destroy_qp)(id);
                }
            }
            progress()?;
        }
        self.pool = None;
        self.listener = None;
        self.ids.drain(..).try_for_each(|id| {
            drop(id);
            progress()
        })
    }

    fn insert(&mut self, connection: u32, id: Owned<rdma_cm_id>) -> Result<()> {
        let slot = &mut self.ids[connection as usize];
        ensure!(slot.is_none(), "it was requested twice");
        *slot = Some(id);
        Ok(())
    }

    fn id(&self, connection: u32) -> *mut rdma_cm_id {
        self.ids[connection as usize].as_ref().expect("the connection has an id").as_ptr()
    }
}

impl Drop for Connections {
    fn drop(&mut self) {
        // Only `progress` can fail.
        let _ = self.destroy(|| Ok(()));
    }
}

fn offer(private_data: &[u8]) -> Result<rdma_conn_param> {
    Ok(rdma_conn_param {
        private_data: private_data.as_ptr().cast::<c_void>(),
        private_data_len: private_data.len().try_into()?,
        retry_count: MOST_RETRIES,
        rnr_retry_count: MOST_RETRIES,
        ..Default::default()
    })
}
