/* Programs for the checker, beside those in examples/. The argument names one. */
#include "../../examples/common.h"

#include <errno.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/time.h>
#include <sys/wait.h>

static void (*chosen)(void);
#define CASE(name)                                                                     \
	static void name(void);                                                        \
	__attribute__((constructor)) static void offer_##name(int count, char **words) \
	{                                                                              \
		if (count == 2 && strcmp(words[1], #name) == 0)                        \
			chosen = name;                                                 \
	}                                                                              \
	static void name(void)

enum { THREADS = 4, LARGE = 1 << 20 };

/* The SEND stays queued until `finish_send`, however slow the machine, because it has no receive. */
static struct ibv_mr *start_send(void *bytes)
{
	struct ibv_mr *mr = register_memory(memset(bytes, 1, MESSAGE), MESSAGE);
	post_send(a.qp, mr);
	return mr;
}

static void finish_send(struct ibv_mr *mr)
{
	post_receive(b.qp, b.mr);
	await_completion(a.cq);
	await_completion(b.cq);
	CHECK(ibv_dereg_mr(mr) == 0);
}

static void *map(size_t length)
{
	void *bytes = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(bytes != MAP_FAILED);
	return bytes;
}

static pthread_t start_thread(void *(*body)(void *))
{
	pthread_t thread;
	CHECK(pthread_create(&thread, NULL, body, NULL) == 0);
	return thread;
}

/* It leaves the SEND queued, so that no tool sees the library read freed memory. */
__attribute__((noinline)) static void free_too_early(void)
{
	void *bytes = malloc(MESSAGE);
	start_send(bytes);
	free(bytes);
}

CASE(freed)
{
	free_too_early();
}

CASE(freed_often_and_elsewhere)
{
	for (volatile int round = 0; round < 10; round++)
		free_too_early();
	free_too_early();
	CHECK(chosen);
}

CASE(reallocated)
{
	void *bytes = malloc(MESSAGE);
	start_send(bytes);
	CHECK(realloc(bytes, LARGE));
}

CASE(unmapped)
{
	void *bytes = map(LARGE);
	start_send(bytes);
	munmap(bytes, LARGE);
}

CASE(reregistered)
{
	struct ibv_mr *mr = start_send(malloc(MESSAGE));
	CHECK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, a.buffer, MESSAGE, 0) == 0);
}

CASE(freed_receive)
{
	void *bytes = malloc(MESSAGE);
	post_receive(b.qp, register_memory(bytes, MESSAGE));
	free(bytes);
}

/* None of these can be touched by the adapter any more, or ever could. */
CASE(freed_in_time)
{
	void *before = malloc(MESSAGE), *bytes = malloc(MESSAGE), *after = malloc(MESSAGE);
	struct ibv_mr *mr = start_send(bytes);
	free(before);
	free(after);
	finish_send(mr);
	free(bytes);

	mr = register_memory(bytes = malloc(MESSAGE), MESSAGE);
	post_receive(b.qp, mr);
	CHECK(ibv_modify_qp(b.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE) == 0);
	free(bytes);
	CHECK(ibv_dereg_mr(mr) == 0);
	tear_down();
}

/* It runs with a fault that holds the SEND until the QP is modified. */
CASE(modified)
{
	static char bytes[MESSAGE];
	struct ibv_mr *mr = register_memory(bytes, MESSAGE);
	post_receive(b.qp, b.mr);
	post_send(a.qp, mr);
	bytes[0]++;
	CHECK(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){ .min_rnr_timer = 1 }, IBV_QP_MIN_RNR_TIMER) == 0);
	await_completion(a.cq);
}

/* Replaces `a`'s QP with one that has the ibv_wr_* interface. */
static struct ibv_qp_ex *extend(void)
{
	struct ibv_qp_init_attr_ex init = {
		.qp_type = IBV_QPT_RC, .send_cq = a.cq, .recv_cq = a.cq, .cap = { DEPTH, 1, 1, 1, MESSAGE },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .pd = pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE,
	};
	struct ibv_qp_attr to = { .qp_state = IBV_QPS_INIT, .port_num = PORT };
	CHECK(!ibv_destroy_qp(a.qp) && !ibv_destroy_qp(b.qp) && (a.qp = ibv_create_qp_ex(context, &init)));
	CHECK(!ibv_modify_qp(a.qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	b.qp = create_qp(IBV_QPT_RC, b.cq, NULL);
	connect_ends();
	return ibv_qp_to_qp_ex(a.qp);
}

static void build_send(struct ibv_qp_ex *qp, struct ibv_mr *mr, bool is_inline)
{
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send(qp);
	if (is_inline)
		ibv_wr_set_inline_data(qp, mr->addr, MESSAGE);
	else
		ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)mr->addr, MESSAGE);
	CHECK(ibv_wr_complete(qp) == 0);
}

CASE(built_and_freed)
{
	struct ibv_mr *mr = register_memory(calloc(1, MESSAGE), MESSAGE);
	build_send(extend(), mr, false);
	free(mr->addr);
}

CASE(built_and_deregistered)
{
	build_send(extend(), a.mr, false);
	ibv_dereg_mr(a.mr);
}

CASE(built_inline_and_reused)
{
	struct ibv_mr *mr = register_memory(calloc(1, MESSAGE), MESSAGE);
	struct ibv_qp_ex *qp = extend();
	post_receive(b.qp, b.mr);
	build_send(qp, mr, true);
	free(memset(mr->addr, 1, MESSAGE));
	CHECK(ibv_dereg_mr(mr) == 0);
	await_completion(a.cq);
	await_completion(b.cq);
	CHECK(b.buffer[0] == 0);
	tear_down();
}

CASE(built_and_never_signalled)
{
	struct ibv_qp_ex *qp = extend();
	do {
		ibv_wr_start(qp);
		ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.buffer);
		ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.buffer, MESSAGE);
	} while (ibv_wr_complete(qp) == 0);
}

CASE(poisoned)
{
	struct ibv_qp_attr to = { .qp_state = IBV_QPS_ERR };
	post_receive(b.qp, b.mr);
	CHECK(ibv_modify_qp(b.qp, &to, IBV_QP_STATE) == 0);
	struct ibv_wc wc = await_completion(b.cq);
	CHECK(wc.status == IBV_WC_WR_FLUSH_ERR && wc.wr_id == 0 && wc.qp_num == b.qp->qp_num);
	CHECK(!(wc.opcode & IBV_WC_RECV) && wc.byte_len == 0x5a5a5a5a && wc.imm_data == 0x5a5a5a5a);
	post_send(b.qp, b.mr);
	CHECK(await_completion(b.cq).opcode & IBV_WC_RECV);
	tear_down();
}

static void *acknowledge_later(void *unused)
{
	usleep(100000);
	ibv_ack_cq_events(a.cq, 1);
	return unused;
}

CASE(acknowledged_while_destroying)
{
	struct ibv_cq *cq;
	void *unused;
	CHECK(!ibv_req_notify_cq(a.cq, 0));
	CHECK(!post_write(a.qp, a.mr, b.buffer, b.mr->rkey, IBV_SEND_SIGNALED));
	CHECK(!ibv_get_cq_event(channel, &cq, &unused));
	pthread_t thread = start_thread(acknowledge_later);
	destroy_end(&a);
	pthread_join(thread, NULL);
	a = (struct end){ 0 };
	tear_down();
}

CASE(acknowledged_after_destroying)
{
	destroy_end(&a);
	ibv_ack_cq_events(a.cq, 1);
}

CASE(sent_to_a_destroyed_address)
{
	struct ibv_qp *qp = create_qp(IBV_QPT_UD, a.cq, NULL);
	struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_SEND };
	CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTR }, IBV_QP_STATE));
	CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS }, IBV_QP_STATE | IBV_QP_SQ_PSN));
	CHECK((wr.wr.ud.ah = ibv_create_ah(pd, &local_path)) && !ibv_destroy_ah(wr.wr.ud.ah));
	CHECK(ibv_post_send(qp, &wr, &bad) == EINVAL);
}

CASE(used_a_closed_device)
{
	tear_down();
	CHECK(!ibv_alloc_pd(context));
}

CASE(deregistered_after_closing)
{
	CHECK(!ibv_close_device(context) && ibv_dereg_mr(a.mr));
}

static struct rdma_cm_id *create_id(void)
{
	struct rdma_cm_id *id;
	CHECK(rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP) == 0);
	return id;
}

CASE(destroyed_an_id_twice)
{
	struct rdma_cm_id *id = create_id();
	CHECK(!rdma_destroy_id(id) && create_id() && rdma_destroy_id(id));
}

CASE(acknowledged_a_cm_event_twice)
{
	struct sockaddr_in peer = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	struct rdma_cm_event *event;
	/* Later events get the memory of earlier ones. */
	for (int round = 0; round < 20; round++) {
		struct rdma_cm_id *id = create_id();
		CHECK(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&peer, 1000));
		CHECK(!rdma_get_cm_event(id->channel, &event) && !rdma_ack_cm_event(event));
	}
	CHECK(rdma_ack_cm_event(event) && errno == EINVAL);
}

enum { WRITES = 20000 };

static void *reap(void *unused)
{
	for (int count = 0; count < WRITES; count++)
		await_completion(a.cq);
	return unused;
}

/* The queue is often full, and its completions are often polled just after that. */
CASE(polled_by_another_thread)
{
	pthread_t thread = start_thread(reap);
	for (int count = 0; count < WRITES; count++)
		while (post_write(a.qp, a.mr, b.buffer, b.mr->rkey, IBV_SEND_SIGNALED) == ENOMEM)
			sched_yield();
	pthread_join(thread, NULL);
	tear_down();
}

static void *churn(void *unused)
{
	for (int round = 0; round < 25; round++) {
		struct end *end = calloc(1, sizeof *end);
		create_end(end, IBV_QPT_RC, 2 * DEPTH);
		connect_qp(end->qp, connection_to(end->qp->qp_num));
		void *bytes = round % 2 ? malloc(LARGE) : malloc(MESSAGE);
		struct ibv_mr *mr = register_memory(bytes, MESSAGE);
		post_receive(end->qp, mr);
		post_send(end->qp, end->mr);
		await_completion(end->cq);
		await_completion(end->cq);
		free(bytes);
		CHECK(ibv_dereg_mr(mr) == 0);
		destroy_end(end);
		free(end);
	}
	return unused;
}

CASE(threads)
{
	pthread_t all[THREADS];
	for (int index = 0; index < THREADS; index++)
		all[index] = start_thread(churn);
	for (int index = 0; index < THREADS; index++)
		pthread_join(all[index], NULL);
	tear_down();
}

static void *churn_for_ever(void *unused)
{
	for (;;)
		churn(unused);
	return unused;
}

CASE(exit_among_threads)
{
	for (int index = 0; index < THREADS; index++)
		start_thread(churn_for_ever);
	usleep(50000);
}

static void *neighbour;

static void leave(int signal)
{
	(void)signal;
	free(neighbour);
	exit(0);
}

static void in_child(void (*body)(void), int expected)
{
	int status;
	pid_t child = fork();
	if (child == 0) {
		body();
		exit(0);
	}
	CHECK(waitpid(child, &status, 0) == child && status == expected);
}

static void poll_until_alarm(void)
{
	struct ibv_wc wc;
	set_up();
	neighbour = malloc(MESSAGE);
	register_memory(neighbour, MESSAGE);
	signal(SIGALRM, leave);
	setitimer(ITIMER_REAL, &(struct itimerval){ .it_value.tv_usec = 2000 }, NULL);
	for (;;)
		ibv_poll_cq(a.cq, 1, &wc);
}

CASE(exit_from_a_signal_handler)
{
	for (int round = 0; round < 40; round++)
		in_child(poll_until_alarm, 0);
}

static void err_and_die(void)
{
	set_up();
	free_too_early();
	raise(SIGKILL);
}

CASE(killed_child)
{
	in_child(err_and_die, SIGKILL);
}

static void run_again(void)
{
	execl("/proc/self/exe", "cases", "freed", NULL);
}

CASE(two_children)
{
	in_child(run_again, 0);
	in_child(run_again, 0);
}

static void free_neighbour(void)
{
	free(neighbour);
}

/* A child's copy is not what the adapter reads, and its parent's objects are not its leaks. */
CASE(forked)
{
	post_receive(b.qp, b.mr);
	struct ibv_mr *mr = register_memory(neighbour = malloc(MESSAGE), MESSAGE);
	post_receive(a.qp, mr);
	in_child(free_neighbour, 0);
	destroy_end(&a);
	a = (struct end){ .mr = mr };
	tear_down();
}

CASE(failing)
{
	free_too_early();
	exit(3);
}

CASE(oddly_named)
{
	prctl(PR_SET_NAME, "\033[2J\n\a\xc2\x9b\xff");
	free_too_early();
}

/* Prints the argument that each call's finding must name. */
CASE(wrong_arguments)
{
#define WRONG(argument, call) (puts(argument), (void)(call))
#define QP(...) ibv_create_qp(pd, &(struct ibv_qp_init_attr){ .send_cq = a.cq, __VA_ARGS__ })
#define RC_QP(...) QP(.recv_cq = a.cq, .qp_type = IBV_QPT_RC, .cap = { __VA_ARGS__ })
#define SRQ(...) ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { __VA_ARGS__ } })
#define MODIFY(mask, ...) ibv_modify_qp(a.qp, &(struct ibv_qp_attr){ __VA_ARGS__ }, mask)
#define SEND(...) ibv_post_send(a.qp, &(struct ibv_send_wr){ __VA_ARGS__ }, &bad)
	struct ibv_send_wr *bad;
	struct ibv_sge sges[2] = { all_of(a.mr), all_of(a.mr) };

	WRONG("cqe", ibv_create_cq(context, 0, NULL, NULL, 0));
	WRONG("comp_vector", ibv_create_cq(context, 1, NULL, NULL, 9999));
	WRONG("wc_flags", ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){
							    .cqe = 1, .wc_flags = IBV_WC_EX_WITH_CVLAN }));
	WRONG("ibv_qp_init_attr", ibv_create_qp(pd, NULL));
	WRONG("recv_cq", QP(.qp_type = IBV_QPT_RC));
	WRONG("qp_type", QP(.recv_cq = a.cq, .qp_type = 77));
	WRONG("qp_type", QP(.recv_cq = a.cq, .qp_type = IBV_QPT_RAW_PACKET));
	WRONG("max_send_wr", RC_QP(.max_send_wr = 1 << 30));
	WRONG("max_recv_wr", RC_QP(.max_recv_wr = 1 << 30));
	WRONG("max_send_sge", RC_QP(.max_send_sge = 1000));
	WRONG("max_recv_sge", RC_QP(.max_recv_sge = 1000));
	WRONG("max_inline_data", RC_QP(.max_inline_data = 1 << 20));
	WRONG("max_wr", SRQ(.max_wr = 0));
	WRONG("max_sge", SRQ(.max_wr = 1, .max_sge = 1000));
	WRONG("qp_state", MODIFY(IBV_QP_STATE, .qp_state = IBV_QPS_RTR));
	WRONG("IBV_QP_PATH_MTU", MODIFY(IBV_QP_PATH_MTU, .path_mtu = IBV_MTU_256));
	WRONG("attr_mask", MODIFY(1 << 30, 0));
	WRONG("access", ibv_reg_mr(pd, a.buffer, MESSAGE, IBV_ACCESS_REMOTE_WRITE));
	WRONG("addr", ibv_reg_mr(pd, (void *)4096, MESSAGE, 0));
	WRONG("length", ibv_rereg_mr(a.mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, a.buffer, 0, 0));
	WRONG("type", ibv_alloc_mw(pd, 3));
	WRONG("port_num", ibv_create_ah(pd, &(struct ibv_ah_attr){ .port_num = 2 }));
	WRONG("qp is not", ibv_attach_mcast(a.qp, &(union ibv_gid){ .raw = { 0xff } }, 0xc001));
	WRONG("num_sge", SEND(.sg_list = sges, .num_sge = 2));
	WRONG("opcode", SEND(.opcode = IBV_WR_TSO));
	WRONG("max_inline_data", SEND(.sg_list = sges, .num_sge = 1, .send_flags = IBV_SEND_INLINE));
	tear_down();
}

int main(void)
{
	CHECK(chosen);
	set_up();
	chosen();
	return 0;
}
