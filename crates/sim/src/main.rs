//! The simulator's command. `scripts/test simulation` builds and runs it.

use std::process::ExitCode;

#[cfg(simulation)]
fn main() -> ExitCode {
    softib_sim::main()
}

#[cfg(not(simulation))]
fn main() -> ExitCode {
    eprintln!("the simulator needs `--cfg simulation`: run `scripts/test simulation`");
    ExitCode::FAILURE
}
