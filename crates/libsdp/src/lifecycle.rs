//! Loading, `fork`, `exec` and changes of user.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CStr, c_char};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use rustix::fs::{Mode, OFlags, RawDir};
use softib_adapter::control::{Reply, SdpRequest};
use softib_sdp_link::Reason;

use crate::attachment::{Attachment, CONTROL};
use crate::epoll::Epoll;
use crate::escape::{self, Unread};
use crate::sleep::WAKERS;
use crate::socket::{Phase, Socket};
use crate::table::{self, Entry};
use crate::{Fd, errno, settings, signals, tcp, vfork};

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

extern "C" fn at_load() {
    errno::preserved(|| {
        softib_shm::elide_locks_while_single_threaded();
        settings::choices();
        // SAFETY: the handlers are ours, and the library is never unloaded.
        unsafe {
            libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork_in_child))
        };
        find_inherited();
    });
}

/// Takes up the connections that the last program left unread bytes in.
fn find_inherited() -> Option<()> {
    let directory =
        rustix::fs::open("/proc/self/fd", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
            .ok()?;
    let (mut buffer, mut connected) = ([std::mem::MaybeUninit::uninit(); 2048], Vec::new());
    let mut names = RawDir::new(directory, &mut buffer);
    while let Some(Ok(name)) = names.next() {
        let fd = name.file_name().to_str().ok().and_then(|name| name.parse::<Fd>().ok());
        connected.extend(fd.filter(|fd| tcp::is_tcp(*fd) && tcp::peer_address(*fd).is_some()));
    }
    let mut found = FxHashMap::<u64, Arc<Socket>>::default();
    for fd in connected {
        let (fabric, inode) = (Attachment::get(false)?, tcp::inode(fd)?);
        let Ok(Reply::Count(id)) = fabric.call(SdpRequest::Find { inode }) else { continue };
        let Some(handle) = fabric.region.handle(id.into()) else { continue };
        let socket = found.entry(inode).or_insert_with(|| Socket::new(Phase::Fresh, false));
        table::with(|table| {
            table.set(fd, Some(Entry::Socket(socket.clone())));
            socket.resume(table, handle, Phase::Enrolled);
            socket.set_inherited(table, true);
        });
    }
    Some(())
}

thread_local! {
    /// Every lock, so that the child has whole structures. The last is released first.
    static HELD: ManuallyDrop<RefCell<Vec<Box<dyn Any>>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

fn epolls() -> impl Iterator<Item = Arc<Epoll>> {
    table::entries()
        .filter_map(|entry| if let Entry::Epoll(epoll) = entry { Some(epoll) } else { None })
}

/// Parent and child must agree on each socket's way from now on.
extern "C" fn before_fork() {
    // Or the new child would take itself for that of an earlier `vfork`.
    vfork::is_child();
    signals::defer();
    let mut table = table::lock_for_fork();
    errno::preserved(|| {
        for socket in table::sockets() {
            match socket.phase() {
                Phase::Fresh => socket.enrol_or_pin(&mut table),
                _ => socket.forked_unconnected.store(true, Relaxed),
            }
            socket.keep(&mut table);
        }
    });
    let mut held: Vec<Box<dyn Any>> =
        vec![Box::new(table), Box::new(CONTROL.lock()), Box::new(WAKERS.lock())];
    for epoll in epolls() {
        // SAFETY: the table keeps each instance alive, and is locked for longer.
        held.push(Box::new(unsafe { &*Arc::as_ptr(&epoll) }.instance.lock()));
    }
    HELD.with(|slot| slot.replace(held));
}

fn release_locks() {
    HELD.with(|slot| slot.take()).into_iter().rev().for_each(drop);
}

extern "C" fn after_fork() {
    release_locks();
    signals::resume();
}

extern "C" fn after_fork_in_child() {
    table::unlock_slots();
    softib_shm::descriptor::keep_all();
    release_locks();
    drop_wakers();
    epolls().for_each(|epoll| epoll.note_forked());
    table::with(|table| {
        table::sockets().iter().for_each(|socket| socket.set_inherited(table, true))
    });
    signals::resume();
}

fn drop_wakers() {
    WAKERS.lock().clear();
    epolls().for_each(|epoll| epoll.instance.lock().drop_waker());
}

/// # Safety
/// `environment` is null, or a list of C strings that ends in null.
unsafe fn preloads_us(environment: *const *const c_char) -> bool {
    // SAFETY: the caller's promise.
    let variables = (0..).map_while(|index| unsafe {
        let variable = *environment.as_ref().map(|_| environment.add(index))?;
        (!variable.is_null()).then(|| CStr::from_ptr(variable).to_bytes())
    });
    let mut lists = variables.filter_map(|variable| variable.strip_prefix(b"LD_PRELOAD="));
    lists.any(|list| list.windows(6).any(|name| name == b"libsdp"))
}

/// For a program that is about to be started, in this process's place or beside it.
///
/// # Safety
/// As for [`preloads_us`].
pub unsafe fn before_exec(environment: *const *const c_char) {
    // The daemon and the relay are started from within our own locks, and close what they inherit.
    if signals::is_deferring() {
        return;
    }
    // SAFETY: the caller's promise.
    let unread =
        if unsafe { preloads_us(environment) } { Unread::Leave } else { Unread::RelayUnlessKept };
    if !vfork::is_child() {
        table::with(|table| escape::escape_inheritable(table, unread));
    } else if unread != Unread::Leave {
        vfork::before_plain_exec();
    }
}

/// A process that has become another user's, or has changed its network namespace, gives up all
/// that it has of the fabric. Its next connection attaches afresh.
pub fn leave_fabric(keeps: impl FnOnce(&Attachment) -> bool) {
    match Attachment::current() {
        Some(fabric) if !keeps(fabric) && !vfork::is_child() => table::with(|table| {
            escape::escape_all(table, Reason::Credentials);
            table::sockets().iter().for_each(|socket| socket.retire(table));
            drop_wakers();
            fabric.leave();
        }),
        _ => {}
    }
}
