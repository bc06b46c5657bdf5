//! A process on the fabric, and the daemon's way into its memory.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use softib_adapter::execute::MoveError;
use softib_adapter::fabric::MemberConfig;
use softib_checker::Journals;
use softib_shm::{Buffer, CopyError, Direction, Gate, PeerMemory, Transfer};

use crate::aliases::Aliases;
use crate::displaced::Displaced;

/// How long a revocation waits for a thread that seems to run but never leaves its gate.
const LONGEST_COPY: Duration = Duration::from_secs(10);

pub struct Member {
    pub config: MemberConfig,
    pub program: String,
    pub node: String,
    pub adapters: Vec<usize>,
    pub runs: Vec<u64>,
    pub journals: RefCell<Journals>,
    pub qps_created: u64,
    pub by_pid: Option<PeerMemory>,
    pub by_descriptor: PeerMemory,
    /// Under `--share-memory`. Only its peers look inside.
    pub page_file: Option<std::os::fd::OwnedFd>,
    pub displaced: Displaced,
    pub aliases: Aliases,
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
                // A pid leads nowhere once the main thread has exited, though others run on.
                None | Some(Err(CopyError::Forbidden | CopyError::Gone)) => {
                    copy(&self.by_descriptor)
                }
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
