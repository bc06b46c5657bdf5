//! `softib manual`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueHint;
use clap_mangen::Man;

use crate::output::{self, Refusal};

/// What no option's help says.
const CLOSING_SECTIONS: &str = r#".SH "EXIT STATUS"
.TP
0
Success.
.TP
1
A failure, explained on standard error.
.TP
2
A bad option or variable.
.TP
66
The program succeeded, but the checker found an error.
.TP
126, 127
The program cannot be run; it was not found.
.PP
Otherwise, once the program has started, the status is its own.
.SH FILES
.TP
.I /tmp/softib\-UID.NAME
A running fabric.
.TP
.I ~/.cache/softib
The libraries that programs load. XDG_CACHE_HOME moves them.
.SH EXAMPLES
.nf
softib bench
softib run \-\- ibv_devinfo
softib sdp \-\- iperf3 \-s
.fi
.SH "SEE ALSO"
The full manual, which packages install in
.IR share/doc/softib .
"#;

#[derive(clap::Args)]
pub struct Args {
    /// The subcommand whose page to print [default: softib's own]
    #[arg(value_name = "COMMAND")]
    page: Option<String>,

    /// Write every page into this directory, which is made if need be
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, conflicts_with = "page")]
    dir: Option<PathBuf>,
}

pub fn main(args: Args, softib: clap::Command) -> Result<()> {
    let mut softib = softib.disable_help_subcommand(true);
    softib.build();
    let mut public = softib.get_subcommands().filter(|command| !command.is_hide_set());
    if let Some(dir) = args.dir {
        let written = fs::create_dir_all(&dir).and_then(|()| {
            let mut pages = public.chain([&softib]).map(page);
            pages.try_for_each(|(name, text)| fs::write(dir.join(name), text))
        });
        return written.with_context(|| format!("cannot write the pages to {}", dir.display()));
    }
    let chosen = match args.page {
        None => &softib,
        Some(name) => public
            .find(|command| command.get_name() == name)
            .ok_or_else(|| Refusal::Usage(format!("{name:?} is not a subcommand")))?,
    };
    output::print(page(chosen).1)
}

/// The file's name and contents.
fn page(command: &clap::Command) -> (String, Vec<u8>) {
    let page = Man::new(command.clone())
        // An empty date would be left out, and the later fields would move up.
        .date(r"\&")
        .source(concat!("softib ", env!("CARGO_PKG_VERSION")))
        .manual("softib manual");
    let mut text = Vec::new();
    page.render(&mut text).expect("a vector takes every write");
    let closing = match command.has_subcommands() {
        true => CLOSING_SECTIONS,
        false => ".SH \"SEE ALSO\"\n.BR softib (1)\n",
    };
    text.extend(closing.as_bytes());
    (page.get_filename(), text)
}
