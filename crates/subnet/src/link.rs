//! Links going down and coming up, and the traps that tell of it.

use softib_wire::mad::{BASE_VERSION, Header, MAD_LENGTH, Mad, class, method};
use softib_wire::smp::{self, Notice, attribute, capability, physical_state, port_state};

use crate::{End, Network};

/// A sweep finds the cause of a trap that nobody has repressed after this many tries.
const TRAP_TRIES: u8 = 8;

impl Network {
    /// Takes a link down, and up again into INIT if both its ports allow that.
    pub(crate) fn train(&mut self, end: End) {
        let ends: Vec<_> = [end].into_iter().chain(self[end].peer).collect();
        let is_willing = |end: &End| {
            !self[*end].is_unplugged && self[*end].info.physical_state != physical_state::DISABLED
        };
        let peer = if ends.iter().all(is_willing) { self[end].peer } else { None };
        let rate = peer
            .and_then(|peer| self[end].best_rate.negotiate([&self[end].info, &self[peer].info]));
        for end in ends {
            let port = &mut self[end];
            let was_up = port.info.state != port_state::DOWN;
            port.counters.link_downed = port.counters.link_downed.saturating_add(was_up.into());
            (port.info.state, port.info.physical_state) = match (rate, port.info.physical_state) {
                (Some(_), _) => (port_state::INIT, physical_state::LINK_UP),
                (None, physical_state::DISABLED) => (port_state::DOWN, physical_state::DISABLED),
                (None, _) => (port_state::DOWN, physical_state::POLLING),
            };
            port.rate = rate.unwrap_or(port.rate);
            port.rate.activate(&mut port.info);
            if (was_up || rate.is_some())
                && let Some(switch) = self.switch_mut(end.node)
            {
                switch.info.port_state_changed = true;
                self.raise(End { port: 0, ..end }, Notice::LINK_CHANGED);
            }
        }
        self.has_changed = true;
    }

    /// Pulls a port's cable, or puts it back.
    pub fn set_unplugged(&mut self, end: End, is_unplugged: bool) {
        if std::mem::replace(&mut self[end].is_unplugged, is_unplugged) != is_unplugged {
            self.train(end);
        }
    }

    /// Says that a subnet manager runs at this port, or no longer does.
    pub fn set_is_sm(&mut self, end: End, is_sm: bool) {
        let capabilities = &mut self[end].info.capabilities;
        *capabilities =
            *capabilities & !capability::IS_SM | if is_sm { capability::IS_SM } else { 0 };
        self.raise(end, Notice::CAPABILITIES_CHANGED);
        self.has_changed = true;
    }

    fn raise(&mut self, end: End, trap: u16) {
        if self.manager.is_none() && self[end].info.sm_lid != 0 {
            self.traps.insert((end, trap), 0);
        }
    }

    pub fn has_traps(&self) -> bool {
        !self.traps.is_empty()
    }

    /// The new traps, and with `again` all that have not been repressed: each with its port and
    /// the subnet manager's LID.
    pub fn send_traps(&mut self, again: bool) -> Vec<(End, u16, Mad)> {
        let mut due = Vec::new();
        self.traps.retain(|trap, tries| {
            if again || *tries == 0 {
                due.push(*trap);
                *tries += 1;
            }
            *tries < TRAP_TRIES
        });
        let emit = |&(end, trap): &(End, u16)| {
            let info = &self[end].info;
            let notice = Notice {
                is_generic: true,
                producer: self.node(end).kind as u32,
                trap,
                issuer_lid: info.lid,
                ..Notice::default()
            };
            let notice = match trap {
                Notice::LINK_CHANGED => {
                    Notice { kind: Notice::URGENT, switch_lid: info.lid, ..notice }
                }
                _ => Notice {
                    kind: Notice::INFORMATIONAL,
                    changed_lid: info.lid,
                    capabilities: info.capabilities,
                    ..notice
                },
            };
            let header = Header {
                base_version: BASE_VERSION,
                class: class::SUBNET,
                class_version: smp::CLASS_VERSION,
                method: method::TRAP,
                tid: trap.into(),
                attribute: attribute::NOTICE,
                ..Header::default()
            };
            let mut mad = [0; MAD_LENGTH];
            mad[..Header::LENGTH].copy_from_slice(&header.emit());
            mad[smp::DATA].copy_from_slice(&notice.emit());
            (end, info.sm_lid, mad)
        };
        due.iter().map(emit).collect()
    }
}
