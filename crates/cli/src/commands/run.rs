//! `softib run`.

use std::ffi::OsString;
use std::process::Command;

use anyhow::Result;

use crate::launch;
use crate::options::{Options, default_fabric};

#[derive(clap::Args)]
#[command(override_usage = "softib run [OPTIONS] -- PROGRAM [ARG]...")]
pub struct Args {
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    #[arg(value_hint = clap::ValueHint::CommandWithArguments)]
    words: Vec<OsString>,

    #[command(flatten)]
    options: Options,
}

pub fn main(args: Args) -> Result<()> {
    let mut command = Command::new(&args.words[0]);
    command.args(&args.words[1..]);
    launch::on_fabric(command, &args.options.resolve(default_fabric)?)
}
