//! `softib sdp`.

use std::ffi::OsString;
use std::process::Command;

use anyhow::Result;

use crate::launch;
use crate::options::{Options, SdpOptions, default_fabric};

#[derive(clap::Args)]
#[command(override_usage = "softib sdp [OPTIONS] -- PROGRAM [ARG]...")]
pub struct Args {
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    #[arg(value_hint = clap::ValueHint::CommandWithArguments)]
    words: Vec<OsString>,

    #[command(flatten)]
    sdp: SdpOptions,

    #[command(flatten)]
    options: Options,
}

pub fn main(args: Args) -> Result<()> {
    let mut command = Command::new(&args.words[0]);
    command.args(&args.words[1..]);
    let mut choices = args.options.resolve(default_fabric)?;
    choices.sdp = Some(args.sdp.resolve()?);
    launch::on_fabric(command, &choices)
}
