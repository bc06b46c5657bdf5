/*
 * A region is deregistered as soon as its request is posted. The adapter looks the key up when it
 * executes the request, which then fails with a local protection error.
 */
#include "common.h"

int main(void)
{
	static char message[MESSAGE] = "hello";

	set_up();
	struct ibv_mr *mr = register_memory(message, sizeof message);

	CHECK(post_write(a.qp, mr, b.buffer, b.mr->rkey, IBV_SEND_SIGNALED) == 0);
#ifdef FIXED
	await_completion(a.cq);
	ibv_dereg_mr(mr);
#else
	ibv_dereg_mr(mr);
	await_completion(a.cq);
#endif
	tear_down();
}
