//! A client's connection to the daemon, which it starts if need be.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::pipe::{PipeFlags, pipe_with};
use softib_shm::Patience;
use softib_shm::descriptor::GuardedFd;

use super::spawn::{Background, adopts_orphans};
use super::{
    Call, FabricStatus, Failure, Location, Message, Reply, greeting, peer_credentials, receive,
    send,
};

/// The hidden subcommand that starts a fabric's daemon. It returns once one is listening or
/// another is about to, and says on stderr what went wrong.
pub const DAEMON_SUBCOMMAND: &str = "daemon";
/// Polls, of about 0.3 us: enough for a daemon that sleeps to wake and answer.
const SPIN: u32 = 300;
const PORT_PATIENCE: Duration = Duration::from_secs(1);
const START_LIMIT: Duration = Duration::from_secs(30);

/// A socket to the daemon, for one call at a time.
pub struct Connection {
    socket: GuardedFd,
    scratch: Vec<u8>,
    patience: Patience,
    /// The daemon's log, and how much of it earlier daemons wrote.
    log: (PathBuf, u64),
}

impl Connection {
    /// Connects to a fabric's daemon. `None` if the fabric is not running.
    pub fn open(location: &Location) -> Result<Option<Self>, Failure> {
        Self::open_within(location, None)
    }

    /// Fails with ETIMEDOUT if the daemon is silent for longer than `limit`, as a stopped one is.
    pub fn open_within(
        location: &Location,
        limit: Option<Duration>,
    ) -> Result<Option<Self>, Failure> {
        match Self::greet(location, limit) {
            Ok((connection, theirs)) if theirs == greeting() => Ok(Some(connection)),
            Ok((_, theirs)) => Err(Failure::new(
                libc::EPROTO,
                format!(
                    "fabric {location} is run by {theirs}, and this is {}: use another --fabric",
                    greeting()
                ),
            )),
            Err(error) => match error.kind() {
                // The last two are from a daemon that is just leaving.
                ErrorKind::NotFound
                | ErrorKind::ConnectionRefused
                | ErrorKind::ConnectionReset
                | ErrorKind::UnexpectedEof => Ok(None),
                ErrorKind::TimedOut => Err(Failure::new(libc::ETIMEDOUT, error.to_string())),
                _ => {
                    let cause = format!("cannot reach fabric {location}: {error}");
                    Err(Failure { cause, ..error.into() })
                }
            },
        }
    }

    fn greet(location: &Location, limit: Option<Duration>) -> io::Result<(Self, String)> {
        let home = location.open_home()?;
        let socket = rustix::net::socket_with(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        let (scratch, patience) = Default::default();
        let log = location.log_path();
        let earlier = length_of(&log);
        let mut connection =
            Self { socket: GuardedFd::new(socket)?, scratch, patience, log: (log, earlier) };
        let address = Location::socket_address(&home)?;
        let socket = &connection.socket;
        let set_limit = |limit| {
            [Timeout::Send, Timeout::Recv]
                .into_iter()
                .try_for_each(|way| set_socket_timeout(socket, way, limit))
        };
        if limit.is_some() {
            set_limit(limit)?;
        }
        let greeted = rustix::io::retry_on_intr(|| rustix::net::connect(socket, &address))
            .map_err(io::Error::from)
            .and_then(|()| receive(socket, &mut connection.scratch));
        let theirs = match greeted {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                Err(drop_cause(location, socket))
            }
            greeted => greeted,
        }?
        .body;
        if limit.is_some() {
            set_limit(None)?;
        }
        Ok((connection, theirs))
    }

    /// Starts the daemon from `executable` if there is none.
    pub fn open_or_start(location: &Location, executable: &Path) -> Result<Self, Failure> {
        let deadline = Instant::now() + START_LIMIT;
        let mut pause = Duration::ZERO;
        loop {
            if let Some(connection) = Self::open(location)? {
                return Ok(connection);
            }
            if Instant::now() > deadline {
                let cause = format!(
                    "the daemon of fabric {location} does not answer; see {}",
                    location.home().display()
                );
                return Err(Failure::new(libc::ETIMEDOUT, cause));
            }
            start_daemon(location, executable)?;
            std::thread::sleep(pause);
            pause = (pause * 2).clamp(Duration::from_millis(1), Duration::from_millis(200));
        }
    }

    pub fn call(&mut self, call: &Call) -> Result<Reply, Failure> {
        self.exchange(call, &[]).map(|(reply, _)| reply)
    }

    /// Makes a call, and repeats it for a while if it finds something in use. For a call that may
    /// need what a fabric keeps for a moment after its last program: UDP port 4791, or the settings
    /// of SDP connections that are still closing.
    pub fn join_node(
        &mut self,
        call: &Call,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(Reply, Vec<OwnedFd>), Failure> {
        let started = Instant::now();
        loop {
            match self.exchange(call, descriptors) {
                Err(failure)
                    if failure.errno == libc::EADDRINUSE && started.elapsed() < PORT_PATIENCE =>
                {
                    std::thread::sleep(PORT_PATIENCE / 50);
                }
                outcome => return outcome,
            }
        }
    }

    /// Sends a call with descriptors, and waits for the reply and its descriptors.
    pub fn exchange(
        &mut self,
        call: &Call,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(Reply, Vec<OwnedFd>), Failure> {
        let answer = send(&self.socket, call, descriptors).and_then(|()| {
            let mut socket = [PollFd::new(&self.socket, PollFlags::IN)];
            let at_once = Timespec::default();
            self.patience.spin(SPIN, || (poll(&mut socket, Some(&at_once)) != Ok(0)).then_some(()));
            receive(&self.socket, &mut self.scratch)
        });
        let Message::<Result<Reply, Failure>> { body, descriptors, .. } =
            answer.map_err(|error| Failure::new(libc::EIO, self.explain_loss(&error)))?;
        Ok((body?, descriptors))
    }

    /// Says that the daemon is gone, and where to read why if it has failed.
    pub fn explain_loss(&self, otherwise: &dyn std::fmt::Display) -> String {
        let (log, earlier) = &self.log;
        if length_of(log) > *earlier {
            format!("the fabric's daemon is gone: it failed, and {} says why", log.display())
        } else {
            format!("the fabric's daemon is gone: {otherwise}")
        }
    }

    /// Makes a call that is answered with a file, and reads that. It can be far longer than a
    /// message.
    pub fn fetch(&mut self, call: &Call) -> Result<Vec<u8>, Failure> {
        let (reply, mut descriptors) = self.exchange(call, &[])?;
        let mut bytes = Vec::new();
        File::from(descriptors.pop().ok_or_else(|| Failure::unexpected(&reply))?)
            .read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn status(&mut self) -> Result<FabricStatus, Failure> {
        Ok(postcard::from_bytes(&self.fetch(&Call::Status)?).map_err(io::Error::other)?)
    }

    /// Returns when the daemon has closed the connection.
    pub fn wait_for_close(mut self) {
        while receive::<()>(&self.socket, &mut self.scratch).is_ok() {}
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn drop_cause(location: &Location, socket: impl AsFd) -> io::Error {
    let cause = match peer_credentials(socket) {
        Ok(libc::ucred { pid: pid @ 1.., .. }) => format!(
            "the daemon of fabric {location}, pid {pid}, does not answer; if it is stopped, \
             `kill -CONT {pid}` resumes it"
        ),
        _ => format!("the daemon of fabric {location} does not answer; is it stopped?"),
    };
    io::Error::new(ErrorKind::TimedOut, cause)
}

fn length_of(file: &Path) -> u64 {
    rustix::fs::stat(file).map_or(0, |status| status.st_size as u64)
}

fn start_daemon(location: &Location, executable: &Path) -> Result<(), Failure> {
    let fail = |cause: &str| {
        Failure::new(libc::ENODEV, format!("cannot start the daemon of fabric {location}: {cause}"))
    };
    let start = || -> io::Result<String> {
        let nothing = File::options().read(true).write(true).open("/dev/null")?;
        let (complaints, stderr) = pipe_with(PipeFlags::CLOEXEC)?;
        // This daemon stays while its keeper does. The next might be started by a child, and adopted.
        let (stdin, held) =
            adopts_orphans().then(|| pipe_with(PipeFlags::CLOEXEC)).transpose()?.unzip();
        let stdin = stdin.as_ref().map_or(nothing.as_fd(), AsFd::as_fd);
        let arguments = &[DAEMON_SUBCOMMAND, &location.to_string()];
        let streams = [stdin, nothing.as_fd(), stderr.as_fd()];
        Background { executable, arguments, streams, held }.start()?;
        drop(stderr);
        io::read_to_string(File::from(complaints))
    };
    let complaint = start().map_err(|error| fail(&format!("{}: {error}", executable.display())))?;
    match complaint.trim() {
        "" => Ok(()),
        complaint => Err(fail(complaint.trim_start_matches("softib: "))),
    }
}
