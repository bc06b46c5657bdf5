//! The end that chooses the tests, times them and reports.

use anyhow::{Context, Result};

use crate::channel::{Channel, Message, out_of_turn};
use crate::plan::{Plan, Step, Test};
use crate::report::{Meter, Report};
use crate::session::Session;
use crate::verbs::{Device, Endpoint};
use crate::{echo, stream};

/// Runs the tests as their client, and prints the results.
pub fn drive(channel: &mut Channel, device: &Device, plans: &[Plan], json: bool) -> Result<()> {
    let mut report = Report::start(device, json)?;
    for plan in plans {
        let test = plan.test;
        let mut session =
            open(channel, device, plan).with_context(|| format!("setting up {test}"))?;
        let mut first = 0;
        for &size in &plan.sizes {
            let [warm_up, timed] = plan.steps(size, first);
            let mut run = |step: Step| {
                run_step(&mut session, test, step).with_context(|| format!("{test}, {size} bytes"))
            };
            let warmed = run(warm_up)?;
            let mut meter = run(timed)?;
            meter.verified_bytes += warmed.verified_bytes;
            report.add(test, timed, &meter)?;
            first = timed.first + timed.count;
        }
    }
    channel.send(&Message::Goodbye)?;
    report.finish()
}

fn open<'a>(channel: &'a mut Channel, device: &'a Device, plan: &Plan) -> Result<Session<'a>> {
    let mut endpoint = Endpoint::new(device, plan.shape)?;
    let test = plan.test;
    let largest = plan.shape.largest;
    channel.send(&Message::Open { test, largest, address: endpoint.address() })?;
    let Message::Opened(peer) = channel.receive()? else { return Err(out_of_turn()) };
    endpoint.connect(&peer)?;
    Ok(Session::new(endpoint, channel))
}

fn run_step(session: &mut Session, test: Test, step: Step) -> Result<Meter> {
    step.check_fits(session.endpoint.shape())?;
    session.channel.send(&Message::Begin(step))?;
    session.channel.expect(&Message::Ready)?;
    let mut meter = Meter::new(test, step);
    match test {
        Test::Bw { operation, .. } => stream::drive(session, operation, step, &mut meter)?,
        Test::Lat | Test::Srq { .. } => echo::drive(session, step, &mut meter)?,
    }
    session.channel.send(&Message::Done)?;
    session.channel.expect(&Message::Done)?;
    Ok(meter)
}
