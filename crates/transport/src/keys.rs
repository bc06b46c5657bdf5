//! Memory keys: who may touch which bytes.

use arrayvec::ArrayVec;
use bitflags::bitflags;
use serde::{Deserialize, Serialize};

use crate::{Sge, limits};

bitflags! {
    /// The values are those of the verbs interface.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub struct Access: u8 {
        const LOCAL_WRITE = 1;
        const REMOTE_WRITE = 1 << 1;
        const REMOTE_READ = 1 << 2;
        const REMOTE_ATOMIC = 1 << 3;
        const MW_BIND = 1 << 4;
        const ZERO_BASED = 1 << 5;
        /// Its pages are not pinned: it stands for whatever is mapped at its addresses.
        const ON_DEMAND = 1 << 6;
    }
}

impl Access {
    pub const REMOTE: Self = Self::REMOTE_WRITE.union(Self::REMOTE_READ).union(Self::REMOTE_ATOMIC);

    /// No right, and no flag of the verbs: some of the region's pages are a file's, or shared.
    pub const SHARED_PAGES: Self = Self::from_bits_retain(1 << 7);

    /// Remote writes and atomics are granted only together with local writes.
    pub fn needs_local_write(self) -> bool {
        self.intersects(Self::REMOTE_WRITE | Self::REMOTE_ATOMIC)
    }
}

impl std::fmt::Display for Access {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("IBV_ACCESS_")?;
        bitflags::parser::to_writer(self, formatter)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RegionKind {
    Memory,
    /// A type 2 window serves only the QP that bound it.
    Window {
        qpn: Option<u32>,
    },
}

/// What a valid key stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub key: u32,
    pub kind: RegionKind,
    pub pd: u32,
    pub access: Access,
    /// The address that requests use for the first byte.
    pub iova: u64,
    pub length: u64,
    /// Where that byte is in its owner's memory.
    pub address: u64,
}

/// On whose behalf a key is used.
#[derive(Clone, Copy, Debug)]
pub enum KeyUser {
    Local { pd: u32 },
    Remote { pd: u32, qpn: u32 },
}

/// Bytes in some process's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub address: u64,
    pub length: u32,
}

pub type Spans = ArrayVec<Span, { limits::SGES }>;

impl Span {
    #[inline]
    pub fn end(self) -> u64 {
        self.address.saturating_add(self.length.into())
    }

    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        self.address.max(other.address) < self.end().min(other.end())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum KeyFault {
    #[error("key {0:#x} is not valid: it was deregistered or invalidated, or never existed")]
    Unknown(u32),
    #[error("key {0:#x} belongs to another protection domain")]
    OtherDomain(u32),
    #[error("key {0:#x} is a memory window's, which serves only remote access")]
    WindowAsLocal(u32),
    #[error("window {0:#x} was bound through another QP")]
    OtherQp(u32),
    #[error("key {0:#x} lacks {1}")]
    Denied(u32, Access),
    #[error(
        "{length} bytes at {iova:#x} are outside key {key:#x}, which covers {size} bytes at {start:#x}"
    )]
    OutOfBounds { key: u32, iova: u64, length: u64, start: u64, size: u64 },
}

impl Region {
    /// The address in the owner's memory of `length` bytes at `iova`.
    #[inline]
    pub fn check(
        &self,
        user: KeyUser,
        need: Access,
        iova: u64,
        length: u64,
    ) -> Result<u64, KeyFault> {
        self.check_rights(user, need)?;
        let outside = KeyFault::OutOfBounds {
            key: self.key,
            iova,
            length,
            start: self.iova,
            size: self.length,
        };
        self.translate(iova, length).ok_or(outside)
    }

    /// The half of [`Self::check`] that is the same for every request of one user and kind.
    #[inline]
    pub fn check_rights(&self, user: KeyUser, need: Access) -> Result<(), KeyFault> {
        let key = self.key;
        let (KeyUser::Local { pd } | KeyUser::Remote { pd, .. }) = user;
        if pd != self.pd {
            return Err(KeyFault::OtherDomain(key));
        }
        match (self.kind, user) {
            (RegionKind::Window { .. }, KeyUser::Local { .. }) => {
                return Err(KeyFault::WindowAsLocal(key));
            }
            (RegionKind::Window { qpn: Some(bound) }, KeyUser::Remote { qpn, .. })
                if bound != qpn =>
            {
                return Err(KeyFault::OtherQp(key));
            }
            _ => {}
        }
        if !self.access.contains(need) {
            return Err(KeyFault::Denied(key, need - self.access));
        }
        Ok(())
    }

    /// The other half.
    #[inline(always)]
    pub fn translate(&self, iova: u64, length: u64) -> Option<u64> {
        let offset = iova.checked_sub(self.iova)?;
        (offset <= self.length && length <= self.length - offset)
            .then_some(self.address.wrapping_add(offset))
    }
}

/// Finds the region behind a key.
pub trait KeyTable {
    fn region(&mut self, key: u32) -> Option<Region>;

    #[inline]
    fn resolve(&mut self, user: KeyUser, need: Access, sge: Sge) -> Result<Span, KeyFault> {
        let region = self.region(sge.key).ok_or(KeyFault::Unknown(sge.key))?;
        let address = region.check(user, need, sge.address, sge.length.into())?;
        Ok(Span { address, length: sge.length })
    }

    /// Appends to `spans` the memory behind `length` bytes of a list, from byte `offset` on.
    /// Entries that those bytes don't reach are not looked at.
    #[inline]
    fn resolve_list(
        &mut self,
        user: KeyUser,
        need: Access,
        list: &[Sge],
        (mut offset, mut length): (u32, u32),
        spans: &mut Spans,
    ) -> Result<(), KeyFault> {
        for sge in list.iter().take(limits::SGES) {
            let skipped = offset.min(sge.length);
            let used = length.min(sge.length - skipped);
            offset -= skipped;
            length -= used;
            if used > 0 {
                let address = sge.address.wrapping_add(skipped.into());
                spans.push(self.resolve(
                    user,
                    need,
                    Sge { address, length: used, key: sge.key },
                )?);
            }
        }
        Ok(())
    }
}
