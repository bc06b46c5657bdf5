//! Binding, listening and resolving, and the route that the program sees.

use std::ffi::c_int;

use libc::sockaddr;
use softib_abi::*;
use softib_control::{Failure, IdRequest, IdRoute, Reply};
use softib_transport::Port;
use softib_wire::DEFAULT_PKEY;

use super::id::Id;
use super::socket_address;
use super::{devices, zero_on_success};
use crate::verbs::require;

/// What fits a call, and far more than a machine has.
const MOST_INTERFACES: usize = 2048;
/// A path record's selector for "this very value".
const EXACTLY: u8 = 2;

impl Id {
    /// Writes the daemon's route into the id's public fields, and opens its device if need be.
    pub fn show_route(&self, route: &IdRoute) -> Result<(), Failure> {
        let IdRoute { adapter, local, remote, path, mtu } = *route;
        let device = match adapter {
            Some(adapter) if self.public().verbs.is_null() => {
                Some(devices::open(self.attachment, adapter)?)
            }
            _ => None,
        };
        let [sgid, dgid] = [path.local_gid, path.remote_gid].map(|gid| ibv_gid { raw: gid.0 });
        let pkey = DEFAULT_PKEY.to_be();
        self.update(|id| {
            if let Some(device) = device {
                id.verbs = device.context;
                id.port_num = Port::NUMBER;
                if id.pd.is_null() {
                    id.pd = device.pd;
                }
            }
            let ends = &mut id.route.addr;
            let scope = SocketAddress(ends.src_storage)
                .scope()
                .max(SocketAddress(ends.dst_storage).scope());
            for (storage, end) in [(&mut ends.src_storage, local), (&mut ends.dst_storage, remote)]
            {
                *storage = end.map_or(*storage, |end| socket_address::of(end, self.space, scope).0);
            }
            if adapter.is_some() {
                ends.addr.ibaddr = rdma_ib_addr { sgid, dgid, pkey };
            }
            let Some(mtu) = mtu else { return };
            let record = ibv_sa_path_rec {
                dgid,
                sgid,
                dlid: path.remote_lid.to_be(),
                slid: path.local_lid.to_be(),
                flow_label: path.flow_label.to_be(),
                hop_limit: path.hop_limit,
                traffic_class: path.traffic_class,
                reversible: 1,
                numb_path: 1,
                pkey,
                sl: path.sl,
                mtu_selector: EXACTLY,
                mtu: mtu as u8,
                rate_selector: EXACTLY,
                rate: path.rate,
                packet_life_time_selector: EXACTLY,
                // The ACK timeout is twice the lifetime, and both are logarithms.
                packet_life_time: path.ack_timeout.saturating_sub(1),
                ..ibv_sa_path_rec::default()
            };
            // SAFETY: as for the id itself, the program does not use it during this event.
            unsafe { self.path.get().write(record) };
            id.route.path_rec = self.path.get();
            id.route.num_paths = 1;
        });
        Ok(())
    }

    fn call_for_route(&self, request: IdRequest) -> Result<IdRoute, Failure> {
        match self.call(request)? {
            Reply::Route(route) => Ok(route),
            reply => Err(Failure::unexpected(&reply)),
        }
    }

    /// Binds the id to a local address.
    pub fn bind(&self, address: SocketAddress) -> Result<(), Failure> {
        let route =
            self.call_for_route(IdRequest::Bind(socket_address::place(&address, self.space)?))?;
        self.update(|id| id.route.addr.src_storage = address.0);
        self.show_route(&route)
    }

    /// Starts resolving a destination. The result comes as an event.
    pub fn resolve_address(
        &self,
        source: Option<SocketAddress>,
        destination: SocketAddress,
    ) -> Result<(), Failure> {
        let request = IdRequest::ResolveAddress {
            source: source.map(|source| socket_address::place(&source, self.space)).transpose()?,
            destination: socket_address::place(&destination, self.space)?,
        };
        // Before the call, because another thread may have the event before it returns.
        let before = self.public().route.addr.dst_storage;
        self.update(|id| id.route.addr.dst_storage = destination.0);
        self.call(request).inspect_err(|_| self.update(|id| id.route.addr.dst_storage = before))?;
        self.complete()
    }

    /// Starts resolving the path. The result comes as an event.
    pub fn resolve_route(&self) -> Result<(), Failure> {
        self.call(IdRequest::ResolveRoute(None))?;
        self.complete()
    }
}

/// Binds an id to a local address and port.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_bind_addr(id: *mut rdma_cm_id, address: *const sockaddr) -> c_int {
    zero_on_success(verb!(rdma_bind_addr), || {
        // SAFETY: the caller passes an address.
        Id::live(id)?.bind(unsafe { socket_address::read(address) }?)
    })
}

/// Listens for connection requests.
///
/// Requests beyond the backlog wait their turn. Linux drops them, to be sent again 4 s later.
#[unsafe(no_mangle)]
pub extern "C" fn rdma_listen(id: *mut rdma_cm_id, _backlog: c_int) -> c_int {
    zero_on_success(verb!(rdma_listen), || {
        let id = Id::live(id)?;
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let interfaces =
            interfaces.iter().map(if_addrs::Interface::ip).take(MOST_INTERFACES).collect();
        id.show_route(&id.call_for_route(IdRequest::Listen { interfaces })?)
    })
}

/// Starts resolving a destination to a device.
///
/// The daemon knows every address, so the timeout never matters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_resolve_addr(
    id: *mut rdma_cm_id,
    source: *const sockaddr,
    destination: *const sockaddr,
    _timeout_ms: c_int,
) -> c_int {
    zero_on_success(verb!(rdma_resolve_addr), || {
        // SAFETY: the caller passes addresses.
        let read = |address| unsafe { socket_address::read(address) };
        let source = if source.is_null() { None } else { Some(read(source)?) };
        let destination = read(destination)?;
        Id::live(id)?.resolve_address(source, destination)
    })
}

/// Starts resolving the path to an id's destination.
#[unsafe(no_mangle)]
pub extern "C" fn rdma_resolve_route(id: *mut rdma_cm_id, timeout_ms: c_int) -> c_int {
    zero_on_success(verb!(rdma_resolve_route), || {
        require(timeout_ms != 0, "timeout_ms is 0")?;
        Id::live(id)?.resolve_route()
    })
}

/// An id's local port, in network order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_get_src_port(id: *mut rdma_cm_id) -> u16 {
    // SAFETY: the caller passes an id.
    socket_address::endpoint(&SocketAddress(unsafe { (*id).route.addr.src_storage })).port.to_be()
}

/// An id's remote port, in network order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_get_dst_port(id: *mut rdma_cm_id) -> u16 {
    // SAFETY: the caller passes an id.
    socket_address::endpoint(&SocketAddress(unsafe { (*id).route.addr.dst_storage })).port.to_be()
}
