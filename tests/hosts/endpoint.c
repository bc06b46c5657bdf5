/*
 * One RC queue pair that a test drives. Standard input is a socket: the program first sends its
 * QP number, R_Key and address, and reads a line for connect_to(). Then each line is an order and
 * a count for obey(). Every line gets a number as its answer.
 */
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
	PORT = 1,
	GID_INDEX = 1,
	DEPTH = 16,
	/* A WRITE's bytes can land before its receive is posted, so there are slots to spare. */
	SLOTS = 2 * DEPTH,
	WORDS = 8192,
	ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
		 IBV_ACCESS_REMOTE_ATOMIC,
};

#define REQUIRE(condition)                                                                 \
	do {                                                                               \
		if (!(condition)) {                                                        \
			fprintf(stderr, "endpoint.c:%d: not %s\n", __LINE__, #condition); \
			exit(1);                                                           \
		}                                                                          \
	} while (0)

static uint64_t memory[SLOTS][WORDS];
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static struct ibv_qp *qp;
static uint32_t remote_key;
static uint64_t remote_address;

/* No two words of any messages are the same, and none is zero. */
static uint64_t pattern(uint64_t message, size_t word)
{
	return (message * WORDS + word + 1) * 0x9e3779b97f4a7c15;
}

static void fill(uint64_t message)
{
	for (size_t word = 0; word < WORDS; word++)
		memory[message % SLOTS][word] = pattern(message, word);
}

/* Clears the slot too, so that it cannot pass twice. */
static void verify(uint64_t message)
{
	for (size_t word = 0; word < WORDS; word++)
		REQUIRE(memory[message % SLOTS][word] == pattern(message, word));
	memset(memory[message % SLOTS], 0, sizeof memory[0]);
}

/* It sleeps, since the hosts' daemons may need the core. */
static struct ibv_wc next_completion(void)
{
	struct ibv_wc wc;
	struct ibv_cq *woken;
	void *context;
	int found;

	while (!(found = ibv_poll_cq(cq, 1, &wc))) {
		REQUIRE(!ibv_get_cq_event(channel, &woken, &context));
		ibv_ack_cq_events(cq, 1);
		REQUIRE(!ibv_req_notify_cq(cq, 0));
	}
	REQUIRE(found == 1);
	return wc;
}

static struct ibv_wc complete(uint64_t message)
{
	struct ibv_wc wc = next_completion();

	REQUIRE(wc.status == IBV_WC_SUCCESS);
	REQUIRE(wc.wr_id == message);
	return wc;
}

static struct ibv_sge slot_of(uint64_t message)
{
	return (struct ibv_sge){ (uintptr_t)memory[message % SLOTS], sizeof memory[0], mr->lkey };
}

static void post(uint64_t message, enum ibv_wr_opcode opcode)
{
	struct ibv_sge sge = slot_of(message);
	struct ibv_send_wr *bad, wr = { .wr_id = message, .sg_list = &sge, .num_sge = 1,
					.opcode = opcode, .imm_data = message };

	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		sge.length = sizeof(uint64_t);
		wr.wr.atomic.remote_addr = remote_address;
		wr.wr.atomic.rkey = remote_key;
		wr.wr.atomic.compare_add = 1;
	} else {
		wr.wr.rdma.remote_addr = remote_address + message % SLOTS * sizeof memory[0];
		wr.wr.rdma.rkey = remote_key;
	}
	REQUIRE(!ibv_post_send(qp, &wr, &bad));
}

static void post_message(uint64_t message)
{
	fill(message);
	post(message, message % 2 ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_SEND_WITH_IMM);
}

static void post_receive(uint64_t message)
{
	struct ibv_sge sge = slot_of(message);
	struct ibv_recv_wr *bad, wr = { .wr_id = message, .sg_list = &sge, .num_sge = 1 };

	REQUIRE(!ibv_post_recv(qp, &wr, &bad));
}

static void post_read(uint64_t message)
{
	post(message, IBV_WR_RDMA_READ);
}

static void post_add(uint64_t message)
{
	post(message, IBV_WR_ATOMIC_FETCH_AND_ADD);
}

static void finish_message(uint64_t message)
{
	complete(message);
}

static void finish_receive(uint64_t message)
{
	struct ibv_wc wc = complete(message);

	REQUIRE(wc.imm_data == message && wc.byte_len == sizeof memory[0]);
	verify(message);
}

static void finish_read(uint64_t message)
{
	complete(message);
	verify(message % SLOTS);
}

static void finish_add(uint64_t message)
{
	complete(message);
	REQUIRE(memory[message % SLOTS][0] == message);
}

static uint64_t pipeline(uint64_t count, void (*begin)(uint64_t), void (*finish)(uint64_t))
{
	uint64_t begun = 0, finished = 0;

	while (finished < count) {
		if (begun < count && begun - finished < DEPTH)
			begin(begun++);
		else
			finish(finished++);
	}
	return finished;
}

static uint64_t microseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static uint64_t time_to_give_up(void)
{
	uint64_t start = microseconds();

	post(0, IBV_WR_RDMA_WRITE);
	REQUIRE(next_completion().status == IBV_WC_RETRY_EXC_ERR);
	return microseconds() - start;
}

static uint64_t bytes_set(void)
{
	uint64_t count = 0;

	for (size_t at = 0; at < sizeof memory; at++)
		count += ((volatile uint8_t *)memory)[at] != 0;
	return count;
}

static void create(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;
	struct ibv_pd *pd;

	REQUIRE(devices && devices[0] && (context = ibv_open_device(devices[0])));
	REQUIRE((pd = ibv_alloc_pd(context)) && (mr = ibv_reg_mr(pd, memory, sizeof memory, ACCESS)));
	REQUIRE((channel = ibv_create_comp_channel(context)));
	REQUIRE((cq = ibv_create_cq(context, 2 * DEPTH, NULL, channel, 0)));
	REQUIRE(!ibv_req_notify_cq(cq, 0));

	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC,
					 .cap = { DEPTH, DEPTH, 1, 1, 0 }, .sq_sig_all = 1 };
	REQUIRE((qp = ibv_create_qp(pd, &init)));
}

/* The line has the peer's GID, QP number, R_Key and address, both ends' PSN, timeout, retry_cnt. */
static void connect_to(const char *line)
{
	char gid[INET6_ADDRSTRLEN];
	struct ibv_port_attr port;
	struct ibv_qp_attr attr = {
		.port_num = PORT, .qp_access_flags = ACCESS, .max_rd_atomic = DEPTH,
		.max_dest_rd_atomic = DEPTH, .min_rnr_timer = 12, .rnr_retry = 7,
		.ah_attr = { .is_global = 1, .port_num = PORT,
			     .grh = { .sgid_index = GID_INDEX, .hop_limit = 64 } },
	};

	REQUIRE(sscanf(line, "%45s %u %u %" SCNu64 " %u %hhu %hhu", gid, &attr.dest_qp_num,
		       &remote_key, &remote_address, &attr.sq_psn, &attr.timeout,
		       &attr.retry_cnt) == 7);
	REQUIRE(inet_pton(AF_INET6, gid, &attr.ah_attr.grh.dgid) == 1);
	REQUIRE(!ibv_query_port(qp->context, PORT, &port));
	attr.rq_psn = attr.sq_psn;
	attr.path_mtu = port.active_mtu;

	attr.qp_state = IBV_QPS_INIT;
	REQUIRE(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
			       IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	REQUIRE(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU |
			       IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
			       IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	REQUIRE(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			       IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static uint64_t obey(const char *order, uint64_t count)
{
	if (!strcmp(order, "send"))
		return pipeline(count, post_message, finish_message);
	if (!strcmp(order, "receive"))
		return pipeline(count, post_receive, finish_receive);
	if (!strcmp(order, "read"))
		return pipeline(count, post_read, finish_read);
	if (!strcmp(order, "add"))
		return pipeline(count, post_add, finish_add);
	if (!strcmp(order, "give-up"))
		return time_to_give_up();
	if (!strcmp(order, "bytes-set"))
		return bytes_set();
	if (!strcmp(order, "first-word"))
		return *(volatile uint64_t *)memory;
	REQUIRE(!strcmp(order, "fill"));
	for (uint64_t slot = 0; slot < SLOTS; slot++)
		fill(slot);
	return SLOTS;
}

int main(void)
{
	char line[256], order[16];
	uint64_t count;

	create();
	dprintf(0, "%u %u %" PRIuPTR "\n", qp->qp_num, mr->rkey, (uintptr_t)memory);
	REQUIRE(fgets(line, sizeof line, stdin));
	connect_to(line);
	dprintf(0, "0\n");
	while (scanf("%15s %" SCNu64, order, &count) == 2)
		dprintf(0, "%" PRIu64 "\n", obey(order, count));
	return 0;
}
