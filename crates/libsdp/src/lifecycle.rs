//! Loading, `fork`, `exec`, exit, and changes of user, namespace and sandbox.

use std::any::Any;
use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use rustix::fs::{Mode as Permissions, OFlags, RawDir};
use softib_sdp::{Mode, Role};
use softib_sdp_link::{EndFlags, Note, Reason, tcp};

use crate::attachment::{self, Attachment, CONTROL};
use crate::bell::SENDER;
use crate::door::{self, DOORS};
use crate::epoll::Epoll;
use crate::offer::{self, Occasion};
use crate::settings::{self, mode_for};
use crate::sleep::WAKERS;
use crate::socket::{Phase, Socket};
use crate::table::{self, Entry};
use crate::{Fd, closing, connecting, errno, escape, listening, notes, options, signals, vfork};

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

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

extern "C" fn at_exit() {
    errno::preserved(closing::at_exit);
}

fn find_inherited() -> Option<()> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let directory = rustix::fs::open("/proc/self/fd", flags, Permissions::empty()).ok()?;
    let (mut buffer, mut numbers) = ([std::mem::MaybeUninit::uninit(); 2048], Vec::new());
    let mut names = RawDir::new(directory, &mut buffer);
    while let Some(Ok(name)) = names.next() {
        numbers.extend(name.file_name().to_str().ok().and_then(|name| name.parse::<Fd>().ok()));
    }
    drop(names);
    take_up(&numbers);
    Some(())
}

/// For descriptors that have come from another program. Its TCP sockets start as fresh ones.
pub fn take_up(numbers: &[Fd]) {
    let mut found = FxHashMap::<u64, Arc<Socket>>::default();
    for &fd in numbers.iter().filter(|_| !attachment::is_refused()) {
        table::forget(fd);
        let Some(cookie) = options::is_tcp(fd).then(|| tcp::cookie(fd)).flatten() else { continue };
        let is_new = !found.contains_key(&cookie);
        let track = |found: &mut FxHashMap<_, _>, phase| {
            let socket: &Arc<_> =
                found.entry(cookie).or_insert_with(|| Socket::new(phase, EndFlags::EXCUSED));
            table::with(|table| table.set(fd, Some(Entry::Socket(socket.clone()))));
            socket.clone()
        };
        match tcp::peer_address(fd) {
            Some(peer) if !connecting::is_near(fd, peer) => {
                notes::set(fd, Note::Tcp(Reason::Remote))
            }
            Some(peer) => {
                // Which end it is, nobody has told us.
                let modes = [
                    mode_for(Role::Client, || Some(peer)),
                    mode_for(Role::Server, || tcp::local_address(fd)),
                ];
                if !modes.contains(&Mode::Tcp) {
                    track(&mut found, Phase::Fresh);
                }
                let reason =
                    if modes.contains(&Mode::Tcp) { Reason::Rule } else { Reason::Inherited };
                notes::set(fd, Note::Tcp(reason));
            }
            None if tcp::info(fd).is_some_and(|info| info.state == tcp::LISTEN) => {
                let socket = track(&mut found, Phase::Unconnected);
                if is_new {
                    listening::listen(fd, &socket, || true);
                }
            }
            None => {}
        }
    }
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
pub extern "C" fn before_fork() {
    vfork::note_parent_runs();
    signals::defer();
    errno::preserved(|| {
        let sockets = table::sockets();
        sockets.iter().for_each(|socket| door::close_for_fork(socket));
        // The child speaks on a channel of its own, and the daemon must know its links by then.
        if sockets.iter().any(|socket| socket.mapping.serial() != 0) {
            Attachment::current().inspect(|attachment| _ = attachment.await_daemon());
        }
    });
    let mut table = table::lock_for_fork();
    errno::preserved(|| {
        for socket in table::sockets() {
            match socket.phase() {
                Phase::Fresh => socket.enrol_or_pin(&mut table),
                _ => socket.forked_unconnected.store(true, Relaxed),
            }
        }
    });
    table.pages.share();
    let mut held: Vec<Box<dyn Any>> = vec![Box::new(table)];
    for epoll in epolls() {
        // SAFETY: the table keeps each instance alive, and is locked for longer.
        held.push(Box::new(unsafe { &*Arc::as_ptr(&epoll) }.instance.lock()));
    }
    held.push(Box::new((DOORS.lock(), CONTROL.lock(), WAKERS.lock(), SENDER.lock())));
    HELD.with(|slot| slot.replace(held));
}

fn release_locks() {
    HELD.with(|slot| slot.take()).into_iter().rev().for_each(drop);
}

pub extern "C" fn after_fork() {
    release_locks();
    signals::resume();
}

pub extern "C" fn after_fork_in_child() {
    table::unlock_slots();
    softib_shm::descriptor::keep_all();
    release_locks();
    CONTROL.lock().leave_to_parent();
    drop_own_sockets();
    epolls().for_each(|epoll| epoll.note_forked());
    signals::resume();
}

/// Those that are one process's, or one network namespace's.
fn drop_own_sockets() {
    WAKERS.lock().clear();
    DOORS.lock().close_all();
    epolls().for_each(|epoll| epoll.instance.lock().drop_waker());
}

/// For a program that is about to be started: in this process's place, or beside it.
pub fn before_exec(replaces: bool) {
    // The daemon is started from within our own locks, and closes what it inherits.
    if !signals::is_deferring() && !vfork::is_child() {
        escape::escape_inheritable();
        if replaces {
            closing::before_vanishing();
        }
    }
}

/// Afterwards the daemon's path may be out of reach.
pub fn before_confinement() {
    Attachment::get();
}

/// A socket stays its first user's, and only that one can speak for it.
pub fn before_dropping_root() {
    for socket in table::sockets().iter().filter(|_| !vfork::is_child()) {
        if socket.phase() == Phase::Fresh {
            table::with(|table| socket.enrol(table));
        }
        let fd = socket.numbers.any();
        socket.enrolled().inspect(|end| offer::offer(socket, end, fd, Occasion::AtOnce));
    }
}

/// The names by which peers wake us belong to the namespace that the process has left.
pub fn after_changing_network() {
    if vfork::is_child() {
        return;
    }
    escape::step_aside(Reason::Namespace);
    table::with(|_| {
        drop_own_sockets();
        *SENDER.lock() = None;
        CONTROL.lock().start_afresh();
    });
    // It holds for one thread, so the others could be in either.
    if !softib_shm::is_single_threaded() {
        attachment::refuse(true);
    }
}

/// A filter may kill the process for any call that the program would not have made itself.
pub fn before_seccomp() {
    if vfork::is_child() || attachment::is_refused() {
        return;
    }
    escape::step_aside(Reason::Sandbox);
    attachment::refuse(true);
    table::with(|table| {
        epolls().for_each(|epoll| epoll.note_used());
        drop_own_sockets();
        table.hidden.clear();
        table.carried.clear();
        for fd in table::numbers_from(0) {
            table.set(fd, None);
        }
    });
}
