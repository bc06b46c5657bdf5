//! Accessors for the header that precedes a management datagram in a program's buffer.

use std::io::Write;
use std::net::Ipv6Addr;
use std::ptr;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use libc::c_int;
use softib_abi::{ib_mad_addr, ib_user_mad};

/// Deprecated: the man page defines it to do nothing and return zero.
#[unsafe(no_mangle)]
pub extern "C" fn umad_init() -> c_int {
    0
}

/// Deprecated, like [`umad_init`].
#[unsafe(no_mangle)]
pub extern "C" fn umad_done() -> c_int {
    0
}

/// Sets the debug level unless `level` is negative, and returns it.
#[unsafe(no_mangle)]
pub extern "C" fn umad_debug(level: c_int) -> c_int {
    static LEVEL: AtomicI32 = AtomicI32::new(0);
    if level >= 0 {
        LEVEL.store(level, Relaxed);
    }
    LEVEL.load(Relaxed)
}

/// The size of the header with a P_Key index, which rdma-core uses once a port is open.
#[unsafe(no_mangle)]
pub extern "C" fn umad_size() -> usize {
    size_of::<ib_user_mad>()
}

/// The MAD in a umad buffer.
#[unsafe(no_mangle)]
pub extern "C" fn umad_get_mad(umad: *mut ib_user_mad) -> *mut u8 {
    umad.wrapping_add(1).cast()
}

/// The address in a umad buffer.
#[unsafe(no_mangle)]
pub extern "C" fn umad_get_mad_addr(umad: &mut ib_user_mad) -> *mut ib_mad_addr {
    ptr::from_mut(&mut umad.addr)
}

/// The status of a umad buffer.
#[unsafe(no_mangle)]
pub extern "C" fn umad_status(umad: &ib_user_mad) -> u32 {
    umad.status
}

/// The P_Key index of a umad buffer.
#[unsafe(no_mangle)]
pub extern "C" fn umad_get_pkey(umad: &ib_user_mad) -> c_int {
    umad.addr.pkey_index.into()
}

/// Sets the P_Key index of a umad buffer.
#[unsafe(no_mangle)]
pub extern "C" fn umad_set_pkey(umad: &mut ib_user_mad, index: c_int) -> c_int {
    umad.addr.pkey_index = index as u16;
    0
}

/// Sets the destination from values in host order.
#[unsafe(no_mangle)]
pub extern "C" fn umad_set_addr(
    umad: &mut ib_user_mad,
    lid: c_int,
    qpn: u32,
    sl: c_int,
    qkey: u32,
) -> c_int {
    umad_set_addr_net(umad, (lid as u16).to_be(), qpn.to_be(), sl, qkey.to_be())
}

/// Sets the destination from values in network order.
#[unsafe(no_mangle)]
pub extern "C" fn umad_set_addr_net(
    umad: &mut ib_user_mad,
    lid: u16,
    qpn: u32,
    sl: c_int,
    qkey: u32,
) -> c_int {
    umad.addr = ib_mad_addr { lid, qpn, sl: sl as u8, qkey, ..umad.addr };
    0
}

/// Sets the global route from `route`, whose flow label is in host order; null removes it.
///
/// # Safety
/// `umad` is writable and `route` is null or readable. They may overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_set_grh(umad: *mut ib_user_mad, route: *const ib_mad_addr) -> c_int {
    // SAFETY: the caller's promise; the copy is complete before `umad` is borrowed.
    let (route, address) = unsafe { (route.as_ref().copied(), &mut (*umad).addr) };
    address.grh_present = route.is_some().into();
    if let Some(route) = route {
        address.gid = route.gid;
        address.flow_label = route.flow_label.to_be();
        address.hop_limit = route.hop_limit;
        address.traffic_class = route.traffic_class;
    }
    0
}

/// Prints the header of a umad buffer.
#[unsafe(no_mangle)]
pub extern "C" fn umad_dump(umad: &ib_user_mad) {
    let ib_user_mad { agent_id, status, timeout_ms, .. } = umad;
    report(&format!("agent id {agent_id} status {status:#x} timeout {timeout_ms}"));
    umad_addr_dump(&umad.addr);
}

/// Prints a MAD's address.
#[unsafe(no_mangle)]
pub extern "C" fn umad_addr_dump(address: &ib_mad_addr) {
    let ib_mad_addr { sl, grh_present, gid_index, hop_limit, traffic_class, pkey_index, .. } =
        address;
    let qpn = u32::from_be(address.qpn);
    let qkey = u32::from_be(address.qkey);
    let lid = u16::from_be(address.lid);
    let flow_label = u32::from_be(address.flow_label);
    let gid = Ipv6Addr::from(address.gid);
    report(&format!(
        "qpn {qpn} qkey {qkey:#x} lid {lid} sl {sl} pkey_index {pkey_index} \
         grh_present {grh_present} gid_index {gid_index} hop_limit {hop_limit} \
         traffic_class {traffic_class} flow_label {flow_label:#x} gid {gid}"
    ));
}

fn report(line: &str) {
    // A closed stderr must not end the program, as it would with `eprintln!`.
    let _ = std::io::stderr().write_all(format!("umad: {line}\n").as_bytes());
}
