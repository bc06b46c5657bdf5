//! Packets that wait while their program moves registered pages, or waits to change regions.
//! An adapter would lose none.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use softib_adapter::fabric::MemberId;
use softib_transport::ack_timeout;
use softib_wire::Grh;
use softib_wire::packet::Header;

use super::Arrivals;
use crate::handles::Qpn;
use crate::link::{Envelope, KeptPacket};
use crate::timers::Timer;

/// How long a QP's packets wait for a thaw. After that, those that need frozen pages are lost.
const SHORTEST_WAIT: Duration = Duration::from_millis(2);
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// For all QPs together.
const MOST_WAITING: usize = 16 << 10;

/// All packets that wait for a thaw.
#[derive(Default)]
pub struct Thaw {
    /// By QP.
    waiting: FxHashMap<Qpn, Waiting>,
    packets: usize,
}

/// The packets for one QP that have come during a freeze.
struct Waiting {
    member: MemberId,
    /// `None` once they have waited long enough.
    until: Option<Instant>,
    packets: Vec<KeptPacket>,
}

impl Arrivals<'_> {
    /// True if the packet is kept until its QP's owner has finished moving pages.
    pub(super) fn wait_for_thaw(
        &mut self,
        qpn: Qpn,
        route: (&Envelope, Option<Grh>),
        packet: (&Header, &[u8]),
    ) -> bool {
        let Some(known) = self.objects.qps.get(qpn) else { return false };
        // An XRC request goes to the memory of its SRQ's owner.
        let proxy = known.config.xrc.and_then(|_| self.objects.qps.get(Qpn(packet.0.srqn)));
        let member = proxy.unwrap_or(known).owner.member;
        let qp = &known.config.qp;
        if !self.objects.members[&member].is_in_flux() {
            return false;
        }
        // The peer's timeout is likely to be the same.
        let patience = if qp.qp_type.is_reliable() {
            ack_timeout(qp.attributes.timeout).unwrap_or_default() / 2
        } else {
            LONGEST_WAIT
        };
        let now = self.timers.now();
        let thaw = &mut *self.thaw;
        let waiting = thaw.waiting.entry(qpn).or_insert_with(|| {
            let until = now + patience.clamp(SHORTEST_WAIT, LONGEST_WAIT);
            Waiting { member, until: Some(until), packets: Vec::new() }
        });
        let Some(until) = waiting.until else { return false };
        if thaw.packets == MOST_WAITING {
            self.end_wait(qpn);
            return false;
        }
        thaw.packets += 1;
        waiting.packets.push(KeptPacket::new(route, packet));
        self.timers.set_at(Timer::Packets, until);
        true
    }

    fn end_wait(&mut self, qpn: Qpn) {
        let Some(waiting) = self.thaw.waiting.get_mut(&qpn) else { return };
        waiting.until = None;
        let packets = std::mem::take(&mut waiting.packets);
        self.thaw.packets -= packets.len();
        self.deliver_kept(qpn, packets);
    }

    /// For a member that has finished moving pages, or is gone.
    pub fn deliver_waiting(&mut self, member: MemberId) {
        let all = self.thaw.waiting.iter();
        let own = all.filter(|(_, waiting)| waiting.member == member).map(|(qpn, _)| *qpn);
        for qpn in own.collect::<Vec<_>>() {
            self.end_wait(qpn);
            self.thaw.waiting.remove(&qpn);
        }
    }

    /// A program that is stopped during a freeze must not hold up its other pages.
    pub fn deliver_overdue(&mut self) {
        let all = self.thaw.waiting.iter();
        let waits: Vec<_> =
            all.map(|(qpn, waiting)| (*qpn, waiting.member, waiting.until)).collect();
        for (qpn, member, until) in waits {
            match until {
                _ if !self.objects.members.contains_key(&member) => self.deliver_waiting(member),
                Some(until) if until <= self.timers.now() => self.end_wait(qpn),
                Some(until) => self.timers.set_at(Timer::Packets, until),
                None => {}
            }
        }
    }
}
