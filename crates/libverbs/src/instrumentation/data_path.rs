//! Posting and polling on the instrumented path.

use std::ffi::c_int;
use std::time::Duration;

use softib_abi::*;
use softib_adapter::fabric::{Interest, Side, Step, Wqe, WqeMeta, timestamp};
use softib_adapter::member::{Completion, Lateness, PollError, ReceiveQueue};
use softib_checker::{Finding, Rule, Site, Verb};
use softib_control::{Call, Failure, Occasion, Reply};
use softib_transport::{PostError, Sge, Status};

use super::{Observer, busy, lock, object};
use crate::verbs::cq::{Cq, completion_to_c};
use crate::verbs::post::{begin_sends, post_failure, read_request, sges};
use crate::verbs::qp::Qp;
use crate::verbs::srq::Srq;

/// The first posts from each site wait long enough to expose a race on a busy machine too.
const FIRM_POSTS: u32 = 8;
const FIRM: Lateness = Lateness::Firm(Duration::from_millis(20));
const BRIEF: Lateness = Lateness::AtMost(Duration::from_micros(500));
const POISON: u32 = 0x5a5a_5a5a;

/// Runs a verb that posts, and gives its errno.
fn posting(verb: Verb, qpn: Option<u32>, post: impl FnOnce() -> Result<(), Failure>) -> c_int {
    let Some(observer) = Observer::current() else {
        return post().map_or_else(|failure| failure.errno, |()| 0);
    };
    let outcome = busy(|| {
        observer.consult(verb, qpn)?;
        post().inspect_err(|failure| observer.note_failure(verb, failure))
    });
    outcome.map_or_else(
        |Failure { errno, .. }| {
            observer.trace(None, || Step::Call { verb, nanoseconds: 0, errno });
            errno
        },
        |()| 0,
    )
}

/// # Safety
/// `bad` is null or valid.
unsafe fn blame<T>(errno: c_int, wr: *mut T, bad: *mut *mut T) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { bad.as_mut() }.filter(|_| errno != 0).into_iter().for_each(|bad| *bad = wr);
    errno
}

impl Observer {
    fn lateness(self, qp: &Qp, site: Site) -> Option<Lateness> {
        self.interest.contains(Interest::CHECK).then(|| {
            let instrumentation = &self.attachment.instrumentation;
            let mut posts = lock(&instrumentation.posts);
            let count = posts.entry(site).or_default();
            *count = count.saturating_add(1);
            if *count <= FIRM_POSTS {
                FIRM
            } else {
                lock(&instrumentation.late)
                    .entry(qp.queues.number)
                    .or_insert_with(|| qp.queues.clone());
                BRIEF
            }
        })
    }

    /// The program has nothing else to do, so the adapter gets round to its requests, all at once.
    pub(super) fn end_lateness(self) {
        let late: Vec<_> = lock(&self.attachment.instrumentation.late).drain().collect();
        late.iter().for_each(|(_, qp)| qp.hasten(false));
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

    fn check_full_queue(self, qp: &Qp, wanted: usize) {
        if self.interest.contains(Interest::CHECK)
            && begin_sends(qp).is_ok_and(|posting| posting.never_has_room_for(wanted))
        {
            let (qpn, depth) = (qp.queues.number, qp.queues.capacities.send_depth);
            let message = format!(
                "the send queue of QP {qpn:#x} has no room left in its {depth} entries, and none of its requests is signalled, so no completion will free any"
            );
            self.report(
                Finding::new(Rule::SendQueueFull, message)
                    .about(format!("QP {qpn:#x}"))
                    .at("posted", self.site()),
            );
        }
    }
}

/// A failure comes with the index of the first request that was not posted.
///
/// # Safety
/// The requests' buffers are ours until they complete.
pub unsafe fn post_sends(qp: &Qp, requests: &[(Wqe, &[Sge])]) -> Result<(), (usize, PostError)> {
    let observer = Observer::current().ok_or((0, PostError::Inherited))?;
    let (site, qpn) = (observer.site(), qp.queues.number);
    let mut posting = begin_sends(qp).map_err(|error| (0, error))?;
    for (index, (wqe, list)) in requests.iter().enumerate() {
        let mut meta = WqeMeta { site, ..WqeMeta::default() };
        posting.check(wqe, list, 0).map_err(|error| (index, error))?;
        if observer.interest.contains(Interest::REQUESTS) {
            // A fault may change the QP.
            drop(posting);
            meta = WqeMeta { site, ..observer.fate(qpn) };
            posting = qp.queues.begin_sends();
        }
        let (wr_id, opcode, bytes) = (wqe.wr_id, wqe.opcode as u8, Sge::total_length(list) as u32);
        observer.trace(None, || Step::Send { qpn, wr_id, opcode, bytes });
        // SAFETY: the caller's promise.
        unsafe { posting.post_with_meta(wqe, list, meta, observer.lateness(qp, site)) }
            .map_err(|error| (index, error))?;
    }
    Ok(())
}

/// `together` requests are posted all or none.
pub fn post_batch(qp: &Qp, together: usize, post: impl FnOnce() -> Result<(), PostError>) -> c_int {
    posting(verb!(ibv_post_send), Some(qp.queues.number), || {
        post().map_err(|error| {
            Observer::current()
                .filter(|_| error == PostError::Full)
                .inspect(|observer| observer.check_full_queue(qp, together));
            post_failure(error)
        })
    })
}

/// # Safety
/// As for `ibv_post_send`, except that the QP may have been destroyed.
#[inline(never)]
pub unsafe fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let qp = match object::<Qp, _>(qp) {
            Ok(qp) => qp,
            Err(failure) => return blame(failure.errno, first, bad),
        };
        let (mut requests, mut unread, mut failed) = (Vec::new(), Ok(()), 0);
        let list = || {
            std::iter::successors(Some(first), |wr| {
                Some((**wr).next).filter(|next| !next.is_null())
            })
        };
        // One more than the queue holds is enough to fail, should the list be a ring.
        for wr in list().take(if first.is_null() {
            0
        } else {
            qp.queues.capacities.send_depth as usize + 1
        }) {
            let mut wqe = Wqe::default();
            unread = read_request(qp, wr, &mut wqe).map(|list| requests.push((wqe, list)));
            if unread.is_err() {
                break;
            }
        }
        let errno = post_batch(qp, 1, || {
            let outcome =
                post_sends(qp, &requests).and(unread.map_err(|error| (requests.len(), error)));
            outcome.map_err(|(index, error)| {
                failed = index;
                error
            })
        });
        if errno == 0 {
            0
        } else {
            blame(errno, list().take(failed + 1).last().unwrap_or(first), bad)
        }
    }
}

/// # Safety
/// `wr` is a valid list, whose buffers are ours until they complete.
unsafe fn post_receives(
    queue: Option<&ReceiveQueue>,
    (number, is_shared): (u32, bool),
    wr: &mut *mut ibv_recv_wr,
) -> Result<(), PostError> {
    let observer = Observer::current().ok_or(PostError::Inherited)?;
    let site = observer.site();
    let mut posting =
        queue.ok_or(PostError::NoReceiveQueue)?.begin_posting().ok_or(PostError::Inherited)?;
    // SAFETY: the caller's promise.
    unsafe {
        while let Some(&ibv_recv_wr { wr_id, next, sg_list, num_sge }) = wr.as_ref() {
            let (list, time) = (sges(sg_list, num_sge as isize)?, timestamp());
            posting.post(wr_id, list, site)?;
            observer.trace(Some(time), || Step::Receive {
                queue: number,
                is_shared,
                wr_id,
                bytes: Sge::total_length(list) as u32,
            });
            *wr = next;
        }
    }
    Ok(())
}

/// # Safety
/// As for `ibv_post_recv`, except that the QP may have been destroyed.
#[inline(never)]
pub unsafe fn post_recv(
    qp: *mut ibv_qp,
    mut wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let errno = object::<Qp, _>(qp).map_or_else(
            |failure| failure.errno,
            |qp| {
                let post = || {
                    post_receives(qp.queues.receive_queue(), (qp.handle, false), &mut wr)
                        .map_err(post_failure)
                };
                posting(verb!(ibv_post_recv), Some(qp.handle), post)
            },
        );
        blame(errno, wr, bad)
    }
}

/// # Safety
/// As for `ibv_post_srq_recv`, except that the SRQ may have been destroyed.
#[inline(never)]
pub unsafe fn post_srq_recv(
    srq: *mut ibv_srq,
    mut wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let errno = object::<Srq, _>(srq).map_or_else(
            |failure| failure.errno,
            |srq| {
                let post = || {
                    post_receives(Some(&srq.queue), (srq.handle, true), &mut wr)
                        .map_err(post_failure)
                };
                posting(verb!(ibv_post_srq_recv), None, post)
            },
        );
        blame(errno, wr, bad)
    }
}

/// Only `wr_id`, `status`, `qp_num` and `vendor_err` are defined for an error. The opcode's bit
/// for receives is made wrong, because programs tell the two sides apart by it.
fn poison(wc: ibv_wc) -> ibv_wc {
    ibv_wc {
        opcode: POISON | (!wc.opcode & IBV_WC_RECV),
        byte_len: POISON,
        imm_data: POISON,
        src_qp: POISON,
        wc_flags: POISON,
        pkey_index: POISON as u16,
        slid: POISON as u16,
        sl: POISON as u8,
        dlid_path_bits: POISON as u8,
        ..wc
    }
}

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
    let is_checked = observer.interest.contains(Interest::CHECK);
    let count = cq.queue.poll(most, |index, completion| {
        let (Completion { side, qpn, cqe }, wc) = (*completion, completion_to_c(completion));
        let opcode = (side == Side::Send).then_some(cqe.opcode as u8);
        observer.trace(None, || Step::Completion {
            qpn,
            wr_id: cqe.token,
            opcode,
            bytes: cqe.length,
            status: cqe.status,
        });
        each(
            index,
            if is_checked && cqe.status != Status::Success { poison(wc) } else { wc },
            completion,
        );
    });
    if is_checked && count == Ok(0) {
        observer.end_lateness();
    }
    Ok(count?)
}
