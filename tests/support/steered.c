/* A client that the tests steer: it answers each line of its input with one line. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PORT = 1, DEPTH = 64, ENDS = 8, QKEY = 0x11111111, PATIENCE_MS = 60000 };

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static struct ibv_ah *ah;
static struct ibv_qp *qps[ENDS];
static int ends, peers[ENDS], sent[ENDS];
static char buffer[8192];
static struct rdma_event_channel *channel;
static struct rdma_cm_id *id;

static const char *const STATUSES[] = {
	[IBV_WC_SUCCESS] = "SUCCESS",
	[IBV_WC_LOC_PROT_ERR] = "LOC_PROT_ERR",
	[IBV_WC_WR_FLUSH_ERR] = "WR_FLUSH_ERR",
	[IBV_WC_REM_INV_REQ_ERR] = "REM_INV_REQ_ERR",
	[IBV_WC_REM_ACCESS_ERR] = "REM_ACCESS_ERR",
	[IBV_WC_REM_OP_ERR] = "REM_OP_ERR",
	[IBV_WC_RETRY_EXC_ERR] = "RETRY_EXC_ERR",
	[IBV_WC_RNR_RETRY_EXC_ERR] = "RNR_RETRY_EXC_ERR",
	[IBV_WC_GENERAL_ERR] = "GENERAL_ERR",
};
static const char *const EVENTS[] = {
	[IBV_EVENT_CQ_ERR] = "CQ_ERR",
	[IBV_EVENT_QP_FATAL] = "QP_FATAL",
	[IBV_EVENT_QP_REQ_ERR] = "QP_REQ_ERR",
	[IBV_EVENT_QP_ACCESS_ERR] = "QP_ACCESS_ERR",
	[IBV_EVENT_DEVICE_FATAL] = "DEVICE_FATAL",
	[IBV_EVENT_PORT_ACTIVE] = "PORT_ACTIVE",
	[IBV_EVENT_PORT_ERR] = "PORT_ERR",
	[IBV_EVENT_LID_CHANGE] = "LID_CHANGE",
	[IBV_EVENT_PKEY_CHANGE] = "PKEY_CHANGE",
	[IBV_EVENT_SM_CHANGE] = "SM_CHANGE",
	[IBV_EVENT_CLIENT_REREGISTER] = "CLIENT_REREGISTER",
	[IBV_EVENT_GID_CHANGE] = "GID_CHANGE",
};
static const char *const STATES[] = { "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR" };

/* One for each way in which a verb fails. */
static const char *code(int error)
{
	return error ? strerrorname_np(error) : "ok";
}

static const char *minus_one(int result)
{
	assert(result == 0 || result == -1);
	return code(result ? errno : 0);
}

static const char *made(const void *object)
{
	return code(object ? 0 : errno);
}

static bool is_readable(int descriptor, int milliseconds)
{
	return poll(&(struct pollfd){ descriptor, POLLIN, 0 }, 1, milliseconds) == 1;
}

static void open_device(int index)
{
	int count;
	struct ibv_device **devices = ibv_get_device_list(&count);
	if (!devices || index >= count) {
		printf("%s", devices ? "none" : code(errno));
		return;
	}
	const char *outcome = made(context = ibv_open_device(devices[index]));
	ibv_free_device_list(devices);
	if (context)
		outcome = made(pd = ibv_alloc_pd(context));
	printf("%s", outcome);
}

static struct ibv_qp_init_attr qp_of(enum ibv_qp_type type, struct ibv_context *device)
{
	struct ibv_cq *cq = ibv_create_cq(device, 2 * DEPTH, NULL, NULL, 0);
	assert(cq);
	return (struct ibv_qp_init_attr){ .qp_type = type, .send_cq = cq, .recv_cq = cq,
					  .cap = { DEPTH, DEPTH, 1, 1, 0 } };
}

static void create_end(enum ibv_qp_type type, int pkey_index)
{
	struct ibv_qp_init_attr init = qp_of(type, context);
	struct ibv_qp_attr to = { .qp_state = IBV_QPS_INIT, .port_num = PORT, .qkey = QKEY,
				  .pkey_index = pkey_index };
	struct ibv_port_attr port;
	struct ibv_qp *qp = qps[ends++] = ibv_create_qp(pd, &init);
	int access = type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;

	assert(qp && !ibv_query_port(context, PORT, &port));
	assert(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | access));
	if (!mr || mr->pd != pd)
		assert((mr = ibv_reg_mr(pd, buffer, sizeof buffer, IBV_ACCESS_LOCAL_WRITE)));
	printf("%u %u", qp->qp_num, port.lid);
}

/* `timeout` 0 retries for ever. */
static int connect_qp(struct ibv_qp *qp, int peer, int lid, int timeout, int served, int own)
{
	struct ibv_qp_attr to = {
		.qp_state = IBV_QPS_RTR, .dest_qp_num = peer, .path_mtu = IBV_MTU_1024,
		.ah_attr = { .dlid = lid, .port_num = PORT }, .timeout = timeout, .retry_cnt = 2,
		.rnr_retry = 7, .min_rnr_timer = 1, .max_dest_rd_atomic = served, .max_rd_atomic = own,
	};
	int rtr = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	int rts = IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT;
	if (qp->qp_type == IBV_QPT_UD) {
		assert((ah = ibv_create_ah(pd, &to.ah_attr)));
		rtr = rts = 0;
	}
	int error = ibv_modify_qp(qp, &to, IBV_QP_STATE | rtr);
	to.qp_state = IBV_QPS_RTS;
	return error ?: ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_SQ_PSN | rts);
}

/* A QP's sends have the wr_ids 1, 2, ..., and its receives 0. */
static void post_send(int end)
{
	struct ibv_sge sge = { (uintptr_t)buffer, 100, mr->lkey };
	struct ibv_send_wr *bad = NULL, wr = {
		.wr_id = ++sent[end], .opcode = IBV_WR_SEND, .sg_list = &sge, .num_sge = 1,
		.send_flags = IBV_SEND_SIGNALED, .wr.ud = { ah, peers[end], QKEY },
	};
	int error = ibv_post_send(qps[end], &wr, &bad);
	assert(!error || bad == &wr);
	printf("%s", code(error));
}

static void post_receive(int end)
{
	struct ibv_sge sge = { (uintptr_t)buffer + 4096, 4096, mr->lkey };
	struct ibv_recv_wr *bad = NULL, wr = { .sg_list = &sge, .num_sge = 1 };
	int error = ibv_post_recv(qps[end], &wr, &bad);
	assert(!error || bad == &wr);
	printf("%s", code(error));
}

static void poll_end(int end, int milliseconds)
{
	struct ibv_wc wc;
	int found;
	while ((found = ibv_poll_cq(qps[end]->send_cq, 1, &wc)) == 0 && milliseconds-- > 0)
		usleep(1000);
	if (found == 1)
		printf("%s %lu", STATUSES[wc.status], wc.wr_id);
	else
		printf("%s", found ? code(-found) : "none");
}

static void read_event(int milliseconds)
{
	struct ibv_async_event event;
	if (!is_readable(context->async_fd, milliseconds)) {
		printf("none");
		return;
	}
	assert(!ibv_get_async_event(context, &event));
	printf("%s", EVENTS[event.event_type]);
	if (event.event_type > IBV_EVENT_DEVICE_FATAL)
		assert(event.element.port_num == PORT);
	else if (event.event_type != IBV_EVENT_DEVICE_FATAL)
		for (int end = 0; end < ends; end++)
			if (event.element.qp == qps[end] || event.element.cq == qps[end]->send_cq)
				printf(" %d", end);
	ibv_ack_async_event(&event);
}

static void show_state(int end)
{
	struct ibv_qp_attr attributes;
	struct ibv_qp_init_attr init;
	int error = ibv_query_qp(qps[end], &attributes, IBV_QP_STATE, &init);
	printf("%s", error ? code(error) : STATES[attributes.qp_state]);
}

static void show_port(void)
{
	struct ibv_port_attr port;
	int error = ibv_query_port(context, PORT, &port);
	if (error)
		printf("%s", code(error));
	else
		printf("%s %d", ibv_port_state_str(port.state), port.phys_state);
}

static void show_file(const char *name)
{
	char path[256], text[64] = "";
	snprintf(path, sizeof path, "/sys/class/infiniband/%s", name);
	int file = open(path, O_RDONLY);
	assert(file < 0 || (read(file, text, sizeof text - 1) > 0 && !close(file)));
	printf("%s", file < 0 ? code(errno) : strtok(text, "\n"));
}

static void close_device(void)
{
	for (; ends > 0; ends--) {
		struct ibv_cq *cq = qps[ends - 1]->send_cq;
		assert(!ibv_destroy_qp(qps[ends - 1]) && !ibv_destroy_cq(cq));
		sent[ends - 1] = 0;
	}
	assert((!mr || !ibv_dereg_mr(mr)) && !ibv_dealloc_pd(pd));
	mr = NULL;
	printf("%s", minus_one(ibv_close_device(context)));
}

static int create_id(bool is_synchronous)
{
	if (!is_synchronous && !channel && !(channel = rdma_create_event_channel()))
		return -1;
	return rdma_create_id(is_synchronous ? NULL : channel, &id, NULL, RDMA_PS_TCP);
}

static struct sockaddr *address_of(const char *host)
{
	static struct sockaddr_in address = { .sin_family = AF_INET };
	address.sin_port = htons(7000);
	assert(inet_pton(AF_INET, host, &address.sin_addr) == 1);
	return (struct sockaddr *)&address;
}

static int give_qp(void)
{
	struct ibv_qp_init_attr init = qp_of(IBV_QPT_RC, id->verbs);
	return rdma_create_qp(id, NULL, &init);
}

static void read_cm_event(int milliseconds)
{
	struct rdma_cm_event *event;
	if (!is_readable(channel->fd, milliseconds)) {
		printf("none");
		return;
	}
	assert(!rdma_get_cm_event(channel, &event));
	printf("%s %d", rdma_event_str(event->event) + strlen("RDMA_CM_EVENT_"), event->status);
	id = event->id;
	rdma_ack_cm_event(event);
}

static void show_limits(void)
{
	struct ibv_device_attr a;
	assert(!ibv_query_device(context, &a));
#define SHOW(field) printf(#field "=%lu,", (unsigned long)a.field)
	SHOW(max_sge), SHOW(max_qp_wr), SHOW(max_cqe), SHOW(max_srq_wr), SHOW(max_srq_sge);
	SHOW(max_qp_rd_atom), SHOW(max_qp_init_rd_atom), SHOW(max_mr_size), SHOW(max_qp);
	SHOW(max_cq), SHOW(max_srq), SHOW(max_pd), SHOW(max_mr), SHOW(max_mw), SHOW(max_ah);
}

/* Makes an object for which `what` is `size`, or `size` objects of that kind, and destroys them. */
static const char *try_size(const char *what, int size)
{
#define IS(name) (strcmp(what, name) == 0)
#define SIZE(name) (IS(name) ? size : 1)
#define ATTEMPT(name, create, destroy)                              \
	({                                                          \
		void *objects[32];                                  \
		int count = 0;                                      \
		while (count < SIZE(name) && (objects[count] = create)) \
			count++;                                    \
		int error = count < SIZE(name) ? errno : 0;         \
		while (count > 0)                                   \
			assert(!destroy(objects[--count]));         \
		code(error);                                        \
	})
	struct ibv_srq_init_attr srq = { .attr = { SIZE("srq_wr"), SIZE("srq_sge"), 0 } };
	struct ibv_ah_attr path = { .dlid = 2, .port_num = PORT };

	if (IS("pds")) /* We have one already. */
		return size--, ATTEMPT("pds", ibv_alloc_pd(context), ibv_dealloc_pd);
	if (IS("cqs") || IS("cqe"))
		return ATTEMPT("cqs", ibv_create_cq(context, SIZE("cqe"), NULL, NULL, 0), ibv_destroy_cq);
	if (IS("mrs") || IS("length"))
		return ATTEMPT("mrs", ibv_reg_mr(pd, buffer, SIZE("length"), 0), ibv_dereg_mr);
	if (IS("mws"))
		return ATTEMPT("mws", ibv_alloc_mw(pd, IBV_MW_TYPE_1), ibv_dealloc_mw);
	if (IS("ahs"))
		return ATTEMPT("ahs", ibv_create_ah(pd, &path), ibv_destroy_ah);
	if (strncmp(what, "srq", 3) == 0)
		return ATTEMPT("srqs", ibv_create_srq(pd, &srq), ibv_destroy_srq);

	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	struct ibv_qp_init_attr init = {
		.qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq,
		.cap = { SIZE("send_wr"), SIZE("recv_wr"), SIZE("send_sge"), SIZE("recv_sge"),
			 IS("inline") ? size : 0 },
	};
	struct ibv_qp_cap asked = init.cap;
	const char *outcome;
	if (IS("resize")) {
		outcome = code(ibv_resize_cq(cq, size));
	} else if (IS("served") || IS("reads")) {
		struct ibv_qp *qp = ibv_create_qp(pd, &init);
		struct ibv_qp_attr to = { .qp_state = IBV_QPS_INIT, .port_num = PORT };
		assert(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
						       IBV_QP_ACCESS_FLAGS));
		outcome = code(connect_qp(qp, qp->qp_num, 2, 0, SIZE("served"), SIZE("reads")));
		assert(!ibv_destroy_qp(qp));
	} else {
		outcome = ATTEMPT("qps", ibv_create_qp(pd, &init), ibv_destroy_qp);
	}
	/* More than was asked for could be more than the limit. Inline data gets the scatter list's
	 * room, if the limit allows it. */
	if (asked.max_inline_data || !IS("inline"))
		init.cap.max_inline_data = asked.max_inline_data;
	assert(!memcmp(&asked, &init.cap, sizeof asked) && !ibv_destroy_cq(cq));
	return outcome;
}

static void answer(const char *line)
{
	char what[16] = "", word[128] = "";
	int n[4] = { 0 };
	sscanf(line, "%15s %127s %d %d %d", what, word, &n[1], &n[2], &n[3]);
	int end = n[0] = atoi(word);
	struct rdma_conn_param depths = { .responder_resources = n[0], .initiator_depth = n[1] };

	if (IS("open"))
		open_device(n[0]);
	else if (IS("close"))
		close_device();
	else if (IS("pid"))
		printf("%d", getpid());
	else if (IS("qp"))
		create_end(strcmp(word, "ud") ? IBV_QPT_RC : IBV_QPT_UD, n[1]);
	else if (IS("connect"))
		printf("%s", code(connect_qp(qps[end], peers[end] = n[1], n[2], n[3], 1, 1)));
	else if (IS("send"))
		post_send(end);
	else if (IS("recv"))
		post_receive(end);
	else if (IS("poll") || IS("peek"))
		poll_end(end, IS("poll") ? PATIENCE_MS : 0);
	else if (IS("event") || IS("peek-event"))
		read_event(IS("event") ? PATIENCE_MS : 0);
	else if (IS("state"))
		show_state(end);
	else if (IS("port"))
		show_port();
	else if (IS("sysfs"))
		show_file(word);
	else if (IS("limits"))
		show_limits();
	else if (IS("try"))
		printf("%s", try_size(word, n[1]));
	else if (IS("id"))
		printf("%s", minus_one(create_id(strcmp(word, "synchronous") == 0)));
	else if (IS("listen"))
		printf("%s", minus_one(rdma_bind_addr(id, address_of(word)) ?: rdma_listen(id, 1)));
	else if (IS("resolve"))
		printf("%s", minus_one(rdma_resolve_addr(id, NULL, address_of(word), 2000)));
	else if (IS("route"))
		printf("%s", minus_one(rdma_resolve_route(id, 2000)));
	else if (IS("dial"))
		printf("%s", minus_one((id->qp ? 0 : give_qp()) ?: rdma_connect(id, &depths)));
	else if (IS("accept"))
		printf("%s", minus_one(give_qp() ?: rdma_accept(id, NULL)));
	else if (IS("cm") || IS("peek-cm"))
		read_cm_event(IS("cm") ? PATIENCE_MS : 0);
	else
		abort();
}

int main(void)
{
	char line[256];
	while (fgets(line, sizeof line, stdin) && strcmp(line, "exit\n")) {
		answer(line);
		printf("\n");
		fflush(stdout);
	}
	return 0;
}
