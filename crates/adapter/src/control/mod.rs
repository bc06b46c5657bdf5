//! The protocol between a program and its fabric's daemon, and how the two find each other.

mod cm;
mod connection;
mod faults;
mod location;
mod messages;
mod sdp;
mod settings;
mod socket;
mod status;

pub use cm::{
    Detail, IdHandle, IdOption, IdRequest, IdRoute, NewId, Notice, NoticeKind, Offer, Place,
};
pub use connection::{Connection, DAEMON_SUBCOMMAND};
pub use faults::{Faults, Rate};
pub use location::Location;
pub use messages::{
    AdapterInfo, Call, CqRequest, Failure, Hello, Move, QpRequest, Registration, Reply, Welcome,
    decode_async_event, encode_async_event,
};
pub use sdp::{
    RELAY_SUBCOMMAND, SdpCall, SdpFile, SdpQuery, SdpRequest, SdpSettings, sdp_report_path,
};
pub use settings::{
    EXECUTABLE_MARK, EXECUTABLE_ROOM, Seat, Settings, Wiring, check_name, parse_address,
    parse_capture, parse_devices, parse_switch, variables,
};
pub use socket::{Message, greeting, receive, send};
pub use status::{
    AdapterStatus, ConnectionStatus, FabricStatus, IdStatus, PacketCounters, ProcessStatus,
    QpStatus, SocketStatus,
};
