//! One end of a socket test: a child process that reports to its parent on standard output.

use std::io::{Write, stdout};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use anyhow::{Context, Result};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};

use super::link::{Link, Tally};
use super::{SocketTest, integrity, stream};

/// Which end of a socket test a process is.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Client,
    Server,
}

impl Role {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Client => "client",
            Self::Server => "server",
        }
    }
}

/// A line of JSON from an end to its parent.
#[derive(Serialize, Deserialize)]
pub enum News {
    Listening(u16),
    Progress,
    Done(Tally),
    Failed(String),
}

impl News {
    fn tell(&self) -> Result<()> {
        Ok(writeln!(stdout(), "{}", serde_json::to_string(self)?)?)
    }
}

/// Plays one end. The client connects to `port`; the server picks its own.
pub fn play(test: SocketTest, role: Role, port: u16) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let outcome = connect(role, port).and_then(|socket| {
        // A parent that is gone needs no news.
        let mut link = Link::new(socket, || drop(News::Progress.tell()))?;
        run(test, role, &mut link)
    });
    outcome.map_or_else(|error| News::Failed(format!("{error:#}")), News::Done).tell()
}

fn connect(role: Role, port: u16) -> Result<TcpStream> {
    if role == Role::Client {
        return TcpStream::connect((Ipv4Addr::LOCALHOST, port)).context("cannot connect");
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen")?;
    News::Listening(listener.local_addr()?.port()).tell()?;
    Ok(listener.accept().context("cannot accept")?.0)
}

fn run(test: SocketTest, role: Role, link: &mut Link) -> Result<Tally> {
    match (test, role) {
        (SocketTest::Stream { size, writes }, Role::Client) => stream::send(link, size, writes),
        (SocketTest::Stream { size, writes }, Role::Server) => stream::receive(link, size, writes),
        (SocketTest::Integrity { seed, random_exchanges }, _) => {
            integrity::run(link, role, seed, random_exchanges)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    fn both(client: SocketTest, server: SocketTest) -> [Result<Tally>; 2] {
        let [mut near, mut far] = Link::pair();
        let server = thread::spawn(move || run(server, Role::Server, &mut far));
        let client = run(client, Role::Client, &mut near);
        drop(near);
        [client, server.join().unwrap()]
    }

    #[test]
    fn a_stream_is_counted_and_seen_to_take_tcp() {
        let test = SocketTest::Stream { size: 1000, writes: 50 };
        let [sender, receiver] = both(test, test).map(Result::unwrap);
        assert_eq!((sender.bytes, receiver.bytes), (50_000, 50_000));
        assert!(sender.calls >= 50);
        for end in [sender, receiver] {
            assert_eq!(end.kernel_tcp_bytes, end.received_bytes);
        }
    }

    #[test]
    fn a_short_stream_fails() {
        let [mut near, mut far] = Link::pair();
        let receiver = thread::spawn(move || stream::receive(&mut far, 1000, 50));
        stream::send_warm_up(&mut near, 1000).unwrap();
        near.write_all(&[0; 49_000]).unwrap();
        drop(near);
        let complaint = receiver.join().unwrap().unwrap_err().to_string();
        assert_eq!(complaint, "received 49000 bytes instead of 50000");
    }

    #[test]
    fn integrity_passes_over_tcp() {
        let test = SocketTest::Integrity { seed: 1, random_exchanges: 2000 };
        let [client, server] = both(test, test).map(Result::unwrap);
        assert_eq!(client.exchanges, 6 + 1031 + 2000);
        assert_eq!((client.exchanges, client.bytes), (server.exchanges, server.bytes));
    }

    #[test]
    fn wrong_bytes_are_named_with_their_exchange_and_seed() {
        let [one, two] = [1, 2].map(|seed| SocketTest::Integrity { seed, random_exchanges: 0 });
        let [_, server] = both(one, two);
        let complaint = format!("{:#}", server.unwrap_err());
        let expected = "exchange 0, a record of 12296 bytes, seed 2: byte 8 is wrong";
        assert!(complaint.starts_with(expected), "{complaint}");
    }
}
