/* Shared receive queues. survival.c has them with several sending processes. */
#include "end.h"

static struct ibv_srq_attr query_srq(const struct end *end)
{
	struct ibv_srq_attr attributes;
	EXPECT_OK(ibv_query_srq(end->srq, &attributes));
	return attributes;
}

static int set_limit(const struct end *end, uint32_t limit)
{
	return ibv_modify_srq(end->srq, &(struct ibv_srq_attr){ .srq_limit = limit },
			      IBV_SRQ_LIMIT);
}

CASES(srq, delivers, transports)
{
	struct end *end = connect_pair(SETUP(.type = row->type, .with_srq = true));

	EXPECT_TRANSFER(end, IBV_WR_SEND_WITH_IMM, .immediate = 5, .length = mtu_bytes(end));
	if (row->type != IBV_QPT_UD)
		EXPECT_TRANSFER(end, IBV_WR_RDMA_WRITE_WITH_IMM, .immediate = 6, .length = 10000);
}

CASE(srq, feeds_many_qps)
{
	enum { QPS = 255 };
	struct end *first = fork_pair(SETUP(.with_srq = true, .depth = QPS)), *ends[QPS];

	for (int i = 0; i < QPS; i++) {
		post_receive(first, .id = i, .offset = i * SMALL, .length = SMALL);
		ends[i] = connect_end(clone_end(first));
	}
	for (int i = 0; i < QPS; i++) {
		struct end *end = ends[i * 7 % QPS];
		if (end->requester) {
			fill_pattern(end->buffer, SMALL, i);
			perform(end, IBV_WR_SEND);
		} else {
			EXPECT_EQ(EXPECT_RECEIVED(end, i).qp_num, end->qp->qp_num);
			EXPECT_PATTERN(end->buffer + i * SMALL, SMALL, i);
		}
	}
}

CASE(srq, query)
{
	struct end *end = open_end(SETUP(), NULL);
	struct ibv_srq_init_attr init = { .srq_context = end,
					  .attr = { .max_wr = 100, .max_sge = 3 } };

	end->srq = CREATED(ibv_create_srq(end->pd, &init));
	EXPECT(end->srq->srq_context == end && end->srq->pd == end->pd);
	EXPECT_GE(init.attr.max_wr, 100);
	EXPECT_GE(init.attr.max_sge, 3);
	EXPECT_EQ(query_srq(end).max_wr, init.attr.max_wr);
	EXPECT_EQ(query_srq(end).max_sge, init.attr.max_sge);
	EXPECT_EQ(query_srq(end).srq_limit, 0);
	EXPECT_ERRNO(set_limit(end, init.attr.max_wr + 1), EINVAL);
	EXPECT_EQ(query_srq(end).srq_limit, 0);
}

/* Both ends. */
static void consume(struct end *end, int receives)
{
	meet(end->peer);
	for (int i = 0; end->requester && i < receives; i++)
		perform(end, IBV_WR_SEND);
	meet(end->peer);
}

/* The receiver never polls: the limit is about what the adapter has taken. */
CASE(srq, limit_event_comes_once_for_each_arming)
{
	struct end *end = connect_pair(SETUP(.with_srq = true));

	for (int round = 0; round < 2; round++) {
		for (int i = 0; i < 10; i++)
			post_receive(end);
		EXPECT_OK(set_limit(end, 4));
		EXPECT_EQ(query_srq(end).srq_limit, 4);
		consume(end, 6);
		EXPECT_NO_EVENT(end);
		consume(end, 1);
		if (end->responder) {
			EXPECT_EVENT(end, IBV_EVENT_SRQ_LIMIT_REACHED, end->srq);
			EXPECT_EQ(query_srq(end).srq_limit, 0);
		}
		consume(end, 3);
		EXPECT_NO_EVENT(end);
	}
}

CASE(srq, last_wqe_event_when_moved_to_error)
{
	struct end *end = connect_pair(SETUP(.with_srq = true));

	EXPECT_OK(move_to(end, IBV_QPS_ERR));
	EXPECT_EVENT(end, IBV_EVENT_QP_LAST_WQE_REACHED, end->qp);
	EXPECT_NO_EVENT(end);
}

CASE(srq, last_wqe_event_after_a_receive_error)
{
	struct end *end = connect_pair(SETUP(.with_srq = true));

	post_receive(end, .id = 1, .length = 1);
	meet(end->peer);
	if (end->requester) {
		post(end, IBV_WR_SEND);
	} else {
		EXPECT_COMPLETION(end->receive_cq, 1, IBV_WC_LOC_LEN_ERR);
		EXPECT_EVENT(end, IBV_EVENT_QP_LAST_WQE_REACHED, end->qp);
	}
}

CASE(srq, keeps_its_receives_when_a_qp_goes)
{
	struct end *end = connect_pair(SETUP(.with_srq = true));
	struct end *doomed = connect_end(clone_end(end));

	post_receive(end, .id = 1);
	EXPECT_OK(move_to(doomed, IBV_QPS_ERR));
	EXPECT_NO_COMPLETION(end->receive_cq);
	EXPECT_OK(move_to(doomed, IBV_QPS_RESET));
	EXPECT_OK(ibv_destroy_qp(doomed->qp));
	consume(end, 1);
	if (end->responder)
		EXPECT_RECEIVED(end, 1);
}

CASE(srq, receives_use_the_pd_of_the_srq)
{
	struct end *end = fork_pair(SETUP(.with_srq = true));

	if (end->responder)
		end->pd = CREATED(ibv_alloc_pd(end->context));
	connect_end(end);
	EXPECT_DELIVERY(end);
}

CASE(srq, its_qps_take_no_receives)
{
	struct end *end = open_lone_end(SETUP(.with_srq = true));

	advance_to(end, IBV_QPS_RTS);
	end->srq = NULL;
	EXPECT_EITHER_ERRNO(try_post_receive(end), EINVAL, ENOMEM);
}
