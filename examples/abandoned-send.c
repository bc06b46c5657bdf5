/*
 * A QP is destroyed right after its last request is posted. Whether the peer gets that request is
 * a matter of luck. Wait for the completion first.
 */
#include "common.h"

int main(void)
{
	set_up();
	strcpy(a.buffer, "goodbye");
	CHECK(post_write(a.qp, a.mr, b.buffer, b.mr->rkey, IBV_SEND_SIGNALED) == 0);
#ifdef FIXED
	await_completion(a.cq);
#endif
	tear_down();
}
