//! Objects that are used after their end, or never reach it.

use std::any::Any;
use std::collections::HashMap;
use std::fmt;
use std::mem::MaybeUninit;

use softib_checker::{Finding, Rule, Site};
use softib_control::complain;
use softib_control::{Call, Failure, Reply};

use super::{BUSY, Observer, UNSEEN, busy, lock};
use crate::verbs::attachment::Attachment;
use crate::verbs::device::Context;
use crate::verbs::object::{Object, State};

/// How many destroyed objects keep their memory, so that a stale pointer names no new one.
const GRAVES: usize = 16_384;

pub struct Grave {
    /// As the program knows it.
    address: usize,
    _remains: Box<dyn Any>,
    name: String,
    site: Site,
}

/// Frees the memory of a destroyed object; under `--check`, only much later.
pub fn bury(
    attachment: &Attachment,
    address: usize,
    name: fmt::Arguments<'_>,
    remains: Box<dyn Any>,
) {
    if let Some(observer) = Observer::checking() {
        let grave =
            Grave { address, _remains: remains, name: name.to_string(), site: observer.site() };
        let mut graves = lock(&attachment.instrumentation.graves);
        graves.push_front(grave);
        graves.truncate(GRAVES);
    }
}

/// Drops a value, and keeps its memory for [`bury`].
///
/// # Safety
/// `pointer` came from a box, and is not used afterwards.
pub unsafe fn remains_of<T: 'static>(pointer: *mut T) -> Box<dyn Any> {
    // SAFETY: the caller's promise.
    unsafe {
        pointer.drop_in_place();
        Box::from_raw(pointer.cast::<MaybeUninit<T>>())
    }
}

/// For a pointer that the program has passed, and that names no object. True if that is a finding.
#[cold]
pub fn missing(address: usize) -> bool {
    let Some(observer) = Observer::checking().filter(|_| !UNSEEN.get()) else { return false };
    let graves = lock(&observer.attachment.instrumentation.graves);
    let grave = graves.iter().find(|grave| grave.address == address);
    let Some((name, destroyed)) = grave.map(|grave| (grave.name.clone(), grave.site)) else {
        return false;
    };
    drop(graves);
    let finding =
        Finding::new(Rule::UseAfterDestroy, format!("{name} was used after it was destroyed"));
    observer.report(finding.about(name).at("used", observer.site()).at("destroyed", destroyed));
    true
}

/// Reports the use, if so.
pub fn is_destroyed<T: State, P>(pointer: *const P) -> bool {
    busy(|| Object::<T>::find(pointer).is_none() && missing(pointer.addr()))
}

/// For the data path, which checks an object only under `--check`.
///
/// # Safety
/// `pointer` is such an object, or under `--check` was one.
#[inline(always)]
pub unsafe fn object<'a, T: State, P>(pointer: *const P) -> Result<&'a Object<T>, Failure> {
    if super::is_checking() {
        busy(|| Object::live(pointer))
    } else {
        // SAFETY: the caller's promise.
        Ok(unsafe { Object::trusted(pointer) })
    }
}

/// For an open device that is about to be closed, or with `None` for the whole process.
pub fn closing(attachment: &Attachment, context: Option<u32>) {
    let Some(observer) = Observer::checking() else { return };
    let when = if context.is_some() { "its device was closed" } else { "the process exited" };
    let is_affected = |owner| context.is_none_or(|context| context == owner);
    observer.qps(is_affected).iter().for_each(|qp| super::abandoning(qp, when));

    let (own, objects) = (attachment.cm.own_objects(), attachment.objects());
    let open = objects
        .sites()
        .filter(|(address, .., owner)| is_affected(*owner) && !own.contains(address));
    let mut leaks: Vec<_> = open.map(|(_, kind, site, _)| (kind, site)).collect();
    let devices: Vec<_> =
        objects.contexts.keys().filter(|address| !own.contains(address)).copied().collect();
    drop(objects);
    if context.is_none() {
        let devices =
            devices.into_iter().filter_map(|address| Context::live(address as *mut _).ok());
        leaks.extend(
            devices.map(|device| ("open device", device.site)).chain(attachment.cm.open_objects()),
        );
    }
    let mut counts = HashMap::new();
    leaks.into_iter().for_each(|leak| *counts.entry(leak).or_insert(0) += 1);
    for ((kind, site), count) in counts {
        let finding =
            Finding::new(Rule::LeakedResource, format!("{kind} not destroyed before {when}"));
        observer.report(Finding {
            count,
            variant: kind.into(),
            ..finding.about(kind).at("created", site)
        });
    }
}

/// It runs after the program's own exit handlers, and those of the libraries that use this one.
#[used]
// SAFETY: the section holds functions of this type.
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn at_exit() {
        let Some(attachment) = Attachment::current().filter(|_| !BUSY.get()) else { return };
        // First, or their last sends would count as abandoned.
        softib_rsockets::close_at_exit();
        busy(|| closing(attachment, None));
        // With a journal, the `softib` command speaks for all processes of the run.
        let instrumentation = &attachment.instrumentation;
        if instrumentation.has_faults
            && lock(&instrumentation.journals).list.is_empty()
            && let Ok(Reply::Texts(unfired)) = attachment.session.call(&Call::Unfired)
        {
            unfired.iter().for_each(|fault| {
                complain(&format!("the fault {fault} never fired in this process"))
            });
        }
    }
    at_exit
};
