/*
 * The next message is written into a buffer whose send has not completed, so the peer may get
 * either message or a mixture. Only IBV_SEND_INLINE copies the bytes during the post.
 */
#include "common.h"

int main(void)
{
	set_up();
	post_receive(b.qp, b.mr);

	strcpy(a.buffer, "first");
	post_send(a.qp, a.mr);
#ifdef FIXED
	await_completion(a.cq);
	strcpy(a.buffer, "second");
#else
	strcpy(a.buffer, "second");
	await_completion(a.cq);
#endif

	await_completion(b.cq);
	printf("sent \"first\", received \"%s\"\n", b.buffer);
	tear_down();
}
