//! The set-up exchange's bytes: a greeting each way, then messages that each follow their length.

use std::io::{self, ErrorKind, Read, Write};
use std::net::IpAddr;

use anyhow::{Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::plan::{Step, Test};
use crate::storm::Storm;
use crate::verbs::Address;

const MAGIC: &[u8; 12] = b"softib bench";
/// Changes whenever [`Message`], or the meaning of anything in it, does.
const VERSION: u32 = 2;
const MAX_LENGTH: u32 = 1 << 20;

pub const CLOSED: &str = "the peer closed the connection";

/// A message of the set-up exchange.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// Client: set up this test, in place of any earlier one.
    Open { test: Test, largest: u32, address: Address },
    /// Server: my queue pairs are connected to yours.
    Opened(Address),
    /// Client: prepare for this step.
    Begin(Step),
    /// Server: go ahead.
    Ready,
    /// Client: my requests have completed. Server, in reply: mine too, and the data was right.
    Done,
    /// Client: no more tests.
    Goodbye,
    /// Either end, as its last word.
    Failed(String),
    /// Client: listen on this rdma_cm address, for the only test of this run.
    OpenStorm { storm: Storm, address: IpAddr },
    /// Server: on this rdma_cm port.
    Listening(u16),
    /// Either end, at any time in a storm: I am getting on, though you may not see it.
    Busy,
}

pub fn write_greeting(mut to: impl Write) -> Result<()> {
    to.write_all(&[&MAGIC[..], &VERSION.to_be_bytes()].concat()).map_err(explain)
}

/// Checks that the peer is this version of `softib bench`.
pub fn read_greeting(mut from: impl Read) -> Result<()> {
    // Byte by byte, so that a stranger who says less than we expect is still recognised as one.
    for &expected in MAGIC {
        ensure!(read_array(&mut from)? == [expected], "the peer is not softib bench");
    }
    let version = u32::from_be_bytes(read_array(from)?);
    ensure!(
        version == VERSION,
        "the peer speaks version {version} of softib bench's protocol, and this end version {VERSION}"
    );
    Ok(())
}

pub fn write(mut to: impl Write, message: &Message) -> Result<()> {
    let body = postcard::to_allocvec(message).map_err(|error| anyhow!("{error}"))?;
    let length = u32::try_from(body.len())?;
    to.write_all(&[&length.to_be_bytes()[..], &body].concat()).map_err(explain)
}

pub fn read(mut from: impl Read) -> Result<Message> {
    let length = u32::from_be_bytes(read_array(&mut from)?);
    ensure!(length <= MAX_LENGTH, "the peer announced a {length}-byte message, which is too long");
    let mut body = Vec::new();
    let got = from.take(length.into()).read_to_end(&mut body).map_err(explain)?;
    ensure!(got == length as usize, "{CLOSED} after {got} of a message's {length} bytes");
    match postcard::take_from_bytes(&body) {
        Ok((message, [])) => Ok(message),
        _ => bail!("the peer sent a malformed message"),
    }
}

fn read_array<const N: usize>(mut from: impl Read) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).map_err(explain)?;
    Ok(bytes)
}

/// Says what an error of the connection means for the test.
pub fn explain(error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
            anyhow!(CLOSED)
        }
        ErrorKind::WouldBlock => anyhow!("the peer sent no greeting: is it softib bench?"),
        _ => anyhow!("lost the connection to the peer: {error}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BEGIN: Message = Message::Begin(Step { size: 65_536, count: 1000, slots: 4, first: 9 });

    /// Moves one byte for each call, and is interrupted before each.
    struct Trickle<T>(T, bool);

    impl<T> Trickle<T> {
        fn allowance(&mut self, wanted: usize) -> io::Result<usize> {
            self.1 = !self.1;
            if self.1 { Err(ErrorKind::Interrupted.into()) } else { Ok(wanted.min(1)) }
        }
    }

    impl<T: Read> Read for Trickle<T> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let length = self.allowance(buffer.len())?;
            self.0.read(&mut buffer[..length])
        }
    }

    impl<T: Write> Write for Trickle<T> {
        fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
            let length = self.allowance(buffer.len())?;
            self.0.write(&buffer[..length])
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    fn conversation() -> Vec<u8> {
        let mut to = Trickle(Vec::new(), false);
        write_greeting(&mut to).unwrap();
        write(&mut to, &BEGIN).unwrap();
        to.0
    }

    fn listen(mut from: impl Read) -> Result<Message, String> {
        read_greeting(&mut from).and_then(|()| read(from)).map_err(|error| error.to_string())
    }

    #[test]
    fn survives_short_and_interrupted_transfers() {
        assert_eq!(listen(Trickle(&conversation()[..], false)), Ok(BEGIN));
    }

    #[test]
    fn says_that_the_peer_closed_wherever_it_did() {
        let whole = conversation();
        for length in 0..whole.len() {
            let error = listen(&whole[..length]).unwrap_err();
            assert!(error.starts_with(CLOSED), "after {length} bytes: {error}");
        }
    }

    #[test]
    fn recognises_another_program() {
        for stranger in ["0001:000011:c27336:00000000", "SSH-2.0", "no"] {
            assert_eq!(listen(stranger.as_bytes()).unwrap_err(), "the peer is not softib bench");
        }
    }

    #[test]
    fn names_another_version() {
        let mut bytes = conversation();
        bytes[MAGIC.len() + 3] = 99;
        assert!(listen(&bytes[..]).unwrap_err().starts_with("the peer speaks version 99 "));
    }

    #[test]
    fn refuses_bad_lengths_and_bodies() {
        let complaint = |bytes: &[u8]| read(bytes).unwrap_err().to_string();
        assert!(complaint(&[0xff; 4]).ends_with("too long"));
        for bytes in [&[0, 0, 0, 0][..], &[0, 0, 0, 1, 99], &[0, 0, 0, 2, 3, 3]] {
            assert_eq!(complaint(bytes), "the peer sent a malformed message");
        }
    }
}
