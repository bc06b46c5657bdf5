//! An injected fault: what it does, when, and to whom.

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

/// What an injected fault does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FaultEffect {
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

/// When a fault strikes. Occasions are counted in each process by itself.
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

/// The QP that a fault is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QpChoice {
    Number(u32),
    /// In the order in which its process created them, from 1.
    Nth(u64),
}

/// Whom a fault strikes. What is not named does not matter.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub pid: Option<i32>,
    pub program: Option<String>,
    pub node: Option<String>,
    pub device: Option<String>,
    pub qp: Option<QpChoice>,
}

/// One fault of `--faults` or `softib fault`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InjectedFault {
    pub effect: FaultEffect,
    pub trigger: Trigger,
    pub target: Target,
    /// How long an outage lasts.
    pub duration: Option<Duration>,
    pub seed: u64,
}

impl FaultEffect {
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

    /// Whether `occasion` is one of those that this effect's trigger counts.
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

impl InjectedFault {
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
            let effect = Self::parse_effect(name, value, how)?;
            let trigger = match (when.map(parse_trigger).transpose()?, &effect) {
                (Some(Trigger::After(_)), _) if effect.needs_occasion() => {
                    return Err("it waits for a count or a rate, not a time".into());
                }
                (Some(trigger), _) => trigger,
                (None, FaultEffect::Delay(_)) => Trigger::From(1),
                (None, _) if effect.needs_occasion() => Trigger::Nth(1),
                (None, _) => Trigger::AtOnce,
            };
            Ok(Self { effect, trigger, target: Target::default(), duration: None, seed: 0 })
        })
    }

    fn parse_effect(
        name: &str,
        value: Option<&str>,
        how: Option<&str>,
    ) -> Result<FaultEffect, String> {
        Ok(match (name, value, how) {
            ("fail", Some(what), _) if what.eq_ignore_ascii_case("request") => {
                FaultEffect::FailRequest(how.map_or(Ok(Status::General), parse_status)?)
            }
            ("fail", Some(what), _) => {
                FaultEffect::FailCall(what.parse()?, how.map_or(Ok(libc::ENOMEM), parse_errno)?)
            }
            ("fail", ..) => return Err("say what, as in fail=ibv_reg_mr@3:ENOMEM".into()),
            ("delay-completions", _, None) => {
                FaultEffect::Delay(parse_time(value.unwrap_or_default(), LONGEST_TIME)?)
            }
            ("partition", ..) => match value.and_then(|nodes| nodes.split_once('/')) {
                Some((one, other)) if one.trim() != other.trim() => {
                    FaultEffect::Partition(check_name(one.trim())?, check_name(other.trim())?)
                }
                _ => return Err("name two nodes, as in partition=node0/node1".into()),
            },
            ("cm-reject", None, None) => FaultEffect::CmReject(reason::CONSUMER),
            ("cm-reject", None, Some(reason)) => FaultEffect::CmReject(
                reason
                    .parse()
                    .map_err(|_| format!("{reason:?} is not a reason's number, such as 28"))?,
            ),
            ("cm-timeout", None, _) => FaultEffect::CmTimeout(
                how.map_or(Ok(CM_TIMEOUT), |time| parse_time(time, LONGEST_TIME))?,
            ),
            ("port-down", None, None) => FaultEffect::PortDown,
            ("port-up", None, None) => FaultEffect::PortUp,
            ("heal", None, None) => FaultEffect::Heal,
            ("qp-fatal", None, None) => FaultEffect::QpFatal,
            ("cq-fatal", None, None) => FaultEffect::CqFatal,
            ("device-fatal", None, None) => FaultEffect::DeviceFatal,
            ("device-removal", None, None) => FaultEffect::DeviceRemoval,
            _ => {
                return Err(
                    "it takes no value there; aim it with pid=, node=, device= or qp= after it"
                        .into(),
                );
            }
        })
    }

    /// Applies a qualifier, such as `pid=7`. `name` is one of [`Self::QUALIFIERS`].
    pub fn qualify(&mut self, name: &str, value: &str) -> Result<(), String> {
        let has_qp = match self.effect {
            FaultEffect::FailCall(verb, _) => {
                verb == verb!(ibv_post_send) || verb == verb!(ibv_post_recv)
            }
            FaultEffect::CmReject(_) | FaultEffect::CmTimeout(_) => false,
            _ => true,
        };
        let target = &mut self.target;
        let number = || format!("{value:?} is not a number");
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
                self.effect,
                FaultEffect::PortDown | FaultEffect::Partition(..) | FaultEffect::DeviceRemoval
            ) =>
            {
                self.duration = Some(parse_time(value, LONGEST_TIME)?);
            }
            _ => return Err("only port-down, partition and device-removal last for a time".into()),
        }
        Ok(())
    }
}

impl fmt::Display for InjectedFault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let when = match self.trigger {
            Trigger::AtOnce => String::new(),
            Trigger::After(time) => format!("@{time:?}"),
            Trigger::Nth(count) => format!("@{count}"),
            Trigger::From(count) => format!("@{count}+"),
            Trigger::Chance(rate) => format!("@{rate}"),
        };
        match &self.effect {
            FaultEffect::FailCall(verb, errno) => {
                write!(formatter, "fail={verb}{when}:{}", errno_name(*errno))
            }
            FaultEffect::FailRequest(status) => {
                write!(formatter, "fail=request{when}:{}", status.name())
            }
            FaultEffect::Delay(time) => write!(formatter, "delay-completions={time:?}{when}"),
            FaultEffect::PortDown => write!(formatter, "port-down{when}"),
            FaultEffect::PortUp => write!(formatter, "port-up{when}"),
            FaultEffect::Partition(one, other) => {
                write!(formatter, "partition={one}/{other}{when}")
            }
            FaultEffect::Heal => write!(formatter, "heal{when}"),
            FaultEffect::QpFatal => write!(formatter, "qp-fatal{when}"),
            FaultEffect::CqFatal => write!(formatter, "cq-fatal{when}"),
            FaultEffect::DeviceFatal => write!(formatter, "device-fatal{when}"),
            FaultEffect::DeviceRemoval => write!(formatter, "device-removal{when}"),
            FaultEffect::CmReject(reason) => write!(formatter, "cm-reject{when}:{reason}"),
            FaultEffect::CmTimeout(time) => write!(formatter, "cm-timeout{when}:{time:?}"),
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
