//! The messages of the communication manager. "Local" always means the message's sender.

use serde::{Deserialize, Serialize};

use crate::mad::{BASE_VERSION, Header, MAD_LENGTH, Mad, class, method};
use crate::{Gid, Padded};

pub const CLASS_VERSION: u8 = 2;

layout! {
    #[derive(Serialize, Deserialize)]
    struct Path [44] {
        local_lid: u16 = [0],
        remote_lid: u16 = [2],
        local_gid: Gid = [4],
        remote_gid: Gid = [20],
        flow_label: u32 = [36, 0, 20],
        rate: u8 = [39, 2, 6],
        traffic_class: u8 = [40],
        hop_limit: u8 = [41],
        sl: u8 = [42, 0, 4],
        subnet_local: bool = [42, 4, 1],
        ack_timeout: u8 = [43, 0, 5],
    }

    /// Asks for a connection.
    struct Req [232] {
        local_id: u32 = [0],
        vendor_id: u32 = [5, 0, 24],
        service_id: u64 = [8],
        guid: u64 = [16],
        qkey: u32 = [28],
        qpn: u32 = [32, 0, 24],
        responder_resources: u8 = [35],
        initiator_depth: u8 = [39],
        remote_response_timeout: u8 = [43, 0, 5],
        transport: u8 = [43, 5, 2],
        flow_control: bool = [43, 7, 1],
        /// The PSN that this side expects first.
        starting_psn: u32 = [44, 0, 24],
        local_response_timeout: u8 = [47, 0, 5],
        retry_count: u8 = [47, 5, 3],
        pkey: u16 = [48],
        mtu: u8 = [50, 0, 4],
        /// For the other side's QP.
        rnr_retry: u8 = [50, 5, 3],
        max_cm_retries: u8 = [51, 0, 4],
        srq: bool = [51, 4, 1],
        extended_transport: u8 = [51, 5, 3],
        primary: Path = [52],
        alternate: Path = [96],
        private_data: Padded<92> = [140],
    }

    /// Asks for more time to answer.
    struct Mra [232] {
        local_id: u32 = [0],
        remote_id: u32 = [4],
        subject: u8 = [8, 0, 2],
        service_timeout: u8 = [9, 0, 5],
        private_data: Padded<222> = [10],
    }

    struct Rej [232] {
        local_id: u32 = [0],
        remote_id: u32 = [4],
        subject: u8 = [8, 0, 2],
        info_length: u8 = [9, 0, 7],
        reason: u16 = [10],
        info: Padded<72> = [12],
        private_data: Padded<148> = [84],
    }

    /// Accepts a REQ.
    struct Rep [232] {
        local_id: u32 = [0],
        remote_id: u32 = [4],
        qkey: u32 = [8],
        qpn: u32 = [12, 0, 24],
        vendor_id_high: u8 = [15],
        vendor_id_middle: u8 = [19],
        starting_psn: u32 = [20, 0, 24],
        vendor_id_low: u8 = [23],
        responder_resources: u8 = [24],
        initiator_depth: u8 = [25],
        ack_delay: u8 = [26, 0, 5],
        failover: u8 = [26, 5, 2],
        flow_control: bool = [26, 7, 1],
        rnr_retry: u8 = [27, 0, 3],
        srq: bool = [27, 3, 1],
        guid: u64 = [28],
        private_data: Padded<196> = [36],
    }

    /// RTU, which answers a REP, or DREP, which answers a DREQ.
    struct Confirmation [232] {
        local_id: u32 = [0],
        remote_id: u32 = [4],
        private_data: Padded<224> = [8],
    }

    /// Asks to disconnect.
    struct Dreq [232] {
        local_id: u32 = [0],
        remote_id: u32 = [4],
        remote_qpn: u32 = [8, 0, 24],
        private_data: Padded<220> = [12],
    }

    /// Asks for the QP of a datagram service.
    struct SidrReq [232] {
        request_id: u32 = [0],
        pkey: u16 = [4],
        service_id: u64 = [8],
        private_data: Padded<216> = [16],
    }

    struct SidrRep [232] {
        request_id: u32 = [0],
        status: u8 = [4],
        info_length: u8 = [5],
        qpn: u32 = [8, 0, 24],
        service_id: u64 = [12],
        qkey: u32 = [20],
        info: Padded<72> = [24],
        private_data: Padded<136> = [96],
    }
}

impl Path {
    /// The same path, as its other end sees it.
    #[must_use]
    pub fn reversed(self) -> Self {
        Self {
            local_lid: self.remote_lid,
            remote_lid: self.local_lid,
            local_gid: self.remote_gid,
            remote_gid: self.local_gid,
            ..self
        }
    }
}

impl Req {
    pub fn is_xrc(&self) -> bool {
        (self.transport, self.extended_transport) == (transport::EXTENDED, transport::XRC)
    }
}

impl Rep {
    pub fn vendor_id(&self) -> u32 {
        u32::from_be_bytes([0, self.vendor_id_high, self.vendor_id_middle, self.vendor_id_low])
    }

    pub fn set_vendor_id(&mut self, vendor_id: u32) {
        [_, self.vendor_id_high, self.vendor_id_middle, self.vendor_id_low] =
            vendor_id.to_be_bytes();
    }
}

/// [`Req::transport`]
pub mod transport {
    pub const RC: u8 = 0;
    pub const UC: u8 = 1;
    /// `extended_transport` says which.
    pub const EXTENDED: u8 = 3;
    /// The only `extended_transport`.
    pub const XRC: u8 = 1;
}

/// The message that an MRA or a REJ is about.
pub mod subject {
    pub const REQ: u8 = 0;
    pub const REP: u8 = 1;
    pub const OTHER: u8 = 2;
}

/// [`Rej::reason`]
pub mod reason {
    pub const TIMEOUT: u16 = 4;
    pub const INVALID_SERVICE_ID: u16 = 8;
    pub const INVALID_TRANSPORT: u16 = 9;
    pub const STALE_CONNECTION: u16 = 10;
    pub const INVALID_GID: u16 = 12;
    pub const INVALID_MTU: u16 = 26;
    pub const CONSUMER: u16 = 28;
    pub const VENDOR_OPTION: u16 = 35;
}

/// [`SidrRep::status`]
pub mod sidr_status {
    pub const SUCCESS: u8 = 0;
    pub const UNSUPPORTED: u8 = 1;
    pub const REJECTED: u8 = 2;
}

macro_rules! bodies {
    ($($attribute:literal => $variant:ident($type:ident),)+) => {
        /// The attribute that a CM message carries.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Body {
            $($variant($type),)+
        }

        impl Body {
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => stringify!($variant),)+
                }
            }

            fn parse(attribute: u16, bytes: &[u8]) -> Option<Self> {
                match attribute {
                    $($attribute => $type::parse(bytes).map(Self::$variant),)+
                    _ => None,
                }
            }

            fn emit(&self) -> (u16, [u8; MAD_LENGTH - Header::LENGTH]) {
                match self {
                    $(Self::$variant(body) => ($attribute, body.emit()),)+
                }
            }
        }
    };
}

bodies! {
    0x10 => Req(Req),
    0x11 => Mra(Mra),
    0x12 => Rej(Rej),
    0x13 => Rep(Rep),
    0x14 => Rtu(Confirmation),
    0x15 => Dreq(Dreq),
    0x16 => Drep(Confirmation),
    0x17 => SidrReq(SidrReq),
    0x18 => SidrRep(SidrRep),
}

/// A whole CM MAD.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub tid: u64,
    /// Vendor options, in a REQ or a REP.
    pub modifier: u32,
    pub body: Body,
}

impl Message {
    /// Reads a CM MAD. `None` for anything but one whole MAD with a message listed in [`Body`].
    pub fn parse(mad: &[u8]) -> Option<Self> {
        if mad.len() != MAD_LENGTH {
            return None;
        }
        let header = Header::parse(mad)?;
        let body = Body::parse(header.attribute, &mad[Header::LENGTH..])?;
        let message = Self { tid: header.tid, modifier: header.modifier, body };
        let kind = (header.base_version, header.class, header.class_version, header.method);
        (kind == (BASE_VERSION, class::CM, CLASS_VERSION, method::SEND)).then_some(message)
    }

    pub fn emit(&self) -> Mad {
        let (attribute, body) = self.body.emit();
        let header = Header {
            base_version: BASE_VERSION,
            class: class::CM,
            class_version: CLASS_VERSION,
            method: method::SEND,
            tid: self.tid,
            attribute,
            modifier: self.modifier,
            ..Header::default()
        };
        let mut mad = [0; MAD_LENGTH];
        mad[..Header::LENGTH].copy_from_slice(&header.emit());
        mad[Header::LENGTH..].copy_from_slice(&body);
        mad
    }
}
