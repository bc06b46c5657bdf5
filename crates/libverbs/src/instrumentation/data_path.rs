//! Posting and polling on the instrumented path.

use std::ffi::c_int;

use softib_abi::*;
use softib_adapter::fabric::{Interest, Side, Step, Wqe, WqeMeta, timestamp};
use softib_adapter::member::{Completion, PollError, ReceiveQueue, SendPosting};
use softib_checker::program::{Event, Host};
use softib_checker::unkind::{self, Lateness};
use softib_checker::{Site, Verb};
use softib_control::{Call, Failure, Occasion, Reply};
use softib_transport::{PostError, Sge};

use super::{Observer, busy, emit, is_checking, lock, object};
use crate::verbs::cq::{Cq, completion_to_c};
use crate::verbs::post::{begin_sends, blame, each_receive, each_send, post_failure};
use crate::verbs::qp::Qp;
use crate::verbs::srq::Srq;

/// Runs a verb that posts, and gives its errno.
fn posting(verb: Verb, qpn: Option<u32>, post: impl FnOnce() -> Result<(), Failure>) -> c_int {
    let Some(observer) = Observer::current() else {
        return post().map_or_else(|failure| failure.errno, |()| 0);
    };
    let outcome = busy(|| {
        observer.consult(verb, qpn)?;
        post().inspect_err(|failure| observer.note_failure(verb, failure))
    });
    let Err(Failure { errno, .. }) = outcome else { return 0 };
    observer.trace(None, || Step::Call { verb, nanoseconds: 0, errno });
    errno
}

impl Observer {
    /// Executes the requests that are held briefly, since the program has nothing else to do.
    pub(super) fn end_lateness(self) {
        let late: Vec<_> = lock(&self.attachment.instrumentation.late).drain().collect();
        for (_, qp) in late {
            qp.hasten(false);
        }
    }

    /// What faults have in store for a request that is about to be posted.
    fn fate(self, qpn: u32) -> WqeMeta {
        match self.attachment.session.call(&Call::Consult(Occasion::Request { qpn })) {
            Ok(Reply::Verdict { status, delay }) => {
                let due = if delay.is_zero() { 0 } else { timestamp() + delay.as_nanos() as u64 };
                WqeMeta { status, due, is_firm: true, ..WqeMeta::default() }
            }
            _ => WqeMeta::default(),
        }
    }
}

/// The instrumented form of [`SendPosting`]: it holds a send queue for a list of requests.
pub struct ObservedSends<'a> {
    observer: Observer,
    qp: &'a Qp,
    site: Site,
    /// `None` while the daemon is being asked for a fault, which may change the QP.
    posting: Option<SendPosting<'a>>,
}

impl<'a> ObservedSends<'a> {
    /// Takes the send queue.
    pub fn begin(qp: &'a Qp) -> Result<Self, PostError> {
        let observer = Observer::current().ok_or(PostError::Inherited)?;
        let site = observer.site();
        Ok(Self { observer, qp, site, posting: Some(begin_sends(qp)?) })
    }

    /// Posts one request, with what the checker and the faults add to it.
    ///
    /// # Safety
    /// As for [`SendPosting::post`].
    pub unsafe fn post(&mut self, wqe: &Wqe, list: &[Sge]) -> Result<(), PostError> {
        let qpn = self.qp.queues.number;
        self.posting().check(wqe, list, 0)?;
        let mut meta = WqeMeta::default();
        if self.observer.interest.contains(Interest::REQUESTS) {
            self.posting = None;
            meta = self.observer.fate(qpn);
        }
        meta.site = self.site;
        self.observer.trace(None, || Step::Send {
            qpn,
            wr_id: wqe.wr_id,
            opcode: wqe.opcode as u8,
            bytes: Sge::total_length(list) as u32,
        });
        let lateness = self.lateness();
        // SAFETY: the caller's promise.
        unsafe { self.posting().post_with_meta(wqe, list, meta, lateness) }
    }

    fn posting(&mut self) -> &mut SendPosting<'a> {
        self.posting.get_or_insert_with(|| self.qp.queues.begin_sends())
    }

    fn lateness(&self) -> Option<Lateness> {
        if !self.observer.is_checking() {
            return None;
        }
        let instrumentation = &self.observer.attachment.instrumentation;
        let lateness = instrumentation.delays.posted(self.site);
        if let Lateness::AtMost(_) = lateness {
            let queues = &self.qp.queues;
            lock(&instrumentation.late).entry(queues.number).or_insert_with(|| queues.clone());
        }
        Some(lateness)
    }
}

/// Runs a verb that posts `together` sends, all or none, and gives its errno.
pub fn post_batch(qp: &Qp, together: usize, post: impl FnOnce() -> Result<(), PostError>) -> c_int {
    posting(verb!(ibv_post_send), Some(qp.queues.number), || {
        let Err(error) = post() else { return Ok(()) };
        if error == PostError::Full
            && is_checking()
            && let Ok(queue) = begin_sends(qp).map(|posting| posting.send_queue())
        {
            emit(Event::SendRefused { queue, wanted: together });
        }
        Err(post_failure(error))
    })
}

/// The instrumented `ibv_post_send`.
///
/// # Safety
/// As for that, except that the QP may have been destroyed.
#[inline(never)]
pub unsafe fn post_send(
    qp: *mut ibv_qp,
    mut wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let errno = match object::<Qp, _>(qp) {
            Ok(qp) => post_batch(qp, 1, || {
                let mut sends = ObservedSends::begin(qp)?;
                each_send(qp, &mut wr, |wqe, list| sends.post(wqe, list))
            }),
            Err(failure) => failure.errno,
        };
        blame(errno, wr, bad)
    }
}

/// Posts a list to the receive queue of QP `number`, or to SRQ `number` if `is_shared`.
///
/// # Safety
/// `wr` is a valid list, whose buffers are ours until they complete.
unsafe fn post_receives(
    queue: Option<&ReceiveQueue>,
    number: u32,
    is_shared: bool,
    wr: &mut *mut ibv_recv_wr,
) -> Result<(), PostError> {
    let observer = Observer::current().ok_or(PostError::Inherited)?;
    let site = observer.site();
    let queue = queue.ok_or(PostError::NoReceiveQueue)?;
    let mut posting = queue.begin_posting().ok_or(PostError::Inherited)?;
    // SAFETY: the caller's promise.
    unsafe {
        each_receive(wr, |wr_id, list| {
            let time = timestamp();
            posting.post(wr_id, list, site)?;
            let bytes = Sge::total_length(list) as u32;
            observer.trace(Some(time), || Step::Receive { queue: number, is_shared, wr_id, bytes });
            Ok(())
        })
    }
}

/// The instrumented `ibv_post_recv`.
///
/// # Safety
/// As for that, except that the QP may have been destroyed.
#[inline(never)]
pub unsafe fn post_recv(
    qp: *mut ibv_qp,
    mut wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let errno = match object::<Qp, _>(qp) {
            Ok(qp) => posting(verb!(ibv_post_recv), Some(qp.handle), || {
                let queue = qp.queues.receive_queue();
                post_receives(queue, qp.handle, false, &mut wr).map_err(post_failure)
            }),
            Err(failure) => failure.errno,
        };
        blame(errno, wr, bad)
    }
}

/// The instrumented `ibv_post_srq_recv`.
///
/// # Safety
/// As for that, except that the SRQ may have been destroyed.
#[inline(never)]
pub unsafe fn post_srq_recv(
    srq: *mut ibv_srq,
    mut wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let errno = match object::<Srq, _>(srq) {
            Ok(srq) => posting(verb!(ibv_post_srq_recv), None, || {
                post_receives(Some(&srq.queue), srq.handle, true, &mut wr).map_err(post_failure)
            }),
            Err(failure) => failure.errno,
        };
        blame(errno, wr, bad)
    }
}

/// The instrumented poll, which gives `each` up to `most` completions with their indices.
///
/// # Safety
/// `cq` is a CQ, or was one.
#[inline(never)]
pub unsafe fn poll(
    cq: *mut ibv_cq,
    most: usize,
    each: impl FnMut(usize, ibv_wc, &Completion),
) -> Result<usize, Failure> {
    // SAFETY: the caller's promise.
    let cq = unsafe { object::<Cq, _>(cq) }?;
    busy(|| poll_observed(cq, most, each))
}

fn poll_observed(
    cq: &Cq,
    most: usize,
    mut each: impl FnMut(usize, ibv_wc, &Completion),
) -> Result<usize, Failure> {
    let observer = Observer::current().ok_or(PollError::Inherited)?;
    observer.consult(verb!(ibv_poll_cq), None)?;
    let count = cq.queue.poll(most, |index, completion| {
        let Completion { side, qpn, cqe } = *completion;
        observer.trace(None, || Step::Completion {
            qpn,
            wr_id: cqe.token,
            opcode: (side == Side::Send).then_some(cqe.opcode as u8),
            bytes: cqe.length,
            status: cqe.status,
        });
        let mut wc = completion_to_c(completion);
        if observer.is_checking() {
            wc = unkind::polled(wc);
        }
        each(index, wc, completion);
    })?;
    if observer.is_checking() && count == 0 {
        observer.end_lateness();
    }
    Ok(count)
}
