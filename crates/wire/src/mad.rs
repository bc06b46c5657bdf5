//! Management datagrams, and the header of RMPP, which carries longer messages in several.

pub const MAD_LENGTH: usize = 256;
pub const BASE_VERSION: u8 = 1;
/// The QP of every class but subnet management.
pub const GSI_QPN: u32 = 1;
/// The Q_Key of every datagram for QP1.
pub const GSI_QKEY: u32 = 0x8001_0000;

/// The bytes of one management datagram.
pub type Mad = [u8; MAD_LENGTH];

pub mod class {
    pub const SUBNET: u8 = 0x01;
    pub const SUBNET_DIRECTED: u8 = 0x81;
    pub const SUBNET_ADMINISTRATION: u8 = 0x03;
    pub const PERFORMANCE: u8 = 0x04;
    pub const CM: u8 = 0x07;
    /// The vendor classes that have an OUI.
    pub const VENDOR: std::ops::RangeInclusive<u8> = 0x30..=0x4f;

    /// The QP that a class uses.
    pub fn qpn(class: u8) -> u32 {
        u32::from(!matches!(class, SUBNET | SUBNET_DIRECTED))
    }

    /// Where data starts in each segment, for the classes that have RMPP.
    pub fn rmpp_data_offset(class: u8) -> Option<usize> {
        match class {
            SUBNET_ADMINISTRATION => Some(56),
            // Device management, device administration, and boot information.
            0x06 | 0x10 | 0x12 => Some(64),
            _ => VENDOR.contains(&class).then_some(40),
        }
    }
}

pub mod method {
    pub const GET: u8 = 0x01;
    pub const SET: u8 = 0x02;
    pub const SEND: u8 = 0x03;
    pub const TRAP: u8 = 0x05;
    pub const TRAP_REPRESS: u8 = 0x07;
    pub const GET_TABLE: u8 = 0x12;
    pub const DELETE: u8 = 0x15;
    /// Answers both Get and Set.
    pub const GET_RESPONSE: u8 = 0x81;
    pub const RESPONSE_BIT: u8 = 0x80;
}

pub mod status {
    pub const BAD_VERSION: u16 = 0x04;
    pub const UNSUPPORTED_ATTRIBUTE: u16 = 0x0c;
    pub const INVALID_VALUE: u16 = 0x1c;
    /// In a directed-route MAD: it is on its way back.
    pub const RETURNING: u16 = 0x8000;
}

layout! {
    struct Header [24] {
        base_version: u8 = [0],
        class: u8 = [1],
        class_version: u8 = [2],
        method: u8 = [3],
        status: u16 = [4],
        class_specific: u16 = [6],
        tid: u64 = [8],
        attribute: u16 = [16],
        modifier: u32 = [20],
    }

    /// Follows the common header, in the classes that have RMPP.
    struct RmppHeader [12] {
        version: u8 = [0],
        kind: u8 = [1],
        response_time: u8 = [2, 0, 5],
        last: bool = [2, 5, 1],
        first: bool = [2, 6, 1],
        active: bool = [2, 7, 1],
        status: u8 = [3],
        /// From 1.
        segment: u32 = [4],
        /// The payload's length in DATA; the last segment of the new window in an ACK.
        length_or_window: u32 = [8],
    }
}

layout! {
    /// Without the fields for redirection and traps.
    struct ClassPortInfo [72] {
        base_version: u8 = [0],
        class_version: u8 = [1],
        capabilities: u16 = [2],
        response_time: u8 = [7, 3, 5],
    }
}

impl ClassPortInfo {
    pub const ATTRIBUTE: u16 = 0x01;
}

impl Header {
    /// The header of the response.
    #[must_use]
    pub fn answered(self, status: u16) -> Self {
        let method = if self.method == method::SET { method::GET } else { self.method };
        let direction = if self.class == class::SUBNET_DIRECTED { status::RETURNING } else { 0 };
        Self { method: method | method::RESPONSE_BIT, status: status | direction, ..self }
    }

    pub fn is_response(&self) -> bool {
        self.method & method::RESPONSE_BIT != 0 || self.method == method::TRAP_REPRESS
    }
}

impl RmppHeader {
    pub const VERSION: u8 = 1;
    pub const NO_RESPONSE_TIME: u8 = 0x1f;
    /// Payload lengths count from here, so they include the class's own header.
    pub const END: usize = Header::LENGTH + Self::LENGTH;

    pub const DATA: u8 = 1;
    pub const ACK: u8 = 2;
    pub const STOP: u8 = 3;
    pub const ABORT: u8 = 4;

    /// The header of a MAD that is part of a transfer.
    pub fn of(mad: &[u8]) -> Option<Self> {
        class::rmpp_data_offset(Header::parse(mad)?.class)?;
        Self::parse(&mad[Header::LENGTH..]).filter(|header| header.active)
    }
}

/// Why a transfer was stopped or aborted.
pub mod rmpp_status {
    pub const OUT_OF_RESOURCES: u8 = 1;
    pub const TOO_SLOW: u8 = 118;
    pub const BAD_LENGTH: u8 = 119;
    pub const BAD_SEGMENT: u8 = 120;
    pub const BAD_TYPE: u8 = 121;
    pub const WINDOW_TOO_SMALL: u8 = 122;
    pub const SEGMENT_TOO_BIG: u8 = 123;
    pub const BAD_STATUS: u8 = 124;
    pub const BAD_VERSION: u8 = 125;
}

/// The OUI of a MAD in a vendor class.
pub fn vendor_oui(mad: &[u8]) -> Option<u32> {
    let &[high, middle, low] = mad.get(37..40)? else { return None };
    class::VENDOR.contains(&mad[1]).then(|| u32::from_be_bytes([0, high, middle, low]))
}
