//! One end's queues and registered memory, and the data path.

use std::ffi::{CStr, c_int};
use std::{ptr, slice};

use anyhow::{Context, Result, ensure};
use memmap2::{MmapMut, MmapRaw};
use softib_abi::*;

use super::device::Device;
use super::library::{Owned, check};
use crate::plan::Operation;

/// The resources that a test needs.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub qps: u32,
    /// Whether the queue pairs share a receive queue. Several must.
    pub shared: bool,
    pub send_depth: u32,
    pub receive_depth: u32,
    /// The longest message.
    pub largest: u32,
    pub memory: usize,
}

/// A piece of an endpoint's memory.
#[derive(Clone, Copy)]
pub struct Span {
    offset: u64,
    length: u32,
}

impl Span {
    /// One of a row of equal buffers.
    pub fn slot(index: u32, length: u32) -> Self {
        Self { offset: u64::from(index) * u64::from(length), length }
    }
}

/// A send request. A WRITE or READ uses the same span at the peer.
pub struct Request {
    pub id: u64,
    pub operation: Operation,
    pub span: Span,
    pub signaled: bool,
}

/// How the device names an endpoint's memory.
#[derive(Clone, Copy, Default)]
pub(super) struct Keyed {
    pub base: u64,
    pub key: u32,
}

/// RC queue pairs with one completion queue and one memory region.
pub struct Endpoint<'a> {
    /// Each with its number, in ascending order. Both ends pair them off by position.
    pub(super) qps: Vec<(u32, Owned<ibv_qp>)>,
    srq: Option<Owned<ibv_srq>>,
    cq: Owned<ibv_cq>,
    _region: Owned<ibv_mr>,
    memory: MmapRaw,
    lkey: u32,
    pub(super) exposed: Keyed,
    pub(super) remote: Keyed,
    pub(super) psn: u32,
    pub(super) device: &'a Device,
    ops: ibv_context_ops,
    shape: Shape,
}

pub(super) const ACCESS: u32 =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;

impl<'a> Endpoint<'a> {
    pub fn new(device: &'a Device, shape: Shape) -> Result<Self> {
        let entries = check_limits(device, &shape)?;
        let verbs = &device.verbs;
        let context = device.context.as_ptr();
        let pd = device.pd.as_ptr();

        let memory = MmapRaw::from(MmapMut::map_anon(shape.memory).context("cannot map buffers")?);
        // SAFETY: the domain is live, and the mapping outlives the region by the order of fields.
        let region = unsafe {
            let region = (verbs.ibv_reg_mr)(pd, memory.as_mut_ptr().cast(), memory.len(), ACCESS);
            Owned::new(region, verbs.ibv_dereg_mr)
        }
        .with_context(|| format!("cannot register {} bytes (see ulimit -l)", shape.memory))?;
        // SAFETY: both objects are live, and these fields never change.
        let (ibv_mr { lkey, rkey, .. }, ops) = unsafe { (*region.as_ptr(), (*context).ops) };

        // SAFETY: the context is live; a queue needs neither a cookie nor a channel.
        let cq = unsafe {
            let cq = (verbs.ibv_create_cq)(context, entries, ptr::null_mut(), ptr::null_mut(), 0);
            Owned::new(cq, verbs.ibv_destroy_cq)
        }
        .context("cannot create a completion queue")?;

        let srq = shape.shared.then(|| {
            let attr = ibv_srq_attr { max_wr: shape.receive_depth, max_sge: 1, srq_limit: 0 };
            let mut init = ibv_srq_init_attr { attr, ..Default::default() };
            // SAFETY: the domain is live and `init` is ours to write.
            unsafe { Owned::new((verbs.ibv_create_srq)(pd, &mut init), verbs.ibv_destroy_srq) }
        });
        let srq = srq.transpose().context("cannot create a shared receive queue")?;

        let qps = (0..shape.qps).map(|_| create_qp(device, &shape, &cq, srq.as_ref()));
        let mut qps = qps.collect::<Result<Vec<_>>>()?;
        qps.sort_by_key(|&(number, _)| number);

        Ok(Self {
            qps,
            srq,
            cq,
            _region: region,
            lkey,
            exposed: Keyed { base: memory.as_ptr() as u64, key: rkey },
            memory,
            remote: Keyed::default(),
            psn: std::process::id().wrapping_mul(0x9e37_79b9) >> 8,
            device,
            ops,
            shape,
        })
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// A span that no request in flight, from either end, refers to.
    pub fn bytes(&mut self, span: Span) -> &mut [u8] {
        // SAFETY: `locate` checks the bounds, and the borrow of `self` keeps the mapping and
        // excludes other slices. The device leaves idle spans alone; to it they are plain bytes.
        unsafe { slice::from_raw_parts_mut(self.locate(span), span.length as usize) }
    }

    pub fn post_send(&mut self, qp: u32, request: Request) -> Result<()> {
        let mut sge = self.sge(request.span);
        let remote_addr = self.remote.base.wrapping_add(request.span.offset);
        let mut wr = ibv_send_wr {
            wr_id: request.id,
            sg_list: &mut sge,
            num_sge: 1,
            opcode: match request.operation {
                Operation::Write => IBV_WR_RDMA_WRITE,
                Operation::Send => IBV_WR_SEND,
                Operation::Read => IBV_WR_RDMA_READ,
            },
            send_flags: if request.signaled { IBV_SEND_SIGNALED } else { 0 },
            ..Default::default()
        };
        wr.wr.rdma = ibv_send_wr_rdma { remote_addr, rkey: self.remote.key };
        let post = self.ops.post_send.context("the device cannot send")?;
        // SAFETY: the queue pair is live, `wr` and `sge` last for the call, and the memory
        // that they name lasts longer than the queue pair.
        check(unsafe { post(self.qps[qp as usize].1.as_ptr(), &mut wr, &mut ptr::null_mut()) })
            .context("cannot post a send")
    }

    /// Posts to the shared queue, or else to the only queue pair.
    pub fn post_receive(&mut self, id: u64, span: Span) -> Result<()> {
        let mut sge = self.sge(span);
        let mut wr =
            ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: &mut sge, num_sge: 1 };
        let bad = &mut ptr::null_mut();
        // SAFETY: as in `post_send`.
        let result = unsafe {
            match &self.srq {
                Some(srq) => self.ops.post_srq_recv.map(|post| post(srq.as_ptr(), &mut wr, bad)),
                None => self.ops.post_recv.map(|post| post(self.qps[0].1.as_ptr(), &mut wr, bad)),
            }
        };
        check(result.context("the device cannot receive")?).context("cannot post a receive")
    }

    /// Fills the front of `batch`, and returns how far.
    pub fn poll(&mut self, batch: &mut [ibv_wc]) -> Result<usize> {
        let poll = self.ops.poll_cq.context("the device cannot poll")?;
        // SAFETY: the queue is live and `batch` has room for as many entries as we ask for.
        let count = unsafe { poll(self.cq.as_ptr(), batch.len().try_into()?, batch.as_mut_ptr()) };
        usize::try_from(count).ok().context("polling the completion queue failed")
    }

    /// The position of the queue pair that a completion belongs to.
    pub fn qp_of(&self, wc: &ibv_wc) -> Result<u32> {
        let found = self.qps.binary_search_by_key(&wc.qp_num, |&(number, _)| number).ok();
        Ok(found.with_context(|| format!("a completion names unknown QP {:#x}", wc.qp_num))? as u32)
    }

    /// A completion's status, in words.
    pub fn status(&self, wc: &ibv_wc) -> String {
        // SAFETY: it returns a static C string for any value.
        let text = unsafe { CStr::from_ptr((self.device.verbs.ibv_wc_status_str)(wc.status)) };
        text.to_string_lossy().into_owned()
    }

    fn sge(&self, span: Span) -> ibv_sge {
        ibv_sge { addr: self.locate(span) as u64, length: span.length, lkey: self.lkey }
    }

    /// Panics if the span is not all inside the mapping.
    fn locate(&self, span: Span) -> *mut u8 {
        assert!(span.offset + u64::from(span.length) <= self.memory.len() as u64);
        self.memory.as_mut_ptr().wrapping_add(span.offset as usize)
    }
}

/// Names the limit that a shape exceeds, or returns the size of its completion queue.
fn check_limits(device: &Device, shape: &Shape) -> Result<c_int> {
    let limits = &device.limits;
    let entries =
        i64::from(shape.qps) * i64::from(shape.send_depth) + i64::from(shape.receive_depth);
    let max_receives = if shape.shared { limits.max_srq_wr } else { limits.max_qp_wr };
    for (what, needed, limit) in [
        ("bytes in a message", shape.largest.into(), i64::from(device.port_attr.max_msg_sz)),
        ("queue pairs", shape.qps.into(), limits.max_qp.into()),
        ("sends in a queue", shape.send_depth.into(), limits.max_qp_wr.into()),
        ("receives in a queue", shape.receive_depth.into(), max_receives.into()),
        ("completions in a queue", entries, limits.max_cqe.into()),
    ] {
        ensure!(needed <= limit, "the test needs {needed} {what}; {} allows {limit}", device.name);
    }
    Ok(entries.try_into()?)
}

fn create_qp(
    device: &Device,
    shape: &Shape,
    cq: &Owned<ibv_cq>,
    srq: Option<&Owned<ibv_srq>>,
) -> Result<(u32, Owned<ibv_qp>)> {
    let mut init = ibv_qp_init_attr {
        send_cq: cq.as_ptr(),
        recv_cq: cq.as_ptr(),
        srq: srq.map_or(ptr::null_mut(), Owned::as_ptr),
        cap: ibv_qp_cap {
            max_send_wr: shape.send_depth,
            max_recv_wr: if shape.shared { 0 } else { shape.receive_depth },
            max_send_sge: 1,
            max_recv_sge: (!shape.shared).into(),
            max_inline_data: 0,
        },
        qp_type: IBV_QPT_RC,
        ..Default::default()
    };
    let verbs = &device.verbs;
    let pd = device.pd.as_ptr();
    // SAFETY: the domain and the queues in `init` are live, and `init` is ours to write.
    let qp = unsafe { Owned::new((verbs.ibv_create_qp)(pd, &mut init), verbs.ibv_destroy_qp) }
        .context("cannot create a queue pair")?;
    // SAFETY: it is live, and its number never changes.
    Ok((unsafe { (*qp.as_ptr()).qp_num }, qp))
}
