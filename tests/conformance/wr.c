/* The ibv_wr_* interface. window.c has its binds and invalidations. */
#include "end.h"

enum {
	SEND_OPS = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM,
	RC_OPS = SEND_OPS | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM |
		 IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
		 IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
};

static struct ibv_qp_ex *start_batch(const struct end *end)
{
	struct ibv_qp_ex *qp = CREATED(ibv_qp_to_qp_ex(end->qp));

	ibv_wr_start(qp);
	qp->wr_id = 0;
	qp->wr_flags = IBV_SEND_SIGNALED;
	return qp;
}

/* Ends one request of a batch, and numbers the next. */
static void set_buffer(const struct end *end, struct ibv_qp_ex *qp, size_t offset, uint32_t length)
{
	ibv_wr_set_sge(qp, end->mr->lkey, (uintptr_t)end->buffer + offset, length);
	qp->wr_id++;
}

static void set_one_sge(const struct end *end, struct ibv_qp_ex *qp)
{
	set_buffer(end, qp, 0, SMALL);
}

static void set_sge_list(const struct end *end, struct ibv_qp_ex *qp)
{
	struct ibv_sge sges[] = { sge_at(end, 0, SMALL / 2), sge_at(end, SMALL / 2, SMALL / 2) };
	ibv_wr_set_sge_list(qp, COUNT(sges), sges);
}

static void set_inline(const struct end *end, struct ibv_qp_ex *qp)
{
	ibv_wr_set_inline_data(qp, end->buffer, SMALL);
	memset(end->buffer, 0, SMALL);
}

static void set_inline_list(const struct end *end, struct ibv_qp_ex *qp)
{
	struct ibv_data_buf pieces[] = { { end->buffer, 10 }, { end->buffer + 10, SMALL - 10 } };
	ibv_wr_set_inline_data_list(qp, COUNT(pieces), pieces);
	memset(end->buffer, 0, SMALL);
}

static const struct setter {
	const char *name;
	void (*set_data)(const struct end *, struct ibv_qp_ex *);
} setters[] = {
	{ "sge", set_one_sge },
	{ "sge_list", set_sge_list },
	{ "inline", set_inline },
	{ "inline_list", set_inline_list },
};

/* Both ends. An immediate of 0 stands for none. */
static void expect_send_arrives(struct end *end, const struct setter *setter, uint32_t immediate)
{
	if (end->responder) {
		post_receive(end);
		meet(end->peer);
		struct ibv_wc wc = EXPECT_RECEIVED(end, 0);
		EXPECT_EQ(wc.byte_len, header_size(end) + SMALL);
		EXPECT_EQ(wc.wc_flags & IBV_WC_WITH_IMM ? wc.imm_data : 0, immediate);
		EXPECT_PATTERN(end->buffer + header_size(end), SMALL, immediate);
		return;
	}
	fill_pattern(end->buffer, SMALL, immediate);
	meet(end->peer);
	struct ibv_qp_ex *qp = start_batch(end);
	if (immediate)
		ibv_wr_send_imm(qp, immediate);
	else
		ibv_wr_send(qp);
	if (end->setup.type == IBV_QPT_UD)
		ibv_wr_set_ud_addr(qp, end->ah, end->remote.qp_num, QKEY);
	setter->set_data(end, qp);
	EXPECT_OK(ibv_wr_complete(qp));
	EXPECT_SENT(end, 0);
}

CASES(wr, send, setters)
{
	struct end *end = fork_pair(SETUP(.send_ops = SEND_OPS, .sges = 2, .inline_size = SMALL));

	for (size_t i = 0; i < COUNT(transports); i++) {
		note("%s", transports[i].name);
		end->setup.type = transports[i].type;
		connect_end(end);
		expect_send_arrives(end, row, 0);
		expect_send_arrives(end, row, 77);
	}
}

CASE(wr, one_sided_operations)
{
	struct end *end = connect_pair(SETUP(.send_ops = RC_OPS));
	struct region remote = end->remote.buffer;
	uint64_t *words = (uint64_t *)(end->buffer + 4 * KIB);

	if (end->responder) {
		post_receive(end);
		EXPECT_EQ(EXPECT_RECEIVED(end, 0).imm_data, 77);
		EXPECT_PATTERN(end->buffer + KIB, SMALL, 1);
		meet(end->peer);
		EXPECT_EQ(words[0], 9);
		return;
	}
	fill_pattern(end->buffer, SMALL, 1);
	struct ibv_qp_ex *qp = start_batch(end);
	ibv_wr_rdma_write(qp, remote.key, remote.address);
	set_buffer(end, qp, 0, SMALL);
	ibv_wr_rdma_write_imm(qp, remote.key, remote.address + KIB, 77);
	set_buffer(end, qp, 0, SMALL);
	ibv_wr_rdma_read(qp, remote.key, remote.address);
	set_buffer(end, qp, 2 * KIB, SMALL);
	ibv_wr_atomic_fetch_add(qp, remote.key, remote.address + 4 * KIB, 5);
	set_buffer(end, qp, 4 * KIB, 8);
	ibv_wr_atomic_cmp_swp(qp, remote.key, remote.address + 4 * KIB, 5, 9);
	set_buffer(end, qp, 4 * KIB + 8, 8);
	EXPECT_OK(ibv_wr_complete(qp));
	for (int id = 0; id < 5; id++)
		EXPECT_SENT(end, id);
	EXPECT_PATTERN(end->buffer + 2 * KIB, SMALL, 1);
	EXPECT_EQ(words[1], 5);
	meet(end->peer);
}

static struct ibv_qp_ex *batch_of_writes(const struct end *end, uint32_t count)
{
	struct ibv_qp_ex *qp = start_batch(end);

	for (uint32_t i = 0; i < count; i++) {
		ibv_wr_rdma_write(qp, end->remote.buffer.key, end->remote.buffer.address);
		set_buffer(end, qp, 0, SMALL);
	}
	return qp;
}

CASE(wr, abort_posts_nothing)
{
	struct end *end = connect_pair(SETUP(.send_ops = RC_OPS));

	ibv_wr_abort(batch_of_writes(end, 3));
	EXPECT_OK(ibv_wr_complete(batch_of_writes(end, 1)));
	EXPECT_SENT(end, 0);
	EXPECT_NO_COMPLETION(end->send_cq);
	EXPECT_DELIVERY(end);
}

/* ibv_wr_post(3) names no errno. */
CASE(wr, batch_that_does_not_fit_posts_nothing)
{
	struct end *end = connect_pair(SETUP(.send_ops = RC_OPS, .depth = 15));

	EXPECT_EITHER_ERRNO(ibv_wr_complete(batch_of_writes(end, end->cap.max_send_wr + 1)), ENOMEM,
			    ENOSPC);
	EXPECT_NO_COMPLETION(end->send_cq);
	EXPECT_DELIVERY(end);
}
