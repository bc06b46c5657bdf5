//! Both ways of copying, with this process or a child of it as the peer.

use std::cell::Cell;
use std::fs::File;
use std::process::{Command, Stdio};

use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::{Pid, WaitId, WaitIdOptions};
use softib_shm::descriptor::GuardedFd;
use softib_shm::{CopyError, Direction, Gate, Gates, Identity, PeerMemory, Transfer};

use crate::Random;

/// The most that one system call copies.
const CHUNK: usize = 4 << 20;
const DIRECTIONS: [Direction; 2] = [Direction::ToPeer, Direction::FromPeer];

fn ways() -> [PeerMemory; 2] {
    let descriptor = GuardedFd::new(PeerMemory::open_own().unwrap()).unwrap();
    let by_pid = PeerMemory::at_pid(std::process::id() as i32, Identity::renew().unwrap());
    [by_pid, PeerMemory::Descriptor(descriptor)]
}

fn noise(length: usize) -> Vec<u8> {
    let mut random = Random(length as u64);
    let pattern = Vec::from_iter((0..251).map(|_| random.word() as u8 | 1));
    pattern.repeat(length / 251 + 1)[..length].to_vec()
}

fn transfer<'a>(direction: Direction, from: &'a mut [u8], to: &'a mut [u8]) -> Transfer<'a> {
    let (own, peer) = if direction == Direction::ToPeer { (from, to) } else { (to, from) };
    let peer_address = peer.as_mut_ptr().expose_provenance() as u64;
    Transfer { direction, own: own.into(), peer_address, ordered: true }
}

/// Copies `length` bytes, asking `allowed` with the number of checks so far. Gives what arrived.
fn copy_through_gates(
    (memory, direction): (&PeerMemory, Direction),
    length: usize,
    allowed: impl Fn(&Gates, u32) -> bool,
) -> (Result<(), CopyError>, usize) {
    let (gates, checks) = (Gates::default(), Cell::new(0));
    let (mut source, mut target) = (noise(length), vec![0; length]);
    let transfer = transfer(direction, &mut source, &mut target);
    let allowed = || allowed(&gates, checks.replace(checks.get() + 1));
    let result = gates.with(1, 7, |gate| memory.copy(transfer, gate, &allowed)).unwrap();
    let arrived = target.partition_point(|byte| *byte != 0);
    assert!(target == [&source[..arrived], &vec![0; length - arrived]].concat());
    (result, arrived)
}

fn in_every_way(test: impl Fn((&PeerMemory, Direction))) {
    ways().iter().for_each(|memory| DIRECTIONS.into_iter().for_each(|to| test((memory, to))));
}

#[test]
fn exactly_the_bytes_asked_for_are_copied() {
    in_every_way(|(memory, direction)| {
        let small = (0..64).flat_map(|skew| [0, 1, 63, 64, 65, 4097].map(|length| (skew, length)));
        for (skew, length) in small.chain([(3, CHUNK), (5, CHUNK + 1)]) {
            for ordered in [false, true] {
                let (mut source, mut target) = (noise(skew + length), vec![0; skew + length + 64]);
                let plain = transfer(direction, &mut source[skew..], &mut target[skew..][..length]);
                memory.copy(Transfer { ordered, ..plain }, &Gate::default(), &|| true).unwrap();
                assert!(target == [&vec![0; skew], &source[skew..], &[0; 64]].concat());
            }
        }
    });
}

#[test]
fn a_copier_that_was_stopped_after_its_check_copies_nothing() {
    in_every_way(|way| {
        let outcome = copy_through_gates(way, 1000, |gates, checks| {
            gates.revoke(|subject| subject == 7, drop);
            checks == 0
        });
        assert_eq!(outcome, (Err(CopyError::Revoked), 0));
    });
}

#[test]
fn a_long_copy_is_checked_again_on_the_way() {
    in_every_way(|way| {
        let outcome = copy_through_gates(way, CHUNK + 1000, |_, checks| checks == 0);
        assert_eq!(outcome, (Err(CopyError::Revoked), CHUNK));
    });
}

#[test]
fn a_copy_that_is_still_allowed_survives_a_revocation() {
    in_every_way(|way| {
        let outcome = copy_through_gates(way, 1000, |gates, checks| {
            gates.revoke(|subject| subject == 8, |_| panic!("it waits for another subject"));
            gates.revoke(|_| checks < 2, drop);
            true
        });
        assert_eq!(outcome, (Ok(()), 1000));
    });
}

#[test]
fn missing_memory_is_an_error_even_after_some_bytes() {
    // Unlike a hole, a page beyond the end of a file cannot be filled by another test's mmap.
    let page = rustix::param::page_size();
    let file = rustix::fs::memfd_create("short", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&file, page as u64).unwrap();
    let (null, access) = (std::ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: a new mapping, which only the kernel touches.
    let mapping = unsafe { rustix::mm::mmap(null, 2 * page, access, MapFlags::SHARED, &file, 0) };
    let end = (mapping.unwrap().expose_provenance() + page) as u64;
    in_every_way(|(memory, direction)| {
        let copy = |peer_address| {
            let own = &mut [1; 200][..];
            let transfer = Transfer { direction, own: own.into(), peer_address, ordered: true };
            memory.copy(transfer, &Gate::default(), &|| true)
        };
        assert_eq!(copy(end - 200), Ok(()));
        for address in [end - 199, end - 100, end, 0, 1 << 63, u64::MAX - 100] {
            assert_eq!(copy(address), Err(CopyError::Unmapped), "at {address:#x}");
        }
    });
}

#[test]
fn a_dead_peer_is_gone() {
    let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let file = File::open(format!("/proc/{}/mem", child.id())).unwrap();
    drop(child.stdin.take());
    // It stays a zombie, so that its pid cannot pass to a stranger.
    let exited = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    rustix::process::waitid(WaitId::Pid(Pid::from_child(&child)), exited).unwrap();
    let descriptor = PeerMemory::Descriptor(GuardedFd::new(file.into()).unwrap());
    for memory in [PeerMemory::at_pid(child.id() as i32, Identity::default()), descriptor] {
        let (mut source, mut target) = ([1; 8], [0; 8]);
        let transfer = transfer(Direction::FromPeer, &mut source, &mut target);
        assert_eq!(memory.copy(transfer, &Gate::default(), &|| true), Err(CopyError::Gone));
    }
    child.wait().unwrap();
}

#[test]
fn a_pid_is_trusted_only_with_the_present_cookie() {
    let pid = std::process::id() as i32;
    let new = Identity::renew().unwrap();
    let old = Identity { cookie: !new.cookie, ..new };
    assert!(PeerMemory::by_pid(pid, new).is_some());
    assert!(PeerMemory::by_pid(pid, old).is_none());
    assert!(PeerMemory::by_pid(pid, Identity::default()).is_none());
}

#[test]
fn a_copy_by_pid_moves_nothing_once_the_identity_has_gone() {
    let identity = Identity::renew().unwrap();
    let memory = PeerMemory::by_pid(std::process::id() as i32, identity).unwrap();
    // SAFETY: nothing else uses the page. Were it unmapped, another test might get its address.
    unsafe {
        rustix::mm::mprotect(identity.cookie_address as _, 1, rustix::mm::MprotectFlags::empty())
    }
    .unwrap();
    for direction in DIRECTIONS {
        let (mut source, mut target) = ([1; 100], [0; 100]);
        let transfer = transfer(direction, &mut source, &mut target);
        assert_eq!(memory.copy(transfer, &Gate::default(), &|| true), Err(CopyError::Gone));
        assert_eq!(target, [0; 100]);
    }
}

#[test]
fn gates_run_out_and_come_back() {
    fn depth(gates: &Gates) -> u32 {
        gates.with(1, 7, |_| 1 + depth(gates)).unwrap_or(0)
    }
    let gates = Gates::default();
    assert_eq!([depth(&gates), depth(&gates)], [15, 15]);
}
