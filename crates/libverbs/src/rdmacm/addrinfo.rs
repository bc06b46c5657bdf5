//! Turning names into RDMA addresses.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use softib_abi::*;
use softib_control::{CmEventKind, Failure, IdRequest};
use softib_wire::{Endpoint, Gid, Host, PortSpace};

use super::id::Id;
use super::socket_address;
use super::zero_on_success;
use crate::c_heap;
use crate::verbs::attachment::Attachment;
use crate::verbs::{argument, require, unsupported};

/// Of newer headers: ask the subnet administrator.
const RAI_SA: u32 = 1 << 4;

/// An `rdma_addrinfo` that owns its parts.
#[derive(Clone, Default)]
pub struct Info {
    pub flags: u32,
    family: c_int,
    pub qp_type: u32,
    pub space: u32,
    pub source: Option<SocketAddress>,
    pub destination: Option<SocketAddress>,
    pub route: Vec<u8>,
    pub connect_data: Vec<u8>,
}

impl Info {
    /// Copies a program's `rdma_addrinfo`.
    ///
    /// # Safety
    /// Each pointer in `info` has the length given beside it.
    pub unsafe fn read(info: &rdma_addrinfo) -> Result<Self, Failure> {
        // SAFETY: the caller's promise.
        let address = |pointer, length| unsafe {
            socket_address::read_optional(if length == 0 { ptr::null() } else { pointer })
        };
        let bytes = |pointer: *mut c_void, length| {
            if pointer.is_null() {
                return Vec::new();
            }
            // SAFETY: the caller's promise.
            unsafe { std::slice::from_raw_parts(pointer.cast(), length) }.to_vec()
        };
        Ok(Self {
            flags: info.ai_flags,
            family: info.ai_family,
            qp_type: info.ai_qp_type,
            space: info.ai_port_space,
            source: address(info.ai_src_addr, info.ai_src_len)?,
            destination: address(info.ai_dst_addr, info.ai_dst_len)?,
            route: bytes(info.ai_route, info.ai_route_len),
            connect_data: bytes(info.ai_connect, info.ai_connect_len),
        })
    }

    /// # Safety
    /// `hints` is null, or as for [`Self::read`].
    unsafe fn hinted(hints: *const rdma_addrinfo) -> Result<Self, Failure> {
        // SAFETY: the caller's promise.
        let hints = unsafe { hints.as_ref().map(|hints| Self::read(hints)) }.transpose()?;
        if hints.as_ref().is_some_and(|hints| hints.flags & RAI_SA != 0) {
            return Err(unsupported("asking the subnet administrator"));
        }
        // Routes and connection data come only from an address service, of which there is none.
        Ok(Self { route: Vec::new(), connect_data: Vec::new(), ..hints.unwrap_or_default() })
    }

    /// Completes the hints. An error is `getaddrinfo`'s.
    ///
    /// # Safety
    /// Both are null or C strings.
    unsafe fn resolve(
        mut self,
        node: *const c_char,
        service: *const c_char,
    ) -> Result<Self, c_int> {
        let datagram = match (self.qp_type, self.space) {
            (IBV_QPT_UD, RDMA_PS_TCP) => return Err(libc::EAI_SOCKTYPE),
            (0 | IBV_QPT_UD, RDMA_PS_UDP | RDMA_PS_IPOIB) | (IBV_QPT_UD, _) => true,
            (_, RDMA_PS_UDP | RDMA_PS_IPOIB) => return Err(libc::EAI_SOCKTYPE),
            _ => false,
        };
        if self.qp_type == 0 {
            self.qp_type = if datagram { IBV_QPT_UD } else { IBV_QPT_RC };
        }
        if self.space == 0 {
            self.space = if datagram { RDMA_PS_UDP } else { RDMA_PS_TCP };
        }
        if node.is_null() && service.is_null() {
            return Ok(self);
        }

        let passive = self.flags & RAI_PASSIVE != 0;
        // A GID is written as an IPv6 address.
        let by_gid = self.family == AF_IB && self.flags & RAI_FAMILY != 0;
        let numeric = by_gid || self.flags & RAI_NUMERICHOST != 0;
        // SAFETY: zeroes are hints that ask for nothing.
        let mut hints: libc::addrinfo = unsafe { std::mem::zeroed() };
        hints.ai_flags = (c_int::from(passive) * libc::AI_PASSIVE)
            | (c_int::from(numeric) * libc::AI_NUMERICHOST);
        hints.ai_socktype = if datagram { libc::SOCK_DGRAM } else { libc::SOCK_STREAM };
        hints.ai_family = match self.family {
            AF_IB if by_gid => libc::AF_INET6,
            AF_IB => libc::AF_UNSPEC,
            family => family,
        };
        // SAFETY: the caller's promise.
        let mut address = unsafe { look_up(node, service, &hints) }?;
        if by_gid {
            let Endpoint { host, port } = socket_address::endpoint(&address);
            let space = PortSpace::from_code(self.space.into()).ok_or(libc::EAI_SERVICE)?;
            address =
                socket_address::of(Endpoint { host: Host::Gid(host.to_gid()), port }, space, 0);
        }
        self.family = address.0.ss_family.into();
        *if passive { &mut self.source } else { &mut self.destination } = Some(address);
        Ok(self)
    }

    /// Programs replace its parts and splice such lists, so all of it is on the C heap.
    fn to_c(&self) -> Result<*mut rdma_addrinfo, Failure> {
        let address = |address: Option<SocketAddress>| {
            address.map_or((ptr::null_mut(), 0), |address| {
                (c_heap::copy(&[address.0]).cast(), address.length() as libc::socklen_t)
            })
        };
        let (ai_src_addr, ai_src_len) = address(self.source);
        let (ai_dst_addr, ai_dst_len) = address(self.destination);
        let info = rdma_addrinfo {
            ai_flags: self.flags & RAI_PASSIVE,
            ai_family: self.family,
            ai_qp_type: self.qp_type,
            ai_port_space: self.space,
            ai_src_len,
            ai_dst_len,
            ai_src_addr,
            ai_dst_addr,
            ..rdma_addrinfo::default()
        };
        let lost = [(ai_src_addr, ai_src_len), (ai_dst_addr, ai_dst_len)]
            .iter()
            .any(|(pointer, length)| pointer.is_null() && *length > 0);
        let copy = if lost { ptr::null_mut() } else { c_heap::copy(&[info]) };
        if copy.is_null() {
            // SAFETY: nothing else has them.
            unsafe { c_heap::free(&[ai_src_addr.cast(), ai_dst_addr.cast()]) };
            return Err(rustix::io::Errno::NOMEM.into());
        }
        Ok(copy)
    }
}

/// Whether other hosts are reached by IPv6. A node has only one address.
fn is_on_ipv6() -> bool {
    let adapters = Attachment::get().map(|attachment| &attachment.session.welcome.adapters[..]);
    let port = adapters.unwrap_or_default().first().map(|adapter| adapter.port);
    port.is_some_and(|port| port.is_networked && port.ip_gid.and_then(Gid::to_ipv4).is_none())
}

/// There is one answer, as in librdmacm: if possible, of the node's IP version. For the loopback
/// that is IPv4, so that `localhost` reaches a server on 0.0.0.0.
///
/// # Safety
/// `node` and `service` are null or C strings.
unsafe fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: &libc::addrinfo,
) -> Result<SocketAddress, c_int> {
    let mut list = ptr::null_mut();
    // SAFETY: the caller's promise; the list is libc's until it is freed.
    unsafe {
        match libc::getaddrinfo(node, service, hints, &mut list) {
            0 => {}
            error => return Err(error),
        }
        let answers = std::iter::successors(list.as_ref(), |answer| answer.ai_next.as_ref());
        let answers: Vec<_> =
            answers.filter_map(|answer| socket_address::read(answer.ai_addr).ok()).collect();
        libc::freeaddrinfo(list);
        let wants_ipv6 = answers.len() > 1 && is_on_ipv6();
        let is_other_version = |answer: &SocketAddress| {
            let is_ipv6 = c_int::from(answer.0.ss_family) == libc::AF_INET6;
            is_ipv6 != (wants_ipv6 && !socket_address::endpoint(answer).host.is_loopback())
        };
        answers.into_iter().min_by_key(is_other_version).ok_or(libc::EAI_FAMILY)
    }
}

/// Resolves a node and a service.
///
/// Returns 0, an `EAI_` code, or -1 with `errno` set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
    out: *mut *mut rdma_addrinfo,
) -> c_int {
    crate::verbs::minus_one_on_failure(verb!(rdma_getaddrinfo), || {
        require(
            !(node.is_null() && service.is_null() && hints.is_null()),
            "node, service and hints are all null",
        )?;
        // SAFETY: the caller passes valid arguments, of which the first three may be null.
        let out = unsafe { argument(out) }?;
        // SAFETY: as above.
        match unsafe { Info::hinted(hints)?.resolve(node, service) } {
            Ok(info) => {
                *out = info.to_c()?;
                Ok(0)
            }
            Err(code) => Ok(code),
        }
    })
}

/// Frees a list that `rdma_getaddrinfo` or `rdma_query_addrinfo` gave.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_freeaddrinfo(mut list: *mut rdma_addrinfo) {
    // SAFETY: the list and its parts are on the C heap, and this is their last use.
    unsafe {
        while let Some(info) = list.as_ref().copied() {
            c_heap::free(&[
                info.ai_src_addr.cast(),
                info.ai_dst_addr.cast(),
                info.ai_route,
                info.ai_connect,
            ]);
            c_heap::free(&[
                info.ai_src_canonname.cast(),
                info.ai_dst_canonname.cast(),
                list.cast(),
            ]);
            list = info.ai_next;
        }
    }
}

/// Resolves a node and a service for an id.
///
/// The name is looked up during the call; the result comes as an event.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_resolve_addrinfo(
    id: *mut rdma_cm_id,
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
) -> c_int {
    zero_on_success(verb!(rdma_resolve_addrinfo), || {
        require(
            !(node.is_null() && service.is_null() && hints.is_null()),
            "node, service and hints are all null",
        )?;
        let id = Id::live(id)?;
        // SAFETY: the caller passes valid hints, or none.
        let hints = unsafe { Info::hinted(hints) }?;
        // SAFETY: the caller passes C strings, or null.
        let resolved = unsafe { hints.resolve(node, service) };
        let (kind, status) = match resolved {
            Ok(_) => (CmEventKind::AddressInfoResolved, 0),
            Err(_) => (CmEventKind::AddressInfoError, -libc::ENODATA),
        };
        id.private().resolved = resolved.ok();
        id.call(IdRequest::Post { kind, status, argument: 0 })?;
        id.complete()
    })
}

/// Gives a copy of what `rdma_resolve_addrinfo` found.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_query_addrinfo(
    id: *mut rdma_cm_id,
    out: *mut *mut rdma_addrinfo,
) -> c_int {
    zero_on_success(verb!(rdma_query_addrinfo), || {
        let id = Id::live(id)?;
        // SAFETY: the caller passes room for the result.
        let out = unsafe { argument(out) }?;
        let resolved = id.private().resolved.clone();
        *out = resolved
            .ok_or_else(|| Failure::new(libc::ENOENT, "the id has resolved no address"))?
            .to_c()?;
        Ok(())
    })
}
