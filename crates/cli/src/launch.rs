//! Starts a program on a fabric, in this process's place or under its watch.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use softib_control::{Call, Connection, variables};

use crate::findings::Findings;
use crate::options::Choices;
use crate::output::{Refusal, escape};
use crate::traffic::{Count, Requirement};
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
    let mut daemon =
        match crate::daemon::open_or_start(&choices.location, &environment::executable()?) {
            Ok(daemon) => daemon,
            Err(failure) if choices.can_do_without_fabric() => {
                crate::output::warn(format_args!("connections stay on TCP: {failure}"));
                return Err(exec(command));
            }
            Err(failure) => return Err(failure.into()),
        };
    daemon.join_node(&Call::Check(choices.node_settings()), &[])?;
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
    let count = choices
        .requires_traffic()
        .then(|| Count::begin(&mut command, &mut daemon, choices.traffic))
        .transpose()?;
    let mut findings = choices
        .needs_journal()
        .then(|| Findings::collect(&mut command, &mut daemon, choices))
        .transpose()?;

    signals::pass_on_sigpipe(&mut command);
    let forwarder = signals::Forwarder::new(&mut command).context("cannot forward signals")?;
    let child = command.spawn().map_err(|error| {
        if choices.traffic == Requirement::Request && error.kind() == io::ErrorKind::NotFound {
            hint_at_size(&name(&command));
        }
        cannot_run(&command, error)
    })?;
    let status = forwarder.wait(child, findings.as_mut()).context("cannot wait for the program")?;
    let errors = findings.map(|findings| findings.conclude(&mut daemon)).transpose();
    if !status.success() {
        let _ = errors.inspect_err(|error| crate::output::warn(format_args!("{error:#}")));
        signals::end_like(status);
    }
    if errors?.is_some_and(|errors| errors > 0) {
        return Err(Refusal::Findings(name(&command)).into());
    }
    count.map_or(Ok(()), |count| count.judge(&mut daemon, &name(&command), choices.quiet))
}

/// After `--require-traffic` and a space, a size is taken for the program.
fn hint_at_size(program: &str) {
    if Requirement::parse(program).is_ok() {
        crate::output::warn(format_args!(
            "--require-traffic takes its value after `=`, as in --require-traffic={program}"
        ));
    }
}

fn cannot_run(command: &Command, source: io::Error) -> anyhow::Error {
    Refusal::Program { program: name(command), source }.into()
}

fn name(command: &Command) -> String {
    escape(&command.get_program().to_string_lossy())
}
