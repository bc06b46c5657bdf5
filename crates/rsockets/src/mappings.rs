//! The buffers that one end of a stream has opened to `riowrite`. No I/O.

/// How many mappings one end can have.
pub const SLOTS: usize = 256;

/// A buffer that `riomap` has offered to the peer. One of no length is a free slot.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Mapping {
    pub offset: u64,
    pub length: u64,
    pub address: u64,
    pub key: u32,
}

impl Mapping {
    /// Its size in the table.
    pub const LENGTH: usize = 32;

    /// Its bytes in the table.
    pub fn emit(&self) -> Vec<u8> {
        [self.offset, self.length, self.address, self.key.into()].map(u64::to_be_bytes).concat()
    }

    /// Reads a slot of the table.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let words = bytes.as_chunks().0.first_chunk()?;
        let [offset, length, address, key] = words.map(u64::from_be_bytes);
        Some(Self { offset, length, address, key: key as u32 })
    }

    /// What is left of it from `offset` on, if that is inside.
    fn rest(&self, offset: u64) -> Option<Self> {
        let skipped = offset.checked_sub(self.offset).filter(|skipped| *skipped < self.length)?;
        let length = self.length - skipped;
        let address = self.address.wrapping_add(skipped);
        Some(Self { offset, length, address, key: self.key })
    }

    /// Whether both have some offset.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.rest(other.offset).or(other.rest(self.offset)).is_some()
    }
}

/// The peer's mappings, by slot.
#[derive(Default)]
pub struct Mappings(Vec<Mapping>);

impl Mappings {
    /// Fills or frees a slot.
    pub fn set(&mut self, slot: usize, mapping: Mapping) {
        self.0.resize(self.0.len().max(slot + 1), Mapping::default());
        self.0[slot] = mapping;
    }

    /// The mapping that has this offset.
    pub fn find(&self, offset: u64) -> Option<Mapping> {
        self.0.iter().find_map(|mapping| mapping.rest(offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOME: Mapping = Mapping { offset: 100, length: 10, address: 5000, key: 3 };

    #[test]
    fn an_offset_is_found_only_while_it_is_mapped() {
        let mut mappings = Mappings::default();
        mappings.set(5, Mapping::parse(&SOME.emit()).unwrap());
        let last = Mapping { offset: 109, length: 1, address: 5009, key: 3 };
        assert_eq!([0, 99, 109, 110].map(|at| mappings.find(at)), [None, None, Some(last), None]);
        mappings.set(5, Mapping::default());
        assert_eq!(mappings.find(100), None);
    }

    #[test]
    fn neighbours_do_not_overlap() {
        let overlaps = |offset| SOME.overlaps(&Mapping { offset, ..SOME });
        assert_eq!([90, 91, 109, 110].map(overlaps), [false, true, true, false]);
    }
}
