//! TCP ports for the programs' set-up exchanges.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::{fmt, fs};

use super::wait_until;

const LISTEN: &str = "0A";
const TIME_WAIT: &str = "06";

/// A port that no other test, in any process, gets until this is dropped.
pub struct Port {
    number: u16,
    _claim: UnixDatagram,
}

impl Port {
    /// An unused port, below those that the kernel gives to outgoing connections.
    pub fn free() -> Self {
        (20_000..32_768)
            .filter_map(Self::claim)
            .find(|port| port.states().is_empty())
            .expect("no free TCP port")
    }

    /// Waits for a given port.
    pub fn fixed(number: u16) -> Self {
        let mut port = None;
        wait_until(&format!("TCP port {number} to be free"), || {
            port = Self::claim(number).filter(|p| p.states().iter().all(|s| s == TIME_WAIT));
            port.is_some()
        });
        port.unwrap()
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    /// Connecting to find this out would use up a server's only accept.
    pub fn is_listening(&self) -> bool {
        self.states().iter().any(|state| state == LISTEN)
    }

    /// An abstract socket's name has the same scope as a port, and goes when its owner dies.
    fn claim(number: u16) -> Option<Self> {
        let name = SocketAddr::from_abstract_name(format!("softib-test-port-{number}")).unwrap();
        Some(Self { number, _claim: UnixDatagram::bind_addr(&name).ok()? })
    }

    /// The states of the sockets that have this local port.
    fn states(&self) -> Vec<String> {
        let suffix = format!(":{:04X}", self.number);
        let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
        let rows = tables.iter().flatten().flat_map(|table| table.lines());
        rows.filter_map(|row| {
            let fields: Vec<_> = row.split_whitespace().take(4).collect();
            fields[1].ends_with(&suffix).then(|| fields[3].to_owned())
        })
        .collect()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(f)
    }
}
