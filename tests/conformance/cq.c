/* Completion queues: polling, resizing, overrun and the extended interface. */
#include "end.h"

/* Both ends: leaves `count` receive completions, numbered from `first`, in the responder's CQ. */
static void deliver(struct end *end, int first, int count)
{
	for (int id = first; end->responder && id < first + count; id++)
		post_receive(end, .id = id, .offset = id * SMALL, .length = SMALL);
	meet(end->peer);
	for (int id = first; end->requester && id < first + count; id++) {
		fill_pattern(end->buffer, SMALL, id);
		perform(end, IBV_WR_SEND);
	}
	meet(end->peer);
	sleep_for(QUIET); /* the acknowledgement may overtake the receiver's completion */
}

static void expect_delivered(struct end *end, int first, int count)
{
	for (int id = first; end->responder && id < first + count; id++) {
		EXPECT_RECEIVED(end, id);
		EXPECT_PATTERN(end->buffer + id * SMALL, SMALL, id);
	}
}

static struct end *connect_with_receive_cq_of(int entries)
{
	struct end *end = fork_pair(SETUP(.depth = 256));
	end->receive_cq = create_cq(end, entries);
	return connect_end(end);
}

CASE(cq, poll_returns_at_most_what_is_asked)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_wc wcs[8] = { [3].wr_id = 99 };

	EXPECT_EQ(ibv_poll_cq(end->receive_cq, 8, wcs), 0);
	deliver(end, 0, 5);
	if (end->requester)
		return;
	EXPECT_EQ(ibv_poll_cq(end->receive_cq, 0, wcs), 0);
	EXPECT_EQ(ibv_poll_cq(end->receive_cq, 3, wcs), 3);
	EXPECT_EQ(wcs[3].wr_id, 99);
	EXPECT_EQ(ibv_poll_cq(end->receive_cq, 5, wcs + 3), 2);
	for (int i = 0; i < 5; i++)
		EXPECT_EQ(wcs[i].wr_id, i);
}

CASE(cq, holds_as_many_as_it_says)
{
	struct end *end = connect_with_receive_cq_of(20);
	int size = end->receive_cq->cqe;

	EXPECT_GE(size, 20);
	for (int round = 0; round < 2; round++) {
		deliver(end, round * size, size);
		expect_delivered(end, round * size, size);
	}
	EXPECT_NO_EVENT(end);
}

CASE(cq, growing_keeps_entries)
{
	struct end *end = connect_with_receive_cq_of(15);

	deliver(end, 0, 10);
	expect_delivered(end, 0, 10);
	deliver(end, 10, 12); /* these wrap around a ring of 16 */
	EXPECT_OK(ibv_resize_cq(end->receive_cq, 200));
	EXPECT_GE(end->receive_cq->cqe, 200);
	deliver(end, 22, 188);
	expect_delivered(end, 10, 200);
	EXPECT_NO_EVENT(end);
}

CASE(cq, shrinking_keeps_entries)
{
	struct end *end = connect_with_receive_cq_of(200);

	deliver(end, 0, 10);
	EXPECT_OK(ibv_resize_cq(end->receive_cq, 12));
	EXPECT_GE(end->receive_cq->cqe, 12);
	deliver(end, 10, 2);
	expect_delivered(end, 0, 12);
}

CASE(cq, shrinking_below_occupancy_is_refused)
{
	struct end *end = connect_with_receive_cq_of(200);
	int size = end->receive_cq->cqe;

	deliver(end, 0, 40);
	if (end->responder)
		EXPECT_ERRNO(ibv_resize_cq(end->receive_cq, 4), EINVAL);
	EXPECT_EQ(end->receive_cq->cqe, size);
	expect_delivered(end, 0, 40);
}

CASE(cq, resizing_under_traffic)
{
	enum { MESSAGES = 1000 };
	struct end *end = connect_pair(SETUP(.depth = MESSAGES));

	for (int id = 0; end->responder && id < MESSAGES; id++)
		post_receive(end, .id = id, .offset = id * SMALL, .length = SMALL);
	meet(end->peer);
	for (int id = 0; id < MESSAGES; id++) {
		if (end->requester) {
			fill_pattern(end->buffer, SMALL, id);
			perform(end, IBV_WR_SEND);
		} else if (id % 20 == 0) {
			EXPECT_OK(
				ibv_resize_cq(end->receive_cq, id % 40 ? MESSAGES : 4 * MESSAGES));
		}
		expect_delivered(end, id, 1);
	}
}

static const struct {
	const char *name;
	bool on_receive;
} overruns[] = { { "send", false }, { "receive", true } };

/* The CQ and the QP that tried to use it each get an event, in either order. */
CASES(cq, overrun, overruns)
{
	struct end *end = fork_pair(SETUP(.depth = 256));
	bool overrun_here = end->responder == row->on_receive;
	struct ibv_cq *tiny = create_cq(end, 3);
	int messages = 2 * tiny->cqe + 2;
	unsigned seen = 0;

	if (overrun_here)
		end->send_cq = end->receive_cq = tiny;
	connect_end(end);
	for (int i = 0; end->responder && i < messages; i++)
		post_receive(end);
	meet(end->peer);
	for (int i = 0; end->requester && i < messages; i++)
		post(end, IBV_WR_SEND);

	while (overrun_here && seen != (1u << IBV_EVENT_CQ_ERR | 1u << IBV_EVENT_QP_FATAL)) {
		struct ibv_async_event event;
		note("%s the CQ's event", seen & 1u << IBV_EVENT_CQ_ERR ? "after" : "before");
		EXPECT(becomes_readable(end->context->async_fd, PATIENCE));
		EXPECT_SYSTEM_OK(ibv_get_async_event(end->context, &event));
		EXPECT(event.event_type == IBV_EVENT_CQ_ERR ? event.element.cq == tiny :
							      event.element.qp == end->qp);
		seen |= 1u << event.event_type;
		ibv_ack_async_event(&event);
	}
	if (overrun_here)
		EXPECT_STATE(end, IBV_QPS_ERR);
}

static struct ibv_cq_ex *use_extended_receive_cq(struct end *end, uint64_t fields)
{
	struct ibv_cq_init_attr_ex init = { .cqe = 16, .wc_flags = fields };
	struct ibv_cq_ex *cq = CREATED(ibv_create_cq_ex(end->context, &init));

	end->receive_cq = ibv_cq_ex_to_cq(cq);
	connect_end(end);
	return cq;
}

static int start_poll(struct ibv_cq_ex *cq)
{
	return ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 });
}

CASE(cq, extended_batches)
{
	struct end *end = fork_pair(SETUP());
	struct ibv_cq_ex *cq = use_extended_receive_cq(end, IBV_WC_EX_WITH_BYTE_LEN);

	EXPECT_ERRNO(start_poll(cq), ENOENT);
	deliver(end, 0, 4);
	if (end->requester)
		return;
	for (int id = 0; id < 2; id++) {
		EXPECT_OK(id == 0 ? start_poll(cq) : ibv_next_poll(cq));
		EXPECT_EQ(cq->wr_id, id);
		EXPECT_PATTERN(end->buffer + id * SMALL, SMALL, id);
	}
	ibv_end_poll(cq);
	expect_delivered(end, 2, 1);
	EXPECT_OK(start_poll(cq));
	EXPECT_EQ(cq->wr_id, 3);
	EXPECT_ERRNO(ibv_next_poll(cq), ENOENT);
	ibv_end_poll(cq);
}

CASE(cq, extended_fields)
{
	struct end *end = fork_pair(SETUP(.type = IBV_QPT_UD));
	struct ibv_cq_ex *cq = use_extended_receive_cq(end, IBV_WC_STANDARD_FLAGS);

	post_receive(end, .id = 7);
	meet(end->peer);
	if (end->requester) {
		perform(end, IBV_WR_SEND_WITH_IMM, .immediate = 0xabcd, .length = 10);
		return;
	}
	AWAIT(start_poll(cq) == 0);
	EXPECT_EQ(cq->status, IBV_WC_SUCCESS);
	EXPECT_EQ(cq->wr_id, 7);
	EXPECT_EQ(ibv_wc_read_opcode(cq), IBV_WC_RECV);
	EXPECT_EQ(ibv_wc_read_byte_len(cq), GRH_SIZE + 10);
	EXPECT_EQ(ibv_wc_read_wc_flags(cq) & (IBV_WC_WITH_IMM | IBV_WC_GRH),
		  IBV_WC_WITH_IMM | (end->by_gid ? IBV_WC_GRH : 0));
	EXPECT_EQ(ibv_wc_read_imm_data(cq), 0xabcd);
	EXPECT_EQ(ibv_wc_read_qp_num(cq), end->local.qp_num);
	EXPECT_EQ(ibv_wc_read_src_qp(cq), end->remote.qp_num);
	if (end->by_lid)
		EXPECT_EQ(ibv_wc_read_slid(cq), end->remote.lid);
	ibv_end_poll(cq);
}

static uint64_t device_clock(const struct end *end)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };

	EXPECT_OK(ibv_query_rt_values_ex(end->context, &values));
	return values.raw_clock.tv_sec * 1000000000ULL + values.raw_clock.tv_nsec;
}

/* A timestamp says when the work completed, not when it was polled. */
CASE(cq, timestamps)
{
	struct end *end = fork_pair(SETUP());
	struct ibv_device_attr_ex device;

	EXPECT_OK(ibv_query_device_ex(end->context, NULL, &device));
	EXPECT_NE(device.completion_timestamp_mask, 0);
	EXPECT_NE(device.hca_core_clock, 0);
	struct ibv_cq_ex *cq = use_extended_receive_cq(end, IBV_WC_EX_WITH_COMPLETION_TIMESTAMP);
	uint64_t before = device_clock(end);
	deliver(end, 0, 1);
	deliver(end, 1, 1);
	uint64_t after = device_clock(end);
	if (end->requester)
		return;

	EXPECT_OK(start_poll(cq));
	uint64_t first = ibv_wc_read_completion_ts(cq);
	EXPECT_OK(ibv_next_poll(cq));
	uint64_t second = ibv_wc_read_completion_ts(cq);
	ibv_end_poll(cq);
	EXPECT_GE(first, before);
	EXPECT_GE(second - first,
		  device.hca_core_clock * (QUIET / 2 / MS)); /* the clock is in kHz */
	EXPECT_LE(second, after);
}
