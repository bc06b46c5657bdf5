//! `softib up`.

use anyhow::Result;
use softib_adapter::control::{Call, Connection};

use crate::options::{FabricOption, LinkOption};
use crate::{environment, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    fabric: FabricOption,

    #[command(flatten)]
    link: LinkOption,
}

pub fn main(args: Args) -> Result<()> {
    let (location, link) = (args.fabric.resolve()?, args.link.resolve()?);
    let mut daemon = Connection::open_or_start(&location, &environment::executable()?)?;
    daemon.call(&Call::Up { link })?;
    output::print(format!("Fabric {location} is up, with link {}.\n", daemon.status()?.link))
}
