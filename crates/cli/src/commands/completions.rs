//! `softib completions`.

use anyhow::Result;
use clap_complete::Shell;

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

pub fn main(args: Args, softib: clap::Command) -> Result<()> {
    // The generators would also offer the hidden subcommands.
    let public = softib.get_subcommands().filter(|command| !command.is_hide_set());
    let mut softib =
        clap::Command::new("softib").version(env!("CARGO_PKG_VERSION")).subcommands(public);
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut softib, "softib", &mut script);
    output::print(script)
}
