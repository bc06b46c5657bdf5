use softib_wire::cm::Req;

use super::*;

#[test]
fn a_request_that_gets_no_answer_is_repeated_and_then_times_out() {
    let mut subnet = Subnet::with_nodes(&["a"]);
    let adapter = subnet.named("a", "softib0").unwrap();
    let mut now = softib_shm::clock::now();
    let mut managers = Managers::new(now, Chance::with_seed(1));
    let to = Address { port: PortAddress::Lid(9), qpn: GSI_QPN };
    let req = Req { max_cm_retries: 2, remote_response_timeout: 20, ..Req::default() };
    managers.at(&subnet, adapter).connect(to, req, 0);

    let mut sent = 0;
    loop {
        assert!(managers.is_busy());
        match managers.poll(now, &mut subnet) {
            Some((_, Event::Transmit(_))) => sent += 1,
            Some((_, Event::Deadline(deadline))) => {
                assert!(deadline > now);
                now = deadline;
                managers.handle_timeout(now, adapter);
            }
            Some((_, Event::Cm(_, IbCmEvent::TimedOut))) => break,
            _ => {}
        }
    }
    assert_eq!(sent, 3);
}
