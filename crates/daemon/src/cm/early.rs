//! Requests that come just before their listener.
//!
//! qperf and perftest tell their client to connect and only then listen. A network's address
//! resolution hides that race. Ours takes no time, so the request waits instead.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use softib_adapter::fabric::MemberId;
use softib_management::cm::{CommId, IbCmEvent, State};
use softib_wire::PortSpace;

use super::id::{Id, Phase};
use crate::registry::Registry;
use crate::timers::Timer;

/// Enough for a server on a busy machine to get its turn.
const GRACE: Duration = Duration::from_secs(1);

struct Held {
    until: Instant,
    adapter: usize,
    comm: CommId,
    request: IbCmEvent,
}

#[derive(Default)]
pub struct Early {
    /// The oldest is first.
    held: VecDeque<Held>,
    /// By node, the ports on which a living process has stopped listening.
    vacated: BTreeMap<(String, PortSpace, u16), MemberId>,
}

impl Registry {
    pub(super) fn expects_listener(&self, node: &str, space: PortSpace, port: u16) -> bool {
        match self.cm.bindings.get(node).filter(|bindings| bindings.is_bound(space, port)) {
            Some(bindings) => !bindings.is_served(space, port),
            None => self.cm.early.vacated.contains_key(&(node.to_owned(), space, port)),
        }
    }

    pub(super) fn note_vacated(&mut self, id: &Id) {
        if let (Phase::Listening, Some(local)) = (id.phase, id.local) {
            let node = self.members[&id.member].node.clone();
            self.cm.early.vacated.insert((node, id.space, local.port), id.member);
        }
    }

    pub(super) fn forget_vacated(&mut self, member: MemberId) {
        self.cm.early.vacated.retain(|_, owner| *owner != member);
        self.retry_early_requests();
    }

    pub(super) fn on_request(&mut self, adapter: usize, comm: CommId, request: IbCmEvent) {
        self.conn_param(Held { until: Instant::now() + GRACE, adapter, comm, request });
    }

    pub(super) fn retry_early_requests(&mut self) {
        std::mem::take(&mut self.cm.early.held).into_iter().for_each(|held| self.conn_param(held));
    }

    pub fn expire_early_requests(&mut self) {
        while let Some(held) = self.cm.early.held.pop_front() {
            if held.until > Instant::now() {
                self.timers.set_at(Timer::Manager(held.adapter), held.until);
                return self.cm.early.held.push_front(held);
            }
            self.conn_param(held);
        }
    }

    fn conn_param(&mut self, held: Held) {
        let (&Held { until, adapter, comm, .. }, now) = (&held, self.managers.now());
        let manager = self.manager(adapter);
        if !matches!(manager.state(comm), State::ReqReceived | State::LookupReceived) {
            // Its client has gone.
            return manager.destroy(now, comm);
        }
        let is_early = |service| {
            let node = &self.subnet.adapters[adapter].node;
            let expected = |(space, port)| self.expects_listener(node, space, port);
            PortSpace::of_service(service).is_some_and(expected) && Instant::now() < until
        };
        match &held.request {
            IbCmEvent::Request(req, options) if !is_early(req.service_id) => {
                self.on_req(adapter, comm, req, *options);
            }
            IbCmEvent::Lookup(lookup) if !is_early(lookup.service_id) => {
                self.on_lookup(adapter, comm, lookup);
            }
            _ => {
                self.timers.set_at(Timer::Manager(adapter), until);
                self.cm.early.held.push_back(held);
            }
        }
    }
}
