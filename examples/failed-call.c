/*
 * A QP is moved to RTR without one of the attributes that the transition requires. All that
 * ibv_modify_qp says is EINVAL; the finding names the attribute.
 */
#include "common.h"

int main(void)
{
	set_up_unconnected(IBV_QPT_RC);
	struct ibv_qp_attr to = connection_to(b.qp->qp_num);
	int mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		   IBV_QP_MAX_DEST_RD_ATOMIC;
#ifdef FIXED
	mask |= IBV_QP_MIN_RNR_TIMER;
#endif

	to.qp_state = IBV_QPS_RTR;
	printf("ibv_modify_qp: %s\n", strerror(ibv_modify_qp(a.qp, &to, mask)));
	tear_down();
}
