//! `softib install-libs`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::{environment, libraries, output};

#[derive(clap::Args)]
pub struct Args {
    /// Where to write them. It is made if need be
    #[arg(value_name = "DIR")]
    dir: PathBuf,
}

pub fn main(args: Args) -> Result<()> {
    let dir = std::path::absolute(&args.dir)?;
    let written = libraries::export(&dir, &environment::executable()?);
    let paths =
        written.with_context(|| format!("cannot write the libraries to {}", dir.display()))?;
    output::print(
        paths.iter().map(|path| output::escape(&path.to_string_lossy()) + "\n").collect::<String>(),
    )
}
