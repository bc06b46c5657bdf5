//! The sockets of programs under libsdp, for `softib status`.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;

use softib_adapter::control::SocketStatus;
use softib_sdp_link::{EndState, Handle, Reason};

use super::Sdp;
use super::namespace::Namespace;

/// A row of `/proc/net/tcp`: its two addresses, and whether it is established.
fn kernel_sockets(pid: i32) -> BTreeMap<u64, ([SocketAddr; 2], bool)> {
    let address = |text: &str| {
        let (host, port) = text.split_once(':')?;
        let word = |digits| {
            u32::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok().map(u32::to_ne_bytes)
        };
        let bytes = host.as_bytes().chunks(8).map(word).collect::<Option<Vec<_>>>()?.concat();
        let host = <[u8; 4]>::try_from(&bytes[..])
            .map(IpAddr::from)
            .or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
        Some(SocketAddr::new(host.ok()?.to_canonical(), u16::from_str_radix(port, 16).ok()?))
    };
    let row = |line: &str| {
        let [_, local, peer, state, _, _, _, _, _, inode, ..] =
            line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some((inode.parse().ok()?, ([address(local)?, address(peer)?], state == "01")))
    };
    let tables = ["tcp", "tcp6"]
        .map(|name| std::fs::read_to_string(format!("/proc/{pid}/net/{name}")).unwrap_or_default());
    tables.iter().flat_map(|table| table.lines()).filter_map(row).collect()
}

fn inodes_of(pid: i32) -> impl Iterator<Item = u64> {
    let links = std::fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten()
        .flatten()
        .flat_map(|fd| std::fs::read_link(fd.path()));
    links
        .filter_map(|link| link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok())
}

fn on_tcp(pid: u32, [local, peer]: [SocketAddr; 2], reason: Reason) -> SocketStatus {
    let (transport, reason) = ("tcp".into(), Some(reason.text().into()));
    SocketStatus {
        pid,
        local,
        peer: Some(peer),
        transport,
        reason,
        sent_bytes: 0,
        received_bytes: 0,
    }
}

fn describe(handle: Handle, addresses: [SocketAddr; 2]) -> SocketStatus {
    let (end, link) = (handle.end, handle.link());
    let reason = if end.state() == EndState::Offered { Reason::Waiting } else { end.reason() };
    let mut status = on_tcp(end.pid.load(Relaxed), addresses, reason);
    if let Some((link, side)) = link {
        let progress = &link.side(side).progress;
        (status.sent_bytes, status.received_bytes) =
            (progress.sent_bytes.load(Relaxed), progress.read_bytes.load(Relaxed));
    }
    match end.state() {
        EndState::Listening => {
            SocketStatus { transport: "listen".into(), peer: None, reason: None, ..status }
        }
        _ if link.is_some_and(|(link, _)| link.is_open()) => {
            SocketStatus { transport: "sdp".into(), reason: None, ..status }
        }
        _ => status,
    }
}

impl Namespace {
    fn statuses(&self) -> Vec<SocketStatus> {
        let mut kernel = self
            .clients
            .iter()
            .map(|pid| kernel_sockets(*pid))
            .find(|rows| !rows.is_empty())
            .unwrap_or_default();
        let mut statuses = Vec::new();
        for (id, inode) in self.open_sockets().unwrap_or_default() {
            let row = kernel.remove(&inode);
            let Some(handle) = self.region.handle(id) else { continue };
            let known = Some(handle.end.addresses()).filter(|[local, _]| local.port() != 0);
            statuses.extend(
                known
                    .or(row.map(|(addresses, _)| addresses))
                    .map(|addresses| describe(handle, addresses)),
            );
        }
        // The others have no record, so that they cost nothing.
        for (pid, inode) in self
            .clients
            .iter()
            .flat_map(|pid| inodes_of(*pid).map(move |inode| (*pid as u32, inode)))
        {
            if let Some((addresses @ [local, peer], true)) = kernel.remove(&inode) {
                let is_near =
                    local.ip() == peer.ip() || local.ip().is_loopback() || peer.ip().is_loopback();
                statuses.push(on_tcp(
                    pid,
                    addresses,
                    if is_near { Reason::Young } else { Reason::Remote },
                ));
            }
        }
        statuses
    }
}

impl Sdp {
    pub fn statuses(&self) -> Vec<SocketStatus> {
        self.namespaces.values().flat_map(Namespace::statuses).collect()
    }
}
