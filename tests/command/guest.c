/* Cases for a process that is short of something, or whose messages matter. */

#include "../support/loopback.h"

#include <rdma/rdma_cma.h>
#include <rdma/rsocket.h>
#include <sys/resource.h>

static size_t address_space(void)
{
	size_t pages;
	FILE *statm = fopen("/proc/self/statm", "r");
	CHECK(statm && fscanf(statm, "%zu", &pages) == 1 && fclose(statm) == 0);
	return pages * PAGE;
}

CASE(takes_little_address_space)
{
	CHECK(address_space() < 100 * MIB);
	/* Enough for keys that lie beyond the part of their table that is mapped from the start. */
	char *bytes = map(40000 * 8);
	for (int index = 1; index < 40000; index++)
		pin(bytes + 8 * index, 8);
	key_writes(pin(bytes, 8), REMOTE);
	CHECK(holds(bytes, 8, REMOTE) && address_space() < 200 * MIB);
}

static void *create(int kind)
{
	struct ibv_qp_init_attr large = { .send_cq = qp->send_cq, .recv_cq = qp->send_cq,
					  .qp_type = IBV_QPT_RC, .cap = { 32768, 32768, 30, 30, 1024 } };
	struct ibv_qp_init_attr small = large;
	struct rdma_cm_id *id;

	small.cap = (struct ibv_qp_cap){ 1, 1, 1, 1, 0 };
	switch (kind) {
	case 0: return ibv_create_qp(pd, &large);
	case 1: return ibv_create_qp(pd, &small);
	case 2: return ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 32768, 4, 0 } });
	case 3: return ibv_reg_mr(pd, staging->addr, PAGE, ACCESS);
	case 4: return ibv_create_cq(context, 16, NULL, NULL, 0);
	case 5: return ibv_alloc_pd(context);
	default:
		static struct rdma_event_channel *channel;
		channel = channel ?: rdma_create_event_channel();
		return !channel || rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) ? NULL : id;
	}
}

CASE(runs_out_of_memory)
{
	for (int kind = 0; kind < 7; kind++) {
		pid_t child = fork();
		if (child) {
			check_child(child);
			continue;
		}
		connect_process();
		struct ibv_mr *target = pin(map(PAGE), PAGE);
		struct rlimit limit;
		CHECK(getrlimit(RLIMIT_AS, &limit) == 0);
		CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){ address_space() + MIB, limit.rlim_max }) == 0);
		while (create(kind))
			;
		CHECK(errno == ENOMEM);
		key_writes(target, REMOTE);
		CHECK(setrlimit(RLIMIT_AS, &limit) == 0 && create(kind));
		_exit(0);
	}
}

CASE(fills_the_fabric)
{
	struct ibv_mr *target = pin(map(PAGE), PAGE);
	while (ibv_create_cq(context, 4096, NULL, NULL, 0))
		;
	CHECK(errno == ENOMEM);
	key_writes(target, REMOTE);
}

CASE(fills_the_daemon)
{
	struct ibv_mr *last = NULL, *next;
	char *bytes = map(MIB);
	for (size_t index = 0; (next = ibv_reg_mr(pd, bytes + index, 1, ACCESS)); index++)
		last = next;
	CHECK(errno == ENOMEM && last);
	key_writes(last, REMOTE);
}

/* Memory that a queue has used must be clean for the next. */
CASE(reuses_queues)
{
	struct ibv_mr *target = pin(map(MIB), MIB);
	for (int round = 0; round < 200; round++) {
		struct ibv_cq *cq = ibv_create_cq(context, 512, NULL, NULL, 0);
		struct ibv_qp_init_attr wanted = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC,
						   .sq_sig_all = 1, .cap = { 512, 512, 1, 1, 0 } };
		CHECK(cq && (qp = ibv_create_qp(pd, &wanted)));
		connect_qp(qp, qp->qp_num);
		CHECK(ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 }) == 0);
		key_writes(target, round);
		CHECK(ibv_destroy_qp(qp) == 0 && ibv_destroy_cq(cq) == 0);
	}
}

CASE(prefetches)
{
	char *bytes = map(MIB);
	struct ibv_mr *mr = ibv_reg_mr(pd, bytes, MIB, ACCESS | IBV_ACCESS_ON_DEMAND);
	CHECK(mr);
	struct ibv_sge sge = { (uintptr_t)bytes, MIB, mr->lkey };
	enum ibv_advise_mr_advice advice = IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
	CHECK(ibv_advise_mr(pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &sge, 1) == 0);
	key_writes(mr, REMOTE);
	CHECK(munmap(bytes, PAGE) == 0);
	CHECK(ibv_advise_mr(pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &sge, 1) == EFAULT);
}

CASE(frees_a_posted_buffer)
{
	char *bytes = malloc(64);
	struct ibv_sge sge = { (uintptr_t)bytes, 64, pin(bytes, 64)->lkey };
	struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };
	CHECK(ibv_post_recv(qp, &wr, &bad) == 0);
	free(bytes);
}

CASE(frees_it_with_no_descriptor_left)
{
	CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 64, 64 }) == 0);
	while (dup(0) >= 0)
		;
	frees_a_posted_buffer();
}

/* Only the daemon sees this error. */
CASE(overruns_a_cq)
{
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	struct ibv_qp_init_attr wanted = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC,
					   .sq_sig_all = 1, .cap = { 64, 1, 1, 1, 0 } };
	CHECK(cq && (qp = ibv_create_qp(pd, &wanted)));
	connect_qp(qp, qp->qp_num);
	struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_RDMA_WRITE };
	for (int count = 0; count < 64; count++)
		ibv_post_send(qp, &wr, &bad);
	CHECK(ibv_get_async_event(context, &(struct ibv_async_event){ 0 }) == 0);
}

/* Prints what the checker is to say. */
CASE(destroys_what_is_in_use)
{
	CHECK(ibv_destroy_cq(qp->send_cq) == EBUSY);
	printf("CQ %#x is still used by QP %#x\n", qp->send_cq->handle, qp->qp_num);
	CHECK(ibv_dealloc_pd(pd) == EBUSY);
	printf("PD %#x is still used by QP %#x, MR %#x\n", pd->handle, qp->qp_num, staging->lkey);

	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, channel, 0);
	CHECK(cq && ibv_destroy_comp_channel(channel) == EBUSY);
	printf("is still used by CQ %#x\n", cq->handle);

	struct ibv_qp_init_attr wanted = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_UD };
	wanted.srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1, 0 } });
	struct ibv_qp *member = ibv_create_qp(pd, &wanted);
	CHECK(member && ibv_destroy_srq(wanted.srq) == EBUSY);
	printf("SRQ %#x is still used by QP %#x\n", wanted.srq->handle, member->qp_num);
	CHECK(ibv_attach_mcast(member, &(union ibv_gid){ .raw = { 0xff, 0x12, [15] = 1 } }, 0xc001) == 0);
	CHECK(ibv_destroy_qp(member) == EBUSY);
	printf("QP %#x is still used by multicast group ff12:\n", member->qp_num);
}

CASE(has_the_library_call_verbs)
{
	struct rdma_addrinfo *found, hints = { .ai_port_space = RDMA_PS_TCP };
	struct ibv_qp_init_attr wanted = { .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC };
	struct rdma_cm_id *id;

	CHECK(rdma_getaddrinfo("127.0.0.1", "7471", &hints, &found) == 0);
	CHECK(rdma_create_ep(&id, found, NULL, &wanted) == 0);
	rdma_destroy_ep(id);
	int socket = rsocket(AF_INET, SOCK_STREAM, 0);
	CHECK(rconnect(socket, found->ai_dst_addr, found->ai_dst_len) == -1 && rclose(socket) == 0);
}
