//! The sockets of programs under libsdp, for `softib status` and `/proc/net/sdp`.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::{FxHashMap, FxHashSet};
use softib_control::SocketStatus;
use softib_sdp_link::{Announcement, EndFlags, Note, Reason, tcp};

use super::Sdp;
use super::kept::Kept;

/// One socket.
pub struct Row {
    pub status: SocketStatus,
    pub inode: u64,
    /// For one that listens or is on SDP: its state as TCP would number it, and its unread bytes.
    pub on_sdp: Option<(u8, u32)>,
}

/// The rows of `/proc/net/tcp`, by inode: each one's two addresses, and its state.
fn kernel_sockets(pid: i32) -> BTreeMap<u64, ([SocketAddr; 2], u8)> {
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
        let state = u8::from_str_radix(state, 16).ok()?;
        Some((inode.parse().ok()?, ([address(local)?, address(peer)?], state)))
    };
    let tables = ["tcp", "tcp6"]
        .map(|name| std::fs::read_to_string(format!("/proc/{pid}/net/{name}")).unwrap_or_default());
    tables.iter().flat_map(|table| table.lines()).filter_map(row).collect()
}

/// Each with its descriptor.
fn inodes_of(pid: i32) -> impl Iterator<Item = (usize, u64)> {
    let socket = |fd: std::fs::DirEntry| {
        let link = std::fs::read_link(fd.path()).ok()?;
        let inode = link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()?;
        Some((fd.file_name().to_str()?.parse().ok()?, inode))
    };
    std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().filter_map(socket)
}

fn on_tcp(pid: i32, [local, peer]: [SocketAddr; 2], reason: Reason) -> SocketStatus {
    SocketStatus {
        pid: pid as u32,
        local,
        peer: Some(peer),
        transport: "tcp".into(),
        reason: Some(reason.text().into()),
        sent_bytes: 0,
        received_bytes: 0,
    }
}

fn describe(kept: &Kept, pid: i32) -> Row {
    let (end, link) = (kept.parts.end(), kept.parts.link());
    let [own, theirs] = [link.own().announcement(), link.theirs().announcement()];
    let is_left = theirs.has(Announcement::LEAVING) && !end.has(EndFlags::LEAVING);
    let reason = if is_left { theirs.reason().for_peer() } else { end.reason() };
    let mut status = on_tcp(pid, kept.socket.addresses, reason);
    [status.sent_bytes, status.received_bytes] =
        end.sdp_bytes.each_ref().map(|bytes| bytes.load(Relaxed));
    let is_open = |announcement: Announcement| {
        announcement.has(Announcement::JOINED)
            && !announcement.has(Announcement::LEAVING | Announcement::BROKEN)
    };
    let on_sdp = (is_open(own) && is_open(theirs)).then(|| {
        (status.transport, status.reason) = ("sdp".into(), None);
        let state =
            match [own, theirs].map(|announcement| announcement.has(Announcement::WRITE_SHUT)) {
                [false, false] => tcp::ESTABLISHED,
                [false, true] => tcp::CLOSE_WAIT,
                [true, false] => tcp::FIN_WAIT[1],
                [true, true] => tcp::CLOSED,
            };
        (state, link.theirs().ring.observe().map_or(0, |unread| unread.length()))
    });
    Row { status, inode: kept.socket.inode, on_sdp }
}

impl Sdp {
    pub fn rows(&self) -> Vec<Row> {
        let mut rows = Vec::new();
        for kept in self.kept.values().filter(|kept| kept.parts.is_current()) {
            let holder = kept.holders.first().and_then(|id| self.processes.get(id));
            if holder.is_some() || !kept.parts.end().has(EndFlags::LEAVING) {
                rows.push(describe(kept, holder.map_or(kept.pid, |process| process.pid)));
            }
        }
        let mut listed: FxHashSet<_> = rows.iter().map(|row| row.inode).collect();
        let mut namespaces = FxHashMap::<u64, BTreeMap<_, _>>::default();
        for process in self.processes.values() {
            let kernel = namespaces.entry(process.family.namespace).or_default();
            if kernel.is_empty() {
                *kernel = kernel_sockets(process.pid);
            }
            for (fd, inode) in inodes_of(process.pid) {
                let Some(&(addresses, state)) = kernel.get(&inode) else { continue };
                let note = process.ledger.notes.get(fd).map_or(0, |note| note.load(Relaxed));
                let mut status = on_tcp(process.pid, addresses, Reason::Unseen);
                match (Note::from_code(note), state) {
                    (Note::Listener, tcp::LISTEN) => {
                        (status.transport, status.peer, status.reason) =
                            ("listen".into(), None, None);
                    }
                    (_, tcp::LISTEN) => continue,
                    (Note::Tcp(reason), _) => status.reason = Some(reason.text().into()),
                    _ => {}
                }
                if listed.insert(inode) {
                    rows.push(Row {
                        status,
                        inode,
                        on_sdp: (state == tcp::LISTEN).then_some((state, 0)),
                    });
                }
            }
        }
        rows.sort_by_key(|row| (row.status.pid, row.inode));
        rows
    }

    pub fn statuses(&self) -> Vec<SocketStatus> {
        self.rows().into_iter().map(|row| row.status).collect()
    }
}
