//! What `--faults` asks for.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

const LONGEST_DELAY: Duration = Duration::from_secs(10);
const UNITS: [(&str, f64); 6] =
    [("ns", 1.0), ("us", 1e3), ("µs", 1e3), ("μs", 1e3), ("ms", 1e6), ("s", 1e9)];

/// A share of the packets, in billionths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate(pub u32);

impl Rate {
    pub const ALL: u32 = 1_000_000_000;
    const PERCENT: f64 = Self::ALL as f64 / 100.0;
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Faults {
    pub drop: Rate,
    pub dup: Rate,
    pub reorder: Rate,
    pub corrupt: Rate,
    pub delay: Duration,
    pub seed: u64,
}

fn parse_delay(text: &str) -> Result<Duration, String> {
    let lower = text.to_lowercase();
    let scaled = |(unit, factor): (&str, f64)| {
        Some(lower.strip_suffix(unit)?.trim().parse::<f64>().ok()? * factor)
    };
    let nanoseconds = UNITS.into_iter().find_map(scaled).or((text == "0").then_some(0.0));
    let nanoseconds =
        nanoseconds.filter(|time| (0.0..=LONGEST_DELAY.as_nanos() as f64).contains(time));
    let delay = nanoseconds.map(|time| Duration::from_nanos(time.round() as u64));
    delay.ok_or_else(|| format!("{text:?} is not a time up to 10s with a unit of ns, us, ms or s"))
}

impl FromStr for Faults {
    type Err = String;

    fn from_str(spec: &str) -> Result<Self, String> {
        let (mut faults, mut named) = (Self::default(), Vec::new());
        for item in spec.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let (name, value) = item.split_once('=').ok_or_else(|| {
                format!("{item:?} is not NAME=VALUE, as in drop=0.5%,delay=200us")
            })?;
            let (name, value) = (name.trim().to_lowercase(), value.trim());
            match name.as_str() {
                _ if named.contains(&name) => Err("it is given twice".to_owned()),
                "drop" => value.parse().map(|rate| faults.drop = rate),
                "dup" => value.parse().map(|rate| faults.dup = rate),
                "reorder" => value.parse().map(|rate| faults.reorder = rate),
                "corrupt" => value.parse().map(|rate| faults.corrupt = rate),
                "delay" => parse_delay(value).map(|delay| faults.delay = delay),
                "seed" => value
                    .parse()
                    .map(|seed| faults.seed = seed)
                    .map_err(|_| format!("{value:?} is not a whole number of up to 64 bits")),
                _ => {
                    return Err(format!(
                        "{name:?} is not a fault: use drop, dup, reorder, corrupt, delay or seed"
                    ));
                }
            }
            .map_err(|cause| format!("{name}: {cause}"))?;
            named.push(name);
        }
        if named.is_empty() { Err("it names no fault: try drop=1%".into()) } else { Ok(faults) }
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
        for (name, Rate(rate)) in rates.into_iter().filter(|(_, rate)| rate.0 > 0) {
            write!(formatter, "{name}={}%,", f64::from(rate) / Rate::PERCENT)?;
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
        let faults: Faults = clean.parse().unwrap();
        assert_eq!((faults.dup, faults.delay), (Rate(1_000_000), Duration::from_micros(200)));
        assert_eq!(faults.to_string(), clean);
        let typed = " SEED = 7, Drop=1 %, dup=.1%,reorder=1.0%,corrupt=0.1%, delay=0.2 MS,\r\n";
        assert_eq!(typed.parse(), Ok(faults));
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
        ] {
            let refusal = spec.parse::<Faults>().unwrap_err();
            assert!(refusal.contains(cause), "{spec}: {refusal}");
        }
    }
}
