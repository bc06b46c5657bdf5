//! `softib bench`: puts the built-in tests on a fabric. They themselves are in `softib_tools`.

use std::env;
use std::process::Command;

use anyhow::Result;
use softib_tools::BenchArgs;

use crate::options::{Options, SdpOptions, default_fabric, private_fabric};
use crate::{environment, launch};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    bench: BenchArgs,

    /// Use the system's libibverbs and devices
    #[arg(long, conflicts_with_all = ["fabric", "node", "addr", "device", "link", "capture", "faults", "limits", "share_memory", "quiet", "require_traffic", "check", "report", "suppress"])]
    native: bool,

    /// The environment is final. The second end inherits both it and this flag, and so neither
    /// draws a private fabric of its own nor gives a verdict.
    #[arg(long, hide = true)]
    launched: bool,

    #[command(flatten)]
    options: Options,
}

pub fn main(args: Args) -> Result<()> {
    if args.launched {
        return softib_tools::run(&args.bench);
    }
    // The loader reads its variables only when a program starts.
    let mut again = Command::new(environment::executable()?);
    again.args(["bench", "--launched"]).args(env::args_os().skip(2));
    if args.native {
        again.envs(environment::without_libraries());
        return Err(launch::exec(again));
    }
    let unnamed = if args.bench.starts_both_ends() { private_fabric } else { default_fabric };
    let mut choices = args.options.resolve(unnamed)?;
    choices.sdp = args.bench.uses_sockets().then(SdpOptions::default);
    launch::on_fabric(again, &choices)
}
