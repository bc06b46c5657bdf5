/*
 * No request is signalled. A send queue's entries are released only when a completion is polled,
 * so the queue fills up and stays full. Signal at least one request in each queue's worth.
 */
#include "common.h"

int main(void)
{
	set_up();
	for (int i = 1; i <= 4 * DEPTH; i++) {
#ifdef FIXED
		unsigned flags = i % DEPTH == 0 ? IBV_SEND_SIGNALED : 0;
#else
		unsigned flags = 0;
#endif
		int error = post_write(a.qp, a.mr, b.buffer, b.mr->rkey, flags);
		if (error) {
			printf("request %d: %s\n", i, strerror(error));
			break;
		}
		if (flags & IBV_SEND_SIGNALED)
			await_completion(a.cq);
	}
	tear_down();
}
