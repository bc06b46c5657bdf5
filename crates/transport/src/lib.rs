//! The rules of the InfiniBand transport, with no I/O and no clock.
//!
//! Each rule is a named check over a [`Segment`], so that it holds on any link: one that carries a
//! message whole, or one that cuts it into packets. A failed check gives a [`Fault`], which knows
//! what each end must report and can say why.

#![forbid(unsafe_code)]

mod address;
mod completion;
mod fault;
mod keys;
pub mod limits;
mod modify;
pub mod packets;
mod qp;
mod request;
mod responder;
mod retry;
mod service;
mod window;

pub use address::{AddressVector, GlobalRoute, Link, Port};
pub use completion::{AsyncEvent, CompletionFlags, Status, Subject};
pub use fault::{DropCause, Fault, LocalFault, Nak, Reaction};
pub use keys::{Access, KeyFault, KeyTable, KeyUser, Region, RegionKind, Span, Spans};
pub use modify::{AttributeMask, Modification, ModifyError};
pub use qp::{QpAttributes, QpState, QueuePair};
pub use request::{Atomic, Opcode, PostError, SendFlags, Sge};
pub use responder::{FLUSH_BYTES, FLUSH_KEY, Origin, Segment, same_partition};
pub use retry::{Retries, Retry, ack_timeout, rnr_delay};
pub use service::QpType;
pub use window::{Binding, Window, WindowFault, WindowType};
