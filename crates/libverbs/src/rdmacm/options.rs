//! Options, and the vendor options (ECE) that a program exchanges for a QP of its own.

use std::ffi::{c_int, c_void};

use softib_abi::*;
use softib_control::{Failure, IdOption, IdRequest};
use softib_wire::Mtu;
use softib_wire::cm::Path;

use super::id::Id;
use super::zero_on_success;
use crate::verbs::address::gid_from_c;
use crate::verbs::{argument, require};

/// The upper two bits of some fields in a path record say how the value was asked for.
const WITHOUT_SELECTOR: u8 = 0x3f;

/// The request that sets a path. `bytes` is an array of `ibv_path_data`, whose primary counts.
pub fn chosen_path(bytes: &[u8]) -> Result<IdRequest, Failure> {
    let (records, rest) = bytes.as_chunks::<{ size_of::<ibv_path_data>() }>();
    require(rest.is_empty(), "optlen is not that of whole paths")?;
    // SAFETY: each chunk has the struct's size, and any bytes are valid for it.
    let mut paths = records
        .iter()
        .map(|bytes| unsafe { bytes.as_ptr().cast::<ibv_path_data>().read_unaligned() });
    let primary = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL;
    let record = paths.find(|data| data.flags == primary).map(|data| data.path);
    let record = record.ok_or_else(|| Failure::invalid("no path is primary and bidirectional"))?;
    let flow_and_hops = u32::from_be(record.flowlabel_hoplimit);
    let path = Path {
        local_lid: u16::from_be(record.slid),
        remote_lid: u16::from_be(record.dlid),
        local_gid: gid_from_c(record.sgid),
        remote_gid: gid_from_c(record.dgid),
        flow_label: flow_and_hops >> 8 & 0xf_ffff,
        rate: record.rate & WITHOUT_SELECTOR,
        traffic_class: record.tclass,
        hop_limit: flow_and_hops as u8,
        sl: u16::from_be(record.qosclass_sl) as u8 & 0xf,
        subnet_local: flow_and_hops as u8 <= 1,
        ack_timeout: ((record.packetlifetime & WITHOUT_SELECTOR) + 1).min(31),
    };
    let mtu = Mtu::from_code((record.mtu & WITHOUT_SELECTOR).into());
    let mtu = mtu.ok_or_else(|| Failure::invalid("the path's MTU is out of range"))?;
    Ok(IdRequest::ResolveRoute(Some((path, mtu))))
}

fn request_for(level: c_int, name: c_int, value: &[u8]) -> Result<IdRequest, Failure> {
    let wrong_length = |_| Failure::invalid("optlen is not this option's");
    let byte = || value.try_into().map(u8::from_ne_bytes).map_err(wrong_length);
    let switch =
        || value.try_into().map(|bytes| c_int::from_ne_bytes(bytes) != 0).map_err(wrong_length);
    Ok(IdRequest::SetOption(match (level, name) {
        (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => IdOption::TypeOfService(byte()?),
        (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => IdOption::ReuseAddress(switch()?),
        (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => IdOption::FamilyOnly(switch()?),
        (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => IdOption::AckTimeout(byte()?),
        (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH) => return chosen_path(value),
        _ => return Err(Failure::new(libc::ENOSYS, "level and optname name no option")),
    }))
}

/// Sets an option of an id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_set_option(
    id: *mut rdma_cm_id,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: usize,
) -> c_int {
    zero_on_success(verb!(rdma_set_option), || {
        require(
            !value.is_null() && length <= isize::MAX as usize,
            "optval is null, or optlen is out of range",
        )?;
        // SAFETY: the caller passes that many bytes.
        let value = unsafe { std::slice::from_raw_parts(value.cast(), length) };
        Id::live(id)?.call(request_for(level, name, value)?).map(drop)
    })
}

/// Sets the ECE options that an id offers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_set_local_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> c_int {
    zero_on_success(verb!(rdma_set_local_ece), || {
        let id = Id::live(id)?;
        // SAFETY: the caller passes valid options.
        let ece = *unsafe { argument(ece) }?;
        require(id.public().qp.is_null(), "the id manages its QP's options")?;
        require(
            ece.vendor_id != 0 && ece.comp_mask == 0,
            "ece needs a vendor_id, and a comp_mask of 0",
        )?;
        id.private().local_ece = ece;
        Ok(())
    })
}

/// Gives the ECE options that an id's peer has offered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_get_remote_ece(id: *mut rdma_cm_id, out: *mut ibv_ece) -> c_int {
    zero_on_success(verb!(rdma_get_remote_ece), || {
        let id = Id::live(id)?;
        // SAFETY: the caller passes room for the result.
        let out = unsafe { argument(out) }?;
        require(id.public().qp.is_null(), "the id manages its QP's options")?;
        *out = id.private().remote_ece;
        Ok(())
    })
}
