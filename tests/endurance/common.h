/* What the programs of these tests share. A failed check ends the process with status 1. */
#pragma once

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define FAIL(format, ...)                                                                     \
	(fprintf(stderr, "FAIL %s:%d, pid %d: " format "\n", __FILE__, __LINE__, getpid(), \
		 ##__VA_ARGS__),                                                              \
	 _exit(1))
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s (%m)", #condition))

#include "../support/ready_to_send.h"

enum {
	ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
		 IBV_ACCESS_REMOTE_ATOMIC,
};

/* SplitMix64. */
static inline uint64_t mix(uint64_t value)
{
	value += 0x9e3779b97f4a7c15;
	value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
	value = (value ^ value >> 27) * 0x94d049bb133111eb;
	return value ^ value >> 31;
}

static inline uint64_t draw(uint64_t *state, uint64_t bound)
{
	return (*state = mix(*state)) % bound;
}

static inline double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec * 1e-9;
}

/* `sharing` is MAP_PRIVATE or MAP_SHARED. */
static inline void *map(size_t length, int sharing)
{
	void *bytes = mmap(NULL, length, PROT_READ | PROT_WRITE,
			   sharing | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	CHECK(bytes != MAP_FAILED);
	return bytes;
}

/* A child that does not outlive its parent. */
static inline pid_t fork_bound(void)
{
	pid_t parent = getpid(), child;

	fflush(stdout);
	CHECK((child = fork()) >= 0);
	if (child == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent))
		_exit(1);
	return child;
}

static inline void expect_children_to_succeed(void)
{
	for (int status; wait(&status) > 0;)
		if (status != 0)
			FAIL("a child ended with wait status %#x", status);
}

/* Tells the test where we are, and waits for its answer. */
static inline void checkpoint(const char *name)
{
	printf("%s\n", name);
	fflush(stdout);
	CHECK(getchar() == '\n');
}

static inline struct ibv_pd *open_pd(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;
	struct ibv_pd *pd;

	CHECK(devices && devices[0] && (context = ibv_open_device(devices[0])));
	CHECK((pd = ibv_alloc_pd(context)));
	ibv_free_device_list(devices);
	return pd;
}

static inline struct ibv_mr *pin(struct ibv_pd *pd, void *bytes, size_t length, int access)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, bytes, length, access);
	CHECK(mr);
	return mr;
}

static inline struct ibv_qp_init_attr rc_attributes(struct ibv_cq *cq, unsigned depth)
{
	return (struct ibv_qp_init_attr){ .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC,
					  .sq_sig_all = 1, .cap = { depth, depth, 1, 1, 64 } };
}

static inline struct ibv_qp *create_rc(struct ibv_pd *pd, struct ibv_cq *cq, unsigned depth)
{
	struct ibv_qp_init_attr attributes = rc_attributes(cq, depth);
	struct ibv_qp *qp = ibv_create_qp(pd, &attributes);
	CHECK(qp);
	return qp;
}

/* To a QP of the same adapter. Short timers, because a dead peer is found out only by them. */
enum { ACK_TIMEOUT = 8, RETRIES = 1 };

static inline void connect_rc(struct ibv_qp *qp, uint32_t peer)
{
	static struct ibv_port_attr port;

	CHECK(port.lid || ibv_query_port(qp->context, 1, &port) == 0);
	struct ibv_qp_attr to = {
		.port_num = 1, .qp_access_flags = ACCESS, .path_mtu = IBV_MTU_4096,
		.dest_qp_num = peer, .ah_attr = { .dlid = port.lid, .port_num = 1 },
		.max_dest_rd_atomic = 1, .max_rd_atomic = 1, .min_rnr_timer = 1,
		.timeout = ACK_TIMEOUT, .retry_cnt = RETRIES, .rnr_retry = 7,
	};
	make_ready_to_send(qp, to);
}

static inline void fail_qp(struct ibv_qp *qp)
{
	CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
}

/* Memory of a peer. */
struct remote {
	uint64_t address;
	uint32_t key;
};

static inline struct remote remote_of(const struct ibv_mr *mr)
{
	return (struct remote){ (uintptr_t)mr->addr, mr->rkey };
}

static inline struct ibv_sge part(const struct ibv_mr *mr, size_t offset, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)mr->addr + offset, length, mr->lkey };
}

/* `number` is both the wr_id and the immediate. An atomic adds 1. */
static inline int try_post(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t number,
			   struct ibv_sge sge, struct remote to)
{
	struct ibv_send_wr *bad, wr = { .wr_id = number, .opcode = opcode, .imm_data = number,
					.sg_list = &sge, .num_sge = 1,
					.wr.rdma = { to.address, to.key } };

	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		wr.wr.atomic = (typeof(wr.wr.atomic)){ to.address, 1, 0, to.key };
	else if (opcode != IBV_WR_RDMA_READ && sge.length <= 64 && number % 2)
		wr.send_flags = IBV_SEND_INLINE;
	return ibv_post_send(qp, &wr, &bad);
}

static inline int try_receive(struct ibv_qp *qp, uint64_t id, struct ibv_sge sge)
{
	struct ibv_recv_wr *bad, wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1 };
	return ibv_post_recv(qp, &wr, &bad);
}

static inline int try_shared_receive(struct ibv_srq *srq, uint64_t id, struct ibv_sge sge)
{
	struct ibv_recv_wr *bad, wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1 };
	return ibv_post_srq_recv(srq, &wr, &bad);
}

#define POST(...) CHECK(try_post(__VA_ARGS__) == 0)
#define RECEIVE(...) CHECK(try_receive(__VA_ARGS__) == 0)
#define SHARED_RECEIVE(...) CHECK(try_shared_receive(__VA_ARGS__) == 0)
#define NOWHERE ((struct remote){ 0 })

static inline bool poll_one(struct ibv_cq *cq, struct ibv_wc *wc)
{
	int found = ibv_poll_cq(cq, 1, wc);
	CHECK(found >= 0);
	return found;
}

static inline void take_cq_event(struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq;
	void *context;

	CHECK(ibv_get_cq_event(channel, &cq, &context) == 0);
	ibv_ack_cq_events(cq, 1);
}

/* Sleeps if the CQ has a channel, and else spins. */
static inline struct ibv_wc next_success(struct ibv_cq *cq)
{
	struct ibv_wc wc;

	while (!poll_one(cq, &wc)) {
		if (!cq->channel)
			continue;
		CHECK(ibv_req_notify_cq(cq, 0) == 0);
		if (poll_one(cq, &wc))
			break;
		take_cq_event(cq->channel);
	}
	if (wc.status != IBV_WC_SUCCESS)
		FAIL("%s", ibv_wc_status_str(wc.status));
	return wc;
}
