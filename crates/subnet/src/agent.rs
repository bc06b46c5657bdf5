//! The subnet management agent of each adapter and switch.

use softib_wire::mad::{Header, Mad, method, status};
use softib_wire::smp::{
    self, NodeInfo, Notice, PortInfo, Route, SwitchInfo, attribute, capability, physical_state,
    port_state,
};
use softib_wire::{Padded, UNICAST_LIDS};

use crate::network::MULTICAST_CAPACITY;
use crate::tables::LIDS_PER_BLOCK;
use crate::{End, Network, PKEYS, Speed};

/// An attribute as it stands, or the status of a refusal.
type Answer = Result<[u8; 64], u16>;

/// Of PortInfo's enabled speeds: all that are supported, and no extended one.
const ALL_SPEEDS: u8 = 15;
const ALL_EXTENDED: u8 = 31;
const NO_EXTENDED: u8 = 30;

fn padded(bytes: &[u8]) -> [u8; 64] {
    Padded::new(&bytes[..bytes.len().min(64)]).unwrap_or_default().0
}

fn valid(is_valid: bool) -> Result<(), u16> {
    if is_valid { Ok(()) } else { Err(status::INVALID_VALUE) }
}

/// A Set's new mask of widths or speeds. 0 changes nothing.
fn enabled(wanted: u8, (current, supported): (u8, u8), all: u8) -> Result<u8, u16> {
    match wanted {
        0 => Ok(current),
        _ if wanted == all => Ok(supported),
        _ => valid(wanted & !supported == 0).map(|()| wanted),
    }
}

impl Network {
    /// Whether an SMP that has arrived is the agent's, and not for a subnet manager at that port.
    pub fn is_for_agent(&self, at: End, header: &Header) -> bool {
        let has_own_sm = self[self.addressed(at)].info.capabilities & capability::IS_SM != 0
            && self.manager_port() != Some(self.addressed(at));
        match header.method {
            method::GET | method::SET => header.attribute != attribute::SM_INFO || !has_own_sm,
            other => other == method::TRAP_REPRESS,
        }
    }

    /// Turns an SMP into its response. False if it gets none.
    pub fn answer_smp(&mut self, [from, at]: [End; 2], smp: &mut Mad) -> bool {
        let (Some(header), Some(route), own) =
            (Header::parse(smp), Route::parse(smp), self.addressed(at))
        else {
            return false;
        };
        if header.method == method::TRAP_REPRESS {
            self.traps.remove(&(own, header.tid as u16));
            return false;
        }
        let guard = &mut self[own].info;
        let is_set = header.method == method::SET;
        let is_stranger = guard.m_key != 0 && guard.m_key != route.m_key;
        if is_stranger && (is_set || guard.m_key_protection >= 2) {
            guard.m_key_violations = guard.m_key_violations.saturating_add(1);
            return false;
        }
        let hides_key =
            is_stranger && guard.m_key_protection == 1 && header.attribute == attribute::PORT_INFO;
        // A program knows each port of its own adapter as the first of a device.
        let means_own_port = from == at
            && !self.node(at).is_switch()
            && matches!(header.attribute, attribute::PORT_INFO | attribute::VENDOR_PORT_INFO)
            && header.modifier as u8 == 1;
        let meant = if means_own_port { Header { modifier: 0, ..header } } else { header };
        let nak = match header.class_version {
            smp::CLASS_VERSION if is_set => self.set(at, &meant, &padded(&smp[smp::DATA])).err(),
            smp::CLASS_VERSION => None,
            _ => Some(status::BAD_VERSION),
        };
        let answer = self.get(at, &meant);
        smp[smp::DATA].copy_from_slice(&answer.unwrap_or([0; 64]));
        if hides_key {
            smp[smp::DATA][..size_of::<u64>()].fill(0);
        }
        smp[..Header::LENGTH]
            .copy_from_slice(&header.answered(nak.or(answer.err()).unwrap_or(0)).emit());
        true
    }

    /// The port that a modifier names. To an adapter, 0 is the one that the SMP came in by.
    fn named_port(&self, at: End, number: u8) -> Result<End, u16> {
        valid(number <= self.node(at).port_count())?;
        Ok(if number == 0 { self.addressed(at) } else { End { port: number, ..at } })
    }

    pub(crate) fn node_info(&self, at: End) -> NodeInfo {
        let node = self.node(at);
        NodeInfo {
            base_version: 1,
            class_version: smp::CLASS_VERSION,
            kind: node.kind as u8,
            ports: node.port_count(),
            system_guid: node.system_guid,
            node_guid: node.guid,
            port_guid: self[self.addressed(at)].guid,
            partitions: PKEYS as u16,
            device_id: node.device_id,
            revision: 0,
            local_port: at.port,
            vendor_id: node.vendor_id,
        }
    }

    pub(crate) fn description(&self, at: End) -> [u8; 64] {
        padded(self.node(at).description.as_bytes())
    }

    pub(crate) fn pkey_block(&self, end: End) -> [u8; 64] {
        padded(self[end].pkeys.map(u16::to_be_bytes).as_flattened())
    }

    pub(crate) fn linear_block(&self, node: u32, block: u16) -> [u8; 64] {
        std::array::from_fn(|index| {
            self.forwarding_entry(node, block * LIDS_PER_BLOCK as u16 + index as u16)
        })
    }

    /// A switch has P_Keys only at port 0: it enforces none at the others.
    fn check_pkey_block(&self, at: End, modifier: u32) -> Result<(), u16> {
        valid(modifier as u16 == 0 && (modifier >> 16 == 0 || !self.node(at).is_switch()))
    }

    fn linear_index(modifier: u32) -> Result<u16, u16> {
        valid(modifier as usize <= usize::from(*UNICAST_LIDS.end()) / LIDS_PER_BLOCK)
            .map(|()| modifier as u16)
    }

    fn multicast_index(&self, at: End, modifier: u32) -> Result<(u16, u8), u16> {
        let block = modifier as u16 & 0x1ff;
        let group = (modifier >> 28) as u8;
        valid(block < MULTICAST_CAPACITY / 32 && group <= self.node(at).port_count() / 16)
            .map(|()| (block, group))
    }

    fn get(&self, at: End, &Header { attribute, modifier, .. }: &Header) -> Answer {
        let own = self.addressed(at);
        Ok(match (attribute, &self.node(at).switch) {
            (attribute::NODE_INFO, _) => padded(&self.node_info(at).emit()),
            (attribute::NODE_DESCRIPTION, _) => self.description(at),
            (attribute::PORT_INFO, _) => {
                PortInfo { local_port: at.port, ..self[self.named_port(at, modifier as u8)?].info }
                    .emit()
            }
            (attribute::VENDOR_PORT_INFO, _) => {
                let port = &self[self.named_port(at, modifier as u8)?];
                let mut data = [0; 64];
                [data[7], data[11], data[15]] = [port.best_rate, port.best_rate, port.rate]
                    .map(|rate| (rate.speed == Speed::Fdr10).into());
                data
            }
            (attribute::GUID_INFO, _) => {
                valid(modifier == 0).map(|()| padded(&self[own].guid.to_be_bytes()))?
            }
            (attribute::PKEY_TABLE, _) => {
                self.check_pkey_block(at, modifier).map(|()| self.pkey_block(own))?
            }
            (attribute::SM_INFO, _) => match self.sm_info() {
                Some(info) if self.manager_port() == Some(own) => padded(&info.emit()),
                _ => return Err(status::UNSUPPORTED_ATTRIBUTE),
            },
            (attribute::SWITCH_INFO, Some(switch)) => padded(&switch.info.emit()),
            (attribute::LINEAR_TABLE, Some(_)) => {
                self.linear_block(at.node, Self::linear_index(modifier)?)
            }
            (attribute::MULTICAST_TABLE, Some(switch)) => switch
                .multicast
                .get(&self.multicast_index(at, modifier)?)
                .copied()
                .unwrap_or([0; 64]),
            _ => return Err(status::UNSUPPORTED_ATTRIBUTE),
        })
    }

    fn set(
        &mut self,
        at: End,
        &Header { attribute, modifier, .. }: &Header,
        data: &[u8; 64],
    ) -> Result<(), u16> {
        let own = self.addressed(at);
        match attribute {
            attribute::PORT_INFO => self.set_port(
                self.named_port(at, modifier as u8)?,
                PortInfo::parse(data).unwrap_or_default(),
            )?,
            attribute::PKEY_TABLE => {
                self.check_pkey_block(at, modifier)?;
                self[own].pkeys =
                    std::array::from_fn(|index| u16::from_be_bytes(data.as_chunks().0[index]));
            }
            // Neither has a field that can be changed here: the answer shows that.
            attribute::GUID_INFO | attribute::VENDOR_PORT_INFO => {}
            _ => self.set_switch(at, (attribute, modifier), data)?,
        }
        self.has_changed = true;
        Ok(())
    }

    fn set_switch(
        &mut self,
        at: End,
        (attribute, modifier): (u16, u32),
        data: &[u8; 64],
    ) -> Result<(), u16> {
        let multicast_index = self.multicast_index(at, modifier);
        let switch = self.switch_mut(at.node).ok_or(status::UNSUPPORTED_ATTRIBUTE)?;
        match attribute {
            attribute::SWITCH_INFO => {
                let SwitchInfo {
                    linear_top,
                    default_ports,
                    lifetime,
                    port_state_changed: clears,
                    ..
                } = SwitchInfo::parse(data).unwrap_or_default();
                valid(linear_top < switch.info.linear_capacity)?;
                let port_state_changed = switch.info.port_state_changed && !clears;
                switch.info = SwitchInfo {
                    linear_top,
                    default_ports,
                    lifetime,
                    port_state_changed,
                    ..switch.info
                };
                if clears {
                    self.traps.remove(&(End { port: 0, ..at }, Notice::LINK_CHANGED));
                }
            }
            attribute::LINEAR_TABLE => {
                let index = Self::linear_index(modifier)?;
                self.write_out_table(at.node);
                self.set_linear_block(at.node, index, data);
            }
            attribute::MULTICAST_TABLE if *data == [0; 64] => {
                _ = switch.multicast.remove(&multicast_index?)
            }
            attribute::MULTICAST_TABLE => _ = switch.multicast.insert(multicast_index?, *data),
            _ => return Err(status::UNSUPPORTED_ATTRIBUTE),
        }
        Ok(())
    }

    /// A refusal changes nothing.
    fn set_port(&mut self, end: End, wanted: PortInfo) -> Result<(), u16> {
        let old = self[end].info;
        let is_addressed = self.addressed(end) == end;
        let retrains =
            end.port != 0 && (wanted.state == port_state::DOWN || wanted.physical_state != 0);
        valid(matches!(
            wanted.physical_state,
            0 | physical_state::POLLING | physical_state::DISABLED
        ))?;
        let state = match (old.state, wanted.state) {
            (_, 0 | port_state::DOWN) => old.state,
            (port_state::INIT, port_state::ARMED) | (port_state::ARMED, port_state::ACTIVE) => {
                wanted.state
            }
            _ => return Err(status::INVALID_VALUE),
        };
        let or_old = |new: u8, old| if new == 0 { old } else { new };
        let mut info = PortInfo {
            state,
            physical_state: if retrains {
                or_old(wanted.physical_state, old.physical_state)
            } else {
                old.physical_state
            },
            down_default: or_old(wanted.down_default, old.down_default),
            width_enabled: enabled(
                wanted.width_enabled,
                (old.width_enabled, old.width_supported),
                u8::MAX,
            )?,
            speed_enabled: enabled(
                wanted.speed_enabled,
                (old.speed_enabled, old.speed_supported),
                ALL_SPEEDS,
            )?,
            extended_enabled: match wanted.extended_enabled {
                NO_EXTENDED => 0,
                mask => {
                    enabled(mask, (old.extended_enabled, old.extended_supported), ALL_EXTENDED)?
                }
            },
            neighbour_mtu: or_old(wanted.neighbour_mtu, old.neighbour_mtu),
            vl_high_limit: wanted.vl_high_limit,
            stall_and_lifetime: wanted.stall_and_lifetime,
            error_thresholds: wanted.error_thresholds,
            ..old
        };
        valid((1..=old.mtu_capability).contains(&info.neighbour_mtu))?;
        if is_addressed {
            valid(wanted.lid <= *UNICAST_LIDS.end() && wanted.sm_lid <= *UNICAST_LIDS.end())?;
            let PortInfo {
                m_key,
                m_key_lease,
                m_key_protection,
                m_key_violations,
                subnet_prefix,
                lid,
                lmc,
                sm_lid,
                sm_sl,
                subnet_timeout,
                ..
            } = wanted;
            info = PortInfo {
                m_key,
                m_key_lease,
                m_key_protection,
                m_key_violations,
                subnet_prefix,
                lid,
                lmc,
                sm_lid,
                sm_sl,
                subnet_timeout,
                ..info
            };
            self[end].reregistrations =
                self[end].reregistrations.wrapping_add(wanted.client_reregister.into());
        }
        self[end].info = info;
        if retrains {
            self.train(end);
        }
        Ok(())
    }
}
