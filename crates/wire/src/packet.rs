//! A packet from its base transport header to its payload.

use serde::{Deserialize, Serialize};

use crate::Psn;

pub const BTH_LENGTH: usize = 12;
pub const LONGEST_PAYLOAD: usize = 4096;

/// The upper three bits of the opcode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Service {
    #[default]
    Rc = 0x00,
    Uc = 0x20,
    Ud = 0x60,
    Xrc = 0xa0,
}

impl Service {
    /// Whether its requests are acknowledged.
    pub fn is_reliable(self) -> bool {
        matches!(self, Self::Rc | Self::Xrc)
    }
}

/// What a packet's opcode asks for or answers. Only a message's last packet tells of immediate data
/// or an invalidation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    #[default]
    Send,
    SendWithImmediate,
    SendWithInvalidate,
    Write,
    WriteWithImmediate,
    Read,
    CompareSwap,
    FetchAdd,
    /// A READ response with no payload answers it.
    AtomicWrite,
    ReadResponse,
    Acknowledge,
    AtomicAcknowledge,
}

/// By the lower five bits of the opcode: the operation, and whether it is first and last.
const OPCODES: [Option<(Operation, bool, bool)>; 30] = {
    use Operation::*;
    [
        Some((Send, true, false)),
        Some((Send, false, false)),
        Some((Send, false, true)),
        Some((SendWithImmediate, false, true)),
        Some((Send, true, true)),
        Some((SendWithImmediate, true, true)),
        Some((Write, true, false)),
        Some((Write, false, false)),
        Some((Write, false, true)),
        Some((WriteWithImmediate, false, true)),
        Some((Write, true, true)),
        Some((WriteWithImmediate, true, true)),
        Some((Read, true, true)),
        Some((ReadResponse, true, false)),
        Some((ReadResponse, false, false)),
        Some((ReadResponse, false, true)),
        Some((ReadResponse, true, true)),
        Some((Acknowledge, true, true)),
        Some((AtomicAcknowledge, true, true)),
        Some((CompareSwap, true, true)),
        Some((FetchAdd, true, true)),
        None,
        Some((SendWithInvalidate, false, true)),
        Some((SendWithInvalidate, true, true)),
        None,
        None,
        None,
        None,
        None,
        Some((AtomicWrite, true, true)),
    ]
};

impl Operation {
    pub fn is_response(self) -> bool {
        matches!(self, Self::ReadResponse | Self::Acknowledge | Self::AtomicAcknowledge)
    }

    fn is_write(self) -> bool {
        matches!(self, Self::Write | Self::WriteWithImmediate | Self::AtomicWrite)
    }

    fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }

    fn has_payload(self) -> bool {
        !self.is_atomic()
            && !matches!(self, Self::Read | Self::Acknowledge | Self::AtomicAcknowledge)
    }
}

/// [`Header::syndrome`]
pub mod syndrome {
    pub const KIND: u8 = 0x60;
    /// With no count of credits.
    pub const ACK: u8 = 0x1f;
    /// The lower five bits are the timer.
    pub const NOT_READY: u8 = 0x20;
    pub const SEQUENCE: u8 = 0x60;
    pub const INVALID_REQUEST: u8 = 0x61;
    pub const REMOTE_ACCESS: u8 = 0x62;
    pub const REMOTE_OPERATION: u8 = 0x63;
}

/// The base header and its extensions. Fields that the operation lacks are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub service: Service,
    pub operation: Operation,
    pub first: bool,
    pub last: bool,
    pub solicited: bool,
    pub migrated: bool,
    pub wants_ack: bool,
    pub pkey: u16,
    pub dest_qpn: u32,
    pub psn: Psn,
    /// DETH.
    pub qkey: u32,
    pub source_qpn: u32,
    /// XRCETH.
    pub srqn: u32,
    /// RETH, and but for the length AtomicETH.
    pub address: u64,
    pub key: u32,
    pub length: u32,
    pub swap_or_add: u64,
    pub compare: u64,
    /// AETH and AtomicAckETH.
    pub syndrome: u8,
    pub msn: u32,
    pub original: u64,
    /// Or the key to invalidate.
    pub immediate: u32,
}

/// Reads or writes the next big-endian field.
trait Cursor {
    fn bytes<const N: usize>(&mut self, bytes: [u8; N]) -> Option<[u8; N]>;

    fn word(&mut self, word: &mut u32) -> Option<()> {
        self.bytes(word.to_be_bytes()).map(|bytes| *word = u32::from_be_bytes(bytes))
    }

    fn double(&mut self, word: &mut u64) -> Option<()> {
        self.bytes(word.to_be_bytes()).map(|bytes| *word = u64::from_be_bytes(bytes))
    }

    /// A byte, and a number of 24 bits.
    fn split(&mut self, byte: &mut u8, number: &mut u32) -> Option<()> {
        let mut word = u32::from(*byte) << 24 | *number & 0xff_ffff;
        self.word(&mut word).map(|()| (*byte, *number) = ((word >> 24) as u8, word & 0xff_ffff))
    }
}

impl Cursor for &[u8] {
    fn bytes<const N: usize>(&mut self, _: [u8; N]) -> Option<[u8; N]> {
        let front;
        (front, *self) = self.split_first_chunk()?;
        Some(*front)
    }
}

impl Cursor for Vec<u8> {
    fn bytes<const N: usize>(&mut self, bytes: [u8; N]) -> Option<[u8; N]> {
        self.extend_from_slice(&bytes);
        Some(bytes)
    }
}

impl Header {
    /// What follows the BTH's first word.
    fn fields(&mut self, cursor: &mut impl Cursor) -> Option<()> {
        use Operation::*;
        let operation = self.operation;
        let mut ack = u8::from(self.wants_ack) << 7;
        let mut psn = self.psn.value();
        cursor.split(&mut 0, &mut self.dest_qpn)?;
        cursor.split(&mut ack, &mut psn)?;
        self.wants_ack = ack >> 7 != 0;
        self.psn = Psn::new(psn);
        if self.service == Service::Ud {
            cursor.word(&mut self.qkey)?;
            cursor.split(&mut 0, &mut self.source_qpn)?;
        }
        if self.service == Service::Xrc && !operation.is_response() {
            cursor.split(&mut 0, &mut self.srqn)?;
        }
        if operation == Read || operation.is_atomic() || (operation.is_write() && self.first) {
            cursor.double(&mut self.address)?;
            cursor.word(&mut self.key)?;
            if operation.is_atomic() {
                cursor.double(&mut self.swap_or_add)?;
                cursor.double(&mut self.compare)?;
            } else {
                cursor.word(&mut self.length)?;
            }
        }
        if operation.is_response() && (self.first || self.last) {
            cursor.split(&mut self.syndrome, &mut self.msn)?;
        }
        match operation {
            AtomicAcknowledge => cursor.double(&mut self.original),
            SendWithImmediate | SendWithInvalidate | WriteWithImmediate => {
                cursor.word(&mut self.immediate)
            }
            _ => Some(()),
        }
    }

    /// Reads a packet's transport headers, and gives them with its payload. `bytes` end before the
    /// ICRC. `None` if they are not a packet of RC, UC, UD or XRC.
    pub fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (&[opcode, bits, high, low], mut rest) = bytes.split_first_chunk()?;
        let code = opcode & 0x1f;
        let service = match (opcode - code, code) {
            (0x00, _) => Service::Rc,
            // Verbs allow UC a SEND with invalidate, but give it no opcodes. RC's serve.
            (0x20, ..12 | 22 | 23) => Service::Uc,
            (0x60, 4 | 5) => Service::Ud,
            (0xa0, _) => Service::Xrc,
            _ => return None,
        };
        let (operation, first, last) = (*OPCODES.get(usize::from(code))?)?;
        let solicited = bits & 0x80 != 0;
        let migrated = bits & 0x40 != 0;
        let pkey = u16::from_be_bytes([high, low]);
        let mut header =
            Self { service, operation, first, last, solicited, migrated, pkey, ..Self::default() };
        header.fields(&mut rest)?;
        let payload = &rest[..rest.len().checked_sub(usize::from(bits >> 4 & 3))?];
        let room = if operation.has_payload() { LONGEST_PAYLOAD } else { 0 };
        let is_version_0 = bits & 0xf == 0;
        (is_version_0 && bytes.len().is_multiple_of(4) && payload.len() <= room)
            .then_some((header, payload))
    }

    /// Appends the packet, padded, without its ICRC.
    ///
    /// # Panics
    /// If no opcode has this operation at this place in a message.
    pub fn emit(mut self, payload: &[u8], to: &mut Vec<u8>) {
        let wanted = Some((self.operation, self.first, self.last));
        let code = OPCODES.iter().position(|known| *known == wanted).expect("the opcode exists");
        let padding = payload.len().wrapping_neg() % 4;
        let bits =
            u8::from(self.solicited) << 7 | u8::from(self.migrated) << 6 | (padding as u8) << 4;
        let [high, low] = self.pkey.to_be_bytes();
        to.extend_from_slice(&[self.service as u8 | code as u8, bits, high, low]);
        self.fields(to);
        to.extend_from_slice(payload);
        to.extend_from_slice(&[0; 3][..padding]);
    }
}
