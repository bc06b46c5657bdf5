//! `libsdp.conf`.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;

/// Whether a connection uses SDP, TCP, or the one and then the other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// TCP first, and SDP once both ends have shown that they can.
    #[default]
    Both,
    Sdp,
    Tcp,
}

impl FromStr for Mode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = |mode: &Self| text.eq_ignore_ascii_case(&mode.to_string());
        let mode = [Self::Both, Self::Sdp, Self::Tcp].into_iter().find(named);
        mode.ok_or_else(|| format!("{text:?} is not a mode: use both, sdp or tcp"))
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Which end of a connection a rule is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Its rules are matched against the local address.
    Server,
    /// Its rules are matched against the remote address.
    Client,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Rule {
    mode: Mode,
    role: Role,
    program: glob::Pattern,
    network: Option<IpNet>,
    ports: RangeInclusive<u16>,
}

/// Where libsdp writes its log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum LogDestination {
    #[default]
    Stderr,
    Syslog,
    File(String),
}

/// The rules and log settings of a `libsdp.conf`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    rules: Vec<Rule>,
    pub log_destination: LogDestination,
    /// From 1, for everything, to 9, for errors alone.
    pub log_level: u8,
}

/// A line that could not be read, by its number from 1.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{line}: {cause}")]
pub struct BadLine {
    pub line: usize,
    pub cause: String,
}

impl Default for Config {
    fn default() -> Self {
        Self { rules: Vec::new(), log_destination: LogDestination::default(), log_level: 9 }
    }
}

impl Config {
    /// Reads a file in UTF-8, or in UTF-16 with its byte order mark. Other encodings can only differ
    /// in comments. Lines that are wrong have no effect.
    pub fn parse(bytes: &[u8]) -> (Self, Vec<BadLine>) {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        // Files that were joined have further marks.
        let text = text.replace('\u{feff}', "").replace("\r\n", "\n");
        let mut config = Self::default();
        let mut bad = Vec::new();
        for (line, text) in (1..).zip(text.split(['\n', '\r'])) {
            let words: Vec<_> = text.split('#').next().unwrap_or("").split_whitespace().collect();
            let Some((first, rest)) = words.split_first() else { continue };
            let outcome = match first.to_ascii_lowercase().as_str() {
                "use" => Rule::parse(rest).map(|rule| config.rules.push(rule)),
                "log" => config.set_log(rest),
                _ => Err(format!("{first:?} is not a statement: a line starts with use or log")),
            };
            bad.extend(outcome.err().map(|cause| BadLine { line, cause }));
        }
        (config, bad)
    }

    fn set_log(&mut self, words: &[&str]) -> Result<(), String> {
        let mut destination = None;
        let mut level = self.log_level;
        let mut words = words.iter().copied();
        while let Some(word) = words.next() {
            let value = words.next().unwrap_or("");
            match (word.to_ascii_lowercase().as_str(), value.to_ascii_lowercase().as_str()) {
                ("destination", "stderr") => destination = Some(LogDestination::Stderr),
                ("destination", "syslog") => destination = Some(LogDestination::Syslog),
                ("destination", "file") => {
                    let name = words.next().ok_or("the log file has no name")?;
                    destination = Some(LogDestination::File(name.into()));
                }
                ("destination", _) => {
                    return Err(format!(
                        "{value:?} is not a destination: use stderr, syslog or file NAME"
                    ));
                }
                ("min-level", _) => {
                    let given = value.parse().ok().filter(|level| (1..=9).contains(level));
                    level = given.ok_or(format!("{value:?} is not a level from 1 to 9"))?;
                }
                _ => {
                    return Err(format!(
                        "{word:?} is not a log setting: use destination or min-level"
                    ));
                }
            }
        }
        self.log_level = level;
        if let Some(destination) = destination {
            self.log_destination = destination;
        }
        Ok(())
    }

    /// The mode of the first rule that matches. `program` is the executable's base name.
    pub fn mode(&self, role: Role, program: &str, address: SocketAddr) -> Option<Mode> {
        let matches = |rule: &&Rule| {
            rule.role == role
                && rule.ports.contains(&address.port())
                && rule.network.is_none_or(|network| network.contains(&address.ip().to_canonical()))
                && rule.program.matches(program)
        };
        self.rules.iter().find(matches).map(|rule| rule.mode)
    }

    pub fn has_rules(&self, role: Role) -> bool {
        self.rules.iter().any(|rule| rule.role == role)
    }
}

impl Rule {
    fn parse(words: &[&str]) -> Result<Self, String> {
        let [mode, role, program, place @ ..] = words else {
            return Err("a rule is `use MODE ROLE PROGRAM ADDRESS:PORT`".into());
        };
        let mode = mode.parse()?;
        let role = match role.to_ascii_lowercase().as_str() {
            "server" | "listen" => Role::Server,
            "client" | "connect" => Role::Client,
            _ => {
                return Err(format!(
                    "{role:?} is not a role: use server, listen, client or connect"
                ));
            }
        };
        // Space may surround the punctuation, but not split a number or stand for the colon.
        let splits = |pair: &[&str]| {
            !pair[0].ends_with([':', '/', '-']) && !pair[1].starts_with([':', '/', '-'])
        };
        let joined = place.concat();
        let halves = if place.windows(2).any(splits) { None } else { joined.rsplit_once(':') };
        let (address, ports) =
            halves.ok_or("a rule ends with a program, which may be *, and then ADDRESS:PORT")?;
        let program = glob::Pattern::new(program)
            .map_err(|error| format!("{program:?} is not a pattern: {}", error.msg))?;
        Ok(Self {
            mode,
            role,
            program,
            network: parse_network(address)?,
            ports: parse_ports(ports)?,
        })
    }
}

fn parse_network(text: &str) -> Result<Option<IpNet>, String> {
    let bare = text.replace(['[', ']'], "");
    let network = bare.parse().or_else(|_| bare.parse::<IpAddr>().map(IpNet::from));
    let wrong = |_| format!("{text:?} is not an address, an address with a prefix length, or *");
    (text != "*").then(|| network.map_err(wrong)).transpose()
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, String> {
    let (first, last) =
        if text == "*" { ("0", "65535") } else { text.split_once('-').unwrap_or((text, text)) };
    let range = first.parse().ok().zip(last.parse().ok()).map(|(first, last)| first..=last);
    let range = range.filter(|range| !range.is_empty());
    range.ok_or_else(|| format!("{text:?} is not a port up to 65535, a rising range of them, or *"))
}
