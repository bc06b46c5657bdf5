//! `integrity`: a framed ping-pong in which both ends check every byte.

use std::io::IoSlice;

use anyhow::{Context, Result};

use super::Role;
use super::link::{Link, Tally};
use super::random::{Random, check};
use super::records::{self, Exchange, LONGEST, Records};

/// Room after a record, so that a read can ask for more than will come.
const SLACK: usize = 64;

/// After this many pieces the rest of a record goes whole. It is twice SDP's credits.
const MOST_PIECES: usize = 128;

/// Runs one end of `integrity`.
pub fn run(link: &mut Link, role: Role, seed: u64, random_count: u64) -> Result<Tally> {
    link.socket.set_nodelay(true)?;
    let mut records = Records::new(seed);
    let mut buffer = vec![0; LONGEST + SLACK];
    let mut seeds = Random(seed.rotate_left(32) ^ (role as u64 + 1));
    let mut exchanges = 0;

    link.start();
    for Exchange { length, split } in records::exchanges(seed, random_count) {
        for writer in [Role::Client, Role::Server] {
            let record = records.next(length);
            // A generator for each record, so that short reads do not shift later splits.
            let splits = Splits::new(Random(seeds.word()), length, split);
            let outcome = if writer == role {
                send(link, record, splits)
            } else {
                receive(link, record, splits, &mut buffer)
            };
            outcome.with_context(|| {
                format!("exchange {exchanges}, a record of {length} bytes, seed {seed}")
            })?;
        }
        exchanges += 1;
    }
    match role {
        Role::Client => link.close_first()?,
        Role::Server => link.close_second()?,
    }
    Ok(Tally { exchanges, ..link.stop()? })
}

/// How one end cuts one record into calls.
struct Splits {
    random: Random,
    enabled: bool,
    largest: usize,
    pieces_left: usize,
}

impl Splits {
    fn new(mut random: Random, length: usize, enabled: bool) -> Self {
        // Tiny pieces are rare, as their calls would take most of the time.
        let (largest, pieces_left) = match random.below(256) {
            _ if !enabled => (length, 0),
            0 => (1, MOST_PIECES),
            1..9 => (random.magnitude(length), MOST_PIECES / 8),
            9..96 => (length, MOST_PIECES),
            _ => (length, 0),
        };
        Self { random, enabled, largest, pieces_left }
    }

    /// The size of the next piece, when `rest` is the most that it can be.
    fn piece(&mut self, rest: usize) -> usize {
        if self.pieces_left == 0 {
            return rest;
        }
        self.pieces_left -= 1;
        rest.min(1 + self.random.below(self.largest))
    }
}

fn send(link: &mut Link, mut record: &[u8], mut splits: Splits) -> Result<()> {
    while !record.is_empty() {
        let piece;
        (piece, record) = record.split_at(splits.piece(record.len()));
        if splits.enabled && splits.random.below(2) == 0 {
            // Any of the three parts may be empty.
            let (front, back) = piece.split_at(splits.random.below(piece.len() + 1));
            let (middle, back) = back.split_at(splits.random.below(back.len() + 1));
            link.write_all_vectored(&mut [front, middle, back].map(IoSlice::new))?;
        } else {
            link.write_all(piece)?;
        }
    }
    Ok(())
}

fn receive(link: &mut Link, record: &[u8], mut splits: Splits, buffer: &mut [u8]) -> Result<()> {
    let mut have = 0;
    while have < record.len() {
        let room = splits.piece(record.len() + SLACK - have);
        match link.read_more(&mut buffer[have..][..room]) {
            Ok(count) => have += count,
            Err(error) => {
                // A byte lost from the middle shows here, better than as the stall that it causes.
                check(&buffer[..have], record)?;
                let lost = format!("byte {have} never arrived (expected {:#04x})", record[have]);
                return Err(error.context(lost));
            }
        }
    }
    check(&buffer[..have], record)
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    fn complaint(sent: &[u8], record: &[u8]) -> String {
        let [mut near, mut far] = Link::pair();
        let splits = Splits::new(Random(1), record.len(), false);
        let mut buffer = vec![0; record.len() + SLACK];
        thread::scope(|scope| {
            scope.spawn(move || near.write_all(sent).unwrap());
            format!("{:#}", receive(&mut far, record, splits, &mut buffer).unwrap_err())
        })
    }

    #[test]
    fn lost_wrong_and_extra_bytes_are_named() {
        let complaint = |sent: &[u8]| complaint(sent, b"record");
        assert_eq!(complaint(b"reord"), "byte 2 is wrong (expected 0x63, found 0x6f)");
        assert_eq!(complaint(b"recore"), "byte 5 is wrong (expected 0x64, found 0x65)");
        assert_eq!(complaint(b"records"), "7 bytes arrived instead of 6");
    }

    #[test]
    fn the_loss_of_a_historical_records_last_byte_is_named() {
        let mut records = Records::new(1);
        for length in records::HISTORICAL {
            let record = records.next(length);
            let last = length - 1;
            let lost = format!("byte {last} never arrived (expected 0x44)");
            assert_eq!(
                complaint(&record[..last], record),
                lost + ": the peer closed the connection"
            );
        }
    }
}
