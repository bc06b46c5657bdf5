/*
 * Two processes play ping-pong on 255 QPs, each with one SRQ and one CQ. The CQ is sized for the
 * SRQ's receives, but each QP's send completes on it too. That goes unnoticed while the program
 * polls promptly; here the client does not get to poll until the server has answered every ping.
 *
 * The overrun fails all 255 connections. --quiet omits the line that explains each.
 */
#include "common.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>

enum { QPS = 255, RECEIVES = QPS };
#ifdef FIXED
enum { CQ_ENTRIES = RECEIVES + QPS };
#else
enum { CQ_ENTRIES = RECEIVES };
#endif

static int peer; /* a socket to the other process */
static struct ibv_cq *cq;
static struct ibv_srq *srq;
static struct ibv_qp *qps[QPS];
static struct ibv_mr *outbox, *inbox;

/* Gives the other process a number, and waits for one from it. */
static uint32_t exchange(uint32_t number)
{
	CHECK(write(peer, &number, sizeof number) == sizeof number);
	CHECK(read(peer, &number, sizeof number) == sizeof number);
	return number;
}

static void meet(void)
{
	exchange(0);
}

static void open_connections(void)
{
	static char out[MESSAGE], in[MESSAGE];
	struct ibv_srq_init_attr init = { .attr = { .max_wr = RECEIVES, .max_sge = 1 } };

	open_device();
	outbox = register_memory(out, sizeof out);
	inbox = register_memory(in, sizeof in);
	CHECK(cq = ibv_create_cq(context, CQ_ENTRIES, NULL, NULL, 0));
	CHECK(srq = ibv_create_srq(pd, &init));

	struct ibv_sge sge = all_of(inbox);
	struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };
	for (int i = 0; i < RECEIVES; i++)
		CHECK(ibv_post_srq_recv(srq, &wr, &bad) == 0);

	for (int i = 0; i < QPS; i++) {
		qps[i] = create_qp(IBV_QPT_RC, cq, srq);
		connect_qp(qps[i], connection_to(exchange(qps[i]->qp_num)));
	}
	meet();
}

static void close_connections(void)
{
	meet();
	for (int i = 0; i < QPS; i++)
		ibv_destroy_qp(qps[i]);
	ibv_destroy_srq(srq);
	ibv_destroy_cq(cq);
	ibv_dereg_mr(outbox);
	ibv_dereg_mr(inbox);
	tear_down();
}

static bool cq_has_failed(void)
{
	struct pollfd events = { .fd = context->async_fd, .events = POLLIN };
	struct ibv_async_event event;

	while (poll(&events, 1, 0) == 1 && ibv_get_async_event(context, &event) == 0) {
		bool failed = event.event_type == IBV_EVENT_CQ_ERR;
		ibv_ack_async_event(&event);
		if (failed)
			return true;
	}
	return false;
}

static void send_on_every_qp(void)
{
	for (int i = 0; i < QPS; i++)
		post_send(qps[i], outbox);
}

/* Polls `count` completions, unless the CQ fails. Returns how many of them succeeded. */
static int collect(int count)
{
	double deadline = seconds() + 30;
	int succeeded = 0;
	struct ibv_wc wc;

	while (count > 0 && seconds() < deadline) {
		if (cq_has_failed()) {
			puts("IBV_EVENT_CQ_ERR");
			break;
		}
		if (ibv_poll_cq(cq, 1, &wc) == 1) {
			count--;
			succeeded += wc.status == IBV_WC_SUCCESS;
		}
	}
	return succeeded;
}

int main(void)
{
	int sockets[2], status;

	CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
	pid_t child = fork();
	CHECK(child >= 0);
	bool is_server = child == 0;
	peer = sockets[is_server];
	close(sockets[!is_server]);

	open_connections();
	if (is_server) {
		CHECK(collect(QPS) == QPS);
		send_on_every_qp();
		printf("server: %d of %d answers were delivered\n", collect(QPS), QPS);
		meet();
	} else {
		send_on_every_qp();
		meet(); /* stands for being descheduled */
		printf("client: %d of %d requests succeeded\n", collect(2 * QPS), 2 * QPS);
	}
	close_connections();
	CHECK(is_server || (waitpid(child, &status, 0) == child && status == 0));
}
