//! A WRITE from a QP to itself, with the defaults of the `sideway` crate.

use std::error::Error;

use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::AddressHandleAttribute;
use sideway::ibverbs::completion::{GenericCompletionQueue, WorkCompletionStatus};
use sideway::ibverbs::device::DeviceList;
use sideway::ibverbs::device_context::Mtu;
use sideway::ibverbs::queue_pair::{
    PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState, SetScatterGatherEntry,
    WorkRequestFlags,
};

const MESSAGE: &[u8; 16] = b"over the adapter";

fn main() -> Result<(), Box<dyn Error>> {
    let context = DeviceList::new()?.iter().next().ok_or("no device")?.open()?;
    let pd = context.alloc_pd()?;
    let cq = GenericCompletionQueue::from(context.create_cq_builder().build_ex()?);
    let mut qp =
        pd.create_qp_builder().setup_send_cq(cq.clone()).setup_recv_cq(cq.clone()).build_ex()?;
    let access = AccessFlags::LocalWrite | AccessFlags::RemoteWrite;

    let mut path = AddressHandleAttribute::new();
    path.setup_port(1).setup_dest_lid(context.query_port(1)?.lid());
    let [mut init, mut rtr, mut rts] = [(); 3].map(|()| QueuePairAttribute::new());
    init.setup_state(QueuePairState::Init)
        .setup_pkey_index(0)
        .setup_port(1)
        .setup_access_flags(access);
    rtr.setup_state(QueuePairState::ReadyToReceive)
        .setup_address_vector(&path)
        .setup_path_mtu(Mtu::Mtu1024)
        .setup_dest_qp_num(qp.qp_number())
        .setup_rq_psn(0)
        .setup_max_dest_read_atomic(1)
        .setup_min_rnr_timer(12);
    rts.setup_state(QueuePairState::ReadyToSend)
        .setup_sq_psn(0)
        .setup_timeout(14)
        .setup_retry_cnt(7)
        .setup_rnr_retry(7)
        .setup_max_read_atomic(1);
    for step in [init, rtr, rts] {
        qp.modify(&step)?;
    }

    let mut buffer = [*MESSAGE, [0; MESSAGE.len()]];
    let from = buffer.as_mut_ptr().expose_provenance();
    // SAFETY: the buffer outlives the region.
    let mr = unsafe { pd.reg_mr(from, size_of_val(&buffer), access) }?;
    let mut batch = qp.start_post_send();
    let write = batch
        .construct_wr(1, WorkRequestFlags::Signaled)
        .setup_write(mr.rkey(), (from + MESSAGE.len()) as u64);
    // SAFETY: the buffer is not touched until the completion has been polled.
    unsafe { write.setup_sge(mr.lkey(), from as u64, MESSAGE.len() as u32) };
    batch.post()?;

    let status = loop {
        if let Some(completion) = cq.start_poll().ok().and_then(|mut polled| polled.next()) {
            break completion.status();
        }
    };
    assert_eq!(status, WorkCompletionStatus::Success as u32);
    println!("{}", str::from_utf8(&buffer[1])?);
    Ok(())
}
