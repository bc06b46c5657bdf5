//! `softib relay`: carries on a connection whose socket has left libsdp's hands with bytes unread.
//!
//! Standard input is the socket, standard output is the far end of what replaced it, and standard
//! error is a file with those bytes.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd};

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

/// Passes on the end of the stream too. A reset is passed on when this process ends.
fn pump(mut from: impl Read, mut to: Socket, source: Socket) {
    if io::copy(&mut from, &mut to).is_ok() {
        let _ = rustix::net::shutdown(to.0, Shutdown::Write);
    } else {
        for socket in [source, to] {
            let _ =
                rustix::net::sockopt::set_socket_linger(socket.0, Some(std::time::Duration::ZERO));
            let _ = rustix::net::shutdown(socket.0, Shutdown::Read);
        }
    }
}

pub fn main(Args { before, ends }: Args) -> Result<()> {
    softib_daemon::fork_into_background()?;
    let (peer, program) = (Socket(rustix::stdio::stdin()), Socket(rustix::stdio::stdout()));
    rustix::net::sockopt::set_tcp_nodelay(program.0, true)?;
    let mut held = File::from(io::stderr().as_fd().try_clone_to_owned()?);
    held.rewind()?;
    let incoming = peer.take(before).chain(held).chain(peer.take(if ends { 0 } else { u64::MAX }));
    std::thread::scope(|scope| {
        scope.spawn(|| pump(incoming, program, peer));
        pump(program, peer, program);
    });
    Ok(())
}
