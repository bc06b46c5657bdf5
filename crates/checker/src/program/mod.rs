//! The rules that one process can judge from its own calls.
//!
//! A verbs library gives each [`Event`] to the process's [`Checker`], along with a [`Host`] for
//! what is too costly to put in events: stacks, and the requests that are under way.

mod acks;
mod buffers;
mod calls;
mod event;
mod host;
mod lifetimes;
mod sends;

pub use acks::ACK_PATIENCE;
pub use event::{Event, SendQueue, Teardown};
pub use host::{Host, Receive, WorkQueues};
pub use lifetimes::REMEMBERED;

/// One process's checker. Any thread may use it.
#[derive(Default)]
pub struct Checker {
    objects: lifetimes::Objects,
    cm_events: acks::CmEvents,
}

/// Whether a call may go on after its event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Proceed,
    /// It names something that has been freed.
    Refuse,
}

impl Checker {
    /// Applies the rules to an event, and reports their findings to `host`.
    pub fn observe(&self, event: Event<'_>, host: &impl Host) -> Verdict {
        match event {
            Event::Created { address, kind, device } => {
                self.objects.created(address, kind, device, host);
            }
            Event::Withdrawn { address } => self.objects.withdrawn(address),
            Event::Destroyed { address, kind, handle } => {
                self.objects.destroyed(address, kind, handle, host);
            }
            Event::UnknownObject { address } => return self.objects.unknown(address, host),
            Event::Closing { device, internal } => self.objects.closing(device, internal, host),
            Event::MemoryReleased { bytes, how } => buffers::memory_released(bytes, how, host),
            Event::KeyReleased { key, how } => buffers::key_released(key, how, host),
            Event::SendsDropped { oldest, cause } => sends::dropped(oldest, cause, host),
            Event::SendRefused { queue, wanted } => sends::refused(queue, wanted, host),
            Event::CqEventsAcknowledged { cq, count, outstanding } => {
                acks::cq_events_acknowledged(cq, count, outstanding, host);
            }
            Event::CmEventRead { address } => self.cm_events.read(address),
            Event::CmEventAcknowledged { address } => {
                return self.cm_events.acknowledged(address, host);
            }
            Event::AcksAwaited { action, object, outstanding } => {
                acks::awaited(action, object, outstanding, host);
            }
            Event::CallFailed { verb, errno, errno_name, cause } => {
                calls::failed(verb, errno, errno_name, cause, host);
            }
            Event::FieldSet { name, given, taken } => calls::field_set(name, given, taken, host),
        }
        Verdict::Proceed
    }
}
