/* Work queues: signalling, capacity, lists and flushing. */
#include "end.h"

enum { SHALLOW = 15, LIST_MAX = 256 };

CASE(queue, only_signalled_requests_complete)
{
	struct end *end = connect_pair(SETUP());

	if (end->requester) {
		fill_pattern(end->buffer, 10 * SMALL, 1);
		for (int id = 0; id < 10; id++)
			post(end, IBV_WR_RDMA_WRITE, .id = id, .unsignalled = id % 5 != 4,
			     .offset = id * SMALL, .remote_offset = id * SMALL);
		EXPECT_SENT(end, 4);
		EXPECT_SENT(end, 9);
		EXPECT_NO_COMPLETION(end->send_cq);
	}
	meet(end->peer);
	EXPECT_PATTERN(end->buffer, 10 * SMALL, 1);
}

CASE(queue, sq_sig_all_overrides_the_flag)
{
	EXPECT_TRANSFER(connect_pair(SETUP(.signal_all = true)), IBV_WR_SEND, .unsignalled = true);
}

static void fill_send_queue(const struct end *end, bool signal_last)
{
	for (uint32_t left = end->cap.max_send_wr; left > 0; left--)
		post(end, IBV_WR_RDMA_WRITE, .unsignalled = !signal_last || left > 1);
}

CASE(queue, unsignalled_requests_keep_their_slots)
{
	struct end *end = connect_pair(SETUP(.depth = SHALLOW));

	fill_send_queue(end, false);
	EXPECT_NO_COMPLETION(end->send_cq);
	EXPECT_ERRNO(try_post(end, IBV_WR_RDMA_WRITE), ENOMEM);
}

CASE(queue, slots_are_held_until_the_completion_is_polled)
{
	struct end *end = connect_pair(SETUP(.depth = SHALLOW));

	fill_send_queue(end, true);
	sleep_for(QUIET);
	EXPECT_ERRNO(try_post(end, IBV_WR_RDMA_WRITE), ENOMEM);
}

CASE(queue, a_completion_frees_all_earlier_slots)
{
	struct end *end = connect_pair(SETUP(.depth = SHALLOW));

	for (int round = 0; round < 5; round++) {
		fill_send_queue(end, true);
		EXPECT_SENT(end, 0);
	}
}

CASE(queue, send_list_stops_where_the_queue_is_full)
{
	struct end *end = fork_pair(SETUP(.depth = LIST_MAX));
	struct ibv_send_wr list[LIST_MAX], *bad_wr = NULL;
	struct ibv_sge sge;

	end->setup.depth = SHALLOW; /* the CQs stay roomy */
	connect_end(end);
	int room = end->cap.max_send_wr;
	for (int id = 0; id < LIST_MAX; id++) {
		list[id] = build_send(end, REQUEST(.opcode = IBV_WR_RDMA_WRITE, .id = id), &sge);
		list[id].next = id + 1 < LIST_MAX ? &list[id + 1] : NULL;
	}
	EXPECT_ERRNO(ibv_post_send(end->qp, list, &bad_wr), ENOMEM);
	EXPECT_EQ(bad_wr - list, room);
	for (int id = 0; id < room; id++)
		EXPECT_SENT(end, id);
	perform(end, IBV_WR_RDMA_WRITE, .id = LIST_MAX);
}

static struct ibv_srq_attr receive_limits(const struct end *end)
{
	struct ibv_srq_attr limits = { end->cap.max_recv_wr, end->cap.max_recv_sge, 0 };

	if (end->srq)
		EXPECT_OK(ibv_query_srq(end->srq, &limits));
	return limits;
}

CASES(queue, receive_list_stops_where_the_queue_is_full, receive_queues)
{
	struct end *end = open_lone_end(SETUP(.depth = SHALLOW, .with_srq = row->with_srq));
	struct ibv_recv_wr list[LIST_MAX], *bad_wr = NULL;
	struct ibv_sge sge = sge_at(end, KIB, SMALL);
	int room = receive_limits(end).max_wr;

	advance_to(end, IBV_QPS_RTS);
	for (int id = 0; id < LIST_MAX; id++)
		list[id] = (struct ibv_recv_wr){ id, id + 1 < LIST_MAX ? &list[id + 1] : NULL, &sge,
						 1 };
	EXPECT_ERRNO(end->srq ? ibv_post_srq_recv(end->srq, list, &bad_wr) :
				ibv_post_recv(end->qp, list, &bad_wr), ENOMEM);
	EXPECT_EQ(bad_wr - list, room);
	for (int id = 0; id <= room; id++) {
		perform(end, IBV_WR_SEND);
		EXPECT_RECEIVED(end, id);
		if (id == 0)
			post_receive(end, .id = room);
	}
}

CASES(queue, too_many_receive_sges, receive_queues)
{
	struct end *end = open_lone_end(SETUP(.with_srq = row->with_srq));
	struct ibv_sge sges[LIST_MAX] = { 0 };

	advance_to(end, IBV_QPS_INIT);
	EXPECT_ERRNO(
		try_post_receive(end, .sges = sges, .sge_count = receive_limits(end).max_sge + 1),
		EINVAL);
}

/* For the next two, Soft-RoCE gives EINVAL and Mellanox's drivers ENOMEM. */
CASE(queue, too_many_send_sges)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_sge sges[LIST_MAX];

	for (int i = 0; i < LIST_MAX; i++)
		sges[i] = sge_at(end, i, 1);
	EXPECT_EITHER_ERRNO(try_post(end, IBV_WR_SEND, .sges = sges,
				     .sge_count = end->cap.max_send_sge + 1), EINVAL, ENOMEM);
	EXPECT_DELIVERY(end);
}

CASE(queue, too_much_inline_data)
{
	struct end *end = connect_pair(SETUP(.inline_size = SMALL));

	EXPECT_EITHER_ERRNO(try_post(end, IBV_WR_SEND, .flags = IBV_SEND_INLINE,
				     .length = end->cap.max_inline_data + 1), EINVAL, ENOMEM);
	EXPECT_DELIVERY(end);
}

static const struct {
	const char *name;
	enum ibv_qp_type type;
	enum ibv_wr_opcode opcode;
} foreign_opcodes[] = {
	{ "read_on_uc", IBV_QPT_UC, IBV_WR_RDMA_READ },
	{ "atomic_on_uc", IBV_QPT_UC, IBV_WR_ATOMIC_FETCH_AND_ADD },
	{ "write_on_ud", IBV_QPT_UD, IBV_WR_RDMA_WRITE },
	{ "tso_on_rc", IBV_QPT_RC, IBV_WR_TSO },
};

/* Either the library or the adapter may notice. */
CASES(queue, wrong_opcode, foreign_opcodes)
{
	struct end *end = connect_pair(SETUP(.type = row->type));

	if (end->responder)
		return;
	int error = try_post(end, row->opcode);
	EXPECT_EITHER_ERRNO(error, EINVAL, 0);
	if (!error)
		EXPECT_COMPLETION(end->send_cq, 0, IBV_WC_LOC_QP_OP_ERR);
}

static void expect_flushed(const struct end *end, struct ibv_cq *cq, int first, int count)
{
	for (int id = first; id < first + count; id++)
		EXPECT_EQ(EXPECT_COMPLETION(cq, id, IBV_WC_WR_FLUSH_ERR).qp_num, end->qp->qp_num);
}

CASES(flush, receives_in_order, transports)
{
	struct end *end = connect_pair(SETUP(.type = row->type));

	for (int id = 0; id < 20; id++)
		post_receive(end, .id = id);
	EXPECT_OK(move_to(end, IBV_QPS_ERR));
	expect_flushed(end, end->receive_cq, 0, 20);
	EXPECT_NO_EVENT(end);
}

CASE(flush, sends_in_order_signalled_or_not)
{
	struct end *end = connect_pair(SETUP());

	if (end->responder)
		return;
	for (int id = 0; id < 20; id++)
		post(end, IBV_WR_SEND, .id = id,
		     .unsignalled = id % 2); /* all wait for a receive */
	EXPECT_OK(move_to(end, IBV_QPS_ERR));
	expect_flushed(end, end->send_cq, 0, 20);
}

CASES(flush, send_posted_in_error_state, transports)
{
	struct end *end = connect_pair(SETUP(.type = row->type));

	EXPECT_OK(move_to(end, IBV_QPS_ERR));
	post(end, IBV_WR_SEND, .id = 1, .unsignalled = true);
	expect_flushed(end, end->send_cq, 1, 1);
}

CASE(flush, receive_posted_in_error_state)
{
	struct end *end = connect_pair(SETUP());

	EXPECT_OK(move_to(end, IBV_QPS_ERR));
	sleep_for(QUIET); /* so that the state change's own flush is over */
	post_receive(end, .id = 1);
	expect_flushed(end, end->receive_cq, 1, 1);
}

CASE(flush, comes_after_earlier_receives)
{
	struct end *end = connect_pair(SETUP());

	for (int id = 0; id < 6; id++)
		post_receive(end, .id = id);
	meet(end->peer);
	for (int id = 0; end->requester && id < 3; id++)
		perform(end, IBV_WR_SEND);
	meet(end->peer);
	if (end->requester)
		return;
	EXPECT_OK(move_to(end, IBV_QPS_ERR));
	for (int id = 0; id < 3; id++)
		EXPECT_RECEIVED(end, id);
	expect_flushed(end, end->receive_cq, 3, 3);
}

CASE(flush, requests_after_a_failed_one_do_nothing)
{
	struct end *end = connect_pair(SETUP());
	struct region unknown = { end->remote.buffer.address, end->remote.buffer.key ^ KEY_FLIP };

	if (end->requester) {
		fill_pattern(end->buffer, SMALL, 1);
		post(end, IBV_WR_RDMA_WRITE, .id = 0);
		post(end, IBV_WR_RDMA_WRITE, .id = 1, .remote = &unknown, .unsignalled = true);
		for (int id = 2; id < 6; id++)
			post(end, IBV_WR_RDMA_WRITE, .id = id, .remote_offset = SMALL);
		EXPECT_SENT(end, 0);
		EXPECT_COMPLETION(end->send_cq, 1, IBV_WC_REM_ACCESS_ERR);
		expect_flushed(end, end->send_cq, 2, 4);
	}
	meet(end->peer);
	EXPECT_PATTERN(end->buffer, SMALL, 1);
	EXPECT_UNTOUCHED(end->buffer + SMALL, SMALL);
}

CASE(flush, destruction_discards_work_silently)
{
	struct end *end = connect_pair(SETUP());

	if (end->requester) {
		post_receive(end);
		post(end, IBV_WR_SEND);
		EXPECT_OK(ibv_destroy_qp(end->qp));
		EXPECT_NO_COMPLETION(end->send_cq);
	}
	meet(end->peer);
	if (end->responder)
		post_receive(end);
	EXPECT_NO_COMPLETION(end->receive_cq);
}
