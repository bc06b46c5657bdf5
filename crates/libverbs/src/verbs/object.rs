//! Objects that C holds by pointer: the public struct first, our state behind it.

use std::any::TypeId;
use std::cell::UnsafeCell;
use std::collections::hash_map;
use std::ops::Deref;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use softib_adapter::member::Session;
use softib_checker::program::Event;
use softib_control::Failure;
use softib_transport::Subject;

use super::attachment::Attachment;
use super::device::Context;
use crate::instrumentation;

/// Our side of one kind of object.
pub trait State: Sized + 'static {
    /// The struct that C sees.
    type Public;
    const NAME: &'static str;
    /// Set if events can be about it.
    const SUBJECT: Option<Subject> = None;

    /// The `handle` field, for the kinds that have one.
    fn handle(public: &Self::Public) -> Option<u32>;

    /// Lets go of it when its device is closed first.
    fn orphan(&self, _handle: u32) {}
}

/// A verbs object: the struct that C sees, with our state behind it.
#[repr(C)]
pub struct Object<T: State> {
    /// The program may write to it.
    public: UnsafeCell<T::Public>,
    pub context: &'static Context,
    pub handle: u32,
    state: T,
}

/// Counts what depends on an object in ways of which the daemon knows nothing.
#[derive(Default)]
pub struct Users<T = ()>(Arc<T>);

impl<T> Users<T> {
    /// Starts with no users, who will share `shared`.
    pub fn of(shared: T) -> Self {
        Self(Arc::new(shared))
    }

    /// Adds a use, which lasts until the result is dropped.
    pub fn add(&self) -> Arc<T> {
        self.0.clone()
    }

    /// Fails with EBUSY, and the cause `otherwise`, if there is a user.
    pub fn check_none(&self, otherwise: &str) -> Result<(), Failure> {
        if Arc::strong_count(&self.0) == 1 {
            Ok(())
        } else {
            Err(Failure::new(libc::EBUSY, otherwise))
        }
    }
}

impl<T> Deref for Users<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

struct Entry {
    kind: TypeId,
    context: u32,
    drop_orphan: unsafe fn(usize),
}

/// Every live object, by address.
#[derive(Default)]
pub struct Objects {
    live: FxHashMap<usize, Entry>,
    /// Only an XRC target can have several.
    subjects: FxHashMap<(Subject, u32), Vec<usize>>,
    counts: FxHashMap<TypeId, u64>,
    /// Open devices, by the address of their `ibv_context`.
    pub contexts: FxHashMap<usize, usize>,
}

impl Objects {
    /// How many objects of one kind are live.
    pub fn count<T: State>(&self) -> u64 {
        self.counts.get(&TypeId::of::<T>()).copied().unwrap_or(0)
    }

    /// The objects of one kind.
    pub fn all<T: State>(&self) -> impl Iterator<Item = &Object<T>> {
        let subjects =
            self.subjects.iter().filter(|((subject, _), _)| Some(*subject) == T::SUBJECT);
        let addresses = subjects.flat_map(|(_, addresses)| addresses);
        // SAFETY: each subject is of one kind, and it is live while the table is locked.
        addresses.map(|address| unsafe { &*std::ptr::with_exposed_provenance(*address) })
    }
}

impl<T: State> Object<T> {
    /// Makes an object, enters it in the table, and gives the pointer for the program.
    pub fn create(
        context: &'static Context,
        handle: u32,
        public: T::Public,
        state: T,
    ) -> *mut T::Public {
        let object = Box::into_raw(Box::new(Self {
            public: UnsafeCell::new(public),
            context,
            handle,
            state,
        }));
        let address = object.expose_provenance();
        let device = Some(context.handle);
        instrumentation::emit(Event::Created { address, kind: T::NAME, device });
        let entry = Entry {
            kind: TypeId::of::<T>(),
            context: context.handle,
            drop_orphan: Self::drop_orphan,
        };
        let mut objects = context.attachment.objects();
        objects.live.insert(address, entry);
        *objects.counts.entry(TypeId::of::<T>()).or_default() += 1;
        if let Some(subject) = T::SUBJECT {
            objects.subjects.entry((subject, handle)).or_default().push(address);
        }
        object.cast()
    }

    /// The object behind a pointer, for control verbs. It is good until the program destroys it.
    pub fn live<'a, P>(pointer: *const P) -> Result<&'a Self, Failure> {
        if pointer.is_null() {
            return Err(Failure::invalid(format!("the {} is null", T::NAME)));
        }
        // The errno is what Linux answers for a handle that names nothing.
        Self::find(pointer).ok_or_else(|| {
            instrumentation::missing(pointer.addr());
            Failure::new(libc::ENOENT, format!("the {} does not exist in this process", T::NAME))
        })
    }

    /// Like [`Self::live`], for an argument that may be null.
    pub fn optional<'a, P>(pointer: *const P) -> Result<Option<&'a Self>, Failure> {
        if pointer.is_null() { Ok(None) } else { Self::live(pointer).map(Some) }
    }

    /// Like [`Self::live`], but it is no mistake if there is none.
    pub fn find<'a, P>(pointer: *const P) -> Option<&'a Self> {
        let objects = Attachment::current()?.objects();
        objects.live.get(&pointer.addr()).filter(|entry| entry.kind == TypeId::of::<T>())?;
        // SAFETY: it is in the table, as this kind.
        let object = unsafe { Self::trusted(pointer) };
        T::handle(object.public()).is_none_or(|handle| handle == object.handle).then_some(object)
    }

    /// The object behind a pointer, unchecked, for the data path.
    ///
    /// # Safety
    /// `pointer` came from [`Self::create`], and is not destroyed while the reference is used.
    #[inline]
    pub unsafe fn trusted<'a, P>(pointer: *const P) -> &'a Self {
        // SAFETY: the public struct is the first field of a `repr(C)` object.
        unsafe { &*pointer.cast::<Self>() }
    }

    /// Runs `found` on the object that an event names, while it cannot be destroyed.
    pub fn with_subject<R>(
        context: &Context,
        handle: u32,
        found: impl FnOnce(&Self) -> R,
    ) -> Option<R> {
        let objects = context.attachment.objects();
        let addresses = objects.subjects.get(&(T::SUBJECT?, handle))?.iter();
        // SAFETY: each subject is of one kind, and it is live while the table is locked.
        let mut named = addresses
            .map(|address| unsafe { &*std::ptr::with_exposed_provenance::<Self>(*address) });
        named.find(|object| object.context.handle == context.handle).map(found)
    }

    /// Its process's session with the daemon.
    pub fn session(&self) -> &'static Session {
        self.context.attachment.session
    }

    /// The pointer that the program has.
    #[inline]
    pub fn pointer(&self) -> *mut T::Public {
        self.public.get()
    }

    /// The struct that the program sees.
    #[inline]
    pub fn public(&self) -> &T::Public {
        // SAFETY: the program does not write to an object during a verb on it.
        unsafe { &*self.public.get() }
    }

    /// Changes fields that the program reads after the verb.
    #[inline]
    pub fn update(&self, change: impl FnOnce(&mut T::Public)) {
        // SAFETY: as above, and we hold no other reference to it during `change`.
        change(unsafe { &mut *self.public.get() });
    }

    /// Makes the object unknown, runs `last`, and frees it if that says so.
    ///
    /// # Safety
    /// `pointer` has passed [`Self::live`], and no reference to the object is used afterwards.
    pub unsafe fn destroy<P>(pointer: *mut P, last: impl FnOnce(&Self) -> bool) {
        // SAFETY: the caller's promise.
        let object = unsafe { Self::trusted(pointer) };
        let mut objects = object.context.attachment.objects();
        objects.live.remove(&pointer.addr());
        objects.counts.entry(TypeId::of::<T>()).and_modify(|count| *count -= 1);
        if let Some(subject) = T::SUBJECT
            && let hash_map::Entry::Occupied(mut addresses) =
                objects.subjects.entry((subject, object.handle))
        {
            addresses.get_mut().retain(|address| *address != pointer.addr());
            if addresses.get().is_empty() {
                addresses.remove();
            }
        }
        drop(objects);
        instrumentation::emit(Event::Withdrawn { address: pointer.addr() });
        if !last(object) {
            return;
        }
        // SAFETY: nothing can find it any more.
        unsafe { Self::bury(pointer.cast()) }
    }

    /// # Safety
    /// `pointer` came from [`Self::create`], is out of the table, and is not used afterwards.
    unsafe fn bury(pointer: *mut Self) {
        // SAFETY: the caller's promise.
        unsafe {
            let handle = Some((*pointer).handle);
            let remains = instrumentation::remains_of(pointer);
            instrumentation::bury(pointer.addr(), T::NAME, handle, remains);
        }
    }

    /// # Safety
    /// `address` was an object of this kind, and has just been taken out of the table.
    unsafe fn drop_orphan(address: usize) {
        let object = std::ptr::with_exposed_provenance_mut::<Self>(address);
        // SAFETY: the caller's promise.
        unsafe {
            (*object).state.orphan((*object).handle);
            Self::bury(object);
        }
    }
}

impl<T: State> Deref for Object<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.state
    }
}

/// Frees the objects of a device that has been closed.
pub fn drop_orphans(attachment: &Attachment, context: u32) {
    let mut guard = attachment.objects();
    let objects = &mut *guard;
    let orphans: Vec<_> = objects.live.extract_if(|_, entry| entry.context == context).collect();
    objects.subjects.retain(|_, addresses| {
        addresses.retain(|address| objects.live.contains_key(address));
        !addresses.is_empty()
    });
    for (_, entry) in &orphans {
        objects.counts.entry(entry.kind).and_modify(|count| *count -= 1);
    }
    drop(guard);
    for (address, entry) in orphans {
        // SAFETY: the entry was made for this address, and is out of the table.
        unsafe { (entry.drop_orphan)(address) };
    }
}
