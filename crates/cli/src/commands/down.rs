//! `softib down`.

use anyhow::{Result, bail};
use softib_control::{Call, Reply};

use crate::options::FabricOption;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    fabric: FabricOption,
}

pub fn main(args: Args) -> Result<()> {
    let location = args.fabric.resolve()?;
    let Some(mut daemon) = crate::daemon::open_patiently(&location)? else {
        return output::print(format!("Fabric {location} is not running.\n"));
    };
    let attached = match daemon.call(&Call::Down) {
        Ok(Reply::Count(attached)) => attached,
        Ok(reply) => bail!("the daemon answered {reply:?}"),
        // Another `down` came first.
        Err(failure) if failure.is_fatal() => 0,
        Err(failure) => return Err(failure.into()),
    };
    daemon.wait_for_close();
    match attached {
        0 => {}
        1 => output::warn("1 program was still attached, and has lost its device"),
        _ => output::warn(format!(
            "{attached} programs were still attached, and have lost their devices"
        )),
    }
    output::print(format!("Fabric {location} is down.\n"))
}
