//! The end that does as the client says.

use anyhow::Result;

use crate::channel::{Channel, Message, out_of_turn};
use crate::plan::Test;
use crate::session::Session;
use crate::verbs::{Device, Endpoint};
use crate::{echo, storm, stream};

/// Serves one client's tests.
pub fn serve(channel: &mut Channel, device: &Device) -> Result<()> {
    let mut request = channel.receive()?;
    if let Message::OpenStorm { storm, address } = request {
        return storm::serve(channel, storm, address);
    }
    while let Message::Open { test, largest, address } = request {
        let mut endpoint = Endpoint::new(device, test.shape(largest)?)?;
        endpoint.connect(&address)?;
        channel.send(&Message::Opened(endpoint.address()))?;
        request = serve_steps(&mut Session::new(endpoint, channel), test)?;
    }
    if request == Message::Goodbye { Ok(()) } else { Err(out_of_turn()) }
}

/// Returns the first message that is not a step.
fn serve_steps(session: &mut Session, test: Test) -> Result<Message> {
    loop {
        let step = match session.channel.receive()? {
            Message::Begin(step) => step,
            other => return Ok(other),
        };
        step.check_fits(session.endpoint.shape())?;
        match test {
            Test::Bw { operation, .. } => stream::serve(session, operation, step)?,
            Test::Lat | Test::Srq { .. } => echo::serve(session, step)?,
        }
        session.channel.send(&Message::Done)?;
    }
}
