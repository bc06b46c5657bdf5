//! Linear forwarding tables. Together they grow with switches times LIDs, but in a regular network
//! most of their blocks are alike, and those are kept once.

use std::collections::HashSet;
use std::rc::Rc;

pub(crate) const LIDS_PER_BLOCK: usize = 64;
/// In a forwarding table: no port.
pub(crate) const NOWHERE: u8 = 0xff;

type Block = Rc<[u8; LIDS_PER_BLOCK]>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Blocks(HashSet<Block>);

#[derive(Clone, Debug, Default)]
pub(crate) struct LinearTable(Vec<Option<Block>>);

impl LinearTable {
    /// The port through which packets for `lid` leave.
    pub fn port_for(&self, lid: u16) -> u8 {
        let block = self.0.get(usize::from(lid) / LIDS_PER_BLOCK).and_then(Option::as_ref);
        block.map_or(NOWHERE, |block| block[usize::from(lid) % LIDS_PER_BLOCK])
    }

    /// Sets one block of the table. Equal blocks share their memory.
    pub fn set(&mut self, Blocks(known): &mut Blocks, index: u16, entries: &[u8; LIDS_PER_BLOCK]) {
        let block = known.get(entries).cloned().unwrap_or_else(|| Rc::new(*entries));
        known.insert(block.clone());
        self.0.resize(self.0.len().max(usize::from(index) + 1), None);
        // The set has the only other reference.
        if let Some(old) =
            self.0[usize::from(index)].replace(block).filter(|old| Rc::strong_count(old) == 2)
        {
            known.remove(&old);
        }
    }
}
