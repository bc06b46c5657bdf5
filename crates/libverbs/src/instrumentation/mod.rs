//! The instrumented path, which verbs take while the checker, a trace or a fault wants to see them.
//!
//! The fast path only looks at one word, which the daemon sets.

mod data_path;
mod lifetimes;
mod rules;
mod stacks;

use std::cell::Cell;
use std::collections::VecDeque;
use std::path::Path;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use softib_adapter::fabric::{Attention, Interest, Step, Traced, timestamp};
use softib_adapter::member::{QueuePair, Session, set_call_site, thread_id};
use softib_checker::{Delivery, Detour, ERROR_STATUS, Finding, Journals, Rule, Site, Verb};
use softib_control::{Call, Failure, Occasion, Settings, complain, errno_name, variables};
use softib_preload::lock;

pub use data_path::{poll, post_batch, post_recv, post_send, post_sends, post_srq_recv};
pub use lifetimes::{bury, closing, is_destroyed, missing, object, remains_of};
pub use rules::*;

use crate::errno;
use crate::verbs::attachment::{Attachment, attached_session};

/// A process that has not joined its fabric has yet to find out what is wanted.
static UNATTACHED: AtomicU32 = AtomicU32::new(1 << 31);
static INTEREST: AtomicPtr<AtomicU32> = AtomicPtr::new((&raw const UNATTACHED).cast_mut());

thread_local! {
    static UNSEEN: Cell<bool> = const { Cell::new(false) };
    static BUSY: Cell<bool> = const { Cell::new(false) };
    static UNTRACED: Cell<bool> = const { Cell::new(false) };
}

/// A process's part of the checker.
pub struct Instrumentation {
    journals: Mutex<Journals>,
    has_faults: bool,
    stacks: Mutex<stacks::Stacks>,
    /// How many sends each site has posted.
    posts: Mutex<FxHashMap<Site, u32>>,
    /// The QPs whose requests wait for a poll that finds nothing, by number.
    late: Mutex<FxHashMap<u32, Arc<QueuePair>>>,
    graves: Mutex<VecDeque<lifetimes::Grave>>,
}

impl Instrumentation {
    pub fn new(settings: Settings) -> Self {
        let (stacks, posts, late, graves) = Default::default();
        Self {
            has_faults: !settings.faults.is_empty(),
            journals: settings.journals.with_detour(Arc::new(ByDaemon)).into(),
            stacks,
            posts,
            late,
            graves,
        }
    }
}

/// The control connection takes neither a new descriptor nor room in a file system.
struct ByDaemon;

impl Detour for ByDaemon {
    fn deliver(&self, journal: &Path, bytes: &[u8]) -> bool {
        let call = Call::Deliver { journal: journal.into(), bytes: bytes.into() };
        attached_session().is_some_and(|session| session.call(&call).is_ok())
    }
}

pub fn follow(session: Option<&'static Session>) {
    let word = session.map_or(&UNATTACHED, |session| &attention(session).interest);
    INTEREST.store(ptr::from_ref(word).cast_mut(), Relaxed);
}

fn attention(session: &Session) -> &'static Attention {
    &session.fabric.member(session.welcome.member).attention
}

#[inline(always)]
fn interest() -> u32 {
    // SAFETY: it points to a static, or into shared memory, which stays mapped.
    unsafe { &*INTEREST.load(Relaxed) }.load(Relaxed)
}

#[inline(always)]
pub fn is_wanted() -> bool {
    interest() != 0
}

#[inline(always)]
pub fn is_checking() -> bool {
    interest() & Interest::CHECK.bits() != 0
}

/// An attached process, with what is wanted of it just now.
#[derive(Clone, Copy)]
struct Observer {
    attachment: &'static Attachment,
    interest: Interest,
}

impl Observer {
    fn current() -> Option<Self> {
        let attachment = Attachment::current()?;
        Some(Self { attachment, interest: attention(attachment.session).interest() })
    }

    fn checking() -> Option<Self> {
        is_checking().then(Self::current)?
    }

    /// Where the program has called us from.
    fn site(self) -> Site {
        match self.interest.contains(Interest::CHECK) {
            true => errno::preserved(|| stacks::here(&self.attachment.instrumentation)),
            false => Site::default(),
        }
    }

    fn report(self, finding: Finding) {
        let name = std::fs::read("/proc/self/comm").unwrap_or_default();
        let program = String::from_utf8_lossy(name.trim_ascii_end()).into_owned();
        let finding = Finding { pid: std::process::id() as i32, program, ..finding };
        let delivery = lock(&self.attachment.instrumentation.journals).report(&finding);
        if delivery != Delivery::Done {
            complain(&format!("{}: {}: {}", finding.severity, finding.rule.id(), finding.message));
        }
        if delivery == Delivery::LostUnnoticed {
            complain("this process ends, as it has no other way to tell `softib run --check`");
            // SAFETY: it takes no pointer.
            unsafe { libc::_exit(ERROR_STATUS.into()) };
        }
    }

    fn trace(self, time: Option<u64>, step: impl FnOnce() -> Step) {
        if self.interest.contains(Interest::TRACE) && !UNTRACED.get() {
            let (session, time) = (self.attachment.session, time.unwrap_or_else(timestamp));
            let (member, thread) = (session.welcome.member, thread_id(session));
            session.fabric.trace.record(Traced { time, member, thread, step: step() });
        }
    }

    /// Fails if a fault strikes this call.
    fn consult(self, verb: Verb, qpn: Option<u32>) -> Result<(), Failure> {
        let session = self.attachment.session;
        if !self.interest.contains(Interest::CALLS) || !attention(session).awaits(verb) {
            return Ok(());
        }
        match session.call(&Call::Consult(Occasion::Call { verb, qpn })) {
            // Without a daemon there are no faults.
            Err(failure) if session.call(&Call::Ping).is_ok() => {
                session.explain(&format!("{verb}: {failure}"));
                Err(failure)
            }
            _ => Ok(()),
        }
    }

    fn note_failure(self, verb: Verb, failure: &Failure) {
        // Programs walk tables to their ends, and read channels until they are empty.
        let is_routine = matches!(failure.errno, libc::EAGAIN | libc::EINTR | libc::ENODATA);
        if self.interest.contains(Interest::CHECK) && !is_routine && !UNSEEN.get() {
            let message = format!("{verb} failed with {}: {failure}", errno_name(failure.errno));
            let finding = Finding::new(Rule::FailedCall, message).at("called", self.site());
            self.report(Finding { fix: advice(verb, failure.errno).map(Into::into), ..finding });
        }
    }
}

/// For failures that no argument is to blame for.
fn advice(verb: Verb, errno: i32) -> Option<&'static str> {
    let posts = [verb!(ibv_post_send), verb!(ibv_post_recv), verb!(ibv_post_srq_recv)];
    Some(match errno {
        libc::EBUSY => "First destroy or detach what still uses the object.",
        libc::ENOMEM if posts.contains(&verb) => {
            "Poll completions before posting more, or ask for a deeper queue."
        }
        libc::ENOMEM | libc::EMFILE => {
            "Destroy objects that are no longer needed, or raise the limit that the message names."
        }
        libc::EOPNOTSUPP => "None is needed if the program only asks whether the device has this.",
        libc::EIO => "Find out why the device has failed, and then open it again.",
        libc::EADDRINUSE => "Use another port, or end the program that has this one.",
        _ => return None,
    })
}

/// Runs a control verb.
#[inline]
pub fn call<T>(verb: Verb, body: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    match is_wanted().then(observer_for_call).flatten() {
        Some(observer) => busy(|| observe(observer, verb, body)),
        None => untraced(body),
    }
}

fn observe<T>(
    observer: Observer,
    verb: Verb,
    body: impl FnOnce() -> Result<T, Failure>,
) -> Result<T, Failure> {
    let started = timestamp();
    let outcome = observer.consult(verb, None).and_then(|()| {
        set_call_site(observer.site());
        untraced(body).inspect_err(|failure| observer.note_failure(verb, failure))
    });
    let errno = outcome.as_ref().map_or_else(|failure| failure.errno, |_| 0);
    observer.trace(Some(started), || Step::Call {
        verb,
        nanoseconds: timestamp() - started,
        errno,
    });
    outcome
}

/// Joins the fabric early if even the first call is to be seen.
#[cold]
fn observer_for_call() -> Option<Observer> {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    if Attachment::current().is_none()
        && [variables::FAULTS, variables::JOURNALS].into_iter().any(is_set)
    {
        Attachment::get().ok()?;
    }
    Observer::current()
}

/// For code that takes the library's locks. Meanwhile the checks at `free` and at exit, which take
/// them too, pass this thread by: a signal handler may call `exit`, and the unwinder `free`.
#[inline]
pub fn busy<T>(body: impl FnOnce() -> T) -> T {
    let outer = is_wanted().then(|| BUSY.replace(true));
    let result = body();
    outer.inspect(|outer| BUSY.set(*outer));
    result
}

/// For code that is a client of the library's own verbs. The trace shows only the program's calls.
#[inline]
pub fn untraced<T>(body: impl FnOnce() -> T) -> T {
    let outer = mute_trace();
    let result = body();
    restore_trace(outer);
    result
}

/// The start of [`untraced`]. Gives what [`restore_trace`] takes.
#[inline]
pub fn mute_trace() -> Option<bool> {
    is_wanted().then(|| UNTRACED.replace(true))
}

/// The end of [`untraced`].
#[inline]
pub fn restore_trace(outer: Option<bool>) {
    if let Some(was_muted) = outer {
        UNTRACED.set(was_muted);
    }
}

/// For verbs that the library calls on objects which may not be there.
pub fn unseen<T>(body: impl FnOnce() -> T) -> T {
    let outer = UNSEEN.replace(true);
    let result = body();
    UNSEEN.set(outer);
    result
}

/// Where the program has called us from, under `--check`.
pub fn site() -> Site {
    Observer::checking().map(Observer::site).unwrap_or_default()
}

/// For a hook's calls to the daemon.
pub fn from_here<T>(body: impl FnOnce() -> T) -> T {
    set_call_site(site());
    body()
}

/// For verbs that block. Gives the errno of a fault.
#[inline]
pub fn before_waiting(verb: Verb) -> Option<i32> {
    let observer = is_wanted().then(Observer::current)??;
    busy(|| {
        observer.end_lateness();
        observer.consult(verb, None).err().map(|failure| failure.errno)
    })
}

#[inline]
pub fn after_waiting(verb: Verb) {
    if let Some(observer) = is_wanted().then(Observer::current).flatten() {
        observer.trace(None, || Step::Call { verb, nanoseconds: 0, errno: 0 });
    }
}
