/*
 * rnr_retry has three bits, so 8 is not more patient than 7: an adapter keeps the low bits, and
 * gives up the first time that the peer has no receive posted.
 */
#include "common.h"

int main(void)
{
	set_up_unconnected(IBV_QPT_RC);
	struct ibv_qp_attr for_a = connection_to(b.qp->qp_num);

#ifdef FIXED
	for_a.rnr_retry = 7;
#else
	for_a.rnr_retry = 8;
#endif
	connect_qp(a.qp, for_a);
	connect_qp(b.qp, connection_to(a.qp->qp_num));
	tear_down();
}
