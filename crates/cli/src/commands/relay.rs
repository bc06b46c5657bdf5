//! `softib relay`: carries on a connection whose socket has left libsdp's hands with bytes unread.
//!
//! Standard input is the socket, standard output is the far end of what replaced it, and standard
//! error is a file with those bytes.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown};

#[derive(clap::Args)]
pub struct Args {
    /// How many of the socket's bytes come before the file's.
    before: u64,

    /// The peer has shut down after the file's bytes, which its socket may not have said yet.
    #[arg(action = clap::ArgAction::Set)]
    ends: bool,
}

/// Blocks whether or not the socket does: other processes share its flags.
#[derive(Clone, Copy)]
struct Socket(BorrowedFd<'static>);

impl Socket {
    fn when_ready<T>(
        self,
        events: PollFlags,
        mut call: impl FnMut() -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        loop {
            match call() {
                Err(Errno::AGAIN | Errno::INTR) => {
                    let _ = rustix::event::poll(&mut [PollFd::new(&self.0, events)], None);
                }
                outcome => return Ok(outcome?),
            }
        }
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::IN, || {
            Ok(rustix::net::recv(self.0, &mut *buffer, RecvFlags::DONTWAIT)?.0)
        })
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::OUT, || {
            rustix::net::send(self.0, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The program's end of the connection to us.
struct Program {
    socket: Socket,
    has_closed: OnceLock<bool>,
}

impl Program {
    /// After its FIN: whether that was a close. Unlike a shutdown, a close must not end the
    /// connection for other processes that have the real socket.
    fn has_closed(&self) -> bool {
        // The FIN leaves a moment before the socket loses its owner.
        let is_owned_after = |pause| {
            std::thread::sleep(Duration::from_millis(pause));
            self.is_owned() != Some(false)
        };
        *self.has_closed.get_or_init(|| ![0, 5].into_iter().all(is_owned_after))
    }

    fn is_owned(&self) -> Option<bool> {
        let ours = SocketAddr::try_from(rustix::net::getsockname(self.socket.0).ok()?).ok()?;
        let Ok(Some(theirs)) = rustix::net::getpeername(self.socket.0) else { return None };
        let ports = [SocketAddr::try_from(theirs).ok()?, ours]
            .map(|address| format!(":{:04X}", address.port()));
        let table = std::fs::read_to_string(if ours.is_ipv4() {
            "/proc/net/tcp"
        } else {
            "/proc/net/tcp6"
        })
        .ok()?;
        Some(table.lines().any(|line| {
            matches!(line.split_whitespace().collect::<Vec<_>>()[..], [_, local, remote, _, _, _, _, _, _, inode, ..]
                if local.ends_with(&ports[0]) && remote.ends_with(&ports[1]) && inode != "0")
        }))
    }
}

/// The real socket's bytes, for as long as the program is there to get them.
#[derive(Clone, Copy)]
struct Incoming<'a>(Socket, &'a Program);

impl Read for Incoming<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(peer, program) = *self;
        loop {
            let awaited = if program.has_closed.get() == Some(&false) {
                PollFlags::empty()
            } else {
                PollFlags::RDHUP
            };
            let mut polled =
                [PollFd::new(&peer.0, PollFlags::IN), PollFd::new(&program.socket.0, awaited)];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, None))?;
            let ended = polled[1].revents();
            if ended.contains(PollFlags::HUP) || (!ended.is_empty() && program.has_closed()) {
                return Ok(0);
            }
            match rustix::net::recv(peer.0, &mut *buffer, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                outcome => return Ok(outcome?.0),
            }
        }
    }
}

pub fn main(Args { before, ends }: Args) -> Result<()> {
    softib_daemon::fork_into_background()?;
    let (peer, mut near) = (Socket(rustix::stdio::stdin()), Socket(rustix::stdio::stdout()));
    rustix::net::sockopt::set_tcp_nodelay(near.0, true)?;
    let mut held = File::from(io::stderr().as_fd().try_clone_to_owned()?);
    held.rewind()?;
    let program = Program { socket: near, has_closed: OnceLock::new() };
    let from_peer = Incoming(peer, &program);
    let mut incoming =
        from_peer.take(before).chain(held).chain(from_peer.take(if ends { 0 } else { u64::MAX }));
    // A reset is passed on when this process ends.
    let reset = move || {
        for socket in [peer, near] {
            let _ = rustix::net::sockopt::set_socket_linger(socket.0, Some(Duration::ZERO));
        }
        rustix::net::shutdown(near.0, Shutdown::Read)
    };
    std::thread::scope(|scope| {
        scope.spawn(move || match io::copy(&mut incoming, &mut near) {
            Ok(_) => rustix::net::shutdown(near.0, Shutdown::Write),
            Err(_) => reset(),
        });
        let _ = match io::copy(&mut { near }, &mut { peer }) {
            Ok(_) if program.has_closed() => Ok(()),
            Ok(_) => rustix::net::shutdown(peer.0, Shutdown::Write),
            Err(_) => reset(),
        };
    });
    Ok(())
}
