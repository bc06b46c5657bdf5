//! One port's MAD layer, with the communication manager as one of its agents.

use std::collections::VecDeque;

use softib_wire::cm::CLASS_VERSION;
use softib_wire::mad::{GSI_QPN, class, method};

use crate::Time;
use crate::cm::{CommId, Connections, IbCmEvent};
use crate::mad::{Agent, AgentId, Claim, MadEvent, MadLayer};

/// An event of the CM, or one for another agent.
#[derive(Debug)]
pub enum Event {
    Cm(CommId, IbCmEvent),
    /// For an agent other than the communication manager.
    Mad(MadEvent),
}

/// One port's MAD layer and communication manager.
pub struct Manager {
    /// Datagrams go in and out through it, but its events come from [`Self::poll_event`].
    pub mads: MadLayer,
    pub(crate) guid: u64,
    pub(crate) agent: AgentId,
    pub(crate) connections: Connections,
    pub(crate) events: VecDeque<(CommId, IbCmEvent)>,
}

impl Manager {
    /// `seed` keeps communication ids from repeating those of an earlier run.
    pub fn new(guid: u64, seed: u32) -> Self {
        let mut mads = MadLayer::default();
        let claim = Claim {
            class: class::CM,
            class_version: CLASS_VERSION,
            oui: None,
            methods: 1 << method::SEND,
        };
        let agent = mads.register(Agent { qpn: GSI_QPN, claim: Some(claim), rmpp: false });
        let agent = agent.expect("the first agent has no rival");
        Self { mads, guid, agent, connections: Connections::new(seed), events: VecDeque::new() }
    }

    /// Acts on every deadline that has passed.
    pub fn handle_timeout(&mut self, now: Time) {
        self.mads.handle_timeout(now);
        self.end_timewaits(now);
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.mads.next_deadline().into_iter().chain(self.connections.timewaits.next()).min()
    }

    /// Call it until it gives `None`: messages are acted on only here.
    pub fn poll_event(&mut self, now: Time) -> Option<Event> {
        loop {
            if let Some((id, event)) = self.events.pop_front() {
                if self.connections.has_consumer(id) {
                    return Some(Event::Cm(id, event));
                }
                continue;
            }
            match self.mads.poll_event()? {
                MadEvent::Received { agent, from, message, .. } if agent == self.agent => {
                    self.handle_message(now, from, &message);
                }
                MadEvent::Completed(completion) if completion.agent == self.agent => {
                    self.handle_completion(now, &completion);
                }
                event => return Some(Event::Mad(event)),
            }
        }
    }

    /// Communication ids that exist, those in timewait included.
    pub fn ids(&self) -> usize {
        self.connections.count()
    }

    /// Whether nothing at all is held for any id or MAD.
    pub fn is_empty(&self) -> bool {
        self.connections.is_empty()
            && self.mads.outstanding() == 0
            && self.next_deadline().is_none()
    }
}
