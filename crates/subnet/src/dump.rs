//! Reads the output of `ibnetdiscover`, and ibsim's net files, which are a plainer form of it.

mod limits;

use std::borrow::Cow;
use std::collections::HashMap;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use softib_wire::UNICAST_LIDS;
use softib_wire::smp::{VENDOR_ID, port_state};

use crate::{End, Kind, MOST_NODES, MOST_SWITCHES, Network, Node, Rate, Speed};
use limits::Limits;

pub const LONGEST_DUMP: u64 = 256 << 20;
const MOST_WARNINGS: usize = 10;
const MOST_PORTS: usize = 1 << 20;
/// How the lines begin that group nodes, and the warnings that end up in a dump with `2>&1`.
const ASIDES: [&str; 4] = ["non-chassis nodes", "chassis ", "hostname:", "ibwarn:"];

/// What is wrong with a line of a dump, by its number from 1.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct DumpError {
    pub line: usize,
    pub cause: String,
}

/// What the lines before a node have said about it.
#[derive(Default)]
struct Preamble {
    vendor_id: Option<u32>,
    device_id: Option<u16>,
    system_guid: Option<u64>,
    guid: Option<u64>,
    port_guid: Option<u64>,
}

struct Cable {
    line: usize,
    end: End,
    peer: String,
    peer_port: u8,
    peer_guid: Option<u64>,
    rate: Option<Rate>,
    limits: Limits,
}

#[derive(Default)]
struct Reader {
    network: Network,
    preamble: Preamble,
    /// Each node's number and line, by its id.
    ids: HashMap<String, (u32, usize)>,
    guids: HashMap<u64, usize>,
    ports: usize,
    cables: Vec<Cable>,
    warnings: Vec<DumpError>,
    /// For each cable so far, under its lower end, what either end has said of it.
    rates: HashMap<End, (Option<Rate>, Limits)>,
}

/// Descriptions may hold any bytes. A byte order mark overrides the detector's guess.
fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(bytes, true);
    // A dump has too few letters to tell code pages apart, so a western domain tips it to Latin-1.
    detector.guess(Some(b"fr"), Utf8Detection::Allow).decode(bytes).0
}

fn excerpt(text: &str) -> String {
    format!("{:?}", text.chars().take(60).collect::<String>())
}

fn hexadecimal<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let digits = text.trim().trim_start_matches("0x").trim_start_matches("0X");
    let number = u64::from_str_radix(digits, 16).ok().and_then(|number| number.try_into().ok());
    number.ok_or_else(|| format!("{} is not a hexadecimal number of the right size", excerpt(text)))
}

/// Splits a line at its quoted id: what is before it, the id, what follows, and the comment.
fn around_id(line: &str) -> Result<[&str; 4], String> {
    let parts =
        line.split_once('"').and_then(|(before, rest)| Some((before, rest.split_once('"')?)));
    let (before, (id, rest)) = parts
        .filter(|(before, _)| !before.contains('#'))
        .ok_or("a node's id in double quotes is missing")?;
    let (after, comment) = rest.split_once('#').unwrap_or((rest, ""));
    Ok([before, id, after, comment])
}

/// Splits a comment at its description, which may hold quotes itself.
fn around_description(comment: &str) -> (&str, Option<&str>, &str) {
    let parts =
        comment.split_once('"').and_then(|(before, rest)| Some((before, rest.rsplit_once('"')?)));
    parts.map_or((comment, None, comment), |(before, (description, after))| {
        (before, Some(description), after)
    })
}

/// The port's number and GUID in `[3][ext 7](8f1040396055a)`.
fn port_and_guid(text: &str) -> Result<(u8, Option<u64>), String> {
    let between = |open, close| Some(text.split_once(open)?.1.split_once(close)?.0);
    let number = between('[', ']').and_then(|number| number.trim().parse().ok());
    let number = number
        .ok_or_else(|| format!("{} lacks a port's number in brackets", excerpt(text.trim())))?;
    Ok((number, between('(', ')').map(hexadecimal).transpose()?))
}

/// The LID and LMC in `lid 6 lmc 0`. A peer's LID has no LMC after it.
fn address(text: &str) -> Result<(u16, u8), String> {
    let words: Vec<_> = text.split_whitespace().collect();
    let Some(&[_, lid, _, lmc]) =
        words.windows(4).find(|words| (words[0], words[2]) == ("lid", "lmc"))
    else {
        return Ok((0, 0));
    };
    // A port that no subnet manager has seen may show the permissive LID.
    let lid = lid.parse::<u16>().map_err(|_| format!("{} is not a LID", excerpt(lid)))?;
    let lmc = lmc
        .parse()
        .ok()
        .filter(|lmc| *lmc < 8)
        .ok_or_else(|| format!("{} is not an LMC from 0 to 7", excerpt(lmc)))?;
    Ok((if UNICAST_LIDS.contains(&lid) { lid } else { 0 }, lmc))
}

impl Reader {
    fn read_line(&mut self, number: usize, line: &str) -> Result<(), String> {
        let lower = line.to_lowercase();
        let first = lower
            .split(|character: char| character.is_whitespace() || character == '=')
            .next()
            .unwrap_or_default();
        let value =
            || line.split(['=', '#']).nth(1).ok_or_else(|| format!("{first} lacks its =VALUE"));
        match first {
            _ if line.is_empty()
                || line.starts_with('#')
                || ASIDES.iter().any(|aside| lower.starts_with(aside))
                // The library's warnings start with a source file, whose path depends on the build.
                || first.contains(".c:") => {}
            _ if line.starts_with('[') => self.read_cable(number, line)?,
            "switch" => self.read_node(number, Kind::Switch, line)?,
            "ca" | "hca" => self.read_node(number, Kind::Adapter, line)?,
            "rt" | "router" => self.read_node(number, Kind::Router, line)?,
            "vendid" => self.preamble.vendor_id = Some(hexadecimal(value()?)?),
            "devid" => self.preamble.device_id = Some(hexadecimal(value()?)?),
            "sysimgguid" => self.preamble.system_guid = Some(hexadecimal(value()?)?),
            "switchguid" | "caguid" | "hcaguid" | "rtguid" | "routerguid" => {
                let mut guids = value()?.trim().trim_end_matches(')').split('(').map(hexadecimal);
                self.preamble.guid = guids.next().transpose()?;
                self.preamble.port_guid = guids.next().transpose()?;
            }
            _ => {
                return Err(format!(
                    "{} is not a line of ibnetdiscover's plain or grouped output",
                    excerpt(line)
                ));
            }
        }
        Ok(())
    }

    fn read_node(&mut self, line: usize, kind: Kind, text: &str) -> Result<(), String> {
        let [before, id, _, comment] = around_id(text)?;
        let count = before.split_whitespace().nth(1).unwrap_or_default();
        let count =
            count.parse().ok().filter(|count| (1..=254).contains(count)).ok_or_else(|| {
                format!("{} is not a number of ports from 1 to 254", excerpt(count))
            })?;
        self.ports += usize::from(count);
        for (what, have, most) in [
            ("nodes", self.network.nodes.len() + 1, MOST_NODES),
            (
                "switches",
                self.network.switches.len() + usize::from(kind == Kind::Switch),
                MOST_SWITCHES,
            ),
            ("ports", self.ports, MOST_PORTS),
        ] {
            if have > most {
                return Err(format!("there are more {what} than the limit of {most}"));
            }
        }
        let known = std::mem::take(&mut self.preamble);
        let (_, description, after) = around_description(comment);
        let in_id = id
            .split_once('-')
            .filter(|(_, digits)| digits.len() == 16)
            .and_then(|(_, digits)| hexadecimal(digits).ok());
        let guid = in_id
            .or(known.guid)
            .unwrap_or(u64::from(VENDOR_ID) << 40 | (self.network.nodes.len() as u64 + 1) << 8);
        let mut node = Node::new(kind, guid, description.unwrap_or(id).to_owned(), count);
        node.system_guid = known.system_guid.unwrap_or(guid);
        node.vendor_id = known.vendor_id.unwrap_or(node.vendor_id);
        node.device_id = known.device_id.unwrap_or(node.device_id);
        if let Some(switch) = &mut node.switch {
            let own = &mut node.ports[0];
            own.guid = known.port_guid.unwrap_or(guid);
            (own.info.lid, own.info.lmc) = address(after)?;
            switch.info.enhanced_port_0 = after.contains("enhanced");
            own.info.state =
                if switch.info.enhanced_port_0 { port_state::INIT } else { port_state::ACTIVE };
        }
        let number = self.network.add(node);
        if let Some((_, first)) = self.ids.insert(id.to_owned(), (number, line)) {
            return Err(format!("node {} is at line {first} already", excerpt(id)));
        }
        self.guids.insert(guid, line).map_or(Ok(()), |first| {
            Err(format!("the node at line {first} has GUID {guid:#x} already"))
        })
    }

    fn end(&self, node: u32, port: u8) -> Result<End, String> {
        let end = End { node, port };
        let known = &self.network.nodes[node as usize];
        match (1..=known.port_count()).contains(&port) {
            true => Ok(end),
            false => Err(format!(
                "{} has ports 1 to {}, and no port {port}",
                excerpt(&known.description),
                known.port_count()
            )),
        }
    }

    fn read_cable(&mut self, line: usize, text: &str) -> Result<(), String> {
        let node = self
            .network
            .nodes
            .len()
            .checked_sub(1)
            .ok_or("a port comes before any Switch or Ca")?;
        let [before, peer, after, comment] = around_id(text)?;
        let (port, guid) = port_and_guid(before)?;
        let (peer_port, peer_guid) = port_and_guid(after)?;
        let end = self.end(node as u32, port)?;
        let (own, _, rest) = around_description(comment);
        if !self.network.node(end).is_switch() {
            let port = &mut self.network[end];
            port.guid = guid.unwrap_or(port.guid);
            (port.info.lid, port.info.lmc) = address(own)?;
        }
        let is_rate = |word: &&str| {
            word.split_once(['x', 'X'])
                .is_some_and(|(lanes, _)| lanes.parse::<u8>().is_ok_and(|lanes| lanes > 0))
        };
        // A comment without a description may be a person's own words.
        let rate = match rest.split_whitespace().find(is_rate).map(str::parse) {
            Some(Err(_)) if rest == comment => None,
            rate => rate.transpose()?,
        };
        let peer = peer.to_owned();
        let (limits, complaints) = Limits::parse(after);
        let room = MOST_WARNINGS - self.warnings.len();
        self.warnings
            .extend(complaints.into_iter().take(room).map(|cause| DumpError { line, cause }));
        self.cables.push(Cable { line, end, peer, peer_port, peer_guid, rate, limits });
        Ok(())
    }

    /// Most cables are listed at both their ends.
    fn lay(&mut self, cable: &Cable) -> Result<(), String> {
        let missing =
            || format!("no node has the id {}: is the dump cut short?", excerpt(&cable.peer));
        let peer = self.end(self.ids.get(&cable.peer).ok_or_else(missing)?.0, cable.peer_port)?;
        let network = &mut self.network;
        if peer == cable.end {
            return Err(format!("{} is cabled to itself", network.name(peer)));
        }
        for (end, other) in [(cable.end, peer), (peer, cable.end)] {
            if let Some(third) = network[end].peer.filter(|known| *known != other) {
                return Err(format!(
                    "{} is cabled to {} already",
                    network.name(end),
                    network.name(third)
                ));
            }
        }
        if let Some(guid) = cable.peer_guid
            && !network.node(peer).is_switch()
        {
            network[peer].guid = guid;
        }
        let (rate, limits) = self.rates.entry(cable.end.min(peer)).or_default();
        // Unless the tool knows a node's device, it takes FDR10 for QDR.
        if rate.is_none() || cable.rate.is_some_and(|rate| rate.speed == Speed::Fdr10) {
            *rate = cable.rate;
        }
        *limits = limits.and(cable.limits);
        let Rate { lanes, speed } = rate.unwrap_or_default();
        let lanes = limits.lanes.unwrap_or(lanes);
        let speed = limits.speed.unwrap_or(speed);
        network.connect([cable.end, peer], Rate { lanes, speed });
        Ok(())
    }

    fn check_port_guids(&self) -> Result<(), DumpError> {
        let mut owners = HashMap::new();
        // A cable may be listed at only one of its ends.
        let listed = self.cables.iter().map(|cable| (cable.line, cable.end));
        let peers = listed.clone().filter_map(|(line, end)| Some((line, self.network[end].peer?)));
        for (line, end) in listed.chain(peers) {
            let own = self.network.addressed(end);
            if let Some(other) =
                owners.insert(self.network[own].guid, own).filter(|other| *other != own)
            {
                return Err(DumpError {
                    line,
                    cause: format!(
                        "{} has the GUID of {}",
                        self.network.name(own),
                        self.network.name(other)
                    ),
                });
            }
        }
        Ok(())
    }
}

impl Network {
    /// Ports have the LIDs that the dump gives them.
    pub fn from_dump(bytes: &[u8]) -> Result<Self, DumpError> {
        Self::from_dump_with_warnings(bytes).map(|(network, _)| network)
    }

    /// Reads a dump, and gives the first few things that it has passed over.
    pub fn from_dump_with_warnings(bytes: &[u8]) -> Result<(Self, Vec<DumpError>), DumpError> {
        let text = decode(bytes);
        let mut reader = Reader::default();
        let mut last = 1;
        let separator = if text.contains('\n') { '\n' } else { '\r' };
        for (line, text) in (1..).zip(text.split_terminator(separator)) {
            reader
                .read_line(
                    line,
                    text.trim_matches(|character: char| {
                        character.is_whitespace() || character == '\u{1a}'
                    }),
                )
                .map_err(|cause| DumpError { line, cause })?;
            last = line;
        }
        let cables = std::mem::take(&mut reader.cables);
        cables.iter().try_for_each(|cable| {
            reader.lay(cable).map_err(|cause| DumpError { line: cable.line, cause })
        })?;
        reader.cables = cables;
        reader.check_port_guids()?;
        match reader.network.hosts().is_empty() {
            true => Err(DumpError {
                line: last,
                cause: "the dump ends without a Ca that has a cable".into(),
            }),
            false => Ok((reader.network, reader.warnings)),
        }
    }

    /// Clears every LID as a power cut would, for a subnet manager that is to find nothing set.
    pub fn forget_lids(&mut self) {
        for port in self.nodes.iter_mut().flat_map(|node| &mut node.ports) {
            port.info.lid = 0;
            port.info.lmc = 0;
        }
    }
}
