/*
 * Programs that are bad neighbours, and programs that have to live with them.
 *
 *   neighbours bystand
 *   neighbours scribble verbs|sdp own|anywhere SEED ROUNDS
 *   neighbours hoard memory|descriptors
 *   neighbours outlive polling|sleeping|selecting
 */
#include "pair.h"

static void bystand(void)
{
	struct pair *pair = start_pair(false, NULL);

	checkpoint("ready");
	expect_progress(pair);
	end_pair(pair);
}

static void send_to_self(struct ibv_qp *qp)
{
	static uint64_t words[2] = { 7, 0 };
	struct ibv_mr *mr = pin(qp->pd, words, sizeof words, ACCESS);

	connect_rc(qp, qp->qp_num);
	RECEIVE(qp, 0, part(mr, 8, 8));
	POST(qp, IBV_WR_SEND, 0, part(mr, 0, 8), NOWHERE);
	next_success(qp->send_cq);
	next_success(qp->send_cq);
	CHECK(words[1] == 7);
}

/* To the last byte: ever smaller CQs, and then QPs without queues. */
static void hoard_memory(struct ibv_pd *pd)
{
	struct ibv_cq *cq = ibv_create_cq(pd->context, 1, NULL, NULL, 0);
	struct ibv_qp_init_attr attributes = rc_attributes(cq, 1);
	struct ibv_device_attr device;

	CHECK(cq && ibv_query_device(pd->context, &device) == 0);
	for (int depth = device.max_cqe; depth > 0; depth /= 2) {
		while (ibv_create_cq(pd->context, depth, NULL, NULL, 0))
			;
		CHECK(errno == ENOMEM);
	}
	CHECK(!ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 32768, 30, 0 } }));
	CHECK(errno == ENOMEM && ibv_resize_cq(cq, device.max_cqe) == ENOMEM);
	while (ibv_create_qp(pd, &attributes))
		;
	CHECK(errno == ENOMEM);
}

/* The test decides whose run out first: the daemon's or ours. */
static void hoard_descriptors(struct ibv_pd *pd)
{
	while (ibv_create_comp_channel(pd->context))
		;
	CHECK(errno == EMFILE);
	CHECK(!ibv_open_device(pd->context->device) && errno == EMFILE);
}

/* What was made beforehand can still be connected and used. */
static void hoard(bool memory)
{
	struct ibv_pd *pd = open_pd();
	struct ibv_qp *qp = create_rc(pd, ibv_create_cq(pd->context, 2, NULL, NULL, 0), 1);

	memory ? hoard_memory(pd) : hoard_descriptors(pd);
	send_to_self(qp);
	checkpoint("ready");
}

/* Waits for a message that never comes, while the test kills the daemon. */
static void outlive(bool sleeps, bool selects)
{
	struct ibv_pd *pd = open_pd();
	struct ibv_comp_channel *channel = ibv_create_comp_channel(pd->context);
	struct ibv_cq *cq = ibv_create_cq(pd->context, 2, NULL, channel, 0), *found;
	struct ibv_qp *qp = create_rc(pd, cq, 1);
	struct ibv_async_event event;
	struct ibv_wc wc;
	void *context;
	int polled;

	send_to_self(qp);
	while (poll(&(struct pollfd){ channel->fd, POLLIN, 0 }, 1, 0) == 1)
		take_cq_event(channel);
	RECEIVE(qp, 0, (struct ibv_sge){ 0 });
	CHECK(ibv_req_notify_cq(cq, 0) == 0 && puts("ready") > 0 && fflush(stdout) == 0);
	if (selects)
		CHECK(poll(&(struct pollfd){ channel->fd, POLLIN, 0 }, 1, -1) == 1);
	if (sleeps) {
		CHECK(ibv_get_cq_event(channel, &found, &context) == -1 && errno == EIO);
	} else {
		while ((polled = ibv_poll_cq(cq, 1, &wc)) == 0)
			;
		CHECK(polled == -EIO && ibv_poll_cq(cq, 1, &wc) == -EIO);
	}
	CHECK(!ibv_get_async_event(pd->context, &event) && event.event_type == IBV_EVENT_DEVICE_FATAL);
	ibv_ack_async_event(&event);
	CHECK(!ibv_reg_mr(pd, &wc, sizeof wc, 0) && errno == EIO);
	CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq) && !ibv_close_device(pd->context));
}

int main(int count, char **words)
{
#define IS(index, word) (!strcmp(words[index], word))
	if (count == 2 && IS(1, "bystand"))
		bystand();
	else if (count == 6 && IS(1, "scribble"))
		scribble(IS(2, "sdp"), IS(3, "anywhere"), strtoull(words[4], NULL, 0), atoi(words[5]));
	else if (count == 3 && IS(1, "hoard"))
		hoard(IS(2, "memory"));
	else if (count == 3 && IS(1, "outlive"))
		outlive(!IS(2, "polling"), IS(2, "selecting"));
	else
		FAIL("usage: see the top of this file");
}
