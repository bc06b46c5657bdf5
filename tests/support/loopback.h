/* A queue pair connected to itself, through which a case sees memory as a peer would. */
#pragma once

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE ((size_t)sysconf(_SC_PAGESIZE))
#define MIB ((size_t)1 << 20)
#define CHECK(condition)                                                                       \
	((condition) ? (void)0                                                                 \
		     : (fprintf(stderr, "%s:%d: %s (%m)\n", __FILE__, __LINE__, #condition), _exit(1)))

#include "ready_to_send.h"

enum { ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ };
/* What memory holds at first, what is written through a key, and what the program writes later. */
enum { OLD = 0x11, REMOTE = 0x22, NEW = 0x33 };

static struct ibv_context *context;
static struct ibv_pd *pd;
static __thread struct ibv_qp *qp;
static __thread struct ibv_mr *staging;

static inline char *map_at(void *address, size_t length, int placement)
{
	char *bytes = mmap(address, length, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | placement, -1, 0);
	CHECK(bytes != MAP_FAILED);
	return bytes;
}

static inline char *map(size_t length)
{
	return map_at(NULL, length, 0);
}

static inline bool holds(const volatile char *bytes, size_t length, char value)
{
	while (length > 0 && bytes[length - 1] == value)
		length--;
	return length == 0;
}

/* Fills the memory with OLD, and registers it. */
static inline struct ibv_mr *pin(void *bytes, size_t length)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, memset(bytes, OLD, length), length, ACCESS);
	CHECK(mr);
	return mr;
}

static inline struct ibv_qp *create_qp(void)
{
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	CHECK(cq);
	struct ibv_qp_init_attr wanted = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC,
					   .sq_sig_all = 1, .cap = { 1, 1, 1, 1, 0 } };
	struct ibv_qp *created = ibv_create_qp(pd, &wanted);
	CHECK(created);
	return created;
}

static inline void connect_qp(struct ibv_qp *qp, uint32_t peer)
{
	struct ibv_port_attr port;
	CHECK(ibv_query_port(context, 1, &port) == 0);
	struct ibv_qp_attr to = {
		.port_num = 1, .qp_access_flags = ACCESS, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer, .ah_attr = { .dlid = port.lid, .port_num = 1 },
		.max_dest_rd_atomic = 1, .max_rd_atomic = 1, .timeout = 18, .retry_cnt = 7,
	};
	/* So that the cases also run on Soft-RoCE, where pages are really pinned. */
	if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
		to.ah_attr.is_global = 1;
		to.ah_attr.grh = (struct ibv_global_route){ .sgid_index = 1, .hop_limit = 1 };
		CHECK(ibv_query_gid(context, 1, 1, &to.ah_attr.grh.dgid) == 0);
	}
	make_ready_to_send(qp, to);
}

static inline void connect_thread(void)
{
	qp = create_qp();
	connect_qp(qp, qp->qp_num);
	staging = pin(map(MIB), MIB);
}

static inline void connect_process(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	CHECK(devices && (context = ibv_open_device(devices[0])) && (pd = ibv_alloc_pd(context)));
	ibv_free_device_list(devices);
	connect_thread();
}

static inline void transfer(enum ibv_wr_opcode opcode, const struct ibv_mr *mr)
{
	struct ibv_sge sge = { (uintptr_t)staging->addr, mr->length, staging->lkey };
	struct ibv_send_wr *bad, wr = { .opcode = opcode, .sg_list = &sge, .num_sge = 1,
					.wr.rdma = { (uintptr_t)mr->addr, mr->rkey } };
	struct ibv_wc wc;
	int found;

	CHECK(ibv_post_send(qp, &wr, &bad) == 0);
	while ((found = ibv_poll_cq(qp->send_cq, 1, &wc)) == 0)
		sched_yield();
	CHECK(found == 1 && wc.status == IBV_WC_SUCCESS);
}

static inline bool key_reads(const struct ibv_mr *mr, char value)
{
	memset(staging->addr, ~value, mr->length);
	transfer(IBV_WR_RDMA_READ, mr);
	return holds(staging->addr, mr->length, value);
}

static inline void key_writes(const struct ibv_mr *mr, char value)
{
	memset(staging->addr, value, mr->length);
	transfer(IBV_WR_RDMA_WRITE, mr);
	CHECK(key_reads(mr, value));
}

/* The key still has its old pages, and they are not the program's `bytes`. */
static inline void check_apart(const struct ibv_mr *mr, void *bytes, size_t length)
{
	memset(bytes, NEW, length);
	CHECK(key_reads(mr, OLD));
	key_writes(mr, REMOTE);
	CHECK(holds(bytes, length, NEW));
}

static inline void check_child(pid_t child)
{
	int status;
	CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

/* Defines a case, which runs if the program's argument names it. */
static void (*chosen)(void);
#define CASE(name)                                                                    \
	static void name(void);                                                       \
	__attribute__((constructor)) static void offer_##name(int count, char **words) \
	{                                                                             \
		if (count == 2 && strcmp(words[1], #name) == 0)                       \
			chosen = name;                                                \
	}                                                                             \
	static void name(void)

int main(void)
{
	CHECK(chosen);
	connect_process();
	chosen();
	return 0;
}
