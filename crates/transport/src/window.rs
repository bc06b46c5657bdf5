//! Binding and invalidating memory windows.

use serde::{Deserialize, Serialize};

use crate::{Access, KeyFault, QueuePair, Region, RegionKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WindowType {
    One = 1,
    Two = 2,
}

#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub window_type: WindowType,
    pub pd: u32,
    /// The upper 24 bits never change.
    pub key: u32,
    pub bound: Option<Region>,
}

/// The part of a memory region that a window is to open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Binding {
    /// The window's key from now on. Only its lowest byte is the program's to choose.
    pub new_key: u32,
    pub region_key: u32,
    pub iova: u64,
    pub length: u64,
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum WindowFault {
    #[error("key {0:#x} is not a memory window's")]
    NotAWindow(u32),
    #[error("type 2 window {0:#x} is still bound: invalidate it first")]
    StillBound(u32),
    #[error("type 2 window {0:#x} cannot be bound to no bytes")]
    Empty(u32),
    #[error("type 1 window {0:#x} cannot be zero-based")]
    ZeroBased(u32),
    #[error("type 1 window {0:#x} cannot be invalidated")]
    TypeOne(u32),
    #[error(transparent)]
    Key(#[from] KeyFault),
}

impl Window {
    /// The window after `qp` has bound it to part of `region`.
    pub fn bind(
        &self,
        qp: &QueuePair,
        binding: &Binding,
        region: Option<Region>,
    ) -> Result<Self, WindowFault> {
        if self.pd != qp.pd {
            return Err(KeyFault::OtherDomain(self.key).into());
        }
        let zero_based = binding.access.contains(Access::ZERO_BASED);
        let qpn = match self.window_type {
            WindowType::One if zero_based => return Err(WindowFault::ZeroBased(self.key)),
            WindowType::One => None,
            WindowType::Two if self.bound.is_some() => {
                return Err(WindowFault::StillBound(self.key));
            }
            WindowType::Two if binding.length == 0 => return Err(WindowFault::Empty(self.key)),
            WindowType::Two => Some(qp.number),
        };
        let key = self.key & !0xff | binding.new_key & 0xff;
        if binding.length == 0 {
            return Ok(Self { key, bound: None, ..*self });
        }
        let mut need = Access::MW_BIND;
        need.set(Access::LOCAL_WRITE, binding.access.needs_local_write());
        let region = region.ok_or(KeyFault::Unknown(binding.region_key))?;
        let bound = Region {
            key,
            kind: RegionKind::Window { qpn },
            pd: self.pd,
            access: binding.access & Access::REMOTE,
            iova: if zero_based { 0 } else { binding.iova },
            length: binding.length,
            address: region.check(qp.local_user(), need, binding.iova, binding.length)?,
        };
        Ok(Self { key, bound: Some(bound), ..*self })
    }

    /// The window after `key` was invalidated through `qp`, by its program or by its peer.
    pub fn invalidate(&self, qp: &QueuePair, key: u32) -> Result<Self, WindowFault> {
        if self.window_type == WindowType::One {
            return Err(WindowFault::TypeOne(key));
        }
        let bound = self.bound.filter(|bound| bound.key == key).ok_or(KeyFault::Unknown(key))?;
        bound.check(qp.remote_user(), Access::empty(), bound.iova, 0)?;
        Ok(Self { bound: None, ..*self })
    }
}
