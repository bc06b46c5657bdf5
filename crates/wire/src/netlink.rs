//! Netlink's framing of messages and attributes, which is in the host's byte order.

/// Of a message's header.
pub mod flag {
    pub const REQUEST: u16 = 0x1;
    /// The message is a part of a dump.
    pub const MULTI: u16 = 0x2;
    pub const ACK: u16 = 0x4;
    pub const DUMP: u16 = 0x300;
    /// An acknowledgement that quotes only the request's header.
    pub const CAPPED: u16 = 0x100;
}

const ERROR: u16 = 2;
const DONE: u16 = 3;
/// The types below this are netlink's own.
const FIRST_TYPE: u16 = 0x10;
const HEADER: usize = 16;
const ATTRIBUTE_HEADER: usize = 4;
/// An attribute's type without its flags.
const TYPE_MASK: u16 = 0x3fff;

/// A message from a program.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub kind: u16,
    pub flags: u16,
    sequence: u32,
    header: &'a [u8],
    body: &'a [u8],
}

impl<'a> Request<'a> {
    /// The messages of a datagram, up to the first whose length is wrong.
    pub fn parse_all(mut datagram: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let length = u32::from_ne_bytes(*datagram.first_chunk()?) as usize;
            let (header, body) = take(&mut datagram, length)?.split_at_checked(HEADER)?;
            Some(Self {
                kind: u16::from_ne_bytes(*header[4..].first_chunk()?),
                flags: u16::from_ne_bytes(*header[6..].first_chunk()?),
                sequence: u32::from_ne_bytes(*header[8..].first_chunk()?),
                header,
                body,
            })
        })
    }

    /// Whether it asks anything of the family. Other messages are at most acknowledged.
    pub fn is_command(&self) -> bool {
        self.flags & flag::REQUEST != 0 && self.kind >= FIRST_TYPE
    }

    pub fn is_dump(&self) -> bool {
        self.flags & flag::DUMP != 0
    }

    /// The value of the first attribute of that type.
    pub fn attribute(&self, wanted: u16) -> Option<&'a [u8]> {
        let mut rest = self.body;
        loop {
            let length = u16::from_ne_bytes(*rest.first_chunk()?).into();
            let (header, value) = take(&mut rest, length)?.split_at_checked(ATTRIBUTE_HEADER)?;
            if u16::from_ne_bytes([header[2], header[3]]) & TYPE_MASK == wanted {
                return Some(value);
            }
        }
    }

    pub fn u32(&self, wanted: u16) -> Option<u32> {
        Some(u32::from_ne_bytes(*self.attribute(wanted)?.first_chunk()?))
    }

    pub fn text(&self, wanted: u16) -> Option<&'a str> {
        str::from_utf8(self.attribute(wanted)?.split(|byte| *byte == 0).next()?).ok()
    }

    /// The datagrams that carry `outcome`, the replies or an errno, to the socket with id `port`.
    pub fn answer(&self, port: u32, outcome: Result<Vec<Attributes>, i32>) -> Vec<Vec<u8>> {
        let message = |kind: u16, flags: u16, body: &[u8]| {
            let length = (HEADER + body.len()) as u32;
            let mut bytes = length.to_ne_bytes().to_vec();
            bytes.extend([kind, flags].map(u16::to_ne_bytes).as_flattened());
            bytes.extend([self.sequence, port].map(u32::to_ne_bytes).as_flattened());
            bytes.extend(body);
            bytes
        };
        let acknowledgement = |errno: i32| {
            message(ERROR, flag::CAPPED, &[&(-errno).to_ne_bytes(), self.header].concat())
        };
        let replies = match outcome {
            Ok(replies) => replies,
            Err(errno) => return vec![acknowledgement(errno)],
        };
        let is_dump = self.is_command() && self.is_dump();
        let flags = if is_dump { flag::MULTI } else { 0 };
        let mut datagrams: Vec<_> =
            replies.iter().map(|reply| message(self.kind, flags, &reply.0)).collect();
        if is_dump {
            datagrams.push(message(DONE, flag::MULTI, &[0; 4]));
        } else if self.flags & flag::ACK != 0 {
            datagrams.push(acknowledgement(0));
        }
        datagrams
    }
}

/// Takes `length` bytes off the front, and the padding after them.
fn take<'a>(bytes: &mut &'a [u8], length: usize) -> Option<&'a [u8]> {
    let taken = bytes.get(..length)?;
    *bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
    Some(taken)
}

/// The body of a reply, or of a nested attribute.
#[derive(Clone, Debug, Default)]
pub struct Attributes(Vec<u8>);

impl Attributes {
    /// Adds an attribute, with its header and padding.
    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        let length = (ATTRIBUTE_HEADER + value.len()) as u16;
        self.0.extend([length, kind].map(u16::to_ne_bytes).as_flattened());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn u8(self, kind: u16, value: u8) -> Self {
        self.bytes(kind, &[value])
    }

    pub fn u32(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_ne_bytes())
    }

    pub fn u64(self, kind: u16, value: u64) -> Self {
        self.bytes(kind, &value.to_ne_bytes())
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    /// A `table` attribute that holds an `entry` attribute for each of `rows`.
    pub fn table(self, [table, entry]: [u16; 2], rows: impl IntoIterator<Item = Self>) -> Self {
        let rows = rows.into_iter().fold(Self::default(), |all, row| all.bytes(entry, &row.0));
        self.bytes(table, &rows.0)
    }

    pub fn append(mut self, more: &Self) -> Self {
        self.0.extend(&more.0);
        self
    }
}

/// The abstract name of an end of the Unix socket pair that stands for a netlink socket.
///
/// The name is all the state that the library needs, so it follows the socket through `dup`, `fork`
/// and `exec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SocketName {
    /// The program's port id. The daemon's end has the one that applies until the program binds.
    pub port: u32,
    /// Of this end, which makes the name unique.
    pub inode: u64,
}

impl SocketName {
    /// Starts the name. It is short enough to show in a buffer the size of a `sockaddr_nl`.
    pub const MARK: &[u8; 9] = b"softib-nl";

    pub fn emit(self) -> Vec<u8> {
        [Self::MARK, format!("-{}-{}", self.port, self.inode).as_bytes()].concat()
    }

    pub fn parse(name: &[u8]) -> Option<Self> {
        let numbers = str::from_utf8(name.strip_prefix(Self::MARK)?).ok()?;
        let (port, inode) = numbers.strip_prefix('-')?.split_once('-')?;
        Some(Self { port: port.parse().ok()?, inode: inode.parse().ok()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_length_ends_the_parse() {
        let mut message = [0; 24];
        message[16..].copy_from_slice(&Attributes::default().u32(1, 7).0);
        for length in 0..40_u32 {
            message[..4].copy_from_slice(&length.to_ne_bytes());
            let values: Vec<_> = Request::parse_all(&message).map(|one| one.u32(1)).collect();
            match length {
                16..24 => assert_eq!(values, [None]),
                24 => assert_eq!(values, [Some(7)]),
                _ => assert_eq!(values, []),
            }
        }
    }
}
