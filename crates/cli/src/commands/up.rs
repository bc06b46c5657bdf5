//! `softib up`.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use softib_control::{Call, SubnetManager, SubnetPlan, in_file};
use softib_subnet::{LONGEST_DUMP, Network, Shape};

use super::status::describe_subnet;
use crate::options::{FabricOption, LinkOptions};
use crate::output::{Refusal, escape};
use crate::{environment, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    fabric: FabricOption,

    #[command(flatten)]
    link_settings: LinkOptions,

    /// The subnet: a file of ibnetdiscover's output, star:ADAPTERS or fat-tree:ADAPTERS[:PORTS]
    /// [default: one switch, with adapters as programs ask for them]
    #[arg(long, value_name = "FILE|SHAPE")]
    topology: Option<PathBuf>,

    /// With external, ports wait in INIT for a subnet manager such as opensm [default: builtin]
    #[arg(long, value_name = "builtin|external")]
    sm: Option<SubnetManager>,
}

/// Refuses a wrong one before a daemon starts. Gives a copy of a dump, which may come from a pipe.
fn check_topology(topology: &Path) -> Result<Option<File>> {
    let name = escape(&topology.to_string_lossy());
    if Shape::is_named(&name) {
        return Ok(name
            .parse::<Shape>()
            .map(|_| None)
            .map_err(|cause| Refusal::Usage(format!("--topology: {cause}")))?);
    }
    let mut dump = Vec::new();
    File::open(topology)
        .and_then(|file| file.take(LONGEST_DUMP + 1).read_to_end(&mut dump))
        .with_context(|| {
            format!("--topology is not star:N or fat-tree:N, and cannot read {name}")
        })?;
    ensure!(
        dump.len() as u64 <= LONGEST_DUMP,
        "{name} is longer than the limit of {} MiB",
        LONGEST_DUMP >> 20
    );
    let (_, warnings) = Network::from_dump_with_warnings(&dump).context(name.clone())?;
    for warning in warnings {
        output::warn(format_args!("{name}: {warning}"));
    }
    Ok(Some(in_file(&dump)?))
}

pub fn main(args: Args) -> Result<()> {
    let location = args.fabric.resolve()?;
    let (link_settings, faults) = args.link_settings.resolve()?;
    let dump = args.topology.as_deref().map(check_topology).transpose()?.flatten();
    let plan = SubnetPlan {
        topology: args.topology.map(|name| name.to_string_lossy().into()),
        manager: args.sm,
    };
    let is_planned = plan.topology.is_some() || plan.manager.is_some();
    let mut daemon = crate::daemon::open_or_start(&location, &environment::executable()?)?;
    daemon.join_node(&Call::Up(link_settings, plan), dump.as_ref().map(File::as_fd).as_slice())?;
    daemon.call(&Call::Provoke { faults, packets: None, clear: false })?;
    let status = daemon.status()?;
    let subnet = match &status.subnet {
        Some(subnet) if is_planned => describe_subnet(subnet),
        _ => String::new(),
    };
    output::print(format!("Fabric {location} is up, with link {}.\n{subnet}", status.link))
}
