/*
 * One end sends as soon as its own QP is ready. The other is still in INIT and drops each attempt,
 * so the send fails with status 12. Two processes must tell each other when they have reached RTR.
 */
#include "common.h"

int main(void)
{
	set_up_unconnected(IBV_QPT_RC);
	post_receive(b.qp, b.mr);

	connect_qp(a.qp, connection_to(b.qp->qp_num));
#ifdef FIXED
	connect_qp(b.qp, connection_to(a.qp->qp_num));
#endif
	post_send(a.qp, a.mr);

	if (await_completion(a.cq).status == IBV_WC_SUCCESS)
		await_completion(b.cq);
	tear_down();
}
