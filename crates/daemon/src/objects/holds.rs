//! QPs that stand still until revoked copies have ended.
//!
//! A QP that is held executes no request, takes no packet and gets no flush CQE, so nothing tells
//! of the revocation too early. The event loop serves the others meanwhile.

use std::cmp::Reverse;
use std::time::Instant;

use rustc_hash::FxHashMap;
use softib_adapter::fabric::Fabric;

use crate::handles::Qpn;
use crate::members::Members;
use crate::revocation::{Revocation, Sightings};

/// What one QP waits for.
pub struct Hold {
    pub revocation: Revocation,
    /// It has gone to ERR, and its receives are yet to be flushed.
    pub is_flush_due: bool,
    /// Holds that end together do so in this order.
    serial: u64,
}

/// All QPs that are held. Mostly there is none.
#[derive(Default)]
pub struct Holds {
    holds: FxHashMap<Qpn, Hold>,
    last_serial: u64,
}

impl Holds {
    pub fn is_empty(&self) -> bool {
        self.holds.is_empty()
    }

    pub fn has(&self, qpn: Qpn) -> bool {
        self.holds.contains_key(&qpn)
    }

    pub fn is_flush_due(&self, qpn: Qpn) -> bool {
        self.holds.get(&qpn).is_some_and(|hold| hold.is_flush_due)
    }

    /// The QPs whose flush is due.
    pub fn flushing(&self) -> impl Iterator<Item = Qpn> {
        self.holds.iter().filter(|(_, hold)| hold.is_flush_due).map(|(qpn, _)| *qpn)
    }

    pub(super) fn add(&mut self, qpn: Qpn, revocation: Revocation) -> &mut Hold {
        self.last_serial += 1;
        let serial = self.last_serial;
        let hold = self.holds.entry(qpn).or_insert_with(|| Hold {
            revocation: Revocation::default(),
            is_flush_due: false,
            serial,
        });
        hold.revocation.append(revocation);
        hold
    }

    /// Holds a QP for as long as an `other` is held. False if that is not.
    pub fn queue_behind(&mut self, qpn: Qpn, other: Qpn) -> bool {
        match self.holds.get(&other) {
            Some(hold) if other != qpn => {
                self.add(qpn, hold.revocation.clone());
                true
            }
            _ => false,
        }
    }

    /// Holds a QP for as long as the flush of its `peer` waits. False if that does not.
    pub fn follow(&mut self, qpn: Qpn, peer: Qpn) -> bool {
        self.is_flush_due(peer) && self.queue_behind(qpn, peer)
    }

    /// Removes a hold whether or not it has ended, for a QP that is reset.
    pub fn remove(&mut self, qpn: Qpn) -> Option<Hold> {
        self.holds.remove(&qpn)
    }

    /// The QPs whose copies have ended, the one that has waited longest first.
    pub fn ended(&mut self, fabric: &Fabric, members: &Members, now: Instant) -> Vec<Qpn> {
        let mut holds: Vec<_> = self.holds.iter_mut().collect();
        // The latest is looked at first, so that none ends before an earlier one for the same
        // copies.
        holds.sort_unstable_by_key(|(_, hold)| Reverse(hold.serial));
        let mut seen = Sightings::default();
        let mut ended = Vec::new();
        for (qpn, hold) in holds {
            if hold.revocation.is_over_by(fabric, members, now, &mut seen) {
                ended.push(*qpn);
            }
        }
        ended.reverse();
        ended
    }

    /// Removes a hold that has ended, unless it has got further copies since.
    pub fn release(&mut self, qpn: Qpn) -> Option<Hold> {
        if !self.holds.get(&qpn)?.revocation.is_empty() {
            return None;
        }
        self.remove(qpn)
    }
}
