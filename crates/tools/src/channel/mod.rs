//! The TCP connection that sets tests up, and whose end tells that the peer is gone.

mod wire;

use std::io::Write as _;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, sockopt};

pub use wire::Message;

/// How long to wait for a greeting, and the period of the probes that find a vanished host.
const PATIENCE: Duration = Duration::from_secs(10);

/// The TCP connection between a test's client and server.
pub struct Channel {
    stream: TcpStream,
    /// A message that [`Self::check_peer`] came across.
    early: Option<Message>,
    /// When the peer last said [`Message::Busy`].
    pub peer_busy: Option<Instant>,
}

impl Channel {
    /// Connects to a server, and greets it.
    pub fn connect(host: &str, port: u16) -> Result<Self> {
        let stream = TcpStream::connect((host, port)).with_context(|| {
            format!(
                "cannot reach {host} on port {port} (is `softib bench --listen` running there?)"
            )
        })?;
        Self::greet(stream)
    }

    /// Waits for one client, on one address or on all.
    pub fn accept(address: Option<IpAddr>, port: u16) -> Result<Self> {
        let any = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
        let candidates = address.map_or(any.to_vec(), |address| vec![address]);
        let candidates: Vec<_> = candidates.into_iter().map(|ip| (ip, port).into()).collect();
        let listener = TcpListener::bind(&candidates[..])
            .with_context(|| format!("cannot listen on port {port}"))?;
        let _ = writeln!(std::io::stderr(), "Waiting for a client on {}", listener.local_addr()?);
        let (stream, client) = listener.accept()?;
        Self::greet(stream).with_context(|| format!("connection from {client}"))
    }

    /// Exchanges greetings on a new connection.
    pub fn greet(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, PATIENCE)?;
        sockopt::set_tcp_keepintvl(&stream, PATIENCE)?;
        sockopt::set_tcp_keepcnt(&stream, 3)?;

        stream.set_read_timeout(Some(PATIENCE))?;
        wire::write_greeting(&stream)?;
        wire::read_greeting(&stream)?;
        // From here on, silence may be a long one-sided test.
        stream.set_read_timeout(None)?;
        Ok(Self { stream, early: None, peer_busy: None })
    }

    /// Runs this end's part. If that fails, the peer is told why.
    pub fn converse(mut self, part: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        part(&mut self).inspect_err(|error| self.confess(error))
    }

    /// Tells the peer why this end has failed.
    pub fn confess(&self, error: &anyhow::Error) {
        // The peer's being gone may be the very failure.
        let _ = wire::write(&self.stream, &Message::Failed(format!("{error:#}")));
    }

    pub fn peer_address(&self) -> Result<IpAddr> {
        Ok(self.stream.peer_addr().map_err(wire::explain)?.ip().to_canonical())
    }

    pub fn send(&mut self, message: &Message) -> Result<()> {
        // A peer that hung up may have left its reason.
        wire::write(&self.stream, message).or_else(|error| self.check_peer().and(Err(error)))
    }

    pub fn receive(&mut self) -> Result<Message> {
        self.early.take().map_or_else(|| self.read(), Ok)
    }

    /// The next message, unless the peer is silent for `limit` or only says that it is busy.
    pub fn receive_within(&mut self, limit: Duration) -> Result<Option<Message>> {
        if self.early.is_none() && wait_readable(&self.stream, limit)? {
            self.read_early()?;
        }
        Ok(self.early.take())
    }

    /// Receives a message, which must be `expected`.
    pub fn expect(&mut self, expected: &Message) -> Result<()> {
        match self.receive()? {
            message if message == *expected => Ok(()),
            _ => Err(out_of_turn()),
        }
    }

    /// Fails if the peer has failed or gone. Does not wait for it to speak.
    pub fn check_peer(&mut self) -> Result<()> {
        loop {
            let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
            match rustix::net::recv(&self.stream, &mut [0u8], flags) {
                Err(Errno::AGAIN) => return Ok(()),
                Err(errno) => return Err(wire::explain(errno.into())),
                Ok(_) => self.read_early()?,
            }
        }
    }

    fn read_early(&mut self) -> Result<()> {
        match self.read()? {
            Message::Busy => self.peer_busy = Some(Instant::now()),
            _ if self.early.is_some() => return Err(out_of_turn()),
            message => self.early = Some(message),
        }
        Ok(())
    }

    fn read(&self) -> Result<Message> {
        match wire::read(&self.stream)? {
            Message::Failed(why) => {
                bail!("the peer failed: {}", why.replace(char::is_control, " "))
            }
            message => Ok(message),
        }
    }
}

pub fn out_of_turn() -> anyhow::Error {
    anyhow!("the peer sent a message out of turn")
}

/// Whether there is input within `limit`. A signal ends the wait early.
pub fn wait_readable(source: impl AsFd, limit: Duration) -> Result<bool> {
    match poll(&mut [PollFd::new(&source, PollFlags::IN)], Some(&limit.try_into()?)) {
        Err(Errno::INTR) => Ok(false),
        ready => Ok(ready? > 0),
    }
}

/// Both ends of a new loopback connection.
pub fn loopback() -> Result<[TcpStream; 2]> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let near = TcpStream::connect(listener.local_addr()?)?;
    loop {
        // Any local program could have connected first.
        let (far, address) = listener.accept()?;
        if address == near.local_addr()? {
            return Ok([near, far]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Channel, Channel) {
        let [near, far] = loopback().unwrap();
        let far = std::thread::spawn(|| Channel::greet(far).unwrap());
        (Channel::greet(near).unwrap(), far.join().unwrap())
    }

    fn wait_for_input(channel: &Channel) {
        channel.stream.peek(&mut [0]).unwrap();
    }

    #[test]
    fn checking_on_the_peer_loses_no_message() {
        let (mut near, mut far) = pair();
        near.check_peer().unwrap();
        far.send(&Message::Done).unwrap();
        wait_for_input(&near);
        near.check_peer().unwrap();
        assert_eq!(near.receive().unwrap(), Message::Done);
    }

    #[test]
    fn checking_on_the_peer_notices_its_end() {
        let (mut near, far) = pair();
        drop(far);
        wait_for_input(&near);
        assert_eq!(near.check_peer().unwrap_err().to_string(), wire::CLOSED);
    }

    #[test]
    fn a_failure_reaches_the_peer() {
        let (mut near, far) = pair();
        far.converse(|_| bail!("no such port")).unwrap_err();
        assert_eq!(near.receive().unwrap_err().to_string(), "the peer failed: no such port");
    }

    #[test]
    fn an_unexpected_message_is_refused() {
        let (mut near, mut far) = pair();
        far.send(&Message::Goodbye).unwrap();
        assert!(near.expect(&Message::Ready).unwrap_err().to_string().ends_with("out of turn"));
    }
}
