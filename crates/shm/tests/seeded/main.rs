//! The shared structures on one thread, against simple models, and the system calls behind them.

#![cfg(not(loom))]

mod arena;
mod completion_ring;
mod garbage;
mod peer;
mod receive_ring;

use softib_shm::Arena;

/// SplitMix64.
struct Random(u64);

impl Random {
    fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let word = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        word ^ word >> 31
    }

    fn below(&mut self, bound: usize) -> usize {
        (self.word() % bound as u64) as usize
    }

    fn remove<T>(&mut self, items: &mut Vec<T>) -> Option<T> {
        (!items.is_empty()).then(|| items.swap_remove(self.below(items.len())))
    }
}

fn new_arena() -> Arena {
    Arena::map(Arena::create_file().unwrap()).unwrap()
}
