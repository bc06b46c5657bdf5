/* What softib promises beyond the behaviour of an adapter. */
#include "../../support/loopback.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

static void post_send(uint64_t wr_id)
{
	struct ibv_sge sge = { (uintptr_t)staging->addr, 8, staging->lkey };
	struct ibv_send_wr *bad, wr = { .wr_id = wr_id, .opcode = IBV_WR_SEND, .sg_list = &sge,
					.num_sge = 1 };
	CHECK(ibv_post_send(qp, &wr, &bad) == 0);
}

static struct ibv_wc next_completion(void)
{
	struct ibv_wc wc;
	int found;
	while ((found = ibv_poll_cq(qp->send_cq, 1, &wc)) == 0)
		;
	CHECK(found == 1);
	return wc;
}

static void send_to_self(uint64_t value)
{
	volatile uint64_t *words = staging->addr;
	struct ibv_sge sge = { (uintptr_t)&words[1], 8, staging->lkey };
	struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };

	words[0] = value;
	CHECK(ibv_post_recv(qp, &wr, &bad) == 0);
	post_send(0);
	CHECK(next_completion().status == IBV_WC_SUCCESS);
	CHECK(next_completion().status == IBV_WC_SUCCESS);
	CHECK(words[1] == value);
}

static void allow_only_exit(void)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
	};
	struct sock_fprog filter = { sizeof rules / sizeof *rules, rules };

	CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
	CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
}

CASE(sends_without_system_calls)
{
	CHECK(ibv_resize_cq(qp->send_cq, 2) == 0);
	/* The daemon is stopped here. Only the first SEND after a silence rings it. */
	CHECK(write(STDOUT_FILENO, "ready\n", 6) == 6 && getchar() == '\n');
	send_to_self(1);
	allow_only_exit();
	for (uint64_t value = 2; value < 100000; value++)
		send_to_self(value);
	_exit(0);
}

/* Shorter messages than the conformance suite may rely on. */
CASE(tiny_sends_land_in_order)
{
	volatile uint64_t *words = staging->addr;
	struct ibv_sge room = { (uintptr_t)&words[1], 8, staging->lkey };
	struct ibv_recv_wr *bad, receive = { .sg_list = &room, .num_sge = 1 };
	struct ibv_mr *flag = pin(map(PAGE), 1);

	CHECK(ibv_resize_cq(qp->send_cq, 8) == 0);
	for (uint64_t value = 1; value < 600; value++) {
		words[0] = value;
		CHECK(ibv_post_recv(qp, &receive, &bad) == 0);
		post_send(0);
		CHECK(next_completion().opcode == IBV_WC_SEND);
		if (value % 2 == 0) {
			struct ibv_sge sge = { (uintptr_t)words, 1, staging->lkey };
			struct ibv_send_wr *bad_write, write = {
				.opcode = IBV_WR_RDMA_WRITE, .sg_list = &sge, .num_sge = 1,
				.wr.rdma = { (uintptr_t)flag->addr, flag->rkey } };

			*(volatile char *)flag->addr = ~value;
			CHECK(ibv_post_send(qp, &write, &bad_write) == 0);
			while (!holds(flag->addr, 1, value))
				sched_yield();
			CHECK(words[1] == value);
			CHECK(next_completion().status == IBV_WC_SUCCESS);
		}
		while (words[1] != value)
			sched_yield();
		CHECK(next_completion().status == IBV_WC_SUCCESS);
	}
}

#define FIXED_ADDRESS ((void *)0x7000000000)
static const size_t exec_lengths[] = { 8, 64 << 10 };

CASE(is_the_program_after_exec)
{
	char *bytes = map_at(FIXED_ADDRESS, MIB, MAP_FIXED_NOREPLACE), word;

	CHECK(write(STDIN_FILENO, "", 1) == 1 && read(STDIN_FILENO, &word, 1) == 1);
	usleep(50000); /* the daemon tries too */
	CHECK(holds(bytes, MIB, 0));
}

/* Its descriptors stay open, so that the fabric never learns of the exec. */
static void serve_and_exec(void)
{
	uint32_t card[2];

	connect_process();
	struct ibv_mr *mr = pin(map_at(FIXED_ADDRESS, MIB, MAP_FIXED_NOREPLACE), MIB);
	for (int i = 0; i < 2; i++) {
		qp = create_qp();
		CHECK(write(STDIN_FILENO, (uint32_t[]){ qp->qp_num, mr->rkey }, 8) == 8);
		CHECK(read(STDIN_FILENO, card, 4) == 4);
		connect_qp(qp, card[0]);
	}
	CHECK(write(STDIN_FILENO, "", 1) == 1 && read(STDIN_FILENO, card, 1) == 1);
	for (int descriptor = 3; descriptor < 4096; descriptor++)
		syscall(SYS_fcntl, descriptor, F_SETFD, 0);
	syscall(SYS_execve, "/proc/self/exe", (char *[]){ "", "is_the_program_after_exec", NULL },
		environ);
	CHECK(false);
}

CASE(writes_to_a_program_that_execs)
{
	struct ibv_mr target = { .addr = FIXED_ADDRESS };
	struct ibv_qp *qps[2];
	uint32_t card[2];
	int ends[2];

	CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
	pid_t child = fork();
	if (child == 0) {
		CHECK(dup2(ends[1], STDIN_FILENO) == 0);
		serve_and_exec();
	}
	for (int i = 0; i < 2; i++) {
		qps[i] = create_qp();
		CHECK(read(ends[0], card, 8) == 8 && write(ends[0], &qps[i]->qp_num, 4) == 4);
		connect_qp(qps[i], card[0]);
		target.rkey = card[1];
	}
	CHECK(read(ends[0], card, 1) == 1);
	for (int i = 0; i < 2; i++) {
		qp = qps[i];
		target.length = exec_lengths[i];
		key_writes(&target, REMOTE);
	}
	CHECK(write(ends[0], "", 1) == 1 && read(ends[0], card, 1) == 1);
	for (int i = 0; i < 2; i++) {
		struct ibv_sge sge = { (uintptr_t)staging->addr, exec_lengths[i], staging->lkey };
		struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_RDMA_WRITE, .sg_list = &sge, .num_sge = 1,
						.wr.rdma = { (uintptr_t)target.addr, target.rkey } };
		CHECK(ibv_post_send(qps[i], &wr, &bad) == 0);
	}
	CHECK(write(ends[0], "", 1) == 1);
	check_child(child);
}

CASE(two_errors)
{
	post_send(2);
	CHECK(next_completion().status == IBV_WC_RNR_RETRY_EXC_ERR);
	post_send(3);
	CHECK(next_completion().status == IBV_WC_WR_FLUSH_ERR);
}

enum { LONG = 64 << 10, LONG_STREAM = 512 };

/* Sends a stream in bursts whose messages all go to one buffer. Gives how many bursts had landed
 * before any poll. */
static int stream_long_sends(int burst)
{
	struct ibv_cq *cq = ibv_create_cq(context, 256, NULL, NULL, 0);
	struct ibv_qp_init_attr wanted = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC,
					   .sq_sig_all = 1, .cap = { burst, burst, 1, 1, 0 } };
	char *room = staging->addr;
	int early = 0;

	CHECK(cq && (qp = ibv_create_qp(pd, &wanted)));
	connect_qp(qp, qp->qp_num);
	for (int sent = 0; sent < LONG_STREAM;) {
		for (int i = 1; i <= burst; i++) {
			char *payload = memset(room + i * LONG, ++sent, LONG);
			struct ibv_sge to = { (uintptr_t)room, LONG, staging->lkey },
				       from = { (uintptr_t)payload, LONG, staging->lkey };
			struct ibv_recv_wr *bad_receive, receive = { .sg_list = &to, .num_sge = 1 };
			struct ibv_send_wr *bad_send,
				send = { .opcode = IBV_WR_SEND, .sg_list = &from, .num_sge = 1 };

			CHECK(ibv_post_recv(qp, &receive, &bad_receive) == 0);
			CHECK(ibv_post_send(qp, &send, &bad_send) == 0);
		}
		early += holds(room, LONG, sent);
		for (int i = 0; i < 2 * burst; i++)
			CHECK(next_completion().status == IBV_WC_SUCCESS);
		CHECK(holds(room, LONG, sent));
	}
	return early;
}

CASE(long_sends_go_both_ways)
{
	int direct = stream_long_sends(1);

	CHECK(direct > 0 && direct < LONG_STREAM);
	/* With this, the change of way falls inside a burst, behind a payload that is not placed. */
	stream_long_sends(7);
}

enum { QKEY = 7, DATAGRAMS = 500 };

static struct ibv_qp *create_datagram_qp(void)
{
	struct ibv_cq *cq = ibv_create_cq(context, DATAGRAMS, NULL, NULL, 0);
	struct ibv_qp_init_attr wanted = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_UD,
					   .cap = { DATAGRAMS, DATAGRAMS, 1, 1, 0 } };
	struct ibv_qp *created = cq ? ibv_create_qp(pd, &wanted) : NULL;
	struct ibv_qp_attr to = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY };

	CHECK(created);
	CHECK(!ibv_modify_qp(created, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	to.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(created, &to, IBV_QP_STATE));
	to.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(created, &to, IBV_QP_STATE | IBV_QP_SQ_PSN));
	return created;
}

/* Multicast is the daemon's to send, and this much takes it several turns. */
static void multicast_and(int (*end)(struct ibv_qp *))
{
	struct ibv_qp *sender = create_datagram_qp(), *member = create_datagram_qp();
	struct ibv_ah_attr group = { .is_global = 1, .grh.dgid.raw = { 0xff, 0x12, [15] = 1 },
				     .dlid = 0xc001, .port_num = 1 };
	struct ibv_sge room = { (uintptr_t)staging->addr, PAGE, staging->lkey };
	struct ibv_recv_wr *bad_receive, receive = { .sg_list = &room, .num_sge = 1 };
	struct ibv_send_wr *bad_send, send = { .opcode = IBV_WR_SEND,
					       .wr.ud = { ibv_create_ah(pd, &group), 0xffffff, QKEY } };
	static struct ibv_wc received[DATAGRAMS];

	CHECK(send.wr.ud.ah && ibv_attach_mcast(member, &group.grh.dgid, group.dlid) == 0);
	for (int i = 0; i < DATAGRAMS; i++)
		CHECK(ibv_post_recv(member, &receive, &bad_receive) == 0);
	for (int i = 0; i < DATAGRAMS; i++)
		CHECK(ibv_post_send(sender, &send, &bad_send) == 0);
	CHECK(end(sender) == 0);
	CHECK(ibv_poll_cq(member->recv_cq, DATAGRAMS, received) == DATAGRAMS);
	CHECK(received[DATAGRAMS - 1].status == IBV_WC_SUCCESS);
	CHECK(ibv_detach_mcast(member, &group.grh.dgid, group.dlid) == 0);
}

static int fail_qp(struct ibv_qp *sender)
{
	return ibv_modify_qp(sender, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE);
}

CASE(sends_and_ends_the_qp)
{
	multicast_and(ibv_destroy_qp);
	multicast_and(fail_qp);
}

CASE(waits_for_the_device_to_fail)
{
	struct ibv_async_event event;

	CHECK(write(STDOUT_FILENO, "ready\n", 6) == 6);
	CHECK(ibv_get_async_event(context, &event) == 0);
	CHECK(event.event_type == IBV_EVENT_DEVICE_FATAL);
	ibv_ack_async_event(&event);
	CHECK(!ibv_alloc_pd(context) && errno == EIO);
	CHECK(ibv_destroy_qp(qp) == 0 && ibv_close_device(context) == 0);
}
