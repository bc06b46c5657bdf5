//! `softib up`.

use anyhow::Result;
use softib_adapter::control::{Call, Connection};

use crate::options::{FabricOption, WiringOptions};
use crate::{environment, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    fabric: FabricOption,

    #[command(flatten)]
    wiring: WiringOptions,
}

pub fn main(args: Args) -> Result<()> {
    let (location, (wiring, faults)) = (args.fabric.resolve()?, args.wiring.resolve()?);
    let mut daemon = Connection::open_or_start(&location, &environment::executable()?)?;
    daemon.take_seat(&Call::Up(wiring), &[])?;
    daemon.call(&Call::Provoke { faults, packets: None, clear: false })?;
    output::print(format!("Fabric {location} is up, with link {}.\n", daemon.status()?.link))
}
