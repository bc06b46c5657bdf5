/*
 * A completion event is read and never acknowledged, and ibv_destroy_cq waits until it is.
 *
 * Without --check, the faulty program hangs. With it, the call returns after 3 seconds.
 */
#include "common.h"

int main(void)
{
	struct ibv_cq *cq;
	void *cq_context;

	set_up();
	CHECK(ibv_req_notify_cq(a.cq, 0) == 0);
	CHECK(post_write(a.qp, a.mr, b.buffer, b.mr->rkey, IBV_SEND_SIGNALED) == 0);

	CHECK(ibv_get_cq_event(channel, &cq, &cq_context) == 0);
#ifdef FIXED
	ibv_ack_cq_events(cq, 1);
#endif
	await_completion(cq);
	tear_down();
}
