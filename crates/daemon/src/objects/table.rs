//! Objects by handle, each with its owner and a count of the objects that depend on it.

use std::hash::Hash;
use std::ops::{Deref, DerefMut, Index, IndexMut};

use rustc_hash::FxHashMap;
use softib_adapter::fabric::MemberId;
use softib_control::Failure;

use crate::handles::ContextId;

/// The process and the open device that an object belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub member: MemberId,
    pub context: ContextId,
}

/// An object, with its owner and the count of those that depend on it.
pub struct Object<T> {
    pub owner: Owner,
    pub(super) users: u32,
    value: T,
}

impl<T> Object<T> {
    pub fn users(&self) -> u32 {
        self.users
    }
}

impl<T> Deref for Object<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Object<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

/// The objects of one kind, by their handles. Only their own part adds and removes them.
pub struct Table<H, T> {
    what: &'static str,
    objects: FxHashMap<H, Object<T>>,
}

impl<H: Copy + Eq + Hash + Into<u32>, T> Table<H, T> {
    pub fn new(what: &'static str) -> Self {
        Self { what, objects: FxHashMap::default() }
    }

    pub fn count(&self) -> usize {
        self.objects.len()
    }

    pub(super) fn insert(&mut self, handle: H, owner: Owner, value: T) {
        self.objects.insert(handle, Object { owner, users: 0, value });
    }

    pub fn get(&self, handle: H) -> Option<&Object<T>> {
        self.objects.get(&handle)
    }

    pub fn get_mut(&mut self, handle: H) -> Option<&mut Object<T>> {
        self.objects.get_mut(&handle)
    }

    /// An object that `member` names in a call.
    pub fn owned(&self, member: MemberId, handle: H) -> Result<&Object<T>, Failure> {
        self.get(handle)
            .filter(|object| object.owner.member == member)
            .ok_or_else(|| self.unknown(handle))
    }

    /// An object that another one, of the same open device, is to depend on.
    pub fn beside(&self, owner: Owner, handle: H) -> Result<&Object<T>, Failure> {
        self.get(handle).filter(|object| object.owner == owner).ok_or_else(|| self.unknown(handle))
    }

    fn unknown(&self, handle: H) -> Failure {
        Failure::invalid(format!(
            "{} {:#x} does not exist on this open device",
            self.what,
            handle.into()
        ))
    }

    /// Whether `member` may destroy the object.
    pub fn check_unused(&self, member: MemberId, handle: H) -> Result<(), Failure> {
        match self.owned(member, handle)?.users {
            0 => Ok(()),
            _ => Err(Failure::new(
                libc::EBUSY,
                format!("{} {:#x} is still used", self.what, handle.into()),
            )),
        }
    }

    pub(super) fn remove(&mut self, handle: H) -> Option<Object<T>> {
        self.objects.remove(&handle)
    }

    pub fn shrink(&mut self) {
        self.objects.shrink_to_fit();
    }

    pub fn values(&self) -> impl Iterator<Item = &Object<T>> {
        self.objects.values()
    }

    pub fn owners(&self) -> impl Iterator<Item = MemberId> {
        self.values().map(|object| object.owner.member)
    }

    pub fn handles_where(&self, wanted: impl Fn(&Object<T>) -> bool) -> Vec<H> {
        self.objects
            .iter()
            .filter(|(_, object)| wanted(object))
            .map(|(handle, _)| *handle)
            .collect()
    }

    pub fn handles_in(&self, context: ContextId) -> Vec<H> {
        self.handles_where(|object| object.owner.context == context)
    }
}

/// For handles that the daemon holds itself, which are live.
impl<H: Eq + Hash, T> Index<H> for Table<H, T> {
    type Output = Object<T>;

    fn index(&self, handle: H) -> &Object<T> {
        &self.objects[&handle]
    }
}

impl<H: Eq + Hash, T> IndexMut<H> for Table<H, T> {
    fn index_mut(&mut self, handle: H) -> &mut Object<T> {
        self.objects.get_mut(&handle).expect("the daemon's own handles are live")
    }
}

/// Lets a part be used as its `table`.
macro_rules! is_table {
    ($part:ty, $handle:ty, $value:ty) => {
        impl std::ops::Deref for $part {
            type Target = Table<$handle, $value>;

            fn deref(&self) -> &Self::Target {
                &self.table
            }
        }

        impl std::ops::DerefMut for $part {
            fn deref_mut(&mut self) -> &mut Self::Target {
                &mut self.table
            }
        }
    };
}
pub(super) use is_table;
