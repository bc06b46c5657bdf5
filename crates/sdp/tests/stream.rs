//! Two streams, with messages in flight for as long as a seeded script likes.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use softib_sdp::{BUFFERS, INITIAL_BUFFERS, Message, Stream, Violation, WINDOW};
use softib_wire::sdp::mid;

struct End {
    stream: Stream,
    inbox: VecDeque<Message>,
    unsent: usize,
    /// All that the program has written.
    written: u64,
    closing: bool,
}

struct Pair([End; 2]);

#[derive(Clone, Copy, Debug)]
enum Step {
    Write(usize),
    /// Writes in pieces of this size until the window is closed.
    Fill(usize),
    Read(u64),
    Arrive(usize),
    Grow(u32),
    Close,
}

impl Pair {
    fn new() -> Self {
        let stream = Stream::new(INITIAL_BUFFERS);
        Self([(); 2].map(|()| End {
            stream,
            inbox: VecDeque::new(),
            unsent: 0,
            written: 0,
            closing: false,
        }))
    }

    /// Sends all that may go. Returns how many messages that was.
    fn flush(&mut self, side: usize) -> usize {
        for count in 0.. {
            let end = &mut self.0[side];
            if end.closing && end.unsent == 0 {
                end.stream.shut_down();
            }
            let Some(message) = end.stream.next_control().or(end.stream.next_data(end.unsent))
            else {
                return count;
            };
            end.stream.note_sent(&message);
            end.unsent -= message.payload() as usize;
            let inbox = &mut self.0[1 - side].inbox;
            inbox.push_back(message);
            assert!(inbox.len() <= BUFFERS as usize);
        }
        unreachable!()
    }

    fn arrive(&mut self, side: usize, count: usize) {
        for _ in 0..count {
            let end = &mut self.0[side];
            let Some(message) = end.inbox.pop_front() else { return };
            end.stream.handle(&message).unwrap();
            assert!(end.stream.unread() <= WINDOW.into());
            self.flush(side);
        }
    }

    /// With no program acting, messages must stop.
    fn settle(&mut self) {
        for round in 0.. {
            if self.0.iter().all(|end| end.inbox.is_empty()) {
                return;
            }
            assert!(round < 1000, "updates bounce for ever");
            (0..2).for_each(|side| self.arrive(side, BUFFERS as usize));
        }
    }

    fn act(&mut self, side: usize, step: Step) {
        let end = &mut self.0[side];
        match step {
            Step::Write(_) | Step::Fill(_) if end.closing => {}
            Step::Write(length) => {
                (end.unsent, end.written) = (end.unsent + length, end.written + length as u64)
            }
            Step::Fill(length) => {
                while self.0[side].unsent == 0 {
                    self.act(side, Step::Write(length));
                    self.settle();
                }
            }
            Step::Read(length) => end.stream.consume(length),
            Step::Arrive(count) => self.arrive(side, count),
            Step::Grow(window) => end.stream.ask_for_window(window),
            Step::Close => end.closing = true,
        }
        self.flush(side);
    }

    /// One side reads while the other's window stays as it is.
    fn drain(&mut self, side: usize) {
        self.settle();
        while self.0[side].stream.unread() > 0 {
            self.act(side, Step::Read(u32::MAX.into()));
            self.settle();
        }
        let (reader, writer) = (&self.0[side], &self.0[1 - side]);
        assert_eq!(reader.stream.read_bytes, writer.written, "a credit deadlock");
        assert_eq!(reader.stream.has_ended(), writer.closing);
        assert!(writer.stream.is_writable());
    }
}

fn steps() -> impl Strategy<Value = Vec<(usize, Step)>> {
    let step = prop_oneof![
        6 => prop_oneof![1..50usize, 4000..4200usize, 1..400_000usize].prop_map(Step::Write),
        2 => (2000..70_000usize).prop_map(Step::Fill),
        8 => prop_oneof![1..5000u64, 1..200_000u64].prop_map(Step::Read),
        12 => (1..70usize).prop_map(Step::Arrive),
        1 => (0..2 * WINDOW).prop_map(Step::Grow),
        1 => Just(Step::Close),
    ];
    prop::collection::vec((0..2usize, step), 0..80)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn either_direction_drains_while_the_other_is_full(steps in steps(), first in 0..2usize) {
        let mut pair = Pair::new();
        steps.into_iter().for_each(|(side, step)| pair.act(side, step));
        pair.settle();
        (0..2).for_each(|side| pair.act(side, Step::Fill(3000)));
        pair.drain(first);
        pair.drain(1 - first);
    }

    #[test]
    fn closing_works_from_any_state(steps in steps(), first in 0..2usize) {
        let mut pair = Pair::new();
        steps.into_iter().for_each(|(side, step)| pair.act(side, step));
        (0..2).for_each(|side| pair.act(side, Step::Close));
        pair.drain(first);
        pair.drain(1 - first);
    }
}

#[test]
fn sequence_numbers_wrap() {
    let mut pair = Pair::new();
    pair.0
        .iter_mut()
        .for_each(|end| (end.stream.sent, end.stream.received) = (u32::MAX - 9, u32::MAX - 9));
    pair.act(0, Step::Write(1 << 20));
    pair.drain(1);
}

#[test]
fn a_peer_that_breaks_the_rules_is_caught() {
    let stream = Stream::new(INITIAL_BUFFERS);
    let good = stream.next_data(10).unwrap();
    let verdict = |change: fn(&mut Message)| {
        let mut message = good;
        change(&mut message);
        { stream }.handle(&message)
    };
    assert_eq!(verdict(|_| ()), Ok(()));
    assert_eq!(verdict(|message| message.header.mseq = 2), Err(Violation::Sequence));
    assert_eq!(verdict(|message| message.header.mseq_ack = 1), Err(Violation::Sequence));
    assert_eq!(verdict(|message| message.header.length = 5000), Err(Violation::Overrun));
    assert_eq!(verdict(|message| message.header.mid = mid::ABORT_CONN), Err(Violation::Aborted));
}
