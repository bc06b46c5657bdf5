//! What both ends do in a phase: act on every connection, and await an event on each.

use std::{io, mem};

use anyhow::{Context, Error, Result};
use softib_abi::{RDMA_CM_EVENT_DISCONNECTED, RDMA_CM_EVENT_TIMEWAIT_EXIT};

use super::Storm;
use super::watch::Watch;
use crate::channel::{Channel, wait_readable};
use crate::session::CHECK_PERIOD;
use crate::verbs::cm::{Connections, Event};

/// One end of a connection storm.
pub struct End<'a> {
    pub storm: Storm,
    pub connections: Connections,
    pub watch: Watch<'a>,
}

impl<'a> End<'a> {
    /// Runs one end's part.
    pub fn run(
        channel: &'a mut Channel,
        storm: Storm,
        part: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        storm.check()?;
        let connections = Connections::new(storm)?;
        let mut end = Self { storm, connections, watch: Watch::new(channel) };
        // Before the teardown, or the peer would report its disconnections and not their cause.
        part(&mut end).inspect_err(|error| end.watch.channel.confess(error))
    }

    /// Does `action` on every connection.
    pub fn for_each(
        &mut self,
        mut action: impl FnMut(&mut Connections, u32) -> Result<()>,
    ) -> Result<()> {
        for connection in 0..self.storm.connections {
            let done = action(&mut self.connections, connection);
            self.about(connection, done)?;
            self.watch.progress()?;
        }
        Ok(())
    }

    /// Gives `handle` one event of this kind for each connection. Any other is an error,
    /// except that requests go to `requested`.
    pub fn await_each_or_request(
        &mut self,
        kind: u32,
        mut handle: impl FnMut(&mut Connections, u32, &Event) -> Result<()>,
        mut requested: impl FnMut(&mut Self, Event) -> Result<()>,
    ) -> Result<()> {
        let total = self.storm.connections;
        let name = self.connections.events.name(kind);
        let mut seen = vec![false; total as usize];
        let mut missing = total;
        while missing > 0 {
            let event = self
                .next_event()
                .with_context(|| format!("{missing} of {total} connections await {name}"))?;
            match event.connection {
                None if event.request.is_some() => requested(self, event)?,
                Some(connection)
                    if (event.kind, event.status) == (kind, 0)
                        && !mem::replace(&mut seen[connection as usize], true) =>
                {
                    let done = handle(&mut self.connections, connection, &event);
                    self.about(connection, done)?;
                    missing -= 1;
                }
                // An early connection's last event can come before a late one's disconnection.
                Some(connection)
                    if (kind, event.kind)
                        == (RDMA_CM_EVENT_DISCONNECTED, RDMA_CM_EVENT_TIMEWAIT_EXIT)
                        && seen[connection as usize] => {}
                _ => return Err(self.unexpected(&event)),
            }
            self.watch.progress()?;
        }
        Ok(())
    }

    /// Handles an event of this kind on every connection. Any other is an error, a connection
    /// request too.
    pub fn await_each(
        &mut self,
        kind: u32,
        handle: impl FnMut(&mut Connections, u32, &Event) -> Result<()>,
    ) -> Result<()> {
        self.await_each_or_request(kind, handle, |end, event| Err(end.unexpected(&event)))
    }

    pub fn destroy(&mut self) -> Result<()> {
        self.connections.destroy(|| self.watch.progress())
    }

    /// Adds to a failure which connection it was on, and the peer's fate if that is known.
    pub fn about(&mut self, connection: u32, result: Result<()>) -> Result<()> {
        result.map_err(|error| self.watch.explain(format!("connection {connection}: {error:#}")))
    }

    pub fn unexpected(&mut self, event: &Event) -> Error {
        self.watch.explain(describe(event))
    }

    fn next_event(&mut self) -> Result<Event> {
        loop {
            if let Some(event) = self.connections.events.take()? {
                return Ok(event);
            }
            wait_readable(&self.connections.events, CHECK_PERIOD)?;
            if self.watch.idle() >= CHECK_PERIOD {
                self.watch.check()?;
            }
        }
    }
}

fn describe(event: &Event) -> String {
    let Event { name, status, .. } = *event;
    let who = event.connection.map_or("the listener".to_owned(), |n| format!("connection {n}"));
    // A positive status is the transport's own, such as the reason for a rejection.
    let meaning = match status {
        ..0 => format!(", {}", io::Error::from_raw_os_error(status.saturating_neg())),
        _ => String::new(),
    };
    format!("{who} unexpectedly got {name} with status {status}{meaning}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_named_with_its_status_and_connection() {
        let text = |connection, status| {
            let name = "AN_EVENT";
            let private_data = Vec::new();
            describe(&Event { kind: 0, name, status, connection, private_data, request: None })
        };
        assert_eq!(text(Some(7), 28), "connection 7 unexpectedly got AN_EVENT with status 28");
        let timeout =
            "the listener unexpectedly got AN_EVENT with status -110, Connection timed out";
        assert!(text(None, -110).starts_with(timeout));
    }
}
