//! The `SOFTIB_*` variables that say where on which fabric a program is.

use std::env;
use std::path::PathBuf;

use softib_transport::Link;

use super::{Failure, Location};

pub mod variables {
    pub const FABRIC: &str = "SOFTIB_FABRIC";
    pub const NODE: &str = "SOFTIB_NODE";
    pub const DEVICE: &str = "SOFTIB_DEVICE";
    pub const LINK: &str = "SOFTIB_LINK";
    pub const QUIET: &str = "SOFTIB_QUIET";
    pub const REQUIRE_TRAFFIC: &str = "SOFTIB_REQUIRE_TRAFFIC";
    /// The `softib` binary, from which the library starts the daemon.
    pub const EXECUTABLE: &str = "SOFTIB_EXECUTABLE";
    /// The `--require-traffic` runs that this process is part of, with commas between.
    pub const RUNS: &str = "SOFTIB_RUNS";
}

const DEVICES_PER_NODE: usize = 32;
/// What fits in `ibv_device.name`.
const LONGEST_NAME: usize = 63;

#[derive(Clone, Debug)]
pub struct Settings {
    pub location: Location,
    pub node: String,
    pub devices: Vec<String>,
    pub link: Option<Link>,
    pub quiet: bool,
    pub executable: PathBuf,
    pub runs: Vec<u64>,
}

impl Settings {
    pub const DEFAULT_NODE: &str = "node0";
    pub const DEFAULT_DEVICE: &str = "softib0";

    /// A variable that is empty counts as unset.
    pub fn from_environment() -> Result<Self, Failure> {
        fn parse<T>(
            name: &str,
            default: &str,
            parser: impl Fn(&str) -> Result<T, String>,
        ) -> Result<T, Failure> {
            let value = env::var_os(name)
                .filter(|value| !value.is_empty())
                .unwrap_or_else(|| default.into());
            let parsed =
                value.to_str().ok_or_else(|| "it is not UTF-8".to_owned()).and_then(parser);
            parsed.map_err(|cause| Failure::invalid(format!("{name}: {cause}")))
        }
        let runs = |text: &str| Ok(text.split(',').filter_map(|run| run.parse().ok()).collect());
        Ok(Self {
            location: parse(variables::FABRIC, Location::DEFAULT, Location::parse)?,
            node: parse(variables::NODE, Self::DEFAULT_NODE, check_name)?,
            devices: parse(variables::DEVICE, Self::DEFAULT_DEVICE, parse_devices)?,
            link: parse(variables::LINK, "", |text| {
                (!text.is_empty()).then(|| text.parse()).transpose()
            })?,
            quiet: parse(variables::QUIET, "0", parse_switch)?,
            executable: env::var_os(variables::EXECUTABLE)
                .map_or_else(|| "softib".into(), PathBuf::from),
            runs: parse(variables::RUNS, "", runs)?,
        })
    }
}

/// For fabrics, nodes and devices, whose names become file names.
pub fn check_name(name: &str) -> Result<String, String> {
    let allowed =
        |character: char| character.is_ascii_alphanumeric() || "_-.:@+".contains(character);
    if !(1..=LONGEST_NAME).contains(&name.len())
        || !name.chars().all(allowed)
        || name.starts_with('.')
    {
        return Err(format!(
            "{name:?} is not a name: use 1 to {LONGEST_NAME} letters, digits or _-.:@+, and no dot in front"
        ));
    }
    Ok(name.to_owned())
}

pub fn parse_devices(list: &str) -> Result<Vec<String>, String> {
    let names: Vec<String> =
        list.split(',').map(|name| check_name(name.trim())).collect::<Result<_, _>>()?;
    if names.len() > DEVICES_PER_NODE {
        return Err(format!(
            "{} devices are more than the limit of {DEVICES_PER_NODE}",
            names.len()
        ));
    }
    match names.iter().enumerate().find(|(index, name)| names[..*index].contains(name)) {
        Some((_, name)) => Err(format!("device {name} is named twice")),
        None => Ok(names),
    }
}

pub fn parse_switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "" | "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(format!("{text:?} is neither on nor off: use 1 or 0")),
    }
}
