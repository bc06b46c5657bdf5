/*
 * A CQ is smaller than the receive queue that feeds it, and a burst arrives before it is polled.
 * The CQ and its QPs fail. A CQ needs an entry for every request that can complete on it.
 */
#include "common.h"

#ifdef FIXED
enum { CQ_ENTRIES = DEPTH };
#else
enum { CQ_ENTRIES = DEPTH / 4 };
#endif

int main(void)
{
	struct ibv_wc wcs[DEPTH];

	open_device();
	create_end(&a, IBV_QPT_RC, DEPTH);
	create_end(&b, IBV_QPT_RC, CQ_ENTRIES);
	connect_ends();

	for (int i = 0; i < DEPTH; i++)
		post_receive(b.qp, b.mr);
	for (int i = 0; i < DEPTH; i++)
		post_send(a.qp, a.mr);
	for (int i = 0; i < DEPTH; i++)
		await_completion(a.cq);

	printf("sent %d, ibv_poll_cq returned %d\n", DEPTH, ibv_poll_cq(b.cq, DEPTH, wcs));
	tear_down();
}
