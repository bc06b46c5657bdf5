//! Objects by handle, each with its owner and a count of the objects that depend on it.

mod users;

use std::ops::{Deref, DerefMut, Index, IndexMut};

use rustc_hash::FxHashMap;
use softib_adapter::fabric::MemberId;
use softib_control::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub member: MemberId,
    pub context: u32,
}

pub struct Object<T> {
    pub owner: Owner,
    pub users: u32,
    value: T,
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

pub struct Table<T> {
    what: &'static str,
    objects: FxHashMap<u32, Object<T>>,
}

impl<T> Table<T> {
    pub fn new(what: &'static str) -> Self {
        Self { what, objects: FxHashMap::default() }
    }

    pub fn count(&self) -> usize {
        self.objects.len()
    }

    pub fn insert(&mut self, handle: u32, owner: Owner, value: T) {
        self.objects.insert(handle, Object { owner, users: 0, value });
    }

    pub fn get(&self, handle: u32) -> Option<&Object<T>> {
        self.objects.get(&handle)
    }

    pub fn get_mut(&mut self, handle: u32) -> Option<&mut Object<T>> {
        self.objects.get_mut(&handle)
    }

    /// An object that `member` names in a call.
    pub fn owned(&self, member: MemberId, handle: u32) -> Result<&Object<T>, Failure> {
        self.get(handle)
            .filter(|object| object.owner.member == member)
            .ok_or_else(|| self.unknown(handle))
    }

    /// An object that another one, of the same open device, is to depend on.
    pub fn beside(&self, owner: Owner, handle: u32) -> Result<&Object<T>, Failure> {
        self.get(handle).filter(|object| object.owner == owner).ok_or_else(|| self.unknown(handle))
    }

    fn unknown(&self, handle: u32) -> Failure {
        Failure::invalid(format!("{} {handle:#x} does not exist on this open device", self.what))
    }

    /// Whether `member` may destroy the object.
    pub fn check_unused(&self, member: MemberId, handle: u32) -> Result<(), Failure> {
        match self.owned(member, handle)?.users {
            0 => Ok(()),
            _ => Err(Failure::new(libc::EBUSY, format!("{} {handle:#x} is still used", self.what))),
        }
    }

    pub fn remove(&mut self, handle: u32) -> Option<Object<T>> {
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

    pub fn handles_where(&self, wanted: impl Fn(&Object<T>) -> bool) -> Vec<u32> {
        self.objects
            .iter()
            .filter(|(_, object)| wanted(object))
            .map(|(handle, _)| *handle)
            .collect()
    }

    pub fn handles_in(&self, context: u32) -> Vec<u32> {
        self.handles_where(|object| object.owner.context == context)
    }
}

/// For handles that the daemon holds itself, which are live.
impl<T> Index<u32> for Table<T> {
    type Output = Object<T>;

    fn index(&self, handle: u32) -> &Object<T> {
        &self.objects[&handle]
    }
}

impl<T> IndexMut<u32> for Table<T> {
    fn index_mut(&mut self, handle: u32) -> &mut Object<T> {
        self.objects.get_mut(&handle).expect("the daemon's own handles are live")
    }
}
