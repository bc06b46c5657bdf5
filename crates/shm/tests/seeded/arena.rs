//! The bounds of the arena, and of buffers.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{MemfdFlags, SealFlags};
use softib_shm::{ARENA_BYTES, Arena, Buffer, Line};

use crate::new_arena;

#[test]
fn two_mappings_share_every_word_up_to_the_last() {
    let file = Arena::create_file().unwrap();
    let [first, second] = [(); 2].map(|()| Arena::map(&file).unwrap());
    for offset in [0, (32 << 20) - 8, 32 << 20, ARENA_BYTES - 8] {
        assert_eq!(first.get::<AtomicU64>(offset).unwrap().swap(!offset, Relaxed), 0);
        assert_eq!(second.get::<AtomicU64>(offset).unwrap().load(Relaxed), !offset);
    }
}

#[test]
fn ranges_outside_or_misaligned_are_refused() {
    let arena = new_arena();
    let words = [(4, 1), (ARENA_BYTES, 1), (ARENA_BYTES - 8, 2), (u64::MAX - 7, 1), (0, 1 << 61)];
    for (offset, count) in words {
        assert!(arena.slice::<AtomicU64>(offset, count).is_none(), "{count} at {offset:#x}");
    }
    assert!(arena.get::<Line<AtomicU64>>(32).is_none());
    assert!(arena.bytes(ARENA_BYTES - 1, 1).is_some());
    assert!(arena.bytes(ARENA_BYTES - 1, 2).is_none());
    assert!(arena.bytes(2, usize::MAX).is_none());
}

#[test]
fn clearing_zeroes_just_the_range() {
    let file = Arena::create_file().unwrap();
    let words = Arena::map(&file).unwrap().slice::<AtomicU64>(0, 2048).unwrap();
    words.iter().for_each(|word| word.store(1, Relaxed));
    Arena::clear(&file, 8 * 100, 8 * 1500).unwrap();
    assert!((0..2048).filter(|index| words[*index].load(Relaxed) == 0).eq(100..1600));
}

#[test]
fn only_a_file_that_cannot_fault_is_mapped() {
    assert!(rustix::fs::ftruncate(Arena::create_file().unwrap(), 4096).is_err());
    for (length, seals) in [(ARENA_BYTES, SealFlags::GROW), (4096, SealFlags::SHRINK)] {
        let file = rustix::fs::memfd_create("other", MemfdFlags::ALLOW_SEALING).unwrap();
        rustix::fs::ftruncate(&file, length).unwrap();
        rustix::fs::fcntl_add_seals(&file, seals).unwrap();
        assert!(Arena::map(&file).is_err());
    }
}

#[test]
fn a_buffer_never_reaches_beyond_its_bytes() {
    let (mut target, mut source) = ([0; 8], [1; 16]);
    let mut buffer = Buffer::from(&mut target[..6]);
    for (offset, length) in [(7, 0), (0, 7), (5, 2), (2, usize::MAX), (usize::MAX, 2)] {
        assert!(buffer.range(offset, length).is_none());
    }
    assert_eq!(buffer.split_off(2).length(), 2);
    buffer.split_off(100).copy_from(source.as_mut_slice().into());
    assert_eq!(buffer.length(), 0);
    assert_eq!(target, [0, 0, 1, 1, 1, 1, 0, 0]);
}
