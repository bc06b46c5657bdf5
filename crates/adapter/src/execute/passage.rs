//! Which way a connection's long SENDs go: through the stage, or straight across.
//!
//! Two copies on two cores beat one system call where the cores share a cache, and lose where they
//! don't. So a stream times both now and then, and keeps to the one that costs the sender less.

/// Below this the system call never pays.
pub(super) const SHORTEST_CHOSEN: u32 = 16 << 10;
/// Until then the stage's pages may be new, which says nothing about it.
const WARM_UP_BYTES: u64 = 16 << 20;
const SAMPLE_BYTES: u64 = 4 << 20;
const SETTLED_BYTES: u64 = 512 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    Staged,
    Direct,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sample {
    bytes: u64,
    nanoseconds: u64,
}

impl Sample {
    fn with(self, bytes: u64, nanoseconds: u64) -> Self {
        Self {
            bytes: self.bytes + bytes,
            nanoseconds: self.nanoseconds.saturating_add(nanoseconds),
        }
    }

    fn is_faster_than(self, other: Self) -> bool {
        u128::from(self.nanoseconds) * u128::from(other.bytes)
            < u128::from(other.nanoseconds) * u128::from(self.bytes)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Passage {
    Settled { way: Way, bytes_left: u64 },
    TimingStaged(Sample),
    TimingDirect { staged: Sample, direct: Sample },
}

impl Default for Passage {
    fn default() -> Self {
        Self::Settled { way: Way::Staged, bytes_left: WARM_UP_BYTES }
    }
}

impl Passage {
    pub fn settled_on(way: Way) -> Self {
        Self::Settled { way, bytes_left: SETTLED_BYTES }
    }

    pub fn way(self) -> Way {
        match self {
            Self::Settled { way, .. } => way,
            Self::TimingStaged(_) => Way::Staged,
            Self::TimingDirect { .. } => Way::Direct,
        }
    }

    /// Whether the next message is the first to go directly after staged ones.
    pub fn leaves_stage(self) -> bool {
        matches!(self, Self::TimingDirect { direct: Sample { bytes: 0, .. }, .. })
    }

    /// What follows a message that went [`Self::way`].
    pub fn after(self, length: u32, nanoseconds: u64) -> Self {
        let bytes = u64::from(length);
        match self {
            Self::Settled { way, bytes_left } if bytes < bytes_left => {
                Self::Settled { way, bytes_left: bytes_left - bytes }
            }
            Self::Settled { .. } => Self::TimingStaged(Sample::default()),
            Self::TimingStaged(staged) => match staged.with(bytes, nanoseconds) {
                staged if staged.bytes < SAMPLE_BYTES => Self::TimingStaged(staged),
                staged => Self::TimingDirect { staged, direct: Sample::default() },
            },
            Self::TimingDirect { staged, direct } => match direct.with(bytes, nanoseconds) {
                direct if direct.bytes < SAMPLE_BYTES => Self::TimingDirect { staged, direct },
                direct if direct.is_faster_than(staged) => Self::settled_on(Way::Direct),
                _ => Self::settled_on(Way::Staged),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LENGTH: u32 = 1 << 20;

    /// How many of so many messages go directly, if that takes `direct` and the stage 100.
    fn direct_of(messages: usize, passage: &mut Passage, direct: u64) -> usize {
        let goes_directly = |_: &usize| {
            let is_direct = passage.way() == Way::Direct;
            *passage = passage.after(LENGTH, if is_direct { direct } else { 100 });
            is_direct
        };
        (0..messages).filter(goes_directly).count()
    }

    #[test]
    fn a_stream_follows_the_faster_way_as_that_changes() {
        let passage = &mut Passage::default();
        assert_eq!(direct_of(20, passage, 90), 0);
        assert!(passage.leaves_stage());
        assert!(direct_of(10_000, passage, 90) > 9_900);
        assert!(direct_of(10_000, passage, 110) < 600);
        assert!(direct_of(10_000, passage, 110) < 100);
        assert!(direct_of(10_000, passage, 90) > 9_400);
    }

    #[test]
    fn a_frozen_clock_leaves_the_stage_in_use() {
        let passage = (0..100).fold(Passage::default(), |passage, _| passage.after(LENGTH, 0));
        assert_eq!(passage.way(), Way::Staged);
    }
}
