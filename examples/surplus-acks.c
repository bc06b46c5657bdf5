/*
 * The program acknowledges as many events as it polled completions, but one event can stand for
 * many. rdma-core's ibv_destroy_cq waits until the two counts are equal, which they never are.
 *
 * Without --check, the faulty program can hang.
 */
#include "common.h"

enum { COMPLETIONS = 2 };

int main(void)
{
	struct ibv_cq *cq;
	void *cq_context;

	set_up();
	CHECK(ibv_req_notify_cq(a.cq, 0) == 0);
	for (int i = 0; i < COMPLETIONS; i++)
		CHECK(post_write(a.qp, a.mr, b.buffer, b.mr->rkey, IBV_SEND_SIGNALED) == 0);

	CHECK(ibv_get_cq_event(channel, &cq, &cq_context) == 0);
	for (int i = 0; i < COMPLETIONS; i++)
		await_completion(cq);
#ifdef FIXED
	ibv_ack_cq_events(cq, 1);
#else
	ibv_ack_cq_events(cq, COMPLETIONS);
#endif
	tear_down();
}
