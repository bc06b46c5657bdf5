/* When a receiver wakes, the sender has its completion, so no reply can overtake that. */
#include "../../examples/common.h"

#include <poll.h>

int main(void)
{
	struct ibv_cq *cq;
	struct ibv_wc wc;
	void *unused;

	set_up();
	for (int round = 0; round < 300; round++) {
		post_receive(b.qp, b.mr);
		CHECK(ibv_req_notify_cq(b.cq, 0) == 0);
		post_send(a.qp, a.mr);
		CHECK(poll(&(struct pollfd){ channel->fd, POLLIN, 0 }, 1, -1) == 1);
		CHECK(ibv_poll_cq(a.cq, 1, &wc) == 1);
		CHECK(ibv_get_cq_event(channel, &cq, &unused) == 0);
		ibv_ack_cq_events(cq, 1);
		await_completion(b.cq);
	}
	tear_down();
}
