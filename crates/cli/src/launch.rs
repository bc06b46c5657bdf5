//! Starts a program on a fabric, in this process's place or under its watch.

use std::env;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use rustix::rand::{GetRandomFlags, getrandom};
use softib_adapter::control::{Call, Connection, Reply, variables};

use crate::findings::Findings;
use crate::options::Choices;
use crate::output::{Refusal, escape};
use crate::{environment, program, signals};

/// Returns `Ok` only after a run that needed a verdict, and passed.
pub fn on_fabric(mut command: Command, choices: &Choices) -> Result<()> {
    command.envs(environment::for_program(choices)?);
    if !choices.quiet
        && let Some(file) = program::find(command.get_program())
        && let Some(obstacle) = program::obstacle(&file)
    {
        crate::output::warn(escape(&format!("{obstacle}. {}", obstacle.advice())));
    }
    // A `softib run` within the program must not give a verdict of its own.
    for name in [variables::REQUIRE_TRAFFIC, variables::CHECK, variables::REPORT] {
        command.env_remove(name);
    }
    // Inside the program, a refusal would look like a machine without devices.
    let mut daemon = match Connection::open_or_start(&choices.location, &environment::executable()?)
    {
        Ok(daemon) => daemon,
        Err(failure) if choices.can_do_without_fabric() => {
            crate::output::warn(format_args!("connections stay on TCP: {failure}"));
            return Err(exec(command));
        }
        Err(failure) => return Err(failure.into()),
    };
    daemon.take_seat(&Call::Check(choices.seat()), &[])?;
    if choices.needs_verdict() { supervise(command, daemon, choices) } else { Err(exec(command)) }
}

/// Replaces this process, or says why it could not.
pub fn exec(mut command: Command) -> anyhow::Error {
    signals::pass_on_sigpipe(&mut command);
    let error = command.exec();
    cannot_run(&command, error)
}

/// The open connection keeps the daemon, and with it the count, until the program has ended.
fn supervise(mut command: Command, mut daemon: Connection, choices: &Choices) -> Result<()> {
    let run =
        choices.require_traffic.then(|| count_traffic(&mut command, &mut daemon)).transpose()?;
    let mut findings =
        choices.needs_journal().then(|| Findings::collect(&mut command, choices)).transpose()?;

    signals::pass_on_sigpipe(&mut command);
    let forwarder = signals::Forwarder::new(&mut command).context("cannot forward signals")?;
    let child = command.spawn().map_err(|error| cannot_run(&command, error))?;
    let status = forwarder.wait(child, findings.as_mut()).context("cannot wait for the program")?;
    let errors = findings.map(|findings| findings.conclude(&mut daemon)).transpose();
    if !status.success() {
        let _ = errors.inspect_err(|error| crate::output::warn(format_args!("{error:#}")));
        signals::end_like(status);
    }
    if errors?.is_some_and(|errors| errors > 0) {
        return Err(Refusal::Findings(name(&command)).into());
    }
    let count = run.map(|run| traffic(&mut daemon, run)).transpose();
    ensure!(
        count.context("cannot tell whether there was traffic")? != Some(0),
        "{} succeeded, but no RDMA request completed (--require-traffic)",
        name(&command)
    );
    Ok(())
}

/// Gives the run's number.
fn count_traffic(command: &mut Command, daemon: &mut Connection) -> Result<u64> {
    let mut random = [0; 8];
    getrandom(&mut random[..], GetRandomFlags::empty())?;
    let run = u64::from_ne_bytes(random);
    // The first call registers the run.
    traffic(daemon, run)?;
    let enclosing = env::var(variables::RUNS).unwrap_or_default();
    command.env(variables::RUNS, format!("{enclosing},{run}").trim_start_matches(','));
    Ok(run)
}

fn traffic(daemon: &mut Connection, run: u64) -> Result<u64> {
    match daemon.call(&Call::Traffic { run })? {
        Reply::Count(count) => Ok(count),
        reply => bail!("the daemon answered {reply:?}"),
    }
}

fn cannot_run(command: &Command, source: io::Error) -> anyhow::Error {
    Refusal::Program { program: name(command), source }.into()
}

fn name(command: &Command) -> String {
    escape(&command.get_program().to_string_lossy())
}
