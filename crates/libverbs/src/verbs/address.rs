//! Address handles.

use std::ffi::c_int;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use softib_abi::*;
use softib_control::{Call, Failure, Limit, Reply};
use softib_transport::{AddressVector, GlobalRoute, Port, limits};
use softib_wire::{GRH_LENGTH, Gid, Grh};

use super::device::Context;
use super::domains::Pd;
use super::object::{Object, State};
use super::query::port_of;
use super::{argument, errno_of, minus_one_on_failure, null_on_failure, require};
use crate::instrumentation::taken_as;

/// An address handle.
pub struct Ah {
    pub address: AddressVector,
    pd: *mut ibv_pd,
}

impl State for Ah {
    type Public = ibv_ah;
    const NAME: &str = "address handle";

    fn handle(public: &ibv_ah) -> Option<u32> {
        Some(public.handle)
    }
}

/// Converts an `ibv_gid`.
pub fn gid_from_c(gid: ibv_gid) -> Gid {
    // SAFETY: both members of the union are plain bytes.
    Gid(unsafe { gid.raw })
}

/// Converts an `ibv_ah_attr`. Like an adapter, it keeps the bits that fit each field.
pub fn address_from_c(attributes: &ibv_ah_attr) -> AddressVector {
    let ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } =
        attributes.grh;
    let route = || GlobalRoute {
        dgid: gid_from_c(dgid),
        flow_label: taken_as("grh.flow_label", flow_label, flow_label & 0xf_ffff),
        sgid_index,
        hop_limit,
        traffic_class,
    };
    AddressVector {
        global: (attributes.is_global != 0).then(route),
        dlid: attributes.dlid,
        sl: taken_as("ah_attr.sl", attributes.sl, attributes.sl & 0xf),
        source_path_bits: attributes.src_path_bits,
        static_rate: attributes.static_rate,
        port: attributes.port_num,
    }
}

/// Converts an address vector to an `ibv_ah_attr`.
pub fn address_to_c(address: &AddressVector) -> ibv_ah_attr {
    let GlobalRoute { dgid, flow_label, sgid_index, hop_limit, traffic_class } =
        address.global.unwrap_or_default();
    ibv_ah_attr {
        grh: ibv_global_route {
            dgid: ibv_gid { raw: dgid.0 },
            flow_label,
            sgid_index,
            hop_limit,
            traffic_class,
        },
        dlid: address.dlid,
        sl: address.sl,
        src_path_bits: address.source_path_bits,
        static_rate: address.static_rate,
        is_global: address.global.is_some().into(),
        port_num: address.port,
    }
}

/// Creates an address handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_ah(
    pointer: *mut ibv_pd,
    attributes: *mut ibv_ah_attr,
) -> *mut ibv_ah {
    static LAST_HANDLE: AtomicU32 = AtomicU32::new(0);
    null_on_failure(verb!(ibv_create_ah), || {
        let pd = Object::<Pd>::live(pointer)?;
        // SAFETY: the caller passes valid attributes.
        let address = address_from_c(unsafe { argument(attributes) }?);
        let mut address = pd.context.info.port.resolve(&address)?;
        if pd.context.info.port.is_networked {
            address = match pd
                .session()
                .call(&Call::ResolveAddress { context: pd.context.handle, address })?
            {
                Reply::Address(address) => address,
                reply => return Err(Failure::unexpected(&reply)),
            };
        }
        pd.context.attachment.check_room::<Ah>(Limit::AddressHandles)?;
        let below_limit = |count| (count < limits::ADDRESS_HANDLES).then_some(count + 1);
        pd.context.address_handles.fetch_update(Relaxed, Relaxed, below_limit).map_err(|most| {
            Failure::new(libc::ENOMEM, format!("the open device has its {most} address handles"))
        })?;
        pd.address_handles.fetch_add(1, Relaxed);
        let handle = LAST_HANDLE.fetch_add(1, Relaxed);
        let public = ibv_ah { context: pd.context.pointer(), pd: pointer, handle };
        Ok(Object::create(pd.context, handle, public, Ah { address, pd: pointer }))
    })
}

/// Destroys an address handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_ah(pointer: *mut ibv_ah) -> c_int {
    errno_of(verb!(ibv_destroy_ah), || {
        let ah = Object::<Ah>::live(pointer)?;
        ah.context.address_handles.fetch_sub(1, Relaxed);
        // SAFETY: a PD outlives its address handles; the handle is live, and this is its last use.
        unsafe {
            Object::<Pd>::trusted(ah.pd).address_handles.fetch_sub(1, Relaxed);
            Object::<Ah>::destroy(pointer, |_| true);
        }
        Ok(())
    })
}

/// Works out the address for a reply to a received datagram.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_init_ah_from_wc(
    context: *mut ibv_context,
    port: u8,
    wc: *mut ibv_wc,
    grh: *mut ibv_grh,
    out: *mut ibv_ah_attr,
) -> c_int {
    minus_one_on_failure(verb!(ibv_init_ah_from_wc), || {
        // SAFETY: the caller passes valid structs, and a header if the completion has one.
        let wc = unsafe { argument(wc) }?;
        // SAFETY: as above.
        let out = unsafe { argument(out) }?;
        // SAFETY: as above.
        let header = unsafe { argument(grh.cast::<[u8; GRH_LENGTH]>()) };
        require(port == Port::NUMBER, "the device has only port 1")?;
        let own = Context::live(context)?.info.port;
        let route_back = |header: &[u8; GRH_LENGTH]| {
            let grh = Grh::parse(header).ok_or_else(|| {
                Failure::new(libc::EPROTONOSUPPORT, "grh is neither a GRH nor an IP header")
            })?;
            let index = if grh.destination.is_multicast() {
                // Any GID of the sender's kind will do.
                Some(grh.source.to_ipv4().is_some().into())
            } else {
                // Only a subnet manager's new prefix is worth a call to the daemon.
                let now = || port_of(context, port.into()).ok()?.port.gid_index(grh.destination);
                own.gid_index(grh.destination).or_else(now)
            };
            Ok::<_, Failure>(GlobalRoute {
                dgid: grh.source,
                flow_label: grh.flow_label,
                sgid_index: index.ok_or_else(|| {
                    Failure::new(libc::ENOENT, "grh: its destination is none of this port's GIDs")
                })? as u8,
                hop_limit: grh.hop_limit,
                traffic_class: grh.traffic_class,
            })
        };
        let global = if wc.wc_flags & IBV_WC_GRH != 0 { Some(route_back(header?)?) } else { None };
        let dlid = wc.slid;
        let sl = wc.sl;
        let source_path_bits = wc.dlid_path_bits;
        *out = address_to_c(&AddressVector {
            global,
            dlid,
            sl,
            source_path_bits,
            static_rate: 0,
            port,
        });
        Ok(0)
    })
}

/// Creates an address handle for a reply to a received datagram.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_ah_from_wc(
    pd: *mut ibv_pd,
    wc: *mut ibv_wc,
    grh: *mut ibv_grh,
    port: u8,
) -> *mut ibv_ah {
    null_on_failure(verb!(ibv_create_ah_from_wc), || {
        let context = Object::<Pd>::live(pd)?.context.pointer();
        let mut attributes = ibv_ah_attr::default();
        // SAFETY: the caller's arguments are those of both functions.
        Ok(unsafe {
            match ibv_init_ah_from_wc(context, port, wc, grh, &mut attributes) {
                0 => ibv_create_ah(pd, &mut attributes),
                _ => std::ptr::null_mut(),
            }
        })
    })
}
