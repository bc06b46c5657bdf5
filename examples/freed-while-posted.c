/*
 * A buffer is freed as soon as its send is posted. The adapter reads it later, when the allocator
 * may have given it to someone else. The buffer is the adapter's until the completion is polled.
 */
#include "common.h"

int main(void)
{
	set_up();
	char *message = calloc(1, MESSAGE);
	CHECK(message);
	struct ibv_mr *mr = register_memory(message, MESSAGE);

	post_receive(b.qp, b.mr);
	post_send(a.qp, mr);
#ifdef FIXED
	await_completion(a.cq);
	ibv_dereg_mr(mr);
	free(message);
#else
	free(message);
	await_completion(a.cq);
	ibv_dereg_mr(mr);
#endif
	await_completion(b.cq);
	tear_down();
}
