//! This process's way to its user's daemon, which acts for it while it is busy or stopped.
//!
//! The first process of a family opens a connection, which is good for SDP alone. Its children
//! inherit that, so they need no path and no rights. Each process then has a channel of its own.
//! Without a daemon, connections that are on SDP stay there, and no other moves.

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use softib_control::{
    self as control, Call, Connection, Failure, Location, SdpMessage, SdpProcess, Settings,
};
use softib_sdp_link::{Board, End, Ledger, Statistics, tcp, waker};
use softib_shm::descriptor::GuardedFd;
use softib_shm::{Sealed, SpinLock};

use crate::settings::{choices, level, log};
use crate::{Fd, Result, absence, errno, notes, signals, trust, vfork};

/// A daemon that takes longer to answer counts as stopped: the program must go on.
const PATIENCE: Duration = Duration::from_secs(1);
/// Nanoseconds between looks for a daemon that is not there, and for one that has not served.
const RETRY_IF_ABSENT: u64 = 50_000_000;
const RETRY_IF_FAILED: u64 = 20_000_000_000;
/// Nanoseconds between a writer's looks at whether the daemon lives.
const CHECK_PERIOD: u64 = 10_000_000;
/// The same for one who waits for it.
const CHECK_PERIOD_IF_AWAITED: Duration = Duration::from_millis(20);
/// How many messages may be under way. The kernel limits the descriptors that all of a user's
/// messages carry, and the program may need to pass some.
const MOST_UNHANDLED: u32 = 32;

/// What this process shares with its daemon.
pub struct Attachment {
    pub board: &'static Board,
    pub ledger: Sealed<Ledger>,
    /// Stands for this process in the records of the sockets that it writes to.
    pub token: u32,
    /// The daemon's waker for this process.
    pub keeper: u64,
    checked_at: AtomicU64,
    /// How many messages the daemon has been sent, and had been at the last wait for it.
    sent: AtomicU32,
    awaited: AtomicU32,
}

/// This process's sockets to its daemon.
pub struct Control {
    family: Option<(Connection, &'static Board)>,
    channel: Option<GuardedFd>,
    unreleased: Vec<u64>,
    /// Only the first attempt starts a daemon, or `softib down` would not last.
    may_start: bool,
}

pub static CONTROL: SpinLock<Control> =
    SpinLock::new(Control { family: None, channel: None, unreleased: Vec::new(), may_start: true });
static CURRENT: AtomicPtr<Attachment> = AtomicPtr::new(ptr::null_mut());
/// That of the family's daemon, or zero.
static NONCE: AtomicU64 = AtomicU64::new(0);
static RETRY_AT: AtomicU64 = AtomicU64::new(0);
/// Set when SDP would not be safe in this process.
static REFUSED: AtomicBool = AtomicBool::new(false);

pub fn refuse(refused: bool) {
    REFUSED.store(refused, Relaxed);
}

#[inline]
pub fn is_refused() -> bool {
    REFUSED.load(Relaxed)
}

/// The daemon's nonce, as far as we know.
#[inline]
pub fn nonce() -> u64 {
    NONCE.load(Relaxed)
}

/// Whether a daemon has the end's link.
#[inline]
pub fn is_kept(end: &End) -> bool {
    end.keeper.load(Relaxed) == nonce()
}

fn socket_pair() -> Result<(OwnedFd, OwnedFd)> {
    rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
}

/// A fabric has one user, so a program that was started as another has that one's default.
fn location_for(settings: &Settings) -> Location {
    let is_foreign = match rustix::fs::lstat(settings.location.home()) {
        Ok(home) => home.st_uid != rustix::process::geteuid().as_raw(),
        Err(error) => error == Errno::ACCESS,
    };
    if is_foreign { Location::Named(Location::DEFAULT.into()) } else { settings.location.clone() }
}

impl Control {
    /// False if no daemon is running.
    fn found_family(&mut self, settings: &Settings) -> std::result::Result<bool, Failure> {
        let (location, may_start) = (location_for(settings), std::mem::take(&mut self.may_start));
        let mut connection = match Connection::open_within(&location, Some(PATIENCE))? {
            Some(connection) => connection,
            None if may_start => Connection::open_or_start(&location, &settings.executable)?,
            None => return Ok(false),
        };
        set_socket_timeout(&connection, Timeout::Recv, Some(PATIENCE * 5))?;
        let namespace = rustix::fs::stat("/proc/thread-self/ns/net")?.st_ino;
        let (node_settings, device) =
            (settings.node_settings.clone(), settings.devices.first().cloned());
        let (_, mut files) =
            connection.join_node(&Call::AttachSdp { namespace, node_settings, device }, &[])?;
        let board = Sealed::<Board>::map_read_only(files.pop().ok_or(Errno::MFILE)?)?;
        let board: &Board = Box::leak(Box::new(board));
        NONCE.store(board.nonce.load(Relaxed), Relaxed);
        self.family = Some((connection, board));
        trust::learn_surroundings();
        Ok(true)
    }

    fn join(&mut self, settings: &Settings) -> std::io::Result<Attachment> {
        let (family, board) = self.family.as_ref().ok_or(Errno::NOTCONN)?;
        let file = Sealed::<Ledger>::create_file(c"softib-ledger")?;
        let ledger = Sealed::<Ledger>::map(&file)?;
        let ((channel, far_end), (knocked, keeper)) = (socket_pair()?, waker::open()?);
        let channel = GuardedFd::beyond_limit(channel)?;
        let process = SdpProcess { run: settings.runs.last().copied().unwrap_or(0) };
        let files = [far_end.as_fd(), file.as_fd(), knocked.as_fd()];
        control::send_now(family, &Call::JoinSdp(process), &files)?;
        self.channel = Some(channel);
        let token = waker::random() as u32 | 1;
        let (checked_at, sent, awaited) = Default::default();
        Ok(Attachment { board, ledger, token, keeper, checked_at, sent, awaited })
    }

    fn attach(&mut self) -> std::result::Result<Option<Attachment>, Failure> {
        let settings = choices().fabric.as_ref().map_err(Failure::clone)?;
        if self.family.as_ref().is_some_and(|(family, _)| has_hung_up(family)) {
            self.lose();
        }
        if self.family.is_none() && !self.found_family(settings)? {
            return Ok(None);
        }
        Ok(Some(self.join(settings)?))
    }

    fn send(&mut self, message: &SdpMessage, files: &[BorrowedFd]) -> std::io::Result<()> {
        let channel = self.channel.as_ref().ok_or(Errno::NOTCONN)?;
        let sent = &Attachment::current().ok_or(Errno::NOTCONN)?.sent;
        while let Some(serial) = self.unreleased.last() {
            control::send_now(channel, &SdpMessage::Released(*serial), &[])?;
            sent.fetch_add(1, Relaxed);
            self.unreleased.pop();
        }
        control::send_now(channel, message, files)?;
        sent.fetch_add(1, Relaxed);
        Ok(())
    }

    /// The ledger stays mapped, since other threads may be counting in it.
    fn lose(&mut self) {
        CURRENT.store(ptr::null_mut(), Release);
        NONCE.store(0, Relaxed);
        (self.family, self.channel) = (None, None);
    }

    /// For a process in another network namespace.
    pub fn start_afresh(&mut self) {
        self.lose();
        self.may_start = true;
        RETRY_AT.store(0, Relaxed);
    }

    /// For a forked child, which may become another user's.
    pub fn leave_to_parent(&mut self) {
        self.channel = None;
        let parents = CURRENT.swap(ptr::null_mut(), Relaxed);
        if !parents.is_null() {
            // SAFETY: it came from a box, and the only thread holds no reference while it forks.
            drop(unsafe { Box::from_raw(parents) });
        }
    }
}

fn has_hung_up(socket: impl AsFd) -> bool {
    tcp::poll(socket.as_fd().as_raw_fd()) & libc::POLLHUP != 0
}

/// Finds out whether the daemon is still there.
pub fn check() {
    signals::deferring(|| {
        let mut control = CONTROL.lock();
        if control.channel.as_ref().is_some_and(has_hung_up) && !vfork::is_child() {
            control.lose();
            log(level::WARNING, format_args!("the daemon is gone: no further connection moves"));
        }
    });
}

/// A descriptor that becomes readable when the daemon has gone.
pub fn life_sign() -> Option<Fd> {
    signals::deferring(|| CONTROL.lock().channel.as_ref().map(AsRawFd::as_raw_fd))
}

/// False if the daemon is gone, or stays too far behind.
pub fn tell(message: SdpMessage, files: &[BorrowedFd]) -> bool {
    if let Some(attachment) = Attachment::current()
        && attachment.ledger.unhandled(attachment.sent.load(Relaxed)) >= MOST_UNHANDLED
    {
        attachment.await_daemon();
    }
    let outcome = signals::deferring(|| CONTROL.lock().send(&message, files));
    if outcome.is_err() {
        check();
    }
    outcome.is_ok()
}

/// The daemon keeps a link until it hears this, so it is said later if it cannot be now.
pub fn release(serial: u64) {
    if !tell(SdpMessage::Released(serial), &[]) {
        signals::deferring(|| {
            let control = &mut *CONTROL.lock();
            control.unreleased.extend(control.channel.as_ref().map(|_| serial));
        });
    }
}

/// For the messages that have an answer.
pub fn ask(
    message: SdpMessage,
    file: Option<BorrowedFd>,
) -> Option<control::Message<Option<IpAddr>>> {
    let (answers, far_end) = socket_pair().ok()?;
    set_socket_timeout(&answers, Timeout::Recv, Some(PATIENCE)).ok()?;
    let files: Vec<_> = [far_end.as_fd()].into_iter().chain(file).collect();
    let is_sent = tell(message, &files);
    drop(far_end);
    is_sent.then(|| control::receive(&answers, &mut Vec::new()).ok())?
}

impl Attachment {
    #[inline]
    pub fn current() -> Option<&'static Self> {
        // SAFETY: it is null or leaked.
        unsafe { CURRENT.load(Acquire).as_ref() }
    }

    /// Attaches, if it is time to try.
    #[inline]
    pub fn get() -> Option<&'static Self> {
        Self::current().or_else(Self::attach_if_due)
    }

    /// For a forked child that waits, so that `softib status` has its listeners.
    #[inline]
    pub fn follow_parent() {
        if nonce() != 0 {
            Self::get();
        }
    }

    /// The same as `get`, but not to a daemon that is stopped, or has died unnoticed.
    pub fn checked() -> Option<&'static Self> {
        check();
        Self::get().filter(|attachment| !is_refused() && !attachment.is_stopped())
    }

    #[cold]
    fn attach_if_due() -> Option<&'static Self> {
        let is_due = || absence::now() >= RETRY_AT.load(Relaxed);
        if is_refused() || !is_due() || vfork::is_child() {
            return None;
        }
        let attach = || {
            let mut control = CONTROL.lock();
            if Self::current().is_some() || !is_due() {
                return;
            }
            match control.attach() {
                Ok(Some(attachment)) => {
                    let attachment = Box::leak(Box::new(attachment));
                    CURRENT.store(attachment, Release);
                    notes::copy_to(&attachment.ledger);
                }
                Ok(None) => RETRY_AT.store(absence::now() + RETRY_IF_ABSENT, Relaxed),
                Err(failure) => {
                    let is_passing = [libc::EAGAIN, libc::EMFILE].contains(&failure.errno);
                    let delay = if is_passing { RETRY_IF_ABSENT * 10 } else { RETRY_IF_FAILED };
                    RETRY_AT.store(absence::now() + delay, Relaxed);
                    log(level::WARNING, format_args!("connections stay on TCP: {failure}"));
                }
            }
        };
        errno::preserved(|| signals::deferring(attach));
        Self::current()
    }

    /// This thread's counters.
    #[inline]
    pub fn statistics(&self) -> &Statistics {
        thread_local! {
            /// A process's token, and the thread's number there.
            static THREAD: Cell<(u32, u32)> = const { Cell::new((0, 0)) };
        }
        THREAD.with(|thread| {
            if thread.get().0 != self.token {
                thread.set((self.token, self.ledger.new_thread()));
            }
            self.ledger.statistics(thread.get().1)
        })
    }

    /// For a writer, which counts on the daemon but seldom has anything to tell it.
    #[inline]
    pub fn check_if_due(&self, now: u64) {
        if now.saturating_sub(self.checked_at.load(Relaxed)) > CHECK_PERIOD {
            self.checked_at.store(now, Relaxed);
            check();
        }
    }

    /// Whether the daemon has let a wait run out, and has not caught up since.
    pub fn is_stopped(&self) -> bool {
        self.ledger.unhandled(self.awaited.load(Relaxed)) > 0
    }

    /// Waits until the daemon has acted on all that it has been told. False if it does not.
    pub fn await_daemon(&self) -> bool {
        if self.is_stopped() {
            return false;
        }
        let (sent, start) = (self.sent.load(Relaxed), Instant::now());
        self.ledger.await_handling(sent, CHECK_PERIOD_IF_AWAITED);
        while self.ledger.unhandled(sent) > 0 && start.elapsed() < PATIENCE {
            check();
            if self.board.nonce.load(Relaxed) != nonce() {
                break;
            }
            self.ledger.await_handling(sent, CHECK_PERIOD_IF_AWAITED);
        }
        self.awaited.store(sent, Relaxed);
        !self.is_stopped()
    }

    /// The node's address, if SDP to `peer` goes to another host.
    pub fn source_towards(&self, peer: SocketAddr) -> Option<IpAddr> {
        let is_networked = self.board.is_networked.load(Relaxed) != 0;
        is_networked.then(|| ask(SdpMessage::Route(peer), None)?.body)?
    }
}
