/*
 * A SEND arrives before a receive is posted. The sender backs off and tries again, which costs
 * time, or the connection if rnr_retry is below 7. Post receives before the peer can send.
 */
#include "common.h"

int main(void)
{
	set_up();
#ifdef FIXED
	post_receive(b.qp, b.mr);
	post_send(a.qp, a.mr);
#else
	post_send(a.qp, a.mr);
	sleep(1); /* the receiver is busy */
	post_receive(b.qp, b.mr);
#endif
	await_completion(a.cq);
	await_completion(b.cq);
	tear_down();
}
