/* What the examples share: a device, and two ends of a connection in one process. */
#pragma once

#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition)                                                                         \
	((condition) ? (void)0                                                                   \
		     : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), \
			exit(1)))

enum { PORT = 1, DEPTH = 16, MESSAGE = 64, QKEY = 0x11111111 };
enum { ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };

struct end {
	struct ibv_cq *cq; /* for sends and receives */
	struct ibv_qp *qp;
	struct ibv_mr *mr; /* of the buffer */
	char buffer[MESSAGE];
};

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_comp_channel *channel;
static struct ibv_ah_attr local_path; /* to this device's own port */
static struct end a, b;

static inline void open_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_port_attr port;

	CHECK(devices && devices[0]);
	CHECK(context = ibv_open_device(devices[0]));
	ibv_free_device_list(devices);
	CHECK(pd = ibv_alloc_pd(context));
	CHECK(channel = ibv_create_comp_channel(context));

	CHECK(ibv_query_port(context, PORT, &port) == 0);
	local_path = (struct ibv_ah_attr){ .dlid = port.lid, .port_num = PORT };
	if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
		local_path.is_global = 1;
		local_path.grh = (struct ibv_global_route){ .sgid_index = 1, .hop_limit = 1 };
		CHECK(ibv_query_gid(context, PORT, 1, &local_path.grh.dgid) == 0);
	}
}

static inline struct ibv_mr *register_memory(void *bytes, size_t length)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, bytes, length, ACCESS);

	CHECK(mr);
	return mr;
}

/* Returns a QP in INIT. `srq` may be NULL. */
static inline struct ibv_qp *create_qp(enum ibv_qp_type type, struct ibv_cq *cq,
				       struct ibv_srq *srq)
{
	struct ibv_qp_init_attr init = {
		.qp_type = type, .send_cq = cq, .recv_cq = cq, .srq = srq,
		.cap = { .max_send_wr = DEPTH, .max_send_sge = 1,
			 .max_recv_wr = DEPTH, .max_recv_sge = 1 },
	};
	struct ibv_qp_attr to = { .qp_state = IBV_QPS_INIT, .port_num = PORT,
				  .qp_access_flags = ACCESS, .qkey = QKEY };
	int access = type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
	struct ibv_qp *qp = ibv_create_qp(pd, &init);

	CHECK(qp);
	CHECK(ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | access) == 0);
	return qp;
}

/* The attributes of an RC connection to a QP of this device. */
static inline struct ibv_qp_attr connection_to(uint32_t qp_num)
{
	return (struct ibv_qp_attr){
		.dest_qp_num = qp_num, .ah_attr = local_path, .path_mtu = IBV_MTU_1024,
		.max_rd_atomic = 1, .max_dest_rd_atomic = 1,
		.timeout = 15, .retry_cnt = 7,       /* eight attempts, 134 ms apart */
		.min_rnr_timer = 12, .rnr_retry = 7, /* every 0.64 ms, without limit */
	};
}

/* Takes an RC QP from INIT through RTR to RTS. */
static inline void connect_qp(struct ibv_qp *qp, struct ibv_qp_attr to)
{
	to.qp_state = IBV_QPS_RTR;
	CHECK(ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
				     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
				     IBV_QP_MIN_RNR_TIMER) == 0);
	to.qp_state = IBV_QPS_RTS;
	CHECK(ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC |
				     IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT) == 0);
}

static inline void create_end(struct end *end, enum ibv_qp_type type, int cq_entries)
{
	CHECK(end->cq = ibv_create_cq(context, cq_entries, NULL, channel, 0));
	end->qp = create_qp(type, end->cq, NULL);
	end->mr = register_memory(end->buffer, sizeof end->buffer);
}

/* Leaves `a` and `b` in INIT. */
static inline void set_up_unconnected(enum ibv_qp_type type)
{
	open_device();
	create_end(&a, type, 2 * DEPTH);
	create_end(&b, type, 2 * DEPTH);
}

static inline void connect_ends(void)
{
	connect_qp(a.qp, connection_to(b.qp->qp_num));
	connect_qp(b.qp, connection_to(a.qp->qp_num));
}

/* Leaves `a` and `b` connected to each other. */
static inline void set_up(void)
{
	set_up_unconnected(IBV_QPT_RC);
	connect_ends();
}

static inline void destroy_end(struct end *end)
{
	if (end->qp)
		ibv_destroy_qp(end->qp);
	if (end->cq)
		ibv_destroy_cq(end->cq);
	if (end->mr)
		ibv_dereg_mr(end->mr);
}

static inline void tear_down(void)
{
	destroy_end(&a);
	destroy_end(&b);
	ibv_destroy_comp_channel(channel);
	ibv_dealloc_pd(pd);
	ibv_close_device(context);
}

static inline struct ibv_sge all_of(const struct ibv_mr *mr)
{
	return (struct ibv_sge){ (uintptr_t)mr->addr, mr->length, mr->lkey };
}

static inline void post_receive(struct ibv_qp *qp, const struct ibv_mr *into)
{
	struct ibv_sge sge = all_of(into);
	struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };

	CHECK(ibv_post_recv(qp, &wr, &bad) == 0);
}

/* Posts a signalled SEND. */
static inline void post_send(struct ibv_qp *qp, const struct ibv_mr *from)
{
	struct ibv_sge sge = all_of(from);
	struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_SEND, .sg_list = &sge, .num_sge = 1,
					.send_flags = IBV_SEND_SIGNALED };

	CHECK(ibv_post_send(qp, &wr, &bad) == 0);
}

/* Posts an RDMA WRITE, and returns what ibv_post_send does. */
static inline int post_write(struct ibv_qp *qp, const struct ibv_mr *from, void *to, uint32_t rkey,
			     unsigned flags)
{
	struct ibv_sge sge = all_of(from);
	struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_RDMA_WRITE, .sg_list = &sge, .num_sge = 1,
					.send_flags = flags, .wr.rdma = { (uintptr_t)to, rkey } };

	return ibv_post_send(qp, &wr, &bad);
}

static inline double seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

/* Waits for one completion, and prints its status if that is an error. */
static inline struct ibv_wc await_completion(struct ibv_cq *cq)
{
	double deadline = seconds() + 30;
	struct ibv_wc wc;
	int found;

	while ((found = ibv_poll_cq(cq, 1, &wc)) == 0 && seconds() < deadline)
		sched_yield();
	CHECK(found == 1);
	if (wc.status != IBV_WC_SUCCESS)
		printf("completion: %s\n", ibv_wc_status_str(wc.status));
	return wc;
}
