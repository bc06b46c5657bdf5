/* Memory windows. The responder owns the window, and the requester tries it. */
#include "end.h"

enum { START = 4096, LENGTH = 1024, BIND_ID = 0xb1 };

static const struct {
	const char *name;
	enum ibv_mw_type type;
} types[] = { { "type_1", IBV_MW_TYPE_1 }, { "type_2", IBV_MW_TYPE_2 } };

/* Over a region that grants no remote access itself. */
static struct ibv_mw_bind_info binding(const struct end *end, unsigned access)
{
	struct ibv_mr *mr = register_memory(end, end->buffer, 2 * START,
					    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
	return (struct ibv_mw_bind_info){ mr, (uintptr_t)end->buffer + START, LENGTH, access };
}

static int post_bind(const struct end *end, struct ibv_mw *mw, struct ibv_mw_bind_info info)
{
	if (mw->type == IBV_MW_TYPE_1)
		return ibv_bind_mw(end->qp, mw,
				   &(struct ibv_mw_bind){ BIND_ID, IBV_SEND_SIGNALED, info });

	struct ibv_send_wr *bad_wr, wr = {
		.wr_id = BIND_ID,
		.opcode = IBV_WR_BIND_MW,
		.send_flags = IBV_SEND_SIGNALED,
		.bind_mw = { mw, ibv_inc_rkey(mw->rkey), info },
	};
	int error = ibv_post_send(end->qp, &wr, &bad_wr);
	mw->rkey = wr.bind_mw.rkey;
	return error;
}

static void bind_window(const struct end *end, struct ibv_mw *mw, struct ibv_mw_bind_info info)
{
	EXPECT_OK(post_bind(end, mw, info));
	EXPECT_EQ(EXPECT_SENT(end, BIND_ID).opcode, IBV_WC_BIND_MW);
}

/* Both ends. The requester's offsets then count from the start of the window. */
static struct ibv_mw *offer_window(struct end *end, enum ibv_mw_type type,
				   struct ibv_mw_bind_info info)
{
	struct ibv_mw *mw = CREATED(ibv_alloc_mw(end->pd, type));
	bool zero_based = info.mw_access_flags & IBV_ACCESS_ZERO_BASED;

	if (end->responder)
		bind_window(end, mw, info);
	offer_region(end, (struct region){ zero_based ? 0 : info.addr, mw->rkey });
	return mw;
}

/* Both ends. */
static void expect_open(struct end *end)
{
	if (end->requester) {
		fill_pattern(end->buffer, LENGTH, 1);
		perform(end, IBV_WR_RDMA_WRITE, .length = LENGTH);
		perform(end, IBV_WR_RDMA_READ, .length = LENGTH, .offset = START);
	}
	meet(end->peer);
	EXPECT_PATTERN(end->buffer + START, LENGTH, 1);
	memset(end->buffer + START, 0, LENGTH);
}

/* Both ends. */
static void expect_write_refused(struct end *end, ssize_t remote_offset)
{
	meet(end->peer);
	if (end->requester) {
		fill_pattern(end->buffer, SMALL, 2);
		post(end, IBV_WR_RDMA_WRITE, .remote_offset = remote_offset);
		EXPECT_COMPLETION(end->send_cq, 0, IBV_WC_REM_ACCESS_ERR);
	}
	meet(end->peer);
	if (end->responder)
		EXPECT_UNTOUCHED(end->buffer, 2 * START);
}

CASES(mw, grants_its_range, types)
{
	struct end *end = connect_pair(SETUP());

	offer_window(end, row->type, binding(end, REMOTE_ACCESS));
	expect_open(end);
	expect_write_refused(end, LENGTH - SMALL + 1);
	reconnect(end);
	offer_window(end, row->type, binding(end, REMOTE_ACCESS));
	expect_write_refused(end, -1);
}

CASES(mw, grants_its_rights, types)
{
	struct end *end = connect_pair(SETUP());

	offer_window(end, row->type,
		     binding(end, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC));
	if (end->requester) {
		perform(end, IBV_WR_RDMA_READ);
		perform(end, IBV_WR_ATOMIC_FETCH_AND_ADD);
	}
	expect_write_refused(end, 0);
}

CASES(mw, unbound_grants_nothing, types)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_mw *mw = CREATED(ibv_alloc_mw(end->pd, row->type));

	offer_region(end, (struct region){ (uintptr_t)end->buffer, mw->rkey });
	expect_write_refused(end, 0);
}

CASES(mw, deallocation_revokes, types)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_mw *mw = offer_window(end, row->type, binding(end, REMOTE_ACCESS));

	expect_open(end);
	EXPECT_OK(ibv_dealloc_mw(mw));
	expect_write_refused(end, 0);
}

/* ibv_dereg_mr(3) promises a failure, but names no errno. */
CASES(mw, holds_its_region, types)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_mw_bind_info info = binding(end, REMOTE_ACCESS);
	struct ibv_mw *mw = offer_window(end, row->type, info);

	if (end->responder)
		EXPECT_EITHER_ERRNO(ibv_dereg_mr(info.mr), EBUSY, EINVAL);
	meet(end->peer);
	expect_open(end);
	EXPECT_OK(ibv_dealloc_mw(mw));
	EXPECT_OK(ibv_dereg_mr(info.mr));
}

CASE(mw, zero_based)
{
	struct end *end = connect_pair(SETUP());

	offer_window(end, IBV_MW_TYPE_2, binding(end, REMOTE_ACCESS | IBV_ACCESS_ZERO_BASED));
	expect_open(end);
}

static const struct {
	const char *name;
	uint64_t length;
} rebindings[] = { { "same_range", LENGTH }, { "length_0", 0 } };

CASES(mw, rebinding_type_1_revokes_the_old_key, rebindings)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_mw_bind_info info = binding(end, REMOTE_ACCESS);
	struct ibv_mw *mw = offer_window(end, IBV_MW_TYPE_1, info);

	expect_open(end);
	info.length = row->length;
	if (end->responder)
		bind_window(end, mw, info);
	expect_write_refused(end, 0);
	if (row->length == 0)
		EXPECT_OK(ibv_dereg_mr(info.mr));
}

CASES(mw, from_another_qp, types)
{
	struct end *end = connect_pair(SETUP()), *other = connect_end(clone_end(end));

	offer_window(end, row->type, binding(end, REMOTE_ACCESS));
	other->remote.buffer = end->remote.buffer;
	if (row->type == IBV_MW_TYPE_1)
		expect_open(other);
	else
		expect_write_refused(other, 0);
}

CASE(mw, local_invalidation)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_mw_bind_info info = binding(end, REMOTE_ACCESS);
	struct ibv_mw *mw = offer_window(end, IBV_MW_TYPE_2, info);

	if (end->responder) {
		perform(end, IBV_WR_LOCAL_INV, .length = 0, .immediate = mw->rkey);
		bind_window(end, mw, info);
	}
	offer_region(end, (struct region){ info.addr, mw->rkey });
	expect_open(end);
	if (end->responder)
		perform(end, IBV_WR_LOCAL_INV, .length = 0, .immediate = mw->rkey);
	expect_write_refused(end, 0);
}

CASE(mw, remote_invalidation)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_mw *mw = offer_window(end, IBV_MW_TYPE_2, binding(end, REMOTE_ACCESS));

	expect_open(end);
	if (end->requester)
		perform(end, IBV_WR_SEND_WITH_INV, .immediate = end->remote.buffer.key);
	else
		post_receive(end, .offset = 2 * START);
	/* The key is dead when the SEND completes, whether or not the receiver has polled. */
	expect_write_refused(end, 0);
	if (end->responder) {
		struct ibv_wc wc = EXPECT_RECEIVED(end, 0);
		note("wc_flags 0x%x", wc.wc_flags);
		EXPECT_EQ(wc.wc_flags & (IBV_WC_WITH_INV | IBV_WC_WITH_IMM), IBV_WC_WITH_INV);
		EXPECT_EQ(wc.invalidated_rkey, mw->rkey);
		EXPECT_PATTERN(end->buffer + 2 * START, SMALL, 1);
	}
}

/* Adapters disagree on the status of a refused invalidation. */
static void expect_failure(struct end *end)
{
	EXPECT_NE(NEXT_COMPLETION(end->send_cq).status, IBV_WC_SUCCESS);
	EXPECT_STATE(end, IBV_QPS_ERR);
}

CASE(mw, type_1_cannot_be_invalidated)
{
	struct end *end = connect_pair(SETUP()), *other = connect_end(clone_end(end));
	struct ibv_mw *mw = offer_window(end, IBV_MW_TYPE_1, binding(end, REMOTE_ACCESS));

	if (end->responder) {
		post(other, IBV_WR_LOCAL_INV, .length = 0, .immediate = mw->rkey);
		expect_failure(other);
	}
	meet(end->peer);
	expect_open(end);
}

CASE(mw, remote_invalidation_of_an_unknown_key)
{
	struct end *end = connect_pair(SETUP(.timeout = 12));

	if (end->responder)
		post_receive(end);
	meet(end->peer);
	if (end->requester) {
		post(end, IBV_WR_SEND_WITH_INV, .immediate = end->remote.buffer.key ^ KEY_FLIP);
		expect_failure(end);
	} else {
		EXPECT_STATE(end, IBV_QPS_ERR);
	}
}

static const struct {
	const char *name;
	enum ibv_mw_type type;
	unsigned region_access;
	uint64_t excess;
	bool other_pd, already_bound;
} bad_binds[] = {
	{ "no_bind_right", IBV_MW_TYPE_1, .region_access = IBV_ACCESS_LOCAL_WRITE },
	{ "no_local_write", IBV_MW_TYPE_1, .region_access = IBV_ACCESS_MW_BIND },
	{ "past_the_region", IBV_MW_TYPE_2, FULL_ACCESS, .excess = 1 },
	{ "window_of_another_pd", IBV_MW_TYPE_2, FULL_ACCESS, .other_pd = true },
	{ "type_2_still_bound", IBV_MW_TYPE_2, FULL_ACCESS, .already_bound = true },
};

CASES(mw, bind_error, bad_binds)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_pd *pd = row->other_pd ? CREATED(ibv_alloc_pd(end->context)) : end->pd;
	struct ibv_mw *mw = CREATED(ibv_alloc_mw(pd, row->type));
	struct ibv_mw_bind_info info = {
		.mr = register_memory(end, end->buffer, LENGTH, row->region_access),
		.addr = (uintptr_t)end->buffer,
		.length = LENGTH + row->excess,
		.mw_access_flags = IBV_ACCESS_REMOTE_WRITE,
	};

	if (end->responder)
		return;
	if (row->already_bound)
		bind_window(end, mw, info);
	EXPECT_OK(post_bind(end, mw, info));
	EXPECT_COMPLETION(end->send_cq, BIND_ID, IBV_WC_MW_BIND_ERR);
	EXPECT_STATE(end, IBV_QPS_ERR);
}

CASE(mw, through_the_wr_interface)
{
	struct end *end = connect_pair(SETUP(
		.send_ops = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV |
			    IBV_QP_EX_WITH_SEND_WITH_INV | IBV_QP_EX_WITH_RDMA_WRITE |
			    IBV_QP_EX_WITH_RDMA_READ));
	struct ibv_qp_ex *qp = CREATED(ibv_qp_to_qp_ex(end->qp));
	struct ibv_mw *mw = CREATED(ibv_alloc_mw(end->pd, IBV_MW_TYPE_2));
	struct ibv_mw_bind_info info = binding(end, REMOTE_ACCESS);
	uint32_t first_key = ibv_inc_rkey(mw->rkey), second_key = ibv_inc_rkey(first_key);

	qp->wr_id = 0;
	qp->wr_flags = IBV_SEND_SIGNALED;
	if (end->responder) {
		ibv_wr_start(qp);
		ibv_wr_bind_mw(qp, mw, first_key, &info);
		mw->rkey = first_key;
		ibv_wr_local_inv(qp, first_key);
		ibv_wr_bind_mw(qp, mw, second_key, &info);
		EXPECT_OK(ibv_wr_complete(qp));
		EXPECT_EQ(EXPECT_SENT(end, 0).opcode, IBV_WC_BIND_MW);
		EXPECT_EQ(EXPECT_SENT(end, 0).opcode, IBV_WC_LOCAL_INV);
		EXPECT_EQ(EXPECT_SENT(end, 0).opcode, IBV_WC_BIND_MW);
		post_receive(end, .offset = 2 * START);
	}
	offer_region(end, (struct region){ info.addr, second_key });
	expect_open(end);
	if (end->requester) {
		ibv_wr_start(qp);
		ibv_wr_send_inv(qp, end->remote.buffer.key);
		ibv_wr_set_sge(qp, end->mr->lkey, (uintptr_t)end->buffer, SMALL);
		EXPECT_OK(ibv_wr_complete(qp));
		EXPECT_SENT(end, 0);
	} else {
		EXPECT_EQ(EXPECT_RECEIVED(end, 0).invalidated_rkey, second_key);
	}
	expect_write_refused(end, 0);
}

/* No rule orders two QPs, but a local step is over long before a request has crossed the wire. */
CASE(mw, local_steps_precede_a_later_request_of_another_qp)
{
	struct end *owner = open_lone_end(SETUP()), *reader = clone_end(owner);
	struct ibv_mw_bind_info info = binding(owner, IBV_ACCESS_REMOTE_READ);

	for (int round = 0; round < 20; round++) {
		struct ibv_mw *mw = CREATED(ibv_alloc_mw(owner->pd, IBV_MW_TYPE_2));

		reader->send_cq = create_cq(owner, 4);
		create_qp(owner);
		create_qp(reader);
		owner->remote = reader->local;
		reader->remote = owner->local;
		advance_to(owner, IBV_QPS_RTS);
		advance_to(reader, IBV_QPS_RTS);

		EXPECT_OK(post_bind(owner, mw, info));
		reader->remote.buffer = (struct region){ info.addr, mw->rkey };
		perform(reader, IBV_WR_RDMA_READ);
		EXPECT_SENT(owner, BIND_ID);
		post(owner, IBV_WR_LOCAL_INV, .immediate = mw->rkey);
		post(reader, IBV_WR_RDMA_READ);
		EXPECT_COMPLETION(reader->send_cq, 0, IBV_WC_REM_ACCESS_ERR);
		EXPECT_SENT(owner, 0);
	}
}
