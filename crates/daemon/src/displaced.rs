//! Regions whose process has unmapped or moved some of their pages.
//!
//! Such a region gets addresses of its own, marked [`DISPLACED`], which only the daemon can
//! translate. So every request on it takes the deferred path.

use std::cell::Cell;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use softib_adapter::control::Move;
use softib_adapter::execute::MoveError;
use softib_adapter::fabric::DISPLACED;
use softib_checker::Site;
use softib_shm::CopyError;

/// An address and a length.
pub type Extent = (u64, u64);

#[derive(Clone, Copy)]
struct Piece {
    real: u64,
    length: u64,
    /// The range that it was last moved into.
    moved_into: Option<Extent>,
    /// Where the program had it.
    origin: u64,
    /// Where the program let it go.
    site: Site,
}

/// A copy to or from memory that its program has let go.
#[derive(Clone, Copy)]
pub struct Unmapped {
    pub displaced: u64,
    pub origin: u64,
    pub site: Site,
}

#[derive(Default)]
pub struct Displaced {
    /// By their displaced address.
    pieces: BTreeMap<u64, Piece>,
    addresses_used: u64,
    /// How many pieces lie in each range that pages were moved into.
    tenants: FxHashMap<Extent, u32>,
    /// The keys of the regions whose pages the process is moving right now.
    pub frozen: Vec<u32>,
    /// The moves that the process has reported for them so far.
    pub reported: Vec<Move>,
    /// The latest, until the checker has taken it.
    pub used: Cell<Option<Unmapped>>,
}

fn intersect((first, length): Extent, (other, other_length): Extent) -> Option<Extent> {
    let start = first.max(other);
    let end = first.saturating_add(length).min(other.saturating_add(other_length));
    (start < end).then(|| (start, end - start))
}

impl Displaced {
    /// The real address, and how many bytes follow it without a break.
    pub fn translate(&self, address: u64) -> Result<Extent, MoveError> {
        if address & DISPLACED == 0 {
            return Ok((address, u64::MAX));
        }
        if !self.frozen.is_empty() {
            return Err(MoveError::OutOfReach);
        }
        match self
            .pieces
            .range(..=address)
            .next_back()
            .map(|(start, piece)| (address - start, piece))
        {
            Some((offset, piece)) if offset < piece.length => {
                if piece.moved_into.is_some() {
                    self.used.set(Some(Unmapped {
                        displaced: address,
                        origin: piece.origin + offset,
                        site: piece.site,
                    }));
                }
                Ok((piece.real + offset, piece.length - offset))
            }
            _ => Err(MoveError::Responder(CopyError::Unmapped)),
        }
    }

    /// The real memory within `range` that a region uses.
    pub fn used_within(&self, (address, length): Extent, range: Extent) -> Vec<Extent> {
        if address & DISPLACED == 0 {
            return intersect((address, length), range).into_iter().collect();
        }
        let pieces = self.pieces.range(address..address + length);
        pieces.filter_map(|(_, piece)| intersect((piece.real, piece.length), range)).collect()
    }

    /// Only regions that are far larger than any memory can use the addresses up.
    pub fn has_room_for(&self, length: u64) -> bool {
        self.addresses_used.saturating_add(length) < DISPLACED / 2
    }

    /// Gives a region its own address, with the same offset in the page.
    pub fn add(&mut self, (real, length): Extent) -> u64 {
        const ALIGNMENT: u64 = 1 << 16;
        let address = DISPLACED | (self.addresses_used + real % ALIGNMENT);
        self.addresses_used += length.next_multiple_of(ALIGNMENT) + ALIGNMENT;
        self.pieces.insert(
            address,
            Piece { real, length, moved_into: None, origin: real, site: Site::default() },
        );
        address
    }

    /// Follows a region's pages. The moves are in order of origin, and do not overlap there.
    pub fn apply(&mut self, region: Extent, moves: &[Move], site: Site) {
        for (mut start, mut rest) in self.take_pieces(region) {
            let first =
                moves.partition_point(|moved| moved.from.saturating_add(moved.length) <= rest.real);
            for moved in &moves[first..] {
                let Some((real, length)) =
                    intersect((rest.real, rest.length), (moved.from, moved.length))
                else {
                    break;
                };
                let before = real - rest.real;
                self.insert(start, Piece { length: before, ..rest });
                let moved_into = Some((moved.to, moved.length));
                self.insert(
                    start + before,
                    Piece {
                        real: moved.to.wrapping_add(real - moved.from),
                        length,
                        moved_into,
                        origin: rest.origin + before,
                        site,
                    },
                );
                start += before + length;
                rest = Piece {
                    real: real + length,
                    length: rest.length - before - length,
                    origin: rest.origin + before + length,
                    ..rest
                };
            }
            self.insert(start, rest);
        }
    }

    /// The real address of a region, if none of its pages has moved after all.
    pub fn unmoved(&self, (address, length): Extent) -> Option<u64> {
        let piece = self.pieces.get(&address)?;
        (piece.length == length && piece.moved_into.is_none()).then_some(piece.real)
    }

    /// Forgets a region. Gives the ranges that its pages were moved into and no other uses.
    pub fn remove(&mut self, region: Extent) -> Vec<Extent> {
        let ranges = self.take_pieces(region).into_iter().filter_map(|(_, piece)| piece.moved_into);
        let mut unused: Vec<_> = ranges.filter(|range| !self.tenants.contains_key(range)).collect();
        unused.sort_unstable();
        unused.dedup();
        unused
    }

    fn insert(&mut self, start: u64, piece: Piece) {
        if piece.length > 0 {
            self.pieces.insert(start, piece);
            piece
                .moved_into
                .into_iter()
                .for_each(|range| *self.tenants.entry(range).or_default() += 1);
        }
    }

    fn take_pieces(&mut self, (address, length): Extent) -> Vec<(u64, Piece)> {
        let taken: Vec<_> = self
            .pieces
            .range(address..address + length)
            .map(|(start, piece)| (*start, *piece))
            .collect();
        for (start, piece) in &taken {
            self.pieces.remove(start);
            if let Some(range) = piece.moved_into
                && let Some(tenants @ 2..) = self.tenants.remove(&range)
            {
                self.tenants.insert(range, tenants - 1);
            }
        }
        taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_follows_its_pages_and_frees_their_place_with_the_last_user() {
        let mut displaced = Displaced::default();
        let [wide, narrow] =
            [(0x1800, 0x2000), (0x2000, 0x10)].map(|real| (displaced.add(real), real.1));
        assert_eq!(displaced.unmoved(wide), Some(0x1800));
        for region in [wide, narrow] {
            displaced.apply(region, &[Move { from: 0x2000, to: 0x9000, length: 0x1000 }], Site(1));
        }
        let real = |offset| displaced.translate(wide.0 + offset).unwrap();
        assert_eq!(
            [real(0), real(0x801), real(0x1800)],
            [(0x1800, 0x800), (0x9001, 0xfff), (0x3000, 0x800)]
        );
        assert_eq!(displaced.unmoved(wide), None);
        assert_eq!(displaced.remove(wide), []);
        assert_eq!(displaced.remove(narrow), [(0x9000, 0x1000)]);
    }
}
