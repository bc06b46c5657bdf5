//! Which host an adapter of a topology is in, and what its device is called there.

use std::collections::{HashMap, HashSet};

use crate::{End, Kind, Network};

/// A host of a topology, with the name and port of each of its devices.
#[derive(Debug)]
pub struct Host {
    pub name: String,
    /// Each cabled port is a device of its own.
    pub devices: Vec<(String, End)>,
}

fn is_name(text: &str) -> bool {
    let allowed =
        |character: char| character.is_ascii_alphanumeric() || "_-.:@+".contains(character);
    (1..64).contains(&text.len()) && text.chars().all(allowed) && !text.starts_with('.')
}

impl Network {
    /// Linux describes an adapter as `HOST DEVICE`. One with another description, or with one
    /// that is repeated, is a host of its own that goes by its GUID.
    pub fn hosts(&self) -> Vec<Host> {
        let adapters = || (0..).zip(&self.nodes).filter(|(_, node)| node.kind == Kind::Adapter);
        let mut repeats = HashMap::<&str, u32>::new();
        for (_, node) in adapters() {
            *repeats.entry(&node.description).or_default() += 1;
        }
        let mut hosts = Vec::<Host>::new();
        let mut places = HashMap::new();
        for (number, node) in adapters() {
            let words: Vec<_> = node.description.split_whitespace().collect();
            let is_named = matches!(words.len(), 1 | 2)
                && is_name(words[0])
                && repeats[&*node.description] == 1;
            let name = if is_named { words[0].to_owned() } else { format!("H-{:016x}", node.guid) };
            for end in self.ends_of(number).filter(|end| self[*end].peer.is_some()) {
                let (place, taken, numbers) = places.entry(name.clone()).or_insert_with(|| {
                    hosts.push(Host { name: name.clone(), devices: Vec::new() });
                    (hosts.len() - 1, HashSet::new(), 0..)
                });
                // Drivers name devices in lower case: `HCA-1` is none.
                let given = words
                    .get(1)
                    .filter(|word| is_named && is_name(word) && !word.contains(char::is_uppercase));
                let mut names = given
                    .map(ToString::to_string)
                    .into_iter()
                    .chain(numbers.map(|index: u32| format!("softib{index}")));
                let free = names.find(|name| taken.insert(name.clone()));
                hosts[*place].devices.push((free.unwrap_or_default(), end));
            }
        }
        hosts
    }
}

impl Host {
    /// Whether `name` is a GUID of one of its adapters, as `H-…` or `0x…`.
    pub fn has_guid(&self, network: &Network, name: &str) -> bool {
        let digits = name.strip_prefix("H-").or(name.strip_prefix("0x"));
        let guid = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok());
        self.devices
            .iter()
            .any(|(_, end)| [network.node(*end).guid, network[*end].guid].map(Some).contains(&guid))
    }
}
