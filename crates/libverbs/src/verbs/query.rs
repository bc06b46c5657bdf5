//! What a device and its port say about themselves.

use std::ffi::c_int;
use std::mem::offset_of;

use softib_abi::*;
use softib_adapter::fabric::timestamp;
use softib_control::{AdapterInfo, Failure, Limit};
use softib_transport::{Link, Port, limits};

use super::device::{Context, c_array};
use super::{argument, errno_of, minus_one_on_failure, require, unsupported, write_sized};
use crate::{errno, instrumentation};

const CAPABILITIES: u32 = IBV_DEVICE_CURR_QP_STATE_MOD
    | IBV_DEVICE_SYS_IMAGE_GUID
    | IBV_DEVICE_RC_RNR_NAK_GEN
    | IBV_DEVICE_MEM_WINDOW
    | IBV_DEVICE_MEM_MGT_EXTENSIONS
    | IBV_DEVICE_MEM_WINDOW_TYPE_2B
    | IBV_DEVICE_XRC;
/// Timestamps are nanoseconds.
const CLOCK_KHZ: u64 = 1_000_000;

fn device_attributes(&Context { info, attachment, .. }: &Context) -> ibv_device_attr {
    let most = |limit| attachment.limits.get(limit) as c_int;
    ibv_device_attr {
        fw_ver: c_array(AdapterInfo::FIRMWARE),
        node_guid: info.node_guid.to_be(),
        sys_image_guid: info.system_guid.to_be(),
        max_mr_size: attachment.limits.get(Limit::RegionBytes),
        page_size_cap: !(rustix::param::page_size() as u64 - 1),
        vendor_id: AdapterInfo::VENDOR_ID,
        vendor_part_id: AdapterInfo::PART_ID,
        max_qp: most(Limit::Qps),
        max_qp_wr: most(Limit::QueueDepth),
        device_cap_flags: CAPABILITIES,
        max_sge: most(Limit::Sges),
        max_sge_rd: most(Limit::Sges),
        max_cq: most(Limit::Cqs),
        max_cqe: most(Limit::CqDepth),
        max_mr: most(Limit::Regions),
        max_pd: most(Limit::Pds),
        max_qp_rd_atom: most(Limit::ServedReads),
        max_res_rd_atom: most(Limit::ServedReads) * most(Limit::Qps),
        max_qp_init_rd_atom: most(Limit::OwnReads),
        atomic_cap: IBV_ATOMIC_HCA,
        max_mw: most(Limit::Windows),
        max_mcast_grp: limits::MULTICAST_GROUPS as c_int,
        max_mcast_qp_attach: limits::QPS_PER_MULTICAST_GROUP as c_int,
        max_total_mcast_qp_attach: (limits::MULTICAST_GROUPS * limits::QPS_PER_MULTICAST_GROUP)
            as c_int,
        max_ah: most(Limit::AddressHandles),
        max_srq: most(Limit::Srqs),
        max_srq_wr: most(Limit::SrqDepth),
        max_srq_sge: most(Limit::SrqSges),
        max_pkeys: info.port.pkeys().len() as u16,
        local_ca_ack_delay: 16,
        phys_port_cnt: 1,
        ..ibv_device_attr::default()
    }
}

/// The adapter as it is now, if `port` is its port.
pub fn port_of(context: *mut ibv_context, port: u32) -> Result<AdapterInfo, Failure> {
    require(port == Port::NUMBER.into(), "the device has only port 1")?;
    let Context { attachment, index, info, .. } = *Context::live(context)?;
    Ok(attachment.adapters().into_iter().nth(index as usize).unwrap_or_else(|| info.clone()))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_device(
    context: *mut ibv_context,
    out: *mut ibv_device_attr,
) -> c_int {
    // SAFETY: the caller passes room for the attributes.
    errno_of(verb!(ibv_query_device), || unsafe {
        write_sized(out, size_of::<ibv_device_attr>(), &device_attributes(Context::live(context)?))
    })
}

pub unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    _input: *const ibv_query_device_ex_input,
    out: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    errno_of(verb!(ibv_query_device_ex), || {
        let orig_attr = device_attributes(Context::live(context)?);
        let ud_odp_caps = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
        let uc_odp_caps = ud_odp_caps | IBV_ODP_SUPPORT_WRITE;
        let rc_odp_caps = uc_odp_caps | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC;
        let attributes = ibv_device_attr_ex {
            orig_attr,
            odp_caps: ibv_odp_caps {
                general_caps: IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
                per_transport_caps: ibv_odp_transport_caps {
                    rc_odp_caps,
                    uc_odp_caps,
                    ud_odp_caps,
                },
            },
            xrc_odp_caps: rc_odp_caps & !IBV_ODP_SUPPORT_RECV,
            max_dm_size: limits::DEVICE_MEMORY_BYTES as u64,
            completion_timestamp_mask: u64::MAX,
            hca_core_clock: CLOCK_KHZ,
            device_cap_flags_ex: orig_attr.device_cap_flags.into(),
            phys_port_cnt_ex: 1,
            ..ibv_device_attr_ex::default()
        };
        // SAFETY: the caller passes `size` bytes.
        unsafe { write_sized(out, size, &attributes) }
    })
}

pub unsafe extern "C" fn query_rt_values(
    _context: *mut ibv_context,
    values: *mut ibv_values_ex,
) -> c_int {
    errno_of(verb!(ibv_query_rt_values_ex), || {
        // SAFETY: the caller passes a valid struct.
        let values = unsafe { argument(values) }?;
        require(values.comp_mask & !IBV_VALUES_MASK_RAW_CLOCK == 0, "unknown values")?;
        // As with mlx5, the whole count of cycles goes into the nanoseconds.
        values.raw_clock = libc::timespec { tv_sec: 0, tv_nsec: timestamp() as i64 };
        Ok(())
    })
}

pub unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
    size: usize,
) -> c_int {
    errno_of(verb!(ibv_query_port), || {
        let info = port_of(context, port.into())?;
        let (roce, state) = (info.port.link == Link::Roce, info.state);
        let attributes = ibv_port_attr {
            state: state.logical.into(),
            max_mtu: limits::PORT_MTU as u32,
            active_mtu: info.port.mtu as u32,
            gid_tbl_len: Port::GID_TABLE_LENGTH as c_int,
            port_cap_flags: state.capabilities,
            port_cap_flags2: state.second_capabilities,
            max_msg_sz: limits::MESSAGE_BYTES,
            pkey_tbl_len: info.port.pkeys().len() as u16,
            lid: info.port.lid,
            sm_lid: state.sm_lid,
            lmc: info.port.lmc,
            sm_sl: state.sm_sl,
            max_vl_num: 1,
            subnet_timeout: state.subnet_timeout,
            active_width: state.width,
            active_speed: state.speed,
            phys_state: state.physical,
            link_layer: if roce { IBV_LINK_LAYER_ETHERNET } else { IBV_LINK_LAYER_INFINIBAND },
            flags: if roce { GRH_REQUIRED } else { 0 },
            ..ibv_port_attr::default()
        };
        // SAFETY: the caller passes `size` bytes.
        unsafe { write_sized(out, size, &attributes) }
    })
}

/// `IBV_QPF_GRH_REQUIRED`
const GRH_REQUIRED: u8 = 1;

/// The exported form takes the struct as it was before `port_cap_flags2`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: the caller passes at least that older struct.
    unsafe { query_port(context, port, out, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

/// `None` for an empty entry.
fn gid_entry(info: &AdapterInfo, index: u32) -> Result<Option<ibv_gid_entry>, Failure> {
    require(index < Port::GID_TABLE_LENGTH, "the index is beyond the GID table")?;
    let interface = info.interface.as_ref().filter(|_| info.is_ip_based(index));
    Ok(info.port.gid(index).map(|gid| ibv_gid_entry {
        gid: ibv_gid { raw: gid.0 },
        gid_index: index,
        port_num: Port::NUMBER.into(),
        gid_type: if interface.is_some() { IBV_GID_TYPE_ROCE_V2 } else { IBV_GID_TYPE_IB },
        ndev_ifindex: interface.map_or(0, |(_, index)| *index),
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_gid(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    out: *mut ibv_gid,
) -> c_int {
    minus_one_on_failure(verb!(ibv_query_gid), || {
        let entry = gid_entry(&port_of(context, port.into())?, index as u32)?.unwrap_or_default();
        // SAFETY: the caller passes room for a GID, which need not be aligned.
        unsafe { write_sized(out, size_of::<ibv_gid>(), &entry.gid) }.map(|()| 0)
    })
}

/// Private to rdma-core, but ibv_devinfo and pyverbs use it. It gives sysfs's code: 1 for RoCEv2.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_gid_type(
    context: *mut ibv_context,
    port: u8,
    index: u32,
    out: *mut u32,
) -> c_int {
    minus_one_on_failure(verb!(ibv_query_gid_type), || {
        let entry = gid_entry(&port_of(context, port.into())?, index)?.unwrap_or_default();
        // SAFETY: the caller passes a valid pointer.
        *unsafe { argument(out) }? = (entry.gid_type == IBV_GID_TYPE_ROCE_V2).into();
        Ok(0)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut ibv_context,
    port: u32,
    index: u32,
    out: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    errno_of(verb!(ibv_query_gid_ex), || {
        require(flags == 0 && size >= size_of::<ibv_gid_entry>(), "unknown flags")?;
        let entry = gid_entry(&port_of(context, port)?, index)?
            .ok_or_else(|| Failure::new(libc::ENODATA, "gid_index: that entry is empty"))?;
        // SAFETY: the caller passes `size` bytes.
        unsafe { write_sized(out, size, &entry) }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut ibv_context,
    out: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let fill = || {
        let info = port_of(context, Port::NUMBER.into())?;
        let entries =
            (0..Port::GID_TABLE_LENGTH).filter_map(|index| gid_entry(&info, index).transpose());
        let entries = entries.collect::<Result<Vec<_>, _>>()?;
        require(
            flags == 0
                && size >= size_of::<ibv_gid_entry>()
                && entries.len() <= room
                && !out.is_null(),
            "too little room",
        )?;
        for (index, entry) in entries.iter().enumerate() {
            // SAFETY: the caller passes `room` entries of `size` bytes.
            unsafe { write_sized(out.byte_add(index * size), size, entry) }?;
        }
        Ok(entries.len() as isize)
    };
    instrumentation::call(verb!(ibv_query_gid_table), fill)
        .unwrap_or_else(|failure: Failure| errno::fail(failure.errno, -failure.errno as isize))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_pkey(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    out: *mut u16,
) -> c_int {
    minus_one_on_failure(verb!(ibv_query_pkey), || {
        let pkey = port_of(context, port.into())?
            .port
            .pkeys()
            .get(index as usize)
            .copied()
            .ok_or_else(|| Failure::new(libc::ENOENT, "index is beyond the P_Key table"))?;
        // SAFETY: the caller passes a valid pointer.
        *unsafe { argument(out) }? = pkey.to_be();
        Ok(0)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_pkey_index(context: *mut ibv_context, port: u8, pkey: u16) -> c_int {
    minus_one_on_failure(verb!(ibv_get_pkey_index), || {
        let index = port_of(context, port.into())?
            .port
            .pkeys()
            .iter()
            .position(|known| known.to_be() == pkey);
        Ok(index.ok_or_else(|| Failure::new(libc::ENOENT, "pkey is not in the table"))? as c_int)
    })
}

/// Only the last byte of a WRITE is ordered, so no operation's data is, as a whole.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_qp_data_in_order(_qp: *mut ibv_qp, _opcode: u32, _flags: u32) -> c_int {
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_resolve_eth_l2_from_gid(
    _context: *mut ibv_context,
    _address: *mut ibv_ah_attr,
    _mac: *mut u8,
    _vlan: *mut u16,
) -> c_int {
    -errno_of(verb!(ibv_resolve_eth_l2_from_gid), || Err(unsupported("resolving MAC addresses")))
}
