//! Taking queue pairs from RESET to RTS.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use softib_abi::*;

use super::endpoint::{ACCESS, Endpoint, Keyed};
use super::library::check;

/// About 67 ms for each of the 7 retries.
const ACK_TIMEOUT: u8 = 14;
/// 10 us, the shortest.
const RNR_DELAY: u8 = 1;
const RETRY_FOR_EVER: u8 = 7;
const MAX_READS: i32 = 16;

const TO_INIT: u32 = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
const TO_RTR: u32 = IBV_QP_AV
    | IBV_QP_PATH_MTU
    | IBV_QP_DEST_QPN
    | IBV_QP_RQ_PSN
    | IBV_QP_MAX_DEST_RD_ATOMIC
    | IBV_QP_MIN_RNR_TIMER;
const TO_RTS: u32 =
    IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;

/// What the peer must know to connect to an endpoint.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Address {
    ethernet: bool,
    global: bool,
    lid: u16,
    gid: [u8; 16],
    mtu: u32,
    reads: u8,
    psn: u32,
    qp_numbers: Vec<u32>,
    base: u64,
    rkey: u32,
}

impl Endpoint<'_> {
    /// What the peer needs to connect to this end.
    pub fn address(&self) -> Address {
        let device = self.device;
        let reads = device.limits.max_qp_rd_atom.min(device.limits.max_qp_init_rd_atom);
        Address {
            ethernet: device.is_ethernet(),
            global: device.global,
            lid: device.port_attr.lid,
            gid: device.gid,
            mtu: device.port_attr.active_mtu,
            reads: reads.clamp(0, MAX_READS) as u8,
            psn: self.psn,
            qp_numbers: self.qps.iter().map(|&(number, _)| number).collect(),
            base: self.exposed.base,
            rkey: self.exposed.key,
        }
    }

    /// Takes each QP to RTS, connected to the peer's.
    pub fn connect(&mut self, peer: &Address) -> Result<()> {
        let device = self.device;
        let own = self.address();
        ensure!(
            own.ethernet == peer.ethernet,
            "one end is on InfiniBand and the other on Ethernet"
        );
        ensure!(peer.qp_numbers.len() == self.qps.len(), "the ends' queue pairs differ in number");
        self.remote = Keyed { base: peer.base, key: peer.rkey };

        let grh = ibv_global_route {
            dgid: ibv_gid { raw: peer.gid },
            sgid_index: device.gid_index,
            hop_limit: 64,
            ..Default::default()
        };
        let mut attr = ibv_qp_attr {
            port_num: device.port,
            qp_access_flags: ACCESS,
            ah_attr: ibv_ah_attr {
                grh,
                dlid: peer.lid,
                is_global: (own.global || peer.global).into(),
                port_num: device.port,
                ..Default::default()
            },
            path_mtu: own.mtu.min(peer.mtu),
            rq_psn: peer.psn,
            sq_psn: own.psn,
            max_dest_rd_atomic: own.reads,
            max_rd_atomic: own.reads.min(peer.reads),
            min_rnr_timer: RNR_DELAY,
            timeout: ACK_TIMEOUT,
            retry_cnt: 7,
            rnr_retry: RETRY_FOR_EVER,
            ..Default::default()
        };
        for ((number, qp), &peer_number) in self.qps.iter().zip(&peer.qp_numbers) {
            attr.dest_qp_num = peer_number;
            for (state, name, mask) in [
                (IBV_QPS_INIT, "INIT", TO_INIT),
                (IBV_QPS_RTR, "RTR", TO_RTR),
                (IBV_QPS_RTS, "RTS", TO_RTS),
            ] {
                attr.qp_state = state;
                let modify = device.verbs.ibv_modify_qp;
                // SAFETY: the queue pair is live and `attr` lasts for the call.
                check(unsafe { modify(qp.as_ptr(), &mut attr, IBV_QP_STATE | mask) })
                    .with_context(|| format!("cannot move QP {number:#x} to {name}"))?;
            }
        }
        Ok(())
    }
}
