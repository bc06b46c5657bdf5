//! What all connections share: a domain, a memory region and as few completion queues as will do.

use std::ffi::CStr;
use std::{ptr, slice};

use anyhow::{Context, Result, ensure};
use memmap2::{MmapMut, MmapRaw};
use softib_abi::*;

use crate::storm::Storm;
use crate::verbs::library::{Owned, Verbs, check};

/// A connection has one buffer, and so at most one request, of each kind.
#[derive(Clone, Copy, PartialEq)]
pub enum Half {
    Send,
    Receive,
}

const HALVES: u32 = 2;

/// The port that rdma_cm chose.
#[derive(Clone)]
pub struct Port {
    pub device: String,
    pub number: u8,
    pub ethernet: bool,
}

/// The PD, memory region and CQs of all connections.
pub struct Pool {
    pub port: Port,
    cqs: Vec<Owned<ibv_cq>>,
    _region: Owned<ibv_mr>,
    memory: MmapRaw,
    pd: Owned<ibv_pd>,
    lkey: u32,
    context: *mut ibv_context,
    ops: ibv_context_ops,
    verbs: Verbs,
    storm: Storm,
    connections_per_cq: u32,
    next_cq: usize,
}

impl Pool {
    /// # Safety
    /// `context` is open, and outlives the pool.
    pub(super) unsafe fn new(context: *mut ibv_context, number: u8, storm: Storm) -> Result<Self> {
        let verbs = Verbs::load()?;
        let mut limits = ibv_device_attr::default();
        let mut port = ibv_port_attr::default();
        // SAFETY: the context is live, as is its device's name, and both structs are ours to write.
        let (device, ops) = unsafe {
            check((verbs.ibv_query_device)(context, &mut limits))
                .and_then(|()| check((verbs.ibv_query_port)(context, number, &mut port)))
                .context("cannot query the device")?;
            let name = CStr::from_ptr((verbs.ibv_get_device_name)((*context).device));
            (name.to_string_lossy().into_owned(), (*context).ops)
        };
        for (what, needed, limit) in [
            ("bytes in a message", storm.size, port.max_msg_sz),
            ("queue pairs", storm.connections, limits.max_qp.try_into()?),
        ] {
            ensure!(needed <= limit, "the test needs {needed} {what}; {device} allows {limit}");
        }

        // SAFETY: the context is live.
        let pd = unsafe { Owned::new((verbs.ibv_alloc_pd)(context), verbs.ibv_dealloc_pd) }
            .context("cannot allocate a protection domain")?;
        let length = storm.memory().try_into()?;
        let memory = MmapRaw::from(MmapMut::map_anon(length).context("cannot map buffers")?);
        // SAFETY: the domain is live, and the mapping outlives the region by the order of fields.
        let region = unsafe {
            let start = memory.as_mut_ptr().cast();
            let region = (verbs.ibv_reg_mr)(pd.as_ptr(), start, length, IBV_ACCESS_LOCAL_WRITE);
            Owned::new(region, verbs.ibv_dereg_mr)
        }
        .with_context(|| format!("cannot register {length} bytes (see ulimit -l)"))?;
        // SAFETY: the region is live, and its key never changes.
        let lkey = unsafe { (*region.as_ptr()).lkey };

        let connections_per_cq =
            (u32::try_from(limits.max_cqe)? / HALVES).clamp(1, storm.connections);
        let entries = (connections_per_cq * HALVES).try_into()?;
        // SAFETY: the context is live; a queue needs neither a cookie nor a channel.
        let create_cq = |_| unsafe {
            let cq = (verbs.ibv_create_cq)(context, entries, ptr::null_mut(), ptr::null_mut(), 0);
            Owned::new(cq, verbs.ibv_destroy_cq).context("cannot create a completion queue")
        };
        let cqs = (0..storm.connections.div_ceil(connections_per_cq)).map(create_cq);
        Ok(Self {
            port: Port { device, number, ethernet: port.link_layer == IBV_LINK_LAYER_ETHERNET },
            cqs: cqs.collect::<Result<_>>()?,
            _region: region,
            memory,
            pd,
            lkey,
            context,
            ops,
            verbs,
            storm,
            connections_per_cq,
            next_cq: 0,
        })
    }

    /// What a connection's queue pair is made from.
    pub(super) fn qp_parts(
        &self,
        context: *mut ibv_context,
        connection: u32,
    ) -> Result<(*mut ibv_pd, ibv_qp_init_attr)> {
        ensure!(context == self.context, "it is not on {}, as the others are", self.port.device);
        let cq = self.cqs[(connection / self.connections_per_cq) as usize].as_ptr();
        let cap = ibv_qp_cap {
            max_send_wr: 1,
            max_recv_wr: 1,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let init = ibv_qp_init_attr {
            send_cq: cq,
            recv_cq: cq,
            cap,
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        Ok((self.pd.as_ptr(), init))
    }

    /// # Safety
    /// `qp` is live, was made from [`Self::qp_parts`], and is destroyed before the pool.
    pub(super) unsafe fn post(
        &mut self,
        qp: *mut ibv_qp,
        connection: u32,
        half: Half,
    ) -> Result<()> {
        let addr = self.locate(connection, half) as u64;
        let sg_list = &mut ibv_sge { addr, length: self.storm.size, lkey: self.lkey };
        let wr_id = slot(connection, half);
        if half == Half::Receive {
            let mut wr = ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list, num_sge: 1 };
            let post = self.ops.post_recv.context("the device cannot receive")?;
            // SAFETY: the request lasts for the call, and its memory longer than the queue pair.
            let result = unsafe { post(qp, &mut wr, &mut ptr::null_mut()) };
            return check(result).context("cannot post a receive");
        }
        let opcode = IBV_WR_SEND;
        let send_flags = IBV_SEND_SIGNALED;
        let mut wr =
            ibv_send_wr { wr_id, sg_list, num_sge: 1, opcode, send_flags, ..Default::default() };
        let post = self.ops.post_send.context("the device cannot send")?;
        // SAFETY: as for a receive.
        check(unsafe { post(qp, &mut wr, &mut ptr::null_mut()) }).context("cannot post a send")
    }

    /// A buffer that is not posted.
    pub fn bytes(&mut self, connection: u32, half: Half) -> &mut [u8] {
        // SAFETY: `locate` checks the bounds, and the borrow of `self` keeps the mapping and
        // excludes other slices. The device leaves idle buffers alone.
        unsafe {
            slice::from_raw_parts_mut(self.locate(connection, half), self.storm.size as usize)
        }
    }

    /// Fills the front of `batch` from the queue whose turn it is, and returns how far.
    pub fn poll(&mut self, batch: &mut [ibv_wc]) -> Result<usize> {
        let poll = self.ops.poll_cq.context("the device cannot poll")?;
        self.next_cq = (self.next_cq + 1) % self.cqs.len();
        let cq = self.cqs[self.next_cq].as_ptr();
        // SAFETY: the queue is live and `batch` has room for as many entries as we ask for.
        let count = unsafe { poll(cq, batch.len().try_into()?, batch.as_mut_ptr()) };
        usize::try_from(count).ok().context("polling a completion queue failed")
    }

    /// The buffer that a completion gives back. A failed one has no opcode to tell by.
    pub fn buffer_of(&self, wc: &ibv_wc) -> Result<(u32, Half)> {
        let id = wc.wr_id;
        let halves = u64::from(HALVES);
        let known = id / halves < self.storm.connections.into();
        ensure!(known, "a request that was never posted completed: {id}");
        Ok(((id / halves) as u32, [Half::Send, Half::Receive][(id % halves) as usize]))
    }

    /// A completion's status, in words.
    pub fn status(&self, wc: &ibv_wc) -> String {
        // SAFETY: it returns a static C string for any value.
        let text = unsafe { CStr::from_ptr((self.verbs.ibv_wc_status_str)(wc.status)) };
        text.to_string_lossy().into_owned()
    }

    /// Panics if the buffer is not all inside the mapping.
    fn locate(&self, connection: u32, half: Half) -> *mut u8 {
        let size = u64::from(self.storm.size);
        let offset = slot(connection, half) * size;
        assert!(connection < self.storm.connections && offset + size <= self.memory.len() as u64);
        self.memory.as_mut_ptr().wrapping_add(offset as usize)
    }
}

fn slot(connection: u32, half: Half) -> u64 {
    u64::from(connection) * u64::from(HALVES) + half as u64
}
