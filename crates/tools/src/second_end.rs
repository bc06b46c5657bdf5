//! The server that a run with no host starts for itself.
//!
//! It gets its end of the connection as standard input. It needs no port of its own, and leaves
//! when the connection ends, however the first end died.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Command};
use std::{env, io};

use anyhow::{Context, Result, ensure};

use crate::channel::{self, Channel};
use crate::server;
use crate::verbs::{Device, PortChoice};

/// The child process that serves a local run.
pub struct SecondEnd(Child);

impl SecondEnd {
    /// Starts the server, and connects to it.
    pub fn start() -> Result<(Self, Channel)> {
        // The same arguments choose the same fabric and device.
        let arguments = arguments_with(&["--second-end".to_owned()])?;

        let [near, far] = channel::loopback()?;
        let child =
            Command::new(env::current_exe()?).args(arguments).stdin(OwnedFd::from(far)).spawn()?;
        Ok((Self(child), Channel::greet(near)?))
    }

    /// Waits for the server, which must succeed.
    pub fn wait(mut self) -> Result<()> {
        let status = self.0.wait()?;
        ensure!(status.success(), "the second end finished with {status}");
        Ok(())
    }
}

impl Drop for SecondEnd {
    fn drop(&mut self) {
        // Neither does anything to a child that has been waited for.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// This process's arguments, with `flags` after the word `bench`.
pub fn arguments_with(flags: &[String]) -> Result<Vec<OsString>> {
    let mut arguments: Vec<_> = env::args_os().skip(1).collect();
    let bench = arguments.iter().position(|word| word == "bench").context("no `bench` word")?;
    arguments.splice(bench + 1..bench + 1, flags.iter().map(OsString::from));
    Ok(arguments)
}

/// The second end's own part.
pub fn serve(choice: &PortChoice) -> Result<()> {
    let channel = Channel::greet(io::stdin().as_fd().try_clone_to_owned()?.into())?;
    // The first end reports either end's failure, on the terminal that both share.
    let _ = channel.converse(|to| server::serve(to, &Device::open(choice)?));
    Ok(())
}
