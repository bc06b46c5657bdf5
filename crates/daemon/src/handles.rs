//! Names for things that live in the daemon, and that several of its parts mention.

/// Names an injected fault, or an outage that one has caused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FaultId(pub u32);
