/*
 * An RDMA WRITE names the peer's buffer with the key of the sender's own. It fails with a remote
 * access error. The rkey must come from the peer, together with the address.
 */
#include "common.h"

int main(void)
{
	set_up();
#ifdef FIXED
	uint32_t rkey = b.mr->rkey;
#else
	uint32_t rkey = a.mr->rkey;
#endif
	CHECK(post_write(a.qp, a.mr, b.buffer, rkey, IBV_SEND_SIGNALED) == 0);
	await_completion(a.cq);
	tear_down();
}
