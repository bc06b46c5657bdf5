//! A listening rsocket. As in TCP, connections are complete before the program accepts them.

use std::collections::VecDeque;
use std::ffi::c_short;
use std::os::fd::RawFd;

use rustix::io::Errno;

use super::Result;
use super::endpoint::{Endpoint, Event};
use super::options::Sizes;
use super::stream::{Phase, Stream};

/// A listening id, and the connections that wait for `raccept`.
pub struct Listener {
    pub endpoint: Endpoint,
    pub backlog: usize,
    /// In the order of their requests.
    streams: VecDeque<Box<Stream>>,
    error: Option<Errno>,
}

impl Listener {
    pub fn new(endpoint: Endpoint, backlog: usize) -> Self {
        Self { endpoint, backlog, streams: VecDeque::new(), error: None }
    }

    /// Further requests wait in the channel.
    fn has_room(&self) -> bool {
        self.error.is_none() && self.streams.len() <= self.backlog
    }

    /// Takes in what has happened, and says whether anything has.
    pub fn progress(&mut self, sizes: impl Fn() -> Sizes) -> bool {
        let mut changed = false;
        while self.has_room() {
            match self.endpoint.next_event() {
                Ok(None) => break,
                Ok(Some(Event::Request(Ok(endpoint), peer @ Some(_)))) => {
                    self.streams.extend(Stream::start(endpoint, sizes(), peer));
                }
                Ok(Some(_)) => {}
                Err(error) => self.error = Some(error),
            }
            changed = true;
        }
        self.streams.retain_mut(|stream| {
            changed |= stream.phase == Phase::Connecting && stream.progress(false);
            stream.has_opened() || stream.phase == Phase::Connecting
        });
        changed
    }

    /// Takes the oldest connection whose handshake is complete.
    pub fn accept(&mut self) -> Result<Box<Stream>> {
        let first = self.streams.iter().position(|stream| stream.has_opened());
        first.and_then(|index| self.streams.remove(index)).ok_or(self.error.unwrap_or(Errno::AGAIN))
    }

    /// The `poll` events that hold now.
    pub fn readiness(&self) -> c_short {
        match self.error {
            Some(_) => libc::POLLIN | libc::POLLERR,
            None if self.streams.iter().any(|stream| stream.has_opened()) => libc::POLLIN,
            None => 0,
        }
    }

    /// Adds the descriptors on which to sleep.
    pub fn watch(&mut self, descriptors: &mut Vec<RawFd>) {
        descriptors.extend(self.has_room().then(|| self.endpoint.descriptor()));
        let connecting = self.streams.iter_mut().filter(|stream| !stream.has_opened());
        for stream in connecting {
            stream.watch(descriptors);
        }
    }
}
