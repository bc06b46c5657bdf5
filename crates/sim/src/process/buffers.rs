//! A pretend process's memory.

use std::cell::Cell;

use softib_transport::Sge;

use crate::model::Words;

/// What a buffer holds while it is the program's.
const POISON: u64 = 0xdead_dead_dead_dead;
const PAGE_WORDS: usize = 512;

/// All of a process's memory. It is one piece that starts at a page, so that no run depends on
/// the allocator.
pub fn allocate(words: usize) -> Words {
    let all = vec![Cell::new(POISON); words + PAGE_WORDS].leak();
    &all[all.as_ptr().align_offset(PAGE_WORDS * 8)..][..words]
}

pub fn address_of(words: Words) -> u64 {
    words.as_ptr().expose_provenance() as u64
}

/// A scatter/gather list for `words`, in two parts if `cut` lies within.
pub fn list_of(words: Words, key: u32, cut: usize) -> Vec<Sge> {
    let (head, tail) = words.split_at(cut.min(words.len()));
    let mut list = Vec::new();
    for part in [head, tail] {
        if !part.is_empty() {
            list.push(Sge { address: address_of(part), length: part.len() as u32 * 8, key });
        }
    }
    list
}

pub fn poison(words: Words) {
    for word in words {
        word.set(POISON);
    }
}

/// The buffers that no request has. Nobody may write to them, and what is read from them shows.
pub struct Pool {
    free: Vec<Words>,
}

impl Pool {
    pub fn new(memory: Words, buffer_words: usize) -> Self {
        Self { free: memory.chunks(buffer_words).collect() }
    }

    pub fn take(&mut self) -> Words {
        let buffer = self.free.pop().expect("there is a buffer for each entry of a queue");
        check_untouched(buffer);
        buffer
    }

    pub fn give_back(&mut self, buffer: Words) {
        poison(buffer);
        self.free.push(buffer);
    }

    pub fn check(&self) {
        for buffer in &self.free {
            check_untouched(buffer);
        }
    }
}

pub fn check_untouched(words: Words) {
    if let Some(word) = words.iter().find(|word| word.get() != POISON) {
        panic!("{:#x} has been written to memory that no request had", word.get());
    }
}
