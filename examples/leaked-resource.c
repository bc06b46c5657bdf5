/*
 * A region is registered for each message and never deregistered. Exit cleans up, but a program
 * that runs for long exhausts the adapter's regions or its own limit of locked memory.
 */
#include "common.h"

static void write_message(char *message)
{
	struct ibv_mr *mr = register_memory(message, MESSAGE);

	CHECK(post_write(a.qp, mr, b.buffer, b.mr->rkey, IBV_SEND_SIGNALED) == 0);
	await_completion(a.cq);
#ifdef FIXED
	ibv_dereg_mr(mr);
#endif
}

int main(void)
{
	static char messages[][MESSAGE] = { "one", "two", "three" };

	set_up();
	for (int i = 0; i < 3; i++)
		write_message(messages[i]);
	tear_down();
}
