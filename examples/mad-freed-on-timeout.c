/*
 * A management datagram (MAD) is freed when its request times out, although its send may still be
 * queued. The Linux MAD layer once had such a bug, which took a storm of connections to show.
 *
 * An idle adapter sends long before the timeout, so the program seems correct. Under --check the
 * adapter is late, as a busy one is. The fix is that only the send's completion frees the buffer.
 */
#include "common.h"

enum { REQUESTS = 8, MAD_SIZE = 256, GRH_SIZE = 40 };
static const double TIMEOUT = 0.001;

struct request {
	struct ibv_send_wr wr;
	struct ibv_sge sge;
	unsigned char mad[MAD_SIZE];
};

static void on_send_completion(struct request *request, struct ibv_mr *mr)
{
	ibv_dereg_mr(mr);
#ifdef FIXED
	free(request);
#else
	(void)request;
#endif
}

static void on_timeout(struct request *request)
{
#ifdef FIXED
	(void)request;
#else
	free(request);
#endif
}

/* Sends one request to `b`, which is too busy to answer. */
static void ask(struct ibv_ah *ah)
{
	struct request *request = calloc(1, sizeof *request);
	CHECK(request);
	struct ibv_mr *mr = register_memory(request->mad, MAD_SIZE);
	struct ibv_send_wr *bad;
	struct ibv_wc wc;

	request->sge = all_of(mr);
	request->wr = (struct ibv_send_wr){
		.opcode = IBV_WR_SEND, .sg_list = &request->sge, .num_sge = 1,
		.send_flags = IBV_SEND_SIGNALED, .wr.ud = { ah, b.qp->qp_num, QKEY },
	};
	CHECK(ibv_post_send(a.qp, &request->wr, &bad) == 0);

	double deadline = seconds() + TIMEOUT;
	for (bool sent = false, timed_out = false; !sent || !timed_out;) {
		if (!sent && (sent = ibv_poll_cq(a.cq, 1, &wc) != 0))
			on_send_completion(request, mr);
		if (!timed_out && (timed_out = seconds() > deadline))
			on_timeout(request);
	}
}

static void start_datagrams(struct ibv_qp *qp)
{
	struct ibv_qp_attr to = { .qp_state = IBV_QPS_RTR };

	CHECK(ibv_modify_qp(qp, &to, IBV_QP_STATE) == 0);
	to.qp_state = IBV_QPS_RTS;
	CHECK(ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_SQ_PSN) == 0);
}

int main(void)
{
	static char inbox[GRH_SIZE + MAD_SIZE];

	set_up_unconnected(IBV_QPT_UD);
	start_datagrams(a.qp);
	start_datagrams(b.qp);
	struct ibv_mr *inbox_mr = register_memory(inbox, sizeof inbox);
	struct ibv_ah *ah = ibv_create_ah(pd, &local_path);
	CHECK(ah);

	for (int i = 0; i < REQUESTS; i++) {
		post_receive(b.qp, inbox_mr);
		ask(ah);
		await_completion(b.cq);
	}

	ibv_destroy_ah(ah);
	ibv_dereg_mr(inbox_mr);
	tear_down();
}
