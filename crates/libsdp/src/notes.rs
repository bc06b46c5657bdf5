//! Why each descriptor is on TCP, and how many bytes have gone that way, for the daemon to show.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU8};

use rustc_hash::FxHashMap;
use softib_sdp_link::{DESCRIPTORS, Ledger, Note, Reason, tcp};

use crate::attachment::Attachment;
use crate::table::Table;
use crate::{Direction, Fd};

static NOTES: [AtomicU8; DESCRIPTORS] = [const { AtomicU8::new(0) }; DESCRIPTORS];
static HIGHEST: AtomicI32 = AtomicI32::new(-1);

/// For sockets that have left the table: each one's cookie, and two counts of bytes.
pub type Counts = FxHashMap<Fd, (u64, [u64; 2])>;

#[inline]
pub fn get(fd: Fd) -> Note {
    Note::from_code(NOTES.get(fd as usize).map_or(0, |note| note.load(Relaxed)))
}

pub fn set(fd: Fd, note: Note) {
    let Some(slot) = NOTES.get(fd as usize).filter(|_| get(fd) != note) else { return };
    slot.store(note.code(), Relaxed);
    HIGHEST.fetch_max(fd, Relaxed);
    if let Some(attachment) = Attachment::current() {
        attachment.ledger.notes[fd as usize].store(note.code(), Relaxed);
    }
}

pub fn highest() -> Fd {
    HIGHEST.load(Relaxed)
}

pub fn copy_to(ledger: &Ledger) {
    for fd in (0..=highest()).filter(|fd| get(*fd) != Note::Unknown) {
        ledger.notes[fd as usize].store(get(fd).code(), Relaxed);
    }
}

fn add(reason: Reason, direction: Direction, bytes: u64) {
    if let Some(attachment) = Attachment::current() {
        attachment.ledger.tcp_bytes[reason as usize][direction as usize].fetch_add(bytes, Relaxed);
    }
}

/// Counts bytes that a call has moved on TCP.
#[inline]
pub fn count(fd: Fd, direction: Direction, bytes: usize) {
    if let Note::Tcp(reason) = get(fd)
        && !reason.hides_bytes()
    {
        add(reason, direction, bytes as u64);
    }
}

fn kernel_counts(fd: Fd) -> Option<(u64, [u64; 2])> {
    let (info, consumed) = tcp::consumed(fd)?;
    Some((tcp::cookie(fd)?, [info.bytes_written, consumed]))
}

/// From now on the kernel counts this socket's bytes.
pub fn hide(table: &mut Table, fd: Fd) {
    table.hidden.extend(kernel_counts(fd).map(|counts| (fd, counts)));
}

/// Before the descriptor is closed: takes over what the kernel has counted.
pub fn settle(table: &mut Table, fd: Fd) {
    table.carried.remove(&fd);
    if let Some((cookie, before)) = table.hidden.remove(&fd)
        && let Note::Tcp(reason) = get(fd)
        && let Some((_, after)) = kernel_counts(fd).filter(|(its, _)| *its == cookie)
    {
        for direction in [Direction::Send, Direction::Receive] {
            let index = direction as usize;
            add(reason, direction, after[index].saturating_sub(before[index]));
        }
    }
}
