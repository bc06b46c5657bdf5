/* Loads libibverbs at run time and asks for each function by its version, as NCCL does. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *library;

static void *find(const char *name, const char *version)
{
	void *function = dlvsym(library, name, version);

	if (!function)
		fprintf(stderr, "%s@%s is missing\n", name, version);
	assert(function);
	return function;
}
#define CALL(name) ((__typeof__(name) *)find(#name, "IBVERBS_1.1"))

/* As a library's constructor may, which runs before softib's: looks for what is not there. */
static void probe_early(void)
{
	void *volatile blocks[8];

	for (int i = 0; i < 8; i++)
		blocks[i] = malloc(24);
	for (int i = 0; i < 8; i++)
		free(blocks[i]);
	if (dlsym(RTLD_DEFAULT, "ibv_no_such_verb") || !dlerror())
		abort();
	for (int i = 0; i < 8; i++)
		blocks[i] = malloc(24);
	for (int i = 0; i < 8; i++)
		free(blocks[i]);
}

__attribute__((used, section(".preinit_array"))) static void (*early)(void) = probe_early;

int main(int argc, char **argv)
{
	static char buffer[2][32] = { "over the adapter" };
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
	struct ibv_port_attr port = { 0 };
	struct ibv_wc wc;

	assert(argc == 2);
	library = dlopen(argv[1], RTLD_NOW);
	assert(library);
	find("ibv_query_ece", "IBVERBS_1.10");
	find("ibv_reg_dmabuf_mr", "IBVERBS_1.12");
	assert(CALL(ibv_fork_init)() == 0);

	struct ibv_context *context = CALL(ibv_open_device)(CALL(ibv_get_device_list)(NULL)[0]);
	assert(CALL(ibv_query_port)(context, 1, (void *)&port) == 0);
	struct ibv_pd *pd = CALL(ibv_alloc_pd)(context);
	__typeof__(ibv_reg_mr_iova2) *reg_mr = find("ibv_reg_mr_iova2", "IBVERBS_1.8");
	struct ibv_mr *mr = reg_mr(pd, buffer, sizeof(buffer), (uintptr_t)buffer,
				   access | IBV_ACCESS_RELAXED_ORDERING);
	struct ibv_cq *cq = CALL(ibv_create_cq)(context, 4, NULL, NULL, 0);
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC, .sq_sig_all = 1
	};
	struct ibv_qp *qp = CALL(ibv_create_qp)(pd, &init);
	struct ibv_qp_attr attributes = {
		.port_num = 1, .qp_access_flags = access, .path_mtu = port.active_mtu,
		.dest_qp_num = qp->qp_num, .ah_attr = { .dlid = port.lid, .port_num = 1 }, .timeout = 18,
	};
	const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
				IBV_QP_MAX_QP_RD_ATOMIC,
	};
	while (++attributes.qp_state <= IBV_QPS_RTS)
		assert(CALL(ibv_modify_qp)(qp, &attributes, IBV_QP_STATE | masks[attributes.qp_state]) == 0);

	struct ibv_sge sge = { (uintptr_t)buffer[0], sizeof(buffer[0]), mr->lkey };
	struct ibv_send_wr *bad, write = {
		.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
		.wr.rdma = { (uintptr_t)buffer[1], mr->rkey },
	};
	assert(context->ops.post_send(qp, &write, &bad) == 0);
	while (context->ops.poll_cq(cq, 1, &wc) == 0)
		;
	assert(wc.status == IBV_WC_SUCCESS);
	puts(buffer[1]);
	return CALL(ibv_close_device)(context);
}
