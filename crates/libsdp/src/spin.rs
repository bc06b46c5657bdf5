//! Looking again and again, for as long as that is cheaper than a sleep.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::signals;
use crate::socket::Socket;

/// Of our own time on the core.
const LONGEST_SPIN: Duration = Duration::from_micros(60);
/// After this, others that want the core get it between looks.
const YIELD_AFTER: Duration = Duration::from_micros(5);
/// A yield that takes longer has let another thread run.
const LONELY_YIELD: Duration = Duration::from_micros(3);
/// What such a yield counts as.
const TURN: Duration = Duration::from_micros(12);
/// One that takes longer gave the core to a program that keeps it.
const STARVED_AFTER: Duration = Duration::from_micros(700);
pub const LOOKS_PER_ROUND: u32 = 48;
const LONGEST_REST: u32 = 255;

/// What a thread's last spins have shown.
#[derive(Clone, Copy)]
struct Habit {
    /// How many waits go straight to sleep: now, and after the next spin in vain.
    rest: u32,
    next_rest: u32,
    is_crowded: bool,
}

thread_local! {
    static HABIT: Cell<Habit> = const { Cell::new(Habit { rest: 0, next_rest: 0, is_crowded: false }) };
}

/// Whether other threads wanted this one's core when it last offered it.
pub fn is_crowded() -> bool {
    HABIT.get().is_crowded
}

#[inline]
pub fn own_cpu() -> u32 {
    // SAFETY: it has no preconditions.
    unsafe { libc::sched_getcpu() as u32 }
}

#[inline]
pub fn note_cpu(socket: &Socket) {
    if let Some(link) = socket.mapping.link()
        && link.own().cpu.load(Relaxed) != own_cpu()
    {
        link.own().cpu.store(own_cpu(), Relaxed);
    }
}

pub fn peer_cpu(socket: &Socket) -> Option<u32> {
    socket.mapping.link().map(|link| link.theirs().cpu.load(Relaxed))
}

/// Spins until `look` says yes, which is then returned. It is told to ask the kernel after every `looks`.
/// A peer that last ran on our own core cannot be running, so it gets the core at once.
#[inline]
pub fn spin(
    peer_cpu: u32,
    looks: u32,
    deadline: Option<Instant>,
    mut look: impl FnMut(bool) -> bool,
) -> bool {
    let habit = HABIT.get();
    if habit.rest > 0 {
        HABIT.set(Habit { rest: habit.rest - 1, ..habit });
        return false;
    }
    let (shares_core, mut is_crowded) = (peer_cpu == own_cpu(), habit.is_crowded);
    let (mut now, mut spent, mut away) = (Instant::now(), Duration::ZERO, Duration::ZERO);
    let mut lap = || {
        let before = std::mem::replace(&mut now, Instant::now());
        (now - before, deadline.is_some_and(|deadline| now >= deadline))
    };
    let found = loop {
        if shares_core || is_crowded || spent > YIELD_AFTER {
            rustix::thread::sched_yield();
            (away, _) = lap();
            (is_crowded, spent) = (away > LONELY_YIELD, spent + away.min(TURN));
        }
        let looks = 0..if shares_core || is_crowded { 1 } else { looks.max(1) };
        if looks.inspect(|_| std::hint::spin_loop()).any(|_| look(false)) || look(true) {
            break true;
        }
        let (time, is_late) = lap();
        spent += time;
        if is_late || signals::was_interrupted() {
            return false;
        }
        if spent > LONGEST_SPIN || away > STARVED_AFTER {
            break false;
        }
    };
    let (rest, next_rest) = match (found, away > STARVED_AFTER) {
        (_, true) if habit.next_rest > 0 => (away.as_micros().min(4000) as u32, 1),
        (true, false) => (0, habit.next_rest / 4),
        _ => (habit.next_rest, (habit.next_rest * 2 + 1).min(LONGEST_REST)),
    };
    HABIT.set(Habit { rest, next_rest, is_crowded });
    found
}
