//! The InfiniBand communication manager: connections (REQ to DREP) and lookups (SIDR).
//!
//! It has no listeners of its own. Each new request is an event, which the consumer accepts or
//! rejects, and an id lasts until the consumer destroys it.

mod calls;
mod connections;
mod messages;
mod terms;
mod transitions;

use std::time::Duration;

use softib_wire::cm::{Rej, Rep, Req, SidrRep, SidrReq};

pub(crate) use connections::Connections;
pub use terms::Terms;

/// Requests that are neither established nor ended, on one port. More are dropped, to be retried.
pub const MOST_HALF_OPEN: usize = 1 << 17;
/// The time code of a wait for any answer: about 4 s.
pub const RESPONSE_TIMEOUT: u8 = 20;
pub const RETRIES: u8 = 15;
/// What an MRA asks for: about 65 s.
const SERVICE_TIMEOUT: u8 = 24;

/// A local communication id, which names a connection or a lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CommId(pub u32);

/// An MRA changes only how long a state may last, so it has no states of its own here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It has ended, and waits to be destroyed.
    Idle,
    ReqSent,
    ReqReceived,
    RepSent,
    RepReceived,
    Established,
    DreqSent,
    DreqReceived,
    Timewait,
    LookupSent,
    LookupReceived,
}

/// What the CM tells the user of a communication id.
#[derive(Debug)]
pub enum IbCmEvent {
    /// The id is new. The number holds the vendor options.
    Request(Req, u32),
    Reply(Rep, u32),
    /// Only on the passive side: the active side establishes by its own call.
    Established,
    /// Only before the connection is established; afterwards a REJ disconnects.
    Rejected(Rej),
    /// A REQ, REP or SIDR_REQ was never answered.
    TimedOut,
    Disconnected,
    TimewaitExit,
    /// The id is new.
    Lookup(SidrReq),
    LookupReply(SidrRep),
}

/// The error of a call that the connection's state does not allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the connection is in state {0:?}")]
pub struct WrongState(pub State);

/// 4.096 us times 2 to the `code`, rounded as Linux does.
fn duration_of(code: u8) -> Duration {
    Duration::from_millis(1 << (code & 31).saturating_sub(8))
}
