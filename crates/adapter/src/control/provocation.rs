//! A fault on demand: what it does, when, and to whom.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use softib_checker::{Verb, verb};
use softib_transport::Status;
use softib_wire::cm::reason;

use super::errno::{errno_name, parse_errno};
use super::{Rate, check_name, parse_time};

const LONGEST_TIME: Duration = Duration::from_secs(86_400);
/// An adapter takes about a minute, which no test wants to wait for.
const CM_TIMEOUT: Duration = Duration::from_secs(1);
/// What Linux keeps of a program's name.
const PROGRAM_BYTES: usize = 15;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Harm {
    FailCall(Verb, i32),
    FailRequest(Status),
    Delay(Duration),
    PortDown,
    PortUp,
    Partition(String, String),
    Heal,
    QpFatal,
    CqFatal,
    DeviceFatal,
    DeviceRemoval,
    CmReject(u16),
    CmTimeout(Duration),
}

/// Occasions are counted in each process by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trigger {
    AtOnce,
    After(Duration),
    Nth(u64),
    From(u64),
    Chance(Rate),
}

/// Something that a program does, and a fault may be waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Occasion {
    Call {
        verb: Verb,
        qpn: Option<u32>,
    },
    Request {
        qpn: u32,
    },
    /// An `rdma_connect` or `rdma_accept`.
    Connection,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QpChoice {
    Number(u32),
    /// In the order in which its process created them, from 1.
    Nth(u64),
}

/// What is not named does not matter.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub pid: Option<i32>,
    pub program: Option<String>,
    pub node: Option<String>,
    pub device: Option<String>,
    pub qp: Option<QpChoice>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provocation {
    pub harm: Harm,
    pub trigger: Trigger,
    pub target: Target,
    /// How long an outage lasts.
    pub duration: Option<Duration>,
    pub seed: u64,
}

impl Harm {
    /// Whether it befalls one call, request or connection, rather than an object.
    pub fn needs_occasion(&self) -> bool {
        matches!(
            self,
            Self::FailCall(..)
                | Self::FailRequest(_)
                | Self::Delay(_)
                | Self::CmReject(_)
                | Self::CmTimeout(_)
        )
    }

    pub fn counts(&self, occasion: Occasion) -> bool {
        match (self, occasion) {
            (Self::FailCall(wanted, _), Occasion::Call { verb, .. }) => *wanted == verb,
            (Self::CmReject(_) | Self::CmTimeout(_), _) => occasion == Occasion::Connection,
            (Self::FailCall(..), _) => false,
            _ => matches!(occasion, Occasion::Request { .. }),
        }
    }
}

fn parse_count(text: &str) -> Result<u64, String> {
    let count = text.trim().parse().ok().filter(|count| *count > 0);
    count.ok_or_else(|| format!("{text:?} is not a count: it counts from 1, as in @3, or @3+ for the third and all later"))
}

fn parse_trigger(text: &str) -> Result<Trigger, String> {
    match text.strip_suffix('+') {
        Some(first) => parse_count(first).map(Trigger::From),
        None if text.ends_with('%') => text.parse().map(Trigger::Chance),
        None if text.ends_with(['s', 'S']) => parse_time(text, LONGEST_TIME).map(Trigger::After),
        None => parse_count(text).map(Trigger::Nth),
    }
}

fn parse_status(text: &str) -> Result<Status, String> {
    let upper = text.to_uppercase();
    let name = upper.trim_start_matches("IBV_WC_");
    let found =
        Status::errors().find(|status| status.name() == name || name.parse() == Ok(*status as u8));
    found.ok_or_else(|| {
        let names: Vec<_> = Status::errors().map(Status::name).collect();
        format!("{text:?} is not an error status: use {}", names.join(", "))
    })
}

/// Splits `text` at the last `mark`.
fn split_off(text: &str, mark: char) -> (&str, Option<&str>) {
    text.rsplit_once(mark)
        .map_or((text.trim(), None), |(rest, part)| (rest.trim(), Some(part.trim())))
}

impl Provocation {
    pub const NAMES: [&str; 12] = [
        "fail",
        "delay-completions",
        "port-down",
        "port-up",
        "partition",
        "heal",
        "qp-fatal",
        "cq-fatal",
        "device-fatal",
        "device-removal",
        "cm-reject",
        "cm-timeout",
    ];
    pub const QUALIFIERS: [&str; 7] = ["pid", "program", "node", "device", "qp", "nth-qp", "for"];

    /// `rest` is `[=VALUE][@WHEN][:HOW]`. `None` if `name` is not one of [`Self::NAMES`].
    pub(super) fn parse(name: &str, rest: &str) -> Option<Result<Self, String>> {
        Self::NAMES.contains(&name).then(|| {
            // A node's name may have colons and at signs.
            let (rest, how) = if name == "partition" { (rest, None) } else { split_off(rest, ':') };
            let (rest, when) = match split_off(rest, '@') {
                (_, Some(when)) if when.contains('/') => (rest, None),
                parts => parts,
            };
            let value = rest.strip_prefix('=').map(str::trim);
            if value.is_none() && !rest.is_empty() {
                return Err(format!("{rest:?} is out of place: the form is NAME=WHAT@WHEN:HOW"));
            }
            let harm = Self::parse_harm(name, value, how)?;
            let trigger = match (when.map(parse_trigger).transpose()?, &harm) {
                (Some(Trigger::After(_)), _) if harm.needs_occasion() => {
                    return Err("it waits for a count or a rate, not a time".into());
                }
                (Some(trigger), _) => trigger,
                (None, Harm::Delay(_)) => Trigger::From(1),
                (None, _) if harm.needs_occasion() => Trigger::Nth(1),
                (None, _) => Trigger::AtOnce,
            };
            Ok(Self { harm, trigger, target: Target::default(), duration: None, seed: 0 })
        })
    }

    fn parse_harm(name: &str, value: Option<&str>, how: Option<&str>) -> Result<Harm, String> {
        Ok(match (name, value, how) {
            ("fail", Some(what), _) if what.eq_ignore_ascii_case("request") => {
                Harm::FailRequest(how.map_or(Ok(Status::General), parse_status)?)
            }
            ("fail", Some(what), _) => {
                Harm::FailCall(what.parse()?, how.map_or(Ok(libc::ENOMEM), parse_errno)?)
            }
            ("fail", ..) => return Err("say what, as in fail=ibv_reg_mr@3:ENOMEM".into()),
            ("delay-completions", _, None) => {
                Harm::Delay(parse_time(value.unwrap_or_default(), LONGEST_TIME)?)
            }
            ("partition", ..) => match value.and_then(|nodes| nodes.split_once('/')) {
                Some((one, other)) if one.trim() != other.trim() => {
                    Harm::Partition(check_name(one.trim())?, check_name(other.trim())?)
                }
                _ => return Err("name two nodes, as in partition=node0/node1".into()),
            },
            ("cm-reject", None, None) => Harm::CmReject(reason::CONSUMER),
            ("cm-reject", None, Some(reason)) => Harm::CmReject(
                reason
                    .parse()
                    .map_err(|_| format!("{reason:?} is not a reason's number, such as 28"))?,
            ),
            ("cm-timeout", None, _) => {
                Harm::CmTimeout(how.map_or(Ok(CM_TIMEOUT), |time| parse_time(time, LONGEST_TIME))?)
            }
            ("port-down", None, None) => Harm::PortDown,
            ("port-up", None, None) => Harm::PortUp,
            ("heal", None, None) => Harm::Heal,
            ("qp-fatal", None, None) => Harm::QpFatal,
            ("cq-fatal", None, None) => Harm::CqFatal,
            ("device-fatal", None, None) => Harm::DeviceFatal,
            ("device-removal", None, None) => Harm::DeviceRemoval,
            _ => {
                return Err(
                    "it takes no value there; aim it with pid=, node=, device= or qp= after it"
                        .into(),
                );
            }
        })
    }

    /// `name` is one of [`Self::QUALIFIERS`].
    pub fn qualify(&mut self, name: &str, value: &str) -> Result<(), String> {
        let has_qp = match self.harm {
            Harm::FailCall(verb, _) => verb == verb!(ibv_post_send) || verb == verb!(ibv_post_recv),
            Harm::CmReject(_) | Harm::CmTimeout(_) => false,
            _ => true,
        };
        let (target, number) = (&mut self.target, || format!("{value:?} is not a number"));
        match name {
            "pid" => target.pid = Some(value.parse().map_err(|_| number())?),
            "program" => {
                let mut name = value.rsplit('/').next().unwrap_or(value).trim().to_owned();
                // A process reports its name without space at the end.
                while name.len() > PROGRAM_BYTES || name.ends_with(char::is_whitespace) {
                    name.pop();
                }
                if name.is_empty() {
                    return Err(format!("{value:?} is not a program's name"));
                }
                target.program = Some(name);
            }
            "node" => target.node = Some(check_name(value)?),
            "device" => target.device = Some(check_name(value)?),
            "qp" | "nth-qp" if !has_qp => {
                return Err("of the calls, only requests, ibv_post_send and ibv_post_recv can be aimed at a QP".into());
            }
            "qp" => {
                let qpn = match value.to_lowercase().strip_prefix("0x") {
                    Some(digits) => u32::from_str_radix(digits, 16),
                    None => value.parse(),
                };
                target.qp = Some(QpChoice::Number(qpn.map_err(|_| number())?));
            }
            "nth-qp" => target.qp = Some(QpChoice::Nth(parse_count(value)?)),
            _ if matches!(
                self.harm,
                Harm::PortDown | Harm::Partition(..) | Harm::DeviceRemoval
            ) =>
            {
                self.duration = Some(parse_time(value, LONGEST_TIME)?);
            }
            _ => return Err("only port-down, partition and device-removal last for a time".into()),
        }
        Ok(())
    }
}

impl fmt::Display for Provocation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let when = match self.trigger {
            Trigger::AtOnce => String::new(),
            Trigger::After(time) => format!("@{time:?}"),
            Trigger::Nth(count) => format!("@{count}"),
            Trigger::From(count) => format!("@{count}+"),
            Trigger::Chance(rate) => format!("@{rate}"),
        };
        match &self.harm {
            Harm::FailCall(verb, errno) => {
                write!(formatter, "fail={verb}{when}:{}", errno_name(*errno))
            }
            Harm::FailRequest(status) => write!(formatter, "fail=request{when}:{}", status.name()),
            Harm::Delay(time) => write!(formatter, "delay-completions={time:?}{when}"),
            Harm::PortDown => write!(formatter, "port-down{when}"),
            Harm::PortUp => write!(formatter, "port-up{when}"),
            Harm::Partition(one, other) => write!(formatter, "partition={one}/{other}{when}"),
            Harm::Heal => write!(formatter, "heal{when}"),
            Harm::QpFatal => write!(formatter, "qp-fatal{when}"),
            Harm::CqFatal => write!(formatter, "cq-fatal{when}"),
            Harm::DeviceFatal => write!(formatter, "device-fatal{when}"),
            Harm::DeviceRemoval => write!(formatter, "device-removal{when}"),
            Harm::CmReject(reason) => write!(formatter, "cm-reject{when}:{reason}"),
            Harm::CmTimeout(time) => write!(formatter, "cm-timeout{when}:{time:?}"),
        }?;
        let Target { pid, program, node, device, qp } = &self.target;
        let qualifiers = [
            pid.map(|pid| format!("pid={pid}")),
            program.as_ref().map(|name| format!("program={name}")),
            node.as_ref().map(|name| format!("node={name}")),
            device.as_ref().map(|name| format!("device={name}")),
            qp.map(|qp| match qp {
                QpChoice::Number(qpn) => format!("qp={qpn:#x}"),
                QpChoice::Nth(count) => format!("nth-qp={count}"),
            }),
            self.duration.map(|time| format!("for={time:?}")),
        ];
        qualifiers.iter().flatten().try_for_each(|qualifier| write!(formatter, ",{qualifier}"))
    }
}
