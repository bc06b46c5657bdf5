//! What `--cfg simulation` puts in place of the atomics and the clock.
//!
//! Each access to shared memory first tells the [`Machine`], which may run another process, stop
//! this one or never return.

use std::cell::OnceCell;
use std::sync::atomic::{self, Ordering};
use std::time::{Duration, Instant};

/// Something that a thread is about to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Load,
    /// A store, or a read-modify-write.
    Store,
    Spin,
    Sleep(Duration),
    /// It has entered the kernel to copy. Until it has left, it can be neither stopped nor killed.
    EnterKernel,
    LeaveKernel,
}

/// The simulator's scheduler and clock.
pub trait Machine {
    /// Returns when the calling thread is to take the step.
    fn before(&self, step: Step);

    /// The time since the simulation began.
    fn elapsed(&self) -> Duration;
}

thread_local!(static MACHINE: OnceCell<(&'static dyn Machine, Instant)> = const { OnceCell::new() });

/// Puts this thread under `machine`, for good.
pub fn install(machine: &'static dyn Machine) {
    MACHINE.with(|cell| assert!(cell.set((machine, Instant::now())).is_ok()));
}

fn machine() -> (&'static dyn Machine, Instant) {
    MACHINE.with(|cell| *cell.get().expect("a machine is installed"))
}

fn before(step: Step) {
    machine().0.before(step);
}

/// The machine's time. Reading it is a step, so a loop that waits for a deadline gets there.
pub fn now() -> Instant {
    before(Step::Load);
    let (machine, start) = machine();
    start + machine.elapsed()
}

/// The same in nanoseconds. It is never 0, which records take for no time.
pub fn timestamp() -> u64 {
    (now() - machine().1).as_nanos() as u64 + 1
}

pub fn spin() {
    before(Step::Spin);
}

pub fn yield_now() {
    sleep(Duration::from_micros(1));
}

pub fn sleep(time: Duration) {
    before(Step::Sleep(time));
}

/// Makes a system call as the kernel does: it reads the iovecs first, and copies some time later.
pub(crate) fn in_kernel<T>(
    vectors: &[[AtomicU64; 2]; 3],
    copy: impl FnOnce(&[[AtomicU64; 2]; 3]) -> T,
) -> T {
    before(Step::Store);
    let read = |cell: &AtomicU64| AtomicU64::new(cell.0.load(Ordering::Relaxed));
    let taken = vectors.each_ref().map(|vector| vector.each_ref().map(read));
    before(Step::EnterKernel);
    let outcome = copy(&taken);
    before(Step::LeaveKernel);
    outcome
}

macro_rules! scheduled {
    ($($name:ident($integer:ty)),*) => {$(
        #[derive(Debug, Default)]
        #[repr(transparent)]
        pub struct $name(atomic::$name);

        impl $name {
            pub const fn new(value: $integer) -> Self {
                Self(atomic::$name::new(value))
            }

            pub fn load(&self, order: Ordering) -> $integer {
                before(Step::Load);
                self.0.load(order)
            }
        }

        /// Every other method writes.
        impl std::ops::Deref for $name {
            type Target = atomic::$name;

            fn deref(&self) -> &Self::Target {
                before(Step::Store);
                &self.0
            }
        }
    )*};
}

scheduled!(AtomicU32(u32), AtomicU64(u64));
