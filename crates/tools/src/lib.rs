//! `softib bench`: latency, bandwidth, shared-receive-queue and connection tests that verify
//! their bytes.
//!
//! They are ordinary clients of `libibverbs.so.1`, so they run on any RDMA device. The client
//! decides everything and tells the server over TCP; only test messages use the device.
//! The tests in `sockets` are TCP programs instead, and need no device.

#![deny(unsafe_code)]

mod args;
mod channel;
mod client;
mod echo;
mod pattern;
mod plan;
mod report;
mod second_end;
mod server;
mod session;
mod sockets;
mod storm;
mod stream;
#[allow(unsafe_code)]
mod verbs;

use anyhow::{Context, Result};

pub use args::BenchArgs;
use channel::Channel;
use second_end::SecondEnd;
use verbs::Device;

/// Runs what the arguments ask for: a server, a client, or both.
///
/// To run both it starts the current executable again, with the same arguments and hidden flags.
/// These must include the word `bench` and lead back here.
pub fn run(args: &BenchArgs) -> Result<()> {
    if let Some(test) = args.socket_test()? {
        return match args.socket_end {
            Some(role) => sockets::play(test, role, args.socket_port),
            None => sockets::compare(test, args.transport.unwrap_or_default(), args.json),
        };
    }
    if args.second_end {
        return second_end::serve(&args.port_choice);
    }
    if let Some(address) = args.listen {
        let device = Device::open(&args.port_choice)?;
        return Channel::accept(address, args.port)?.converse(|to| server::serve(to, &device));
    }

    if let Some(storm) = args.storm()? {
        return with_server(args, |to| storm::drive(to, storm, args.cm_addr, args.json));
    }
    let plans = args.plans()?;
    let device = Device::open(&args.port_choice)?;
    with_server(args, |to| client::drive(to, &device, &plans, args.json))
}

/// Runs a client against the named host, or else against a second end.
fn with_server(args: &BenchArgs, drive: impl FnOnce(&mut Channel) -> Result<()>) -> Result<()> {
    if let Some(host) = &args.host {
        return Channel::connect(host, args.port)?.converse(drive);
    }
    let (second_end, channel) = SecondEnd::start().context("cannot start the second end")?;
    channel.converse(drive)?;
    second_end.wait()
}
