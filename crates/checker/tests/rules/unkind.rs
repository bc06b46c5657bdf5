//! The liberties that a checked program's adapter takes.

use softib_abi::{IBV_WC_RECV, ibv_wc};
use softib_checker::Site;
use softib_checker::unkind::{Delays, Lateness, polled};
use softib_transport::Status;

#[test]
fn the_first_posts_of_each_site_are_held_firmly() {
    let delays = Delays::default();
    for site in [Site(1), Site(2)] {
        for _ in 0..8 {
            assert!(matches!(delays.posted(site), Lateness::Firm(_)));
        }
        assert!(matches!(delays.posted(site), Lateness::AtMost(_)));
    }
}

#[test]
fn only_an_error_completion_loses_its_undefined_fields() {
    let good =
        ibv_wc { wr_id: 7, qp_num: 5, opcode: IBV_WC_RECV, byte_len: 64, ..ibv_wc::default() };
    let seen = polled(good);
    assert_eq!((seen.opcode, seen.byte_len), (IBV_WC_RECV, 64));

    let status = Status::Flushed as u32;
    let seen = polled(ibv_wc { status, ..good });
    assert_eq!((seen.wr_id, seen.qp_num, seen.status), (7, 5, status));
    assert_eq!((seen.opcode & IBV_WC_RECV, seen.byte_len), (0, 0x5a5a_5a5a));
}
