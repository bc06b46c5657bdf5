//! Telling clients that a listener is under libsdp.
//!
//! An advert is an abstract name that is bound for as long as its listener is open. A false one
//! only makes a client wait a moment for an offer that does not come.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{SocketAddrUnix, SocketType};

use crate::{identity, tcp, waker};

/// What a listener advertises under an abstract socket name.
#[derive(Clone, Copy)]
pub enum Advert {
    /// The listener with this cookie takes SDP.
    Listener(u64),
    /// A listener on this port wants its clients to start on SDP.
    Port(u16),
}

/// Who would accept a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listener {
    Absent,
    Plain,
    /// With its cookie.
    Advertised(u64),
}

impl Advert {
    /// Programs that share a listener through `exec` each take one, since any may outlive the others.
    fn names(self) -> impl Iterator<Item = SocketAddrUnix> {
        let count = if matches!(self, Self::Listener(_)) { 4 } else { 1 };
        (0..count).flat_map(move |copy| match self {
            Self::Listener(cookie) => waker::name(format_args!("listener-{cookie:x}-{copy}")),
            Self::Port(port) => waker::name(format_args!("port-{port}")),
        })
    }

    /// Binds the advert's name, for as long as the socket that it gives is open.
    pub fn publish(self) -> Result<OwnedFd> {
        let socket = waker::unix_socket(SocketType::DGRAM)?;
        if !self.names().any(|name| rustix::net::bind(&socket, &name).is_ok()) {
            return Err(Errno::ADDRINUSE);
        }
        rustix::net::shutdown(&socket, rustix::net::Shutdown::Read)?;
        Ok(socket)
    }

    /// Whether any process has published this advert. `probe` is any datagram socket of the Unix
    /// domain that receives nothing.
    pub fn exists(self, probe: impl AsFd) -> bool {
        self.names().any(|name| rustix::net::connect(&probe, &name).is_ok())
    }
}

impl Listener {
    /// The one that the kernel would choose for this client.
    pub fn of(client: SocketAddr, server: SocketAddr, probe: impl AsFd) -> Self {
        match identity::look_up([server, client]).filter(|found| found.state == tcp::LISTEN) {
            Some(found) if Advert::Listener(found.cookie).exists(probe) => {
                Self::Advertised(found.cookie)
            }
            Some(_) => Self::Plain,
            None => Self::Absent,
        }
    }

    /// The best of those that share an address. The kernel chooses among them by the client's port.
    pub fn at(server: SocketAddr, probe: impl AsFd) -> Self {
        const SAMPLES: u16 = 32;
        for port in 1..=SAMPLES {
            match Self::of(SocketAddr::new(server.ip(), port), server, &probe) {
                Self::Plain => {}
                found => return found,
            }
        }
        Self::Plain
    }
}
