//! `softib env`.

use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, ensure};
use softib_control::Call;

use crate::environment::{self, Variable};
use crate::options::{Options, SdpOptions, default_fabric};
use crate::output::{self, Refusal};

#[derive(clap::Args)]
#[command(mut_args(|option| {
    let needs_verdict = ["require_traffic", "check", "report", "suppress"].contains(&option.get_id().as_str());
    option.hide(needs_verdict)
}))]
pub struct Args {
    /// Print unquoted NAME=VALUE lines, as CI systems read them
    #[arg(long)]
    plain: bool,

    /// The settings of `sdp`
    #[arg(long)]
    sdp: bool,

    #[command(flatten)]
    sdp_options: SdpOptions,

    #[command(flatten)]
    options: Options,
}

pub fn main(args: Args) -> Result<()> {
    let mut choices = args.options.resolve(default_fabric)?;
    if !args.sdp && (args.sdp_options.mode.is_some() || args.sdp_options.eager) {
        return Err(Refusal::Usage("--mode and --eager need --sdp".into()).into());
    }
    choices.sdp = args.sdp.then(|| args.sdp_options.resolve()).transpose()?;
    if choices.requires_traffic() {
        let cause = "--require-traffic (SOFTIB_REQUIRE_TRAFFIC) needs a parent process to give \
                     the verdict: use `softib run`";
        return Err(Refusal::Usage(cause.into()).into());
    }
    if choices.checking.is_on {
        let cause = "--check (SOFTIB_CHECK) needs a parent process to collect the findings: use `softib run --check`, on a shell or a script too";
        return Err(Refusal::Usage(cause.into()).into());
    }
    // The first program starts the daemon, but one that runs already can refuse us now.
    if let Some(mut daemon) = crate::daemon::open(&choices.location)? {
        daemon.call(&Call::Check(choices.node_settings()))?;
    }
    let line = if args.plain { plain_line } else { export_line };
    let lines = environment::for_program(&choices)?.iter().map(line).collect::<Result<Vec<_>>>()?;
    output::print(lines.concat())
}

fn export_line((name, value): &Variable) -> Result<Vec<u8>> {
    let pieces: Vec<_> = value.as_bytes().split(|byte| *byte == b'\'').collect();
    Ok([b"export ", name.as_bytes(), b"='", &pieces.join(&br"'\''"[..]), b"'\n"].concat())
}

fn plain_line((name, value): &Variable) -> Result<Vec<u8>> {
    let text = value.to_str().filter(|text| !text.contains(char::is_control));
    ensure!(
        text.is_some(),
        "{name} cannot be written as a plain line: {value:?} has a control character or is not UTF-8"
    );
    Ok([name.as_bytes(), b"=", value.as_bytes(), b"\n"].concat())
}
