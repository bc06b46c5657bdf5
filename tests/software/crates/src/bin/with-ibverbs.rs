//! A SEND between two QPs, with the defaults of the `ibverbs` crate.

use std::error::Error;

const MESSAGE: &[u8; 16] = b"over the adapter";

fn main() -> Result<(), Box<dyn Error>> {
    let context = ibverbs::devices()?.iter().next().ok_or("no device")?.open()?;
    let (cq, pd) = (context.create_cq(16, 0)?, context.alloc_pd()?);
    let builder = pd.create_qp(&cq, &cq, ibverbs::ibv_qp_type::IBV_QPT_RC);
    let (sender, receiver) = (builder.build()?, builder.build()?);
    let endpoints = (sender.endpoint(), receiver.endpoint());
    let (mut sender, mut receiver) =
        (sender.handshake(endpoints.1)?, receiver.handshake(endpoints.0)?);

    let (mut from, mut to) = (pd.allocate::<u8>(MESSAGE.len())?, pd.allocate::<u8>(MESSAGE.len())?);
    from.copy_from_slice(MESSAGE);
    // SAFETY: neither buffer is touched until both completions have been polled.
    unsafe {
        receiver.post_receive(&mut to, .., 1)?;
        sender.post_send(&mut from, .., 2)?;
    }
    let mut completed = 0;
    while completed < 2 {
        for completion in cq.poll(&mut [ibverbs::ibv_wc::default(); 2])? {
            assert_eq!(completion.error(), None);
            completed += 1;
        }
    }
    println!("{}", str::from_utf8(&to)?);
    Ok(())
}
