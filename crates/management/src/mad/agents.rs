//! The clients of a port's QP0 and QP1, and which of them gets a MAD.

use std::collections::BTreeMap;

use softib_wire::mad::{Header, class, vendor_oui};

/// Names an agent. It is also the upper half of the agent's transaction ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AgentId(u32);

impl AgentId {
    pub fn tid(self, low: u32) -> u64 {
        u64::from(self.0) << 32 | u64::from(low)
    }
}

/// The requests that an agent serves.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub class: u8,
    pub class_version: u8,
    /// For a vendor class.
    pub oui: Option<u32>,
    /// A bit for each method.
    pub methods: u128,
}

/// A registered client of the MAD layer.
#[derive(Clone, Copy, Debug)]
pub struct Agent {
    /// 0 or 1.
    pub qpn: u32,
    /// `None` for an agent that only asks.
    pub claim: Option<Claim>,
    /// Whether the layer segments and reassembles for it. Otherwise it sees single segments.
    pub rmpp: bool,
}

/// Why an agent was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RegisterError {
    #[error("the class does not belong on QP{0}")]
    WrongQp(u32),
    #[error("a vendor class needs an OUI, and no other class has one")]
    Oui,
    #[error("another agent serves one of these methods")]
    Taken,
    #[error("every transaction id has had its agent")]
    Exhausted,
}

/// A port's registered agents.
#[derive(Default)]
pub struct Agents {
    agents: BTreeMap<AgentId, Agent>,
    /// An id is never used twice, so a late response cannot reach a later agent.
    last_id: u32,
}

impl Claim {
    fn overlaps(&self, other: &Self) -> bool {
        (self.class, self.class_version, self.oui) == (other.class, other.class_version, other.oui)
            && self.methods & other.methods != 0
    }
}

impl Agents {
    /// Adds an agent, unless its QP, its OUI or a clash with another's claim forbids that.
    pub fn register(&mut self, agent: Agent) -> Result<AgentId, RegisterError> {
        if agent.claim.map_or(agent.qpn > 1, |claim| class::qpn(claim.class) != agent.qpn) {
            return Err(RegisterError::WrongQp(agent.qpn));
        }
        if let Some(claim) = agent.claim {
            if claim.oui.is_some() != class::VENDOR.contains(&claim.class) {
                return Err(RegisterError::Oui);
            }
            if self.owner_of(&claim).is_some() {
                return Err(RegisterError::Taken);
            }
        }
        self.last_id = self.last_id.checked_add(1).ok_or(RegisterError::Exhausted)?;
        self.agents.insert(AgentId(self.last_id), agent);
        Ok(AgentId(self.last_id))
    }

    pub fn remove(&mut self, id: AgentId) {
        self.agents.remove(&id);
    }

    pub fn get(&self, id: AgentId) -> Option<&Agent> {
        self.agents.get(&id)
    }

    /// A response goes by its transaction id, and a request by what it asks.
    pub fn route(&self, header: &Header, mad: &[u8]) -> Option<(AgentId, Agent)> {
        let id = match header.is_response() {
            true => AgentId((header.tid >> 32) as u32),
            false => self.owner_of(&Claim {
                class: header.class,
                class_version: header.class_version,
                oui: vendor_oui(mad),
                methods: 1 << header.method,
            })?,
        };
        Some((id, *self.get(id)?))
    }

    fn owner_of(&self, wanted: &Claim) -> Option<AgentId> {
        let owns = |agent: &Agent| agent.claim.is_some_and(|claim| claim.overlaps(wanted));
        self.agents.iter().find(|(_, agent)| owns(agent)).map(|(id, _)| *id)
    }
}
