//! What librdmacm asks of the daemon, and the events that come back.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use softib_transport::{AddressVector, QpState, QpType};
use softib_wire::cm::Path;
use softib_wire::{Endpoint, Host, Mtu, PortSpace};

use super::MemberId;
use super::QpRequest;

/// A program numbers its own ids, so that making one needs no call. Those of requests are the
/// daemon's, and have no member in their upper half.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct IdHandle(pub u64);

impl IdHandle {
    pub fn of_member(member: MemberId, number: u32) -> Self {
        Self(u64::from(member.0) << 32 | u64::from(number))
    }

    pub fn is_of(self, member: MemberId) -> bool {
        self.0 >> 32 == u64::from(member.0)
    }
}

/// Comes with an id's first call.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NewId {
    pub channel: u32,
    pub space: PortSpace,
    pub qp_type: QpType,
}

/// An address as a program gives it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Place {
    pub endpoint: Endpoint,
    /// Whether the program's network namespace has it, which only the program can find out.
    pub is_local: bool,
}

/// The parameters that one side brings to a connection or a lookup, as in `rdma_conn_param`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ConnParam {
    pub qpn: u32,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: bool,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub srq: bool,
    pub vendor_id: u32,
    pub vendor_options: u32,
    pub private_data: Vec<u8>,
}

/// A setting of an rdma_cm id.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum IdOption {
    TypeOfService(u8),
    ReuseAddress(bool),
    FamilyOnly(bool),
    AckTimeout(u8),
    /// These two make a new RC id that of an XRC_SEND or an XRC_RECV QP.
    XrcSend,
    XrcReceive,
}

/// A `qp` is the id's own, which the daemon takes through its states. The caller holds its lock.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum IdRequest {
    SetOption(IdOption),
    /// Answered with the route.
    Bind(Place),
    /// Answered with the route. Other network namespaces reach the listener by these addresses.
    Listen {
        interfaces: Vec<IpAddr>,
    },
    ResolveAddress {
        source: Option<Place>,
        destination: Place,
    },
    /// With the path that the program has chosen, if it has.
    ResolveRoute(Option<(Path, Mtu)>),
    /// Answered with what takes a QP to that state.
    Transition(QpState),
    /// Answered with the number of a QP that is ready for receives, and if UD for sends too.
    CreateQp(QpRequest),
    Connect(ConnParam),
    Accept {
        conn_param: ConnParam,
        qp: Option<u32>,
    },
    Establish {
        qp: Option<u32>,
    },
    Reject {
        reason: u16,
        private_data: Vec<u8>,
    },
    NotifyEstablished,
    Disconnect {
        qp: Option<u32>,
    },
    /// `membership` is the program's number for it.
    Join {
        membership: u32,
        group: Host,
    },
    Leave {
        membership: u32,
    },
    Migrate {
        channel: u32,
    },
    /// Queues an event of the program's own.
    Post {
        kind: CmEventKind,
        status: i32,
        argument: u64,
    },
    Destroy,
}

/// Where an id is, and where it leads, as far as that is known.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct IdRoute {
    /// Among the member's adapters.
    pub adapter: Option<u32>,
    pub local: Option<Endpoint>,
    pub remote: Option<Endpoint>,
    /// Only its GIDs count until there is an MTU.
    pub path: Path,
    pub mtu: Option<Mtu>,
}

/// The type of a [`CmEvent`]. The discriminants are librdmacm's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CmEventKind {
    AddressResolved = 0,
    AddressError = 1,
    RouteResolved = 2,
    ConnectRequest = 4,
    ConnectResponse = 5,
    ConnectError = 6,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
    DeviceRemoval = 11,
    MulticastJoin = 12,
    MulticastError = 13,
    TimewaitExit = 15,
    AddressInfoResolved = 16,
    AddressInfoError = 17,
    User = 18,
    Internal = 19,
}

impl CmEventKind {
    /// Its constant, without `RDMA_CM_EVENT_`.
    pub fn name(self) -> &'static str {
        match self {
            Self::AddressResolved => "ADDR_RESOLVED",
            Self::AddressError => "ADDR_ERROR",
            Self::RouteResolved => "ROUTE_RESOLVED",
            Self::ConnectRequest => "CONNECT_REQUEST",
            Self::ConnectResponse => "CONNECT_RESPONSE",
            Self::ConnectError => "CONNECT_ERROR",
            Self::Unreachable => "UNREACHABLE",
            Self::Rejected => "REJECTED",
            Self::Established => "ESTABLISHED",
            Self::Disconnected => "DISCONNECTED",
            Self::DeviceRemoval => "DEVICE_REMOVAL",
            Self::MulticastJoin => "MULTICAST_JOIN",
            Self::MulticastError => "MULTICAST_ERROR",
            Self::TimewaitExit => "TIMEWAIT_EXIT",
            Self::AddressInfoResolved => "ADDRINFO_RESOLVED",
            Self::AddressInfoError => "ADDRINFO_ERROR",
            Self::User => "USER",
            Self::Internal => "INTERNAL",
        }
    }
}

/// What a CM event carries besides its kind and status.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Detail {
    None,
    /// The peer's, with its two depths swapped into our view.
    ConnParam(ConnParam),
    Service {
        address: AddressVector,
        qpn: u32,
        qkey: u32,
        private_data: Vec<u8>,
    },
    Group {
        address: AddressVector,
        qkey: u32,
        membership: u32,
    },
    Argument(u64),
}

/// An rdma_cm event. It goes whole through its channel's FIFO, so reading it needs no call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CmEvent {
    pub id: IdHandle,
    /// For a request, whose id is new.
    pub listener: Option<IdHandle>,
    pub kind: CmEventKind,
    pub status: i32,
    pub route: Option<IdRoute>,
    pub detail: Detail,
    /// Why it failed, in a sentence.
    pub cause: String,
}

impl CmEvent {
    /// All records have one length, so that each read takes exactly one, whichever thread reads.
    pub const LENGTH: usize = 512;

    pub fn new(id: IdHandle, kind: CmEventKind) -> Self {
        let detail = Detail::None;
        let cause = String::new();
        Self { id, listener: None, kind, status: 0, route: None, detail, cause }
    }

    /// The event as a record of fixed length. Only the cause can be too long, and is then cut.
    pub fn encode(&mut self) -> [u8; Self::LENGTH] {
        let mut record = [0; Self::LENGTH];
        while postcard::to_slice(self, &mut record).is_err() && self.cause.pop().is_some() {}
        record
    }

    pub fn decode(record: &[u8]) -> Option<Self> {
        postcard::from_bytes(record).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_event_fits_its_record() {
        let end = Some(Endpoint { host: Host::Ip([0xff; 16].into()), port: u16::MAX });
        let path = Path::parse(&[0xff; Path::LENGTH]).unwrap();
        let conn_param = ConnParam {
            qpn: u32::MAX,
            vendor_id: u32::MAX,
            vendor_options: u32::MAX,
            private_data: vec![7; 224],
            ..ConnParam::default()
        };
        let mut cm_event = CmEvent {
            listener: Some(IdHandle(u64::MAX)),
            status: i32::MIN,
            route: Some(IdRoute {
                adapter: Some(u32::MAX),
                local: end,
                remote: end,
                path,
                mtu: Some(Mtu::Bytes4096),
            }),
            detail: Detail::ConnParam(conn_param),
            cause: "é".repeat(CmEvent::LENGTH),
            ..CmEvent::new(IdHandle(u64::MAX), CmEventKind::ConnectRequest)
        };
        let read = CmEvent::decode(&cm_event.encode()).unwrap();
        assert!(
            matches!(read.detail, Detail::ConnParam(conn_param) if conn_param.private_data == [7; 224])
        );
        assert!(read.cause.starts_with("éééé"));
    }
}
