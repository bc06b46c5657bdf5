//! Names for things that live in the daemon, and that several of its parts mention.

/// Names an injected fault, or an outage that one has caused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FaultId(pub u32);

/// Names one end of an SDP link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LinkSerial(pub u64);
