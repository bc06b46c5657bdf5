/*
 * Each end chooses its own path MTU. Small messages get through, and on an adapter the first one
 * that exceeds the smaller MTU breaks the connection. Exchange the MTUs, and use the smaller.
 */
#include "common.h"

int main(void)
{
	set_up_unconnected(IBV_QPT_RC);
	struct ibv_qp_attr for_a = connection_to(b.qp->qp_num);
	struct ibv_qp_attr for_b = connection_to(a.qp->qp_num);

	for_a.path_mtu = IBV_MTU_1024;
	for_b.path_mtu = IBV_MTU_512;
#ifdef FIXED
	if (for_a.path_mtu > for_b.path_mtu)
		for_a.path_mtu = for_b.path_mtu;
	else
		for_b.path_mtu = for_a.path_mtu;
#endif
	connect_qp(a.qp, for_a);
	connect_qp(b.qp, for_b);

	post_receive(b.qp, b.mr);
	post_send(a.qp, a.mr);
	await_completion(a.cq);
	await_completion(b.cq);
	tear_down();
}
