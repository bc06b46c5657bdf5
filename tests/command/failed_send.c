/* Sends to a QP that does not exist, prints "failed", and stays until standard input ends. */

#include <assert.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <unistd.h>

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	assert(devices && devices[0]);
	struct ibv_context *context = ibv_open_device(devices[0]);
	struct ibv_port_attr port;
	assert(context && !ibv_query_port(context, 1, &port));
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 2, NULL, NULL, 0);
	assert(pd && cq);
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC,
	};
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	assert(qp);

	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = qp->qp_num + 1, .ah_attr = { .dlid = port.lid, .port_num = 1 },
		.timeout = 8, .retry_cnt = 1,
	};
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
					 IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU |
					 IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
					 IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));

	struct ibv_send_wr send = { .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED }, *bad;
	assert(!ibv_post_send(qp, &send, &bad));
	struct ibv_wc completion;
	while (ibv_poll_cq(cq, 1, &completion) == 0)
		usleep(1000);
	assert(completion.status == IBV_WC_RETRY_EXC_ERR);
	puts("failed");
	fflush(stdout);
	while (getchar() != EOF)
		;
	return 0;
}
