//! Copies between the kernel's forms of some structs and the library's.

use softib_abi::{ib_user_path_rec, ib_uverbs_ah_attr, ib_uverbs_qp_attr};
use softib_abi::{ibv_ah_attr, ibv_gid, ibv_qp_attr, ibv_sa_path_rec};

/// Copies the fields that have the same name and type on both sides.
macro_rules! copy_fields {
    ($to:expr, $from:expr; $($field:ident)+) => { $($to.$field = $from.$field;)+ };
}

/// Converts the kernel's address vector.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_copy_ah_attr_from_kern(to: &mut ibv_ah_attr, from: &ib_uverbs_ah_attr) {
    to.grh.dgid = ibv_gid { raw: from.grh.dgid };
    copy_fields!(to.grh, from.grh; flow_label sgid_index hop_limit traffic_class);
    copy_fields!(to, from; dlid sl src_path_bits static_rate is_global port_num);
}

/// Converts the kernel's QP attributes.
///
/// Leaves `qp_state` alone, as rdma-core does: its callers have already set it.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_copy_qp_attr_from_kern(to: &mut ibv_qp_attr, from: &ib_uverbs_qp_attr) {
    ibv_copy_ah_attr_from_kern(&mut to.ah_attr, &from.ah_attr);
    ibv_copy_ah_attr_from_kern(&mut to.alt_ah_attr, &from.alt_ah_attr);
    copy_fields!(to.cap, from; max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data);
    copy_fields!(to, from;
        cur_qp_state path_mtu path_mig_state qkey rq_psn sq_psn dest_qp_num qp_access_flags
        pkey_index alt_pkey_index en_sqd_async_notify sq_draining max_rd_atomic max_dest_rd_atomic
        min_rnr_timer port_num timeout retry_cnt rnr_retry alt_port_num alt_timeout);
}

/// Converts the kernel's path record.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_copy_path_rec_from_kern(to: &mut ibv_sa_path_rec, from: &ib_user_path_rec) {
    to.dgid = ibv_gid { raw: from.dgid };
    to.sgid = ibv_gid { raw: from.sgid };
    to.mtu = from.mtu as u8;
    copy_fields!(to, from;
        dlid slid raw_traffic flow_label hop_limit traffic_class reversible numb_path pkey sl
        mtu_selector rate_selector rate packet_life_time_selector packet_life_time preference);
}

/// Converts a path record to the kernel's form.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_copy_path_rec_to_kern(to: &mut ib_user_path_rec, from: &ibv_sa_path_rec) {
    // SAFETY: every bit pattern is a valid array of bytes.
    unsafe {
        to.dgid = from.dgid.raw;
        to.sgid = from.sgid.raw;
    }
    to.mtu = from.mtu.into();
    copy_fields!(to, from;
        dlid slid raw_traffic flow_label hop_limit traffic_class reversible numb_path pkey sl
        mtu_selector rate_selector rate packet_life_time_selector packet_life_time preference);
}
