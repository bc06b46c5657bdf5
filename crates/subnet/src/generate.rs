//! Networks that are made from a size.

use std::str::FromStr;

use softib_wire::smp::VENDOR_ID;

use crate::{End, Kind, Network, Node, Rate};

const USUAL_PORTS: u8 = 36;
const MOST_PORTS: u8 = 254;

/// A topology that can be generated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// One switch.
    Star { adapters: u32 },
    /// Two levels while those suffice, and else three. Each has the bandwidth of the one below.
    FatTree { adapters: u32, ports: u8 },
}

impl Shape {
    /// Whether `text` is meant as a shape, and not as a file's name.
    pub fn is_named(text: &str) -> bool {
        text.split_once(':')
            .is_some_and(|(name, _)| ["star", "fat-tree"].contains(&&*name.trim().to_lowercase()))
    }
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_lowercase();
        let parts: Vec<_> = lower.split(':').map(str::trim).collect();
        let count = |text: &str, most: u32, of: &str| {
            text.parse().ok().filter(|count| (1..=most).contains(count)).ok_or_else(|| {
                format!(
                    "{text:?} is not a number of adapters from 1 to {most}, which {of} can have"
                )
            })
        };
        match parts[..] {
            ["star", adapters] => {
                Ok(Self::Star { adapters: count(adapters, MOST_PORTS.into(), "one switch")? })
            }
            ["fat-tree", adapters] | ["fat-tree", adapters, _] => {
                let ports = parts.get(2).map_or(Some(USUAL_PORTS), |ports| ports.parse().ok());
                let ports =
                    ports.filter(|ports| ports % 2 == 0 && (4..=MOST_PORTS).contains(ports));
                let ports = ports.ok_or_else(|| {
                    format!("a switch's ports must be an even number from 4 to {MOST_PORTS}")
                })?;
                let most = (u32::from(ports).pow(3) / 4).min(32_768);
                Ok(Self::FatTree {
                    adapters: count(
                        adapters,
                        most,
                        &format!("a fat tree of {ports}-port switches"),
                    )?,
                    ports,
                })
            }
            _ => Err(format!("{text:?} is not star:ADAPTERS or fat-tree:ADAPTERS[:PORTS]")),
        }
    }
}

impl Network {
    fn generated_guid(kind: Kind, number: usize) -> u64 {
        u64::from(VENDOR_ID) << 40 | (kind as u64) << 32 | (number as u64) << 4
    }

    fn add_switch(&mut self, description: String, ports: u8) -> u32 {
        self.add(Node::new(
            Kind::Switch,
            Self::generated_guid(Kind::Switch, self.switches.len()),
            description,
            ports,
        ))
    }

    fn free_port(&self, node: u32) -> Option<End> {
        self.ends_of(node).find(|end| end.port != 0 && self[*end].peer.is_none())
    }

    fn cable(&mut self, one: u32, other: u32) {
        if let Some((one, other)) = self.free_port(one).zip(self.free_port(other)) {
            self.connect([one, other], Rate::default());
        }
    }

    /// Its port has the node's GUID, as today's adapters do.
    fn add_adapter(&mut self, guid: u64, description: String, switch: u32) -> End {
        let end = End { node: self.add(Node::new(Kind::Adapter, guid, description, 1)), port: 1 };
        self[end].guid = guid;
        self.cable(end.node, switch);
        end
    }

    /// One switch, for adapters to be [plugged](Self::plug) into.
    pub fn empty() -> Self {
        let mut network = Self::default();
        network.add_switch("softib switch0".into(), USUAL_PORTS);
        network
    }

    /// Cables an adapter to the last switch. One that is full has another cabled to it first.
    pub fn plug(&mut self, guid: u64, description: String, lid: u16) -> End {
        let mut switch = self.switches.last().copied().unwrap_or_default();
        if self.free_port(switch).is_none_or(|free| free.port == self.node(free).port_count()) {
            let full = switch;
            let is_managed = self.manager.is_some();
            switch = self.add_switch(format!("softib switch{}", self.switches.len()), MOST_PORTS);
            if is_managed && let Some(new) = self.switch_mut(switch) {
                new.linear = None;
            }
            self.cable(full, switch);
        }
        let end = self.add_adapter(guid, description, switch);
        self[end].info.lid = lid;
        end
    }

    /// Builds a network of that shape.
    pub fn generate(shape: Shape) -> Self {
        let mut network = Self::default();
        let (adapters, each, leaves) = match shape {
            Shape::Star { adapters } => (
                adapters,
                adapters,
                vec![network.add_switch("switch0".into(), USUAL_PORTS.max(adapters as u8))],
            ),
            Shape::FatTree { adapters, ports } => {
                let each = u32::from(ports / 2).min(adapters.div_ceil(2));
                (adapters, each, network.add_level("leaf", adapters.div_ceil(each) as usize, ports))
            }
        };
        for number in 0..adapters {
            let guid = Self::generated_guid(Kind::Adapter, number as usize);
            network.add_adapter(
                guid,
                format!("node{number} softib0"),
                leaves[(number / each) as usize],
            );
        }
        if let Shape::FatTree { ports, .. } = shape {
            network.add_upper_levels(&leaves, ports);
        }
        network
    }

    fn add_level(&mut self, name: &str, count: usize, ports: u8) -> Vec<u32> {
        let first = self.nodes.iter().filter(|node| node.description.starts_with(name)).count();
        (first..first + count)
            .map(|number| self.add_switch(format!("{name}{number}"), ports))
            .collect()
    }

    /// Gives each of `lower` half its ports' worth of links, spread over as few switches as can take them.
    fn add_top(&mut self, name: &str, lower: &[u32], ports: u8) {
        let half = usize::from(ports / 2);
        let fits = |count: &usize| half.div_ceil(*count) * lower.len() <= ports.into();
        let top = self.add_level(name, (2..half).find(fits).unwrap_or(half), ports);
        for switch in lower {
            for upper in top.iter().cycle().take(half) {
                self.cable(*switch, *upper);
            }
        }
    }

    fn add_upper_levels(&mut self, leaves: &[u32], ports: u8) {
        let half = usize::from(ports / 2);
        if leaves.len() <= ports.into() {
            return self.add_top("spine", leaves, ports);
        }
        let mut planes = vec![Vec::new(); half];
        for pod in leaves.chunks(half) {
            for (plane, spine) in planes.iter_mut().zip(self.add_level("spine", half, ports)) {
                for leaf in pod.iter() {
                    self.cable(*leaf, spine);
                }
                plane.push(spine);
            }
        }
        for plane in planes.iter() {
            self.add_top("core", plane, ports);
        }
    }
}
