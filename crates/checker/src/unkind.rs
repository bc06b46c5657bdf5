//! The liberties that a checked program's adapter takes, so that latent bugs show.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use softib_abi::{IBV_WC_RECV, ibv_wc};
use softib_transport::Status;

use crate::{Site, lock};

/// The first posts from each site wait long enough to expose a race on a busy machine too.
const FIRM_POSTS: u32 = 8;
const FIRM: Lateness = Lateness::Firm(Duration::from_millis(20));
const BRIEF: Lateness = Lateness::AtMost(Duration::from_micros(500));
const POISON: u32 = 0x5a5a_5a5a;

/// How long a request is held back, unless going at once is less kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lateness {
    /// Whatever the program does.
    Firm(Duration),
    /// Or until the program polls an empty CQ, or sleeps.
    AtMost(Duration),
}

/// Decides how late each of a process's sends is.
#[derive(Default)]
pub struct Delays {
    /// How many sends each site has posted.
    posts: Mutex<BTreeMap<Site, u32>>,
}

impl Delays {
    /// Counts a send that is being posted at `site`, and gives its lateness.
    pub fn posted(&self, site: Site) -> Lateness {
        let mut posts = lock(&self.posts);
        let count = posts.entry(site).or_default();
        *count = count.saturating_add(1);
        if *count <= FIRM_POSTS { FIRM } else { BRIEF }
    }
}

/// Gives a polled completion as the program is to see it: with garbage in what is undefined.
///
/// Only `wr_id`, `status`, `qp_num` and `vendor_err` are defined for an error. The opcode's bit
/// for receives is made wrong, because programs tell the two sides apart by it.
#[inline]
pub fn polled(wc: ibv_wc) -> ibv_wc {
    if wc.status == Status::Success as u32 {
        return wc;
    }
    ibv_wc {
        opcode: POISON | (!wc.opcode & IBV_WC_RECV),
        byte_len: POISON,
        imm_data: POISON,
        src_qp: POISON,
        wc_flags: POISON,
        pkey_index: POISON as u16,
        slid: POISON as u16,
        sl: POISON as u8,
        dlid_path_bits: POISON as u8,
        ..wc
    }
}
