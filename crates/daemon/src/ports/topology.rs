//! The subnet's switches and cables, and which of its adapters each node has.

use std::fs::File;
use std::io::{Read, Seek};

use rustc_hash::FxHashMap;
use softib_control::{
    DEVICES_PER_NODE, Failure, Settings, SubnetManager, SubnetPlan, SubnetStatus,
};
use softib_subnet::{End, Groups, Host, Kind, LONGEST_DUMP, Network};
use softib_transport::Link;
use softib_wire::smp::port_state;

use crate::handles::AdapterId;

pub struct Topology {
    pub network: Network,
    pub manager: SubnetManager,
    /// What `--topology` said, and a hash of what it meant. Without it, adapters are made on demand.
    source: Option<(String, u64)>,
    hosts: Vec<Host>,
    /// The adapters that programs have used, by their ports.
    pub occupants: FxHashMap<End, AdapterId>,
    pub groups: Groups,
}

impl Default for Topology {
    fn default() -> Self {
        Self::new(None, SubnetManager::Builtin)
    }
}

impl Topology {
    fn new(given: Option<(Network, (String, u64))>, manager: SubnetManager) -> Self {
        let (network, source) = given.unzip();
        let mut network = network.unwrap_or_else(Network::empty);
        match manager {
            SubnetManager::Builtin => network.start_manager(),
            SubnetManager::External => network.forget_lids(),
        }
        network.settle();
        let (hosts, occupants, groups) = (network.hosts(), FxHashMap::default(), Groups::default());
        Self { network, manager, source, hosts, occupants, groups }
    }

    /// `None` if there is no `--topology`, so that any name will do.
    pub fn host(&self, name: &str) -> Result<Option<&Host>, Failure> {
        let Some((source, _)) = &self.source else { return Ok(None) };
        let named = self.hosts.iter().find(|host| host.name == name);
        let found =
            named.or_else(|| self.hosts.iter().find(|host| host.has_guid(&self.network, name)));
        let found = found.or(self.hosts.first().filter(|_| name == Settings::DEFAULT_NODE));
        found.map(Some).ok_or_else(|| {
            let some: Vec<_> = self.hosts.iter().take(3).map(|host| host.name.as_str()).collect();
            Failure::invalid(format!(
                "the topology {source:?} has no node {name}: give --node one of its {} hosts, such as {}, or an adapter's GUID",
                self.hosts.len(),
                some.join(", ")
            ))
        })
    }

    /// The devices that a program has which names none.
    pub fn usual_devices(&self, node: &str) -> Result<Vec<String>, Failure> {
        let all = |host: &Host| {
            host.devices.iter().take(DEVICES_PER_NODE).map(|(name, _)| name.clone()).collect()
        };
        Ok(self.host(node)?.map_or_else(|| vec![Settings::DEFAULT_DEVICE.into()], all))
    }

    /// Where the topology, if there is one, has this device.
    pub fn place_of(&self, node: &str, device: &str) -> Result<Option<End>, Failure> {
        let Some(Host { devices, .. }) = self.host(node)? else { return Ok(None) };
        devices.iter().find(|(name, _)| name == device).map(|(_, end)| Some(*end)).ok_or_else(
            || {
                let names: Vec<_> = devices.iter().map(|(name, _)| name.as_str()).collect();
                Failure::invalid(format!(
                    "in the topology, node {node} has no device {device}, but {}",
                    names.join(", ")
                ))
            },
        )
    }

    pub fn status(&self) -> SubnetStatus {
        let network = &self.network;
        let count = |kind| network.nodes().iter().filter(|node| node.kind == kind).count() as u32;
        let is_active =
            |ends: &[End; 2]| ends.iter().all(|end| network[*end].info.state == port_state::ACTIVE);
        let master = if network.manager_port().is_some() {
            SubnetManager::Builtin
        } else {
            SubnetManager::External
        };
        SubnetStatus {
            topology: self.source.as_ref().map(|(name, _)| name.clone()),
            sm: master.to_string(),
            adapters: count(Kind::Adapter),
            switches: count(Kind::Switch),
            links: network.cables().count() as u32,
            active_links: network.cables().filter(is_active).count() as u32,
        }
    }

    /// The subnet that `plan` asks for, unless that is the present one.
    /// `link_in_use` is the link of a fabric that has users.
    pub fn plan(
        &self,
        link: Option<Link>,
        link_in_use: Option<Link>,
        plan: SubnetPlan,
        dump: Option<File>,
    ) -> Result<Option<Topology>, Failure> {
        if plan.topology.is_none() && plan.manager.is_none() {
            return Ok(None);
        }
        if link.or(link_in_use) == Some(Link::Roce) {
            return Err(Failure::invalid(
                "a RoCE fabric has no subnet, and so no --topology or --sm",
            ));
        }
        let given = plan.topology.map(|name| load(name, dump)).transpose()?;
        if link_in_use.is_none() {
            return Ok(Some(Topology::new(given, plan.manager.unwrap_or_default())));
        }
        let digest = self.source.as_ref().map(|(_, digest)| *digest);
        let how = match &self.source {
            _ if plan.manager.is_some_and(|wanted| wanted != self.manager) => {
                format!("with --sm {}", self.manager)
            }
            _ if given.is_none_or(|(_, (_, wanted))| Some(wanted) == digest) => return Ok(None),
            Some((name, _)) => format!("with another topology, {name:?}"),
            None => "without --topology".into(),
        };
        Err(Failure::invalid(format!(
            "the fabric is in use {how}: run `softib down`, or use another --fabric"
        )))
    }
}

fn load(name: String, dump: Option<File>) -> Result<(Network, (String, u64)), Failure> {
    let Some(mut dump) = dump else {
        let shape = name.parse().map_err(Failure::invalid)?;
        return Ok((Network::generate(shape), (name, fnv1a(format!("{shape:?}").as_bytes()))));
    };
    let mut bytes = Vec::new();
    // A call that is repeated comes with the same file.
    dump.rewind()?;
    dump.take(LONGEST_DUMP).read_to_end(&mut bytes)?;
    let network =
        Network::from_dump(&bytes).map_err(|error| Failure::invalid(error.to_string()))?;
    Ok((network, (name, fnv1a(&bytes))))
}

/// The FNV-1a hash. Unlike the standard library's, it is the same in every release.
pub fn fnv1a(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
    })
}
