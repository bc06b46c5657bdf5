//! A process on the fabric, and the daemon's way into its memory.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use softib_adapter::control::Move;
use softib_adapter::execute::MoveError;
use softib_adapter::fabric::{DISPLACED, MemberConfig};
use softib_shm::{Buffer, CopyError, Direction, Gate, PeerMemory, Transfer};

use crate::aliases::Aliases;

/// How long a revocation waits for a thread that seems to run but never leaves its gate.
const LONGEST_COPY: Duration = Duration::from_secs(10);

pub struct Member {
    pub config: MemberConfig,
    pub program: String,
    pub node: String,
    pub adapters: Vec<usize>,
    pub runs: Vec<u64>,
    pub by_pid: Option<PeerMemory>,
    pub by_descriptor: PeerMemory,
    pub displaced: Displaced,
    pub aliases: Aliases,
}

/// Where the pages of regions that lost some are now. Such a region gets addresses of its own,
/// marked [`DISPLACED`], which only the daemon can translate.
#[derive(Default)]
pub struct Displaced {
    /// From such an address to the real one, and the length.
    pieces: BTreeMap<u64, (u64, u64)>,
    used: u64,
    /// Ranges that the process maps only for our sake.
    aside: Vec<(u64, u64)>,
    /// The process is moving pages right now.
    pub frozen: bool,
}

impl Member {
    /// As the daemon sees it, if it can.
    pub fn pid(&self) -> i32 {
        let [own, seen] = self.config.pids;
        if seen == 0 { own } else { seen }
    }

    pub fn copy(
        &self,
        direction: Direction,
        mut here: Buffer<'_>,
        mut address: u64,
        ordered: bool,
    ) -> Result<(), MoveError> {
        while here.length() > 0 {
            let (peer_address, length) = self.displaced.translate(address)?;
            let own = here.split_off(length as usize);
            address = address.wrapping_add(own.length() as u64);
            let transfer = Transfer { direction, own, peer_address, ordered };
            // Only the daemon revokes, so its own copies need no watching.
            let copy = |memory: &PeerMemory| memory.copy(transfer, &Gate::default(), &|| true);
            match self.by_pid.as_ref().map(copy) {
                None | Some(Err(CopyError::Forbidden)) => copy(&self.by_descriptor),
                Some(outcome) => outcome,
            }
            .map_err(MoveError::Responder)?;
        }
        Ok(())
    }

    /// Waits a moment, and says whether a thread that was copying at `since` still may be.
    pub fn still_runs(&self, thread: u32, since: Instant) -> bool {
        if since.elapsed() < Duration::from_micros(20) {
            return true;
        }
        std::thread::sleep(Duration::from_micros(20));
        // A copy is in the state "running" or "disk sleep"; any other means that it is not in one.
        let runs = |task: &std::path::Path| {
            let stat = std::fs::read(task.join("stat")).unwrap_or_default();
            let state =
                stat.iter().rposition(|byte| *byte == b')').and_then(|end| stat.get(end + 2));
            matches!(state, Some(b'R' | b'D'))
        };
        let [own, seen] = self.config.pids;
        let tasks = std::path::PathBuf::from(format!("/proc/{seen}/task"));
        since.elapsed() < LONGEST_COPY
            && match seen {
                0 => true,
                _ if seen == own => runs(&tasks.join(thread.to_string())),
                // Its thread ids are another namespace's.
                _ => {
                    tasks.read_dir().into_iter().flatten().flatten().any(|task| runs(&task.path()))
                }
            }
    }
}

fn intersect((first, length): (u64, u64), (other, other_length): (u64, u64)) -> Option<(u64, u64)> {
    let start = first.max(other);
    let end = first.saturating_add(length).min(other.saturating_add(other_length));
    (start < end).then(|| (start, end - start))
}

impl Displaced {
    /// The real address, and how many bytes follow it without a break.
    fn translate(&self, address: u64) -> Result<(u64, u64), MoveError> {
        if address & DISPLACED == 0 {
            return Ok((address, u64::MAX));
        }
        if self.frozen {
            return Err(MoveError::OutOfReach);
        }
        let piece = self
            .pieces
            .range(..=address)
            .next_back()
            .map(|(start, piece)| (address - start, *piece));
        let found = piece.filter(|(offset, (_, length))| offset < length);
        found
            .map(|(offset, (real, length))| (real + offset, length - offset))
            .ok_or(MoveError::Responder(CopyError::Unmapped))
    }

    /// The real memory within `range` that the region at `address` uses.
    pub fn used_within(&self, address: u64, length: u64, range: (u64, u64)) -> Vec<(u64, u64)> {
        if address & DISPLACED == 0 {
            return intersect((address, length), range).into_iter().collect();
        }
        self.pieces
            .range(address..address + length)
            .filter_map(|(_, piece)| intersect(*piece, range))
            .collect()
    }

    /// Gives a region its own address, with the same offset in the page.
    pub fn add(&mut self, address: u64, length: u64) -> u64 {
        const ALIGNMENT: u64 = 1 << 16;
        let own = DISPLACED | (self.used + address % ALIGNMENT);
        self.used += length.next_multiple_of(ALIGNMENT) + ALIGNMENT;
        self.pieces.insert(own, (address, length));
        own
    }

    pub fn apply(&mut self, Move { from, to, length }: Move) {
        for (start, (real, piece_length)) in self.pieces.clone() {
            let Some((first, moved)) = intersect((real, piece_length), (from, length)) else {
                continue;
            };
            let before = first - real;
            let parts = [
                (0, real, before),
                (before, to.wrapping_add(first - from), moved),
                (before + moved, first + moved, piece_length - before - moved),
            ];
            let parts = parts.into_iter().filter(|(_, _, length)| *length > 0);
            self.pieces
                .extend(parts.map(|(offset, real, length)| (start + offset, (real, length))));
        }
        self.aside.push((to, length));
    }

    /// Forgets a region. Gives the ranges set aside that no other one uses.
    pub fn remove(&mut self, address: u64, length: u64) -> Vec<(u64, u64)> {
        if address & DISPLACED == 0 {
            return Vec::new();
        }
        self.pieces.retain(|start, _| !(address..address + length).contains(start));
        let unused = |range: &mut (u64, u64)| {
            self.pieces.values().all(|piece| intersect(*piece, *range).is_none())
        };
        self.aside.extract_if(.., unused).collect()
    }
}
