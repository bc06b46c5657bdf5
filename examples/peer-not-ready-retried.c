/*
 * The race of peer-not-ready.c, narrowly won: the peer reaches RTR before the retries run out.
 * The program works, but loses a timeout, and fails on the day that the peer is slower.
 */
#include "common.h"

int main(void)
{
	set_up_unconnected(IBV_QPT_RC);
	post_receive(b.qp, b.mr);

	connect_qp(a.qp, connection_to(b.qp->qp_num));
#ifdef FIXED
	connect_qp(b.qp, connection_to(a.qp->qp_num));
	post_send(a.qp, a.mr);
#else
	post_send(a.qp, a.mr);
	connect_qp(b.qp, connection_to(a.qp->qp_num));
#endif

	await_completion(a.cq);
	await_completion(b.cq);
	tear_down();
}
