//! `ibv_qp_attr` and `ibv_qp_cap`, to and from the transport's forms.

use softib_abi::*;
use softib_adapter::fabric::Capacities;
use softib_control::Failure;
use softib_transport::{Access, AttributeMask, Modification, QpAttributes, QpState};
use softib_wire::{Mtu, Psn, QPN_MASK};

use super::address::{address_from_c, address_to_c};
use super::unsupported;
use crate::instrumentation::taken_as;

/// Converts an `ibv_qp_cap`.
pub fn capacities_from_c(cap: &ibv_qp_cap) -> Capacities {
    Capacities {
        send_depth: cap.max_send_wr,
        receive_depth: cap.max_recv_wr,
        send_sges: cap.max_send_sge,
        receive_sges: cap.max_recv_sge,
        inline_bytes: cap.max_inline_data,
    }
}

/// Converts a QP's capacities to an `ibv_qp_cap`.
pub fn capacities_to_c(capacities: &Capacities) -> ibv_qp_cap {
    ibv_qp_cap {
        max_send_wr: capacities.send_depth,
        max_recv_wr: capacities.receive_depth,
        max_send_sge: capacities.send_sges,
        max_recv_sge: capacities.receive_sges,
        max_inline_data: capacities.inline_bytes,
    }
}

/// Converts the arguments of `ibv_modify_qp`. Fields outside the mask may hold anything.
pub fn modification_from_c(attributes: &ibv_qp_attr, mask: u32) -> Result<Modification, Failure> {
    fn checked<T: Default>(used: bool, value: Option<T>, name: &str) -> Result<T, Failure> {
        if used {
            value.ok_or_else(|| Failure::invalid(format!("{name} is out of range")))
        } else {
            Ok(T::default())
        }
    }
    use AttributeMask as M;
    let mask = M::from_bits(mask)
        .ok_or_else(|| unsupported(&format!("attr_mask {:#x}", mask & !M::all().bits())))?;
    if mask.contains(M::PATH_MIG_STATE) && attributes.path_mig_state != IBV_MIG_MIGRATED {
        return Err(unsupported("path_mig_state: arming an alternate path"));
    }
    // Linux passes these on unchecked, and an adapter keeps the bits that fit.
    let cut = |flag, name, value: u32, field: u32| {
        if mask.contains(flag) { taken_as(name, value, value & field) } else { 0 }
    };
    Ok(Modification {
        mask,
        assumed_state: checked(
            mask.contains(M::CUR_STATE),
            QpState::from_code(attributes.cur_qp_state),
            "cur_qp_state",
        )?,
        notify_when_drained: attributes.en_sqd_async_notify != 0,
        attributes: QpAttributes {
            state: checked(
                mask.contains(M::STATE),
                QpState::from_code(attributes.qp_state),
                "qp_state",
            )?,
            path_mtu: checked(
                mask.contains(M::PATH_MTU),
                Mtu::from_code(attributes.path_mtu),
                "path_mtu",
            )?,
            access: Access::from_bits_truncate(attributes.qp_access_flags as u8),
            pkey_index: attributes.pkey_index,
            port: attributes.port_num,
            qkey: attributes.qkey,
            address: if mask.contains(M::AV) {
                address_from_c(&attributes.ah_attr)
            } else {
                Default::default()
            },
            dest_qpn: cut(M::DEST_QPN, "dest_qp_num", attributes.dest_qp_num, QPN_MASK),
            rq_psn: Psn::new(attributes.rq_psn),
            sq_psn: Psn::new(attributes.sq_psn),
            timeout: attributes.timeout,
            retry_count: cut(M::RETRY_CNT, "retry_cnt", attributes.retry_cnt.into(), 7) as u8,
            rnr_retry: cut(M::RNR_RETRY, "rnr_retry", attributes.rnr_retry.into(), 7) as u8,
            min_rnr_timer: cut(
                M::MIN_RNR_TIMER,
                "min_rnr_timer",
                attributes.min_rnr_timer.into(),
                31,
            ) as u8,
            max_rd_atomic: attributes.max_rd_atomic,
            max_dest_rd_atomic: attributes.max_dest_rd_atomic,
        },
    })
}

/// Converts a QP's attributes to an `ibv_qp_attr`.
pub fn attributes_to_c(attributes: &QpAttributes, draining: bool, cap: ibv_qp_cap) -> ibv_qp_attr {
    ibv_qp_attr {
        qp_state: attributes.state as u32,
        cur_qp_state: attributes.state as u32,
        path_mtu: attributes.path_mtu as u32,
        qkey: attributes.qkey,
        rq_psn: attributes.rq_psn.value(),
        sq_psn: attributes.sq_psn.value(),
        dest_qp_num: attributes.dest_qpn,
        qp_access_flags: attributes.access.bits().into(),
        cap,
        ah_attr: address_to_c(&attributes.address),
        pkey_index: attributes.pkey_index,
        sq_draining: draining.into(),
        max_rd_atomic: attributes.max_rd_atomic,
        max_dest_rd_atomic: attributes.max_dest_rd_atomic,
        min_rnr_timer: attributes.min_rnr_timer,
        port_num: attributes.port,
        timeout: attributes.timeout,
        retry_cnt: attributes.retry_count,
        rnr_retry: attributes.rnr_retry,
        ..ibv_qp_attr::default()
    }
}
