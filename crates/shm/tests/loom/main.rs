//! Loom's models of the shared structures. `scripts/test loom` runs them.
//!
//! No model spins. Each thread makes a few attempts, and what is left is settled after the join.
//! Payloads are loom's cells, so that two accesses without an order between them fail the model.

#![cfg(loom)]

mod byte_ring;
mod completion_ring;
mod doorbell;
mod gate;
mod lease;
mod notifier;
mod published;
mod queue;
mod receive_ring;
mod settling;
mod watched;

use std::rc::Rc;

use loom::thread::JoinHandle;

/// Tries every schedule with at most `preemptions`, unless `LOOM_MAX_PREEMPTIONS` says otherwise.
fn explore(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(model);
}

/// Loom's threads are coroutines, so an `Rc` will do, and unlike an `Arc` it orders nothing.
fn spawn<S: 'static, T: 'static>(
    shared: &Rc<S>,
    run: impl FnOnce(&S) -> T + 'static,
) -> JoinHandle<T> {
    let shared = Rc::clone(shared);
    loom::thread::spawn(move || run(&shared))
}
