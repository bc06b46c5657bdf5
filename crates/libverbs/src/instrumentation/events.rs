//! The events for the checker that take more than a line to emit.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use softib_adapter::member::QueuePair;
use softib_checker::program::{ACK_PATIENCE, Event, Teardown, WorkQueues};

use super::host::Queues;
use super::{BUSY, Observer, emit, is_checking, lock};

/// Tells of memory that the program is about to give up. `how` is such as "freed".
pub fn releasing(bytes: Range<usize>, how: &str) {
    if !BUSY.get() {
        emit(Event::MemoryReleased { bytes: bytes.start as u64..bytes.end as u64, how });
    }
}

/// Lets go what the checker alone has held back, before the QP changes and loses it.
pub fn hasten(qp: &Arc<QueuePair>) {
    if is_checking() {
        qp.hasten(true);
    }
}

/// Tells of a QP whose requests are about to be dropped.
pub fn abandoning(qp: &Arc<QueuePair>, cause: Teardown) {
    let Some(observer) = Observer::checking() else { return };
    lock(&observer.attachment.instrumentation.late).remove(&qp.number);
    let oldest = Queues(qp.clone()).find_send(|_, _| true);
    observer.emit(Event::SendsDropped { oldest, cause });
    if oldest.is_some() {
        qp.hasten(true);
    }
}

/// How long a call waits for events to be acknowledged.
pub fn patience_for_acks() -> Duration {
    if is_checking() { ACK_PATIENCE } else { Duration::MAX }
}

/// Gives `taken`, which is what an adapter makes of the value `given` for the field `name`.
pub fn taken_as<T: Copy + Into<u32>>(name: &str, given: T, taken: T) -> T {
    emit(Event::FieldSet { name, given: given.into(), taken: taken.into() });
    taken
}
