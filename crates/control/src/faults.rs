//! What `--faults` asks for.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::InjectedFault;

/// So that a process's faults fit into one message.
const MOST_INJECTED_FAULTS: usize = 64;
const LONGEST_DELAY: Duration = Duration::from_secs(10);
const UNITS: [(&str, f64); 6] =
    [("ns", 1.0), ("us", 1e3), ("µs", 1e3), ("μs", 1e3), ("ms", 1e6), ("s", 1e9)];

/// A share, in billionths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate(pub u32);

impl Rate {
    pub const ALL: u32 = 1_000_000_000;
    const PERCENT: f64 = Self::ALL as f64 / 100.0;
}

impl fmt::Display for Rate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}%", f64::from(self.0) / Self::PERCENT)
    }
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.strip_suffix('%').or((text == "0").then_some(text));
        let percent = number.and_then(|number| number.trim().parse::<f64>().ok());
        let percent = percent.filter(|percent| (0.0..=100.0).contains(percent));
        let rate = percent.map(|percent| Self((percent * Self::PERCENT).round() as u32));
        rate.ok_or_else(|| format!("{text:?} is not a rate from 0% to 100%, such as 0.5%"))
    }
}

/// The faults that harm packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Faults {
    pub drop: Rate,
    pub dup: Rate,
    pub reorder: Rate,
    pub corrupt: Rate,
    pub delay: Duration,
    pub seed: u64,
}

/// Reads a time with its unit, such as `200us`, of at most `longest`.
pub fn parse_time(text: &str, longest: Duration) -> Result<Duration, String> {
    let lower = text.to_lowercase();
    let scaled = |(unit, factor): (&str, f64)| {
        Some(lower.strip_suffix(unit)?.trim().parse::<f64>().ok()? * factor)
    };
    let nanoseconds = UNITS.into_iter().find_map(scaled).or((text == "0").then_some(0.0));
    let nanoseconds = nanoseconds.filter(|time| (0.0..=longest.as_nanos() as f64).contains(time));
    let delay = nanoseconds.map(|time| Duration::from_nanos(time.round() as u64));
    delay.ok_or_else(|| {
        format!("{text:?} is not a time up to {longest:?} with a unit of ns, us, ms or s")
    })
}

impl Faults {
    /// Whether they only choose the packet link, and change no packet.
    pub fn are_harmless(&self) -> bool {
        *self == Self { seed: self.seed, ..Self::default() }
    }

    /// `None` if `name` is not a packet fault.
    fn set(&mut self, name: &str, value: &str) -> Option<Result<(), String>> {
        Some(match name {
            "drop" => value.parse().map(|rate| self.drop = rate),
            "dup" => value.parse().map(|rate| self.dup = rate),
            "reorder" => value.parse().map(|rate| self.reorder = rate),
            "corrupt" => value.parse().map(|rate| self.corrupt = rate),
            "delay" => parse_time(value, LONGEST_DELAY).map(|delay| self.delay = delay),
            "seed" => value
                .parse()
                .map(|seed| self.seed = seed)
                .map_err(|_| format!("{value:?} is not a whole number of up to 64 bits")),
            _ => return None,
        })
    }
}

/// All that `--faults` says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FaultSpec {
    /// These hold for the whole fabric, and put it on the packet link.
    pub packets: Option<Faults>,
    pub injected_faults: Vec<InjectedFault>,
}

impl FromStr for FaultSpec {
    type Err = String;

    fn from_str(spec: &str) -> Result<Self, String> {
        let mut packets = Faults::default();
        let mut named = Vec::new();
        let mut injected_faults: Vec<InjectedFault> = Vec::new();
        for item in spec.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty()) {
            let (name, value) = item.split_at(item.find(['=', '@', ':']).unwrap_or(item.len()));
            let name = name.trim().to_lowercase().replace('_', "-");
            let plain = value.strip_prefix('=').map(str::trim);
            let needed = || format!("{item:?} is not NAME=VALUE, as in drop=0.5%,delay=200us");
            let outcome = if let Some(outcome) = packets.set(&name, plain.unwrap_or_default()) {
                plain.ok_or_else(needed)?;
                let is_repeat = named.contains(&name);
                named.push(name.clone());
                if is_repeat { Err("it is given twice".to_owned()) } else { outcome }
            } else if InjectedFault::QUALIFIERS.contains(&name.as_str()) {
                let last = injected_faults.last_mut().ok_or_else(|| {
                    format!(
                        "{name}: it must follow the fault that it is for, and not a packet fault"
                    )
                })?;
                last.qualify(&name, plain.ok_or_else(needed)?)
            } else if let Some(outcome) = InjectedFault::parse(&name, value) {
                outcome.map(|injected_fault| injected_faults.push(injected_fault))
            } else {
                let known = InjectedFault::NAMES.join(", ");
                return Err(format!(
                    "{name:?} is not a fault: use {known}, drop, dup, reorder, corrupt, delay or seed"
                ));
            };
            outcome.map_err(|cause| format!("{name}: {cause}"))?;
        }
        if named.is_empty() && injected_faults.is_empty() {
            return Err("it names no fault: try drop=1% or fail=ibv_reg_mr@3:ENOMEM".into());
        }
        if injected_faults.len() > MOST_INJECTED_FAULTS {
            return Err(format!(
                "{} faults are more than the limit of {MOST_INJECTED_FAULTS}",
                injected_faults.len()
            ));
        }
        for injected_fault in injected_faults.iter_mut() {
            injected_fault.seed = packets.seed;
        }
        let harms_packets = injected_faults.is_empty() || named.iter().any(|name| name != "seed");
        Ok(Self { packets: harms_packets.then_some(packets), injected_faults })
    }
}

impl fmt::Display for FaultSpec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut items: Vec<_> = self.injected_faults.iter().map(InjectedFault::to_string).collect();
        items.extend(match (self.packets, self.injected_faults.first()) {
            // A seed alone would not choose the packet link.
            (Some(packets), Some(_))
                if packets == Faults { seed: packets.seed, ..Faults::default() } =>
            {
                Some(format!("drop=0,{packets}"))
            }
            (Some(packets), _) => Some(packets.to_string()),
            (None, first) => {
                first.filter(|first| first.seed != 0).map(|first| format!("seed={}", first.seed))
            }
        });
        formatter.write_str(&items.join(","))
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rates = [
            ("drop", self.drop),
            ("dup", self.dup),
            ("reorder", self.reorder),
            ("corrupt", self.corrupt),
        ];
        for (name, rate) in rates.into_iter().filter(|(_, rate)| rate.0 > 0) {
            write!(formatter, "{name}={rate},")?;
        }
        if !self.delay.is_zero() {
            write!(formatter, "delay={}us,", self.delay.as_nanos() as f64 / 1e3)?;
        }
        write!(formatter, "seed={}", self.seed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spec_reads_the_same_however_it_is_typed() {
        let clean = "drop=1%,dup=0.1%,reorder=1%,corrupt=0.1%,delay=200us,seed=7";
        let spec: FaultSpec = clean.parse().unwrap();
        let faults = spec.packets.unwrap();
        assert_eq!((faults.dup, faults.delay), (Rate(1_000_000), Duration::from_micros(200)));
        assert_eq!(faults.to_string(), clean);
        let typed = " SEED = 7, Drop=1 %, dup=.1%,reorder=1.0%,corrupt=0.1%, delay=0.2 MS,\r\n";
        assert_eq!(typed.parse(), Ok(spec));
    }

    #[test]
    fn every_fault_reads_back_as_it_is_written() {
        for clean in [
            "fail=ibv_reg_mr@3:ENOMEM,program=server,fail=ibv_post_send@2+:EINVAL,qp=0x41",
            "fail=request@0.5%:RETRY_EXC_ERR,nth-qp=2,seed=7",
            "delay-completions=5ms@1+,pid=12",
            "port-down@250ms,node=fd00::1,device=mlx5_0,for=2s,port-up@7",
            "partition=a@b/fd00::1@3,heal",
            "qp-fatal,cq-fatal@2,device-fatal,device-removal",
            "cm-reject@1:8,cm-timeout@2:500ms,drop=0,seed=0",
        ] {
            assert_eq!(clean.parse::<FaultSpec>().unwrap().to_string(), clean);
        }
        let typed =
            " FAIL = IBV_REG_MR_IOVA2 @ 3 : enomem\r\n Port_Down , fail=request:IBV_WC_REM_OP_ERR";
        let spec: FaultSpec = typed.parse().unwrap();
        assert_eq!(
            spec.to_string(),
            "fail=ibv_reg_mr@3:ENOMEM,port-down,fail=request@1:REM_OP_ERR"
        );
        assert_eq!(spec.packets, None);
        let spec: FaultSpec = "qp-fatal,program=./fourteen-bytes and more".parse().unwrap();
        assert_eq!(spec.to_string(), "qp-fatal,program=fourteen-bytes");
    }

    #[test]
    fn a_wrong_spec_is_refused_with_its_cause() {
        for (spec, cause) in [
            ("drop=1", "drop: \"1\" is not a rate"),
            ("drop=101%", "is not a rate"),
            ("dup=-1%", "is not a rate"),
            ("dup=nan%", "is not a rate"),
            ("delay=200", "with a unit"),
            ("delay=11s", "up to 10s"),
            ("loss=1%", "\"loss\" is not a fault"),
            ("drop", "is not NAME=VALUE"),
            ("drop=1%,drop=2%", "given twice"),
            ("seed=x", "not a whole number"),
            (",", "names no fault"),
            ("fail=ibv_reg@1:EIO", "is not a call that can fail"),
            ("fail=ibv_reg_mr@0:EIO", "counts from 1"),
            ("fail=ibv_reg_mr@1:EWHAT", "is not an errno"),
            ("fail=request@1:SUCCESS", "is not an error status"),
            ("fail=ibv_reg_mr,qp=0x41", "only requests"),
            ("fail=ibv_reg_mr,for=1s", "only port-down"),
            ("pid=7,qp-fatal", "must follow"),
            ("partition=a", "two nodes"),
            ("qp-fatal=1", "takes no value"),
            ("cm-reject@1s", "not a time"),
            ("port-down@1@2", "\"@1\" is out of place"),
            ("cm-reject:1:8", "\":1\" is out of place"),
            ("qp-fatal,program=bin/", "is not a program's name"),
        ] {
            let nak = spec.parse::<FaultSpec>().unwrap_err();
            assert!(nak.contains(cause), "{spec}: {nak}");
        }
    }
}
