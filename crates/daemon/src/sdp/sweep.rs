//! Freeing the ends of closed sockets, and the pages of idle connections.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::Duration;

use softib_adapter::control::Tally;
use softib_management::cm::CommId;
use softib_sdp_link::{Counter, EndId, EndState, Totals, flag};

use super::namespace::{Linked, Namespace};
use crate::registry::Registry;
use crate::timers::Timer;

/// A sweep looks at every socket, so closes are gathered.
const PERIOD: Duration = Duration::from_millis(400);

/// What a sweep has freed.
#[derive(Default)]
struct Freed {
    connections: Vec<(usize, CommId)>,
    /// By `--require-traffic` run.
    traffic: Vec<(u64, Tally)>,
    /// The bridges whose sockets have gone.
    bridges: Vec<u32>,
    /// Something is left to look at again.
    is_unfinished: bool,
}

impl Namespace {
    fn is_closed(&self, id: EndId, linked: &Linked, open: &BTreeMap<EndId, u64>) -> bool {
        let Some(handle) = self.region.handle(id) else { return true };
        let is_proxy = |id: EndId| linked.bridge.is_some() && id == linked.ends[0];
        let is_open = |id: EndId| match self.region.handle(id).filter(|_| is_proxy(id)) {
            Some(proxy) => !proxy.end.has(flag::NATIVE),
            None => open.contains_key(&id),
        };
        match handle.end.state() {
            // Bytes that were written before the accept wait for as long as the listener does.
            EndState::Unclaimed if !open.contains_key(&id) => {
                let has_bytes = handle.link().is_some_and(|(link, _)| link.has_carried_messages());
                let awaited = linked.listener.is_some_and(|listener| open.contains_key(&listener));
                !(awaited && (has_bytes || is_open(linked.ends[0]))) && self.withdraw(linked)
            }
            _ => !is_open(id),
        }
    }

    /// What each end of a link has sent and received, with its run.
    pub fn traffic(&self, index: u32, linked: &Linked) -> [(u64, Tally); 2] {
        let mut sides = [Totals::default(), Totals::default()];
        if let Some(link) = self.region.link(index) {
            sides.iter_mut().enumerate().for_each(|(side, totals)| totals.include(link.side(side)));
        }
        let messages =
            sides[0].counter(Counter::Data).saturating_add(sides[1].counter(Counter::Data));
        [0, 1].map(|side| {
            let end = self.region.handle(linked.ends[side]);
            let tally = Tally {
                messages,
                requested_bytes: sides[side].counter(Counter::TxBytes),
                served_bytes: sides[side].counter(Counter::RxBytes),
            };
            (end.map_or(0, |handle| handle.end.run.load(Relaxed)), tally)
        })
    }

    fn sweep(&mut self, ended: &mut Totals, freed: &mut Freed) -> std::io::Result<()> {
        self.region.tables.header.daemon_alerted.store(0, SeqCst);
        // Before the list, because an end is registered before it leaves these states.
        let is_registered = |state| !matches!(state, EndState::Allocated | EndState::Unclaimed);
        let known: BTreeSet<_> = self
            .region
            .ends()
            .filter(|handle| is_registered(handle.end.state()))
            .map(|handle| handle.id)
            .collect();
        let open = self.open_sockets()?;

        let mut in_links = BTreeSet::new();
        for (index, mut linked) in std::mem::take(&mut self.links) {
            let was_claimed_since =
                |id: EndId| !known.contains(&id) && self.in_state(id, EndState::Linked).is_ok();
            let is_closed =
                |id: EndId| !was_claimed_since(id) && self.is_closed(id, &linked, &open);
            freed.bridges.extend(
                linked.bridge.filter(|_| !is_closed(linked.ends[0]) && is_closed(linked.ends[1])),
            );
            let closed = linked.ends.into_iter().all(is_closed);
            let traffic = self.traffic(index, &linked);
            if closed
                && linked
                    .ends
                    .iter()
                    .all(|id| self.region.handle(*id).is_none_or(|handle| self.region.free(handle)))
            {
                freed.traffic.extend(traffic);
                self.retire(index, linked, ended, freed);
                continue;
            }
            freed.is_unfinished |= closed | self.trim(&mut linked);
            in_links.extend(linked.ends);
            self.links.insert(index, linked);
        }
        for id in known.into_iter().filter(|id| !open.contains_key(id) && !in_links.contains(id)) {
            freed.is_unfinished |=
                self.region.handle(id).is_some_and(|handle| !self.region.free(handle));
        }
        self.offers.retain(|_, (id, _)| {
            self.region.handle(*id).is_some_and(|handle| handle.end.state() == EndState::Offered)
        });
        self.listeners.retain(|listener| self.region.handle(listener.end).is_some());
        self.publish_ports();
        Ok(())
    }

    fn retire(&mut self, index: u32, linked: Linked, ended: &mut Totals, freed: &mut Freed) {
        self.region
            .link(index)
            .inspect(|link| (0..2).for_each(|side| ended.include(link.side(side))));
        freed.connections.extend(linked.connections);
        if self.region.clear_link(index).is_ok() {
            self.link_indices.give_back(index, 0);
        }
    }

    /// Garbage can keep a record from being freed, so the kernel's word on the sockets counts too.
    fn is_used(&self, has_bridges: impl FnOnce() -> bool) -> bool {
        !self.clients.is_empty()
            || self.region.ends().any(|handle| handle.end.state() != EndState::Allocated)
                && (has_bridges() || !self.open_sockets().is_ok_and(|open| open.is_empty()))
    }

    /// Gives back the pages of a direction that has been idle since the last sweep. True if some are left.
    fn trim(&self, linked: &mut Linked) -> bool {
        let mut is_left = false;
        for (id, sent) in linked.ends.iter().zip(&mut linked.sent) {
            let Some(handle) = self.region.handle(*id) else { continue };
            let Some(side) = handle.link().map(|(link, side)| link.side(side)) else { continue };
            if side.is_spread.load(Acquire) != 0 {
                let now = side.progress.sent_bytes.load(Acquire);
                is_left |= std::mem::replace(sent, now) != now || !handle.trim();
            }
        }
        is_left
    }
}

impl Registry {
    pub fn plan_sdp_sweep(&mut self) {
        self.timers.set(Timer::SdpSweep, PERIOD);
    }

    pub fn sweep_sdp(&mut self) {
        let (sdp, mut freed) = (&mut self.sdp, Freed::default());
        sdp.namespaces.retain(|key, namespace| {
            freed.is_unfinished |= namespace.sweep(&mut sdp.ended, &mut freed).is_err();
            let is_used =
                namespace.is_used(|| sdp.bridges.values().any(|bridge| bridge.namespace == *key));
            if !is_used {
                for (index, linked) in std::mem::take(&mut namespace.links) {
                    freed.traffic.extend(namespace.traffic(index, &linked));
                    namespace.retire(index, linked, &mut sdp.ended, &mut freed);
                }
                sdp.old_events.extend(namespace.region.tables.trace.events());
                sdp.old_events.drain(..sdp.old_events.len().saturating_sub(1 << 16));
            }
            // Sockets that outlive their processes' connections to us close with no word.
            freed.is_unfinished |=
                is_used && namespace.clients.is_empty() && !namespace.links.is_empty();
            is_used
        });
        for (run, tally) in freed.traffic {
            self.runs.entry(run).and_modify(|total| total.add(tally));
        }
        self.end_sdp_connections(freed.connections);
        for qpn in freed.bridges {
            self.sdp.bridges.entry(qpn).and_modify(|bridge| bridge.is_closed = true);
            self.touch(qpn);
        }
        if freed.is_unfinished {
            self.plan_sdp_sweep();
        }
    }

    pub fn sdp_traffic_of(&self, run: u64) -> impl Iterator<Item = Tally> {
        let ends = self.sdp.namespaces.values().flat_map(|namespace| {
            namespace.links.iter().flat_map(|(index, linked)| namespace.traffic(*index, linked))
        });
        ends.filter(move |(its, _)| *its == run).map(|(_, tally)| tally)
    }
}
