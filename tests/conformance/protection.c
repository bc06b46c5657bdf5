/* Length, protection and access errors on RC: the status, state and event at each end. */
#include "end.h"

enum { LENGTH = 4096, WITNESS_ID = 0x77 };

enum flaw {
	UNKNOWN_KEY,
	DEREGISTERED,
	KEY_REPLACED, /* deregistered, and the same memory registered again */
	OTHER_PD,
	MISSING_RIGHT,
	PAST_THE_END,
	BEFORE_THE_START,
	WRAPPING_ADDRESS,
};

/* A region within the buffer, for which an access of `length` bytes must fail. */
static struct region flawed_region(struct end *end, enum flaw flaw, unsigned right, uint32_t length)
{
	struct ibv_pd *pd = flaw == OTHER_PD ? CREATED(ibv_alloc_pd(end->context)) : end->pd;
	bool local = right == IBV_ACCESS_LOCAL_WRITE;
	unsigned access = flaw != MISSING_RIGHT ? FULL_ACCESS : local ? 0 : FULL_ACCESS & ~right;
	struct ibv_mr *mr = CREATED(ibv_reg_mr(pd, end->buffer + LENGTH,
					       flaw == PAST_THE_END ? length - 1 : LENGTH, access));
	struct region region = local ? local_region(mr) : remote_region(mr);

	if (flaw == UNKNOWN_KEY)
		region.key ^= KEY_FLIP;
	if (flaw == DEREGISTERED || flaw == KEY_REPLACED)
		EXPECT_OK(ibv_dereg_mr(mr));
	if (flaw == KEY_REPLACED)
		register_memory(end, end->buffer + LENGTH, LENGTH, FULL_ACCESS);
	if (flaw == BEFORE_THE_START)
		region.address -= 8;
	if (flaw == WRAPPING_ADDRESS)
		region.address = -8;
	return region;
}

static const struct flaw_row {
	const char *name;
	enum flaw flaw;
} flaws[] = {
	{ "unknown_key", UNKNOWN_KEY },
	{ "deregistered", DEREGISTERED },
	{ "key_replaced", KEY_REPLACED },
	{ "other_pd", OTHER_PD },
	{ "missing_right", MISSING_RIGHT },
	{ "past_the_end", PAST_THE_END },
	{ "before_the_start", BEFORE_THE_START },
	{ "wrapping_address", WRAPPING_ADDRESS },
};

static unsigned right_for(enum ibv_wr_opcode opcode)
{
	if (is_atomic(opcode))
		return IBV_ACCESS_REMOTE_ATOMIC;
	return opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
}

static uint32_t length_of(enum ibv_wr_opcode opcode)
{
	return is_atomic(opcode) ? sizeof(uint64_t) : SMALL;
}

/* The requester's QP fails, and flushes its other queue too. */
static void expect_request_fails(struct end *end, struct request request, enum ibv_wc_status status)
{
	request.id = 1;
	request.compare_add = 1;
	request.unsignalled = true;
	post_receive(end, .id = WITNESS_ID);
	EXPECT_OK(try_send_request(end, request));
	EXPECT_EQ(EXPECT_COMPLETION(end->send_cq, 1, status).qp_num, end->qp->qp_num);
	EXPECT_COMPLETION(end->receive_cq, WITNESS_ID, IBV_WC_WR_FLUSH_ERR);
	EXPECT_STATE(end, IBV_QPS_ERR);
	EXPECT(!becomes_readable(end->context->async_fd, 0));
}

/* Both ends: the responder refuses a one-sided request, and no byte changes at either end. */
static void expect_refusal(struct end *end, struct request request, enum ibv_wc_status status)
{
	fill_pattern(end->buffer, 3 * LENGTH, end->requester);
	if (end->responder)
		post_receive(end, .id = WITNESS_ID);
	meet(end->peer);
	if (end->requester)
		expect_request_fails(end, request, status);
	meet(end->peer);
	if (end->responder) {
		EXPECT_COMPLETION(end->receive_cq, WITNESS_ID, IBV_WC_WR_FLUSH_ERR);
		EXPECT_STATE(end, IBV_QPS_ERR);
	}
	EXPECT_PATTERN(end->buffer, 3 * LENGTH, end->requester);
}

static struct end *refuse_access(enum ibv_wr_opcode opcode, enum flaw flaw)
{
	struct end *end = connect_pair(SETUP());

	offer_region(end, flawed_region(end, flaw, right_for(opcode), length_of(opcode)));
	expect_refusal(end, REQUEST(.opcode = opcode), IBV_WC_REM_ACCESS_ERR);
	return end;
}

CASES(remote_access, write, flaws)
{
	refuse_access(IBV_WR_RDMA_WRITE, row->flaw);
}

CASES(remote_access, read, flaws)
{
	refuse_access(IBV_WR_RDMA_READ, row->flaw);
}

CASES(remote_access, atomic, flaws)
{
	refuse_access(IBV_WR_ATOMIC_FETCH_AND_ADD, row->flaw);
}

CASES(remote_access, key_that_worked_before, one_sided_operations)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_mr *mr = register_memory(end, end->buffer, LENGTH, FULL_ACCESS);

	offer_region(end, remote_region(mr));
	if (end->requester)
		perform(end, row->opcode);
	meet(end->peer);
	EXPECT_OK(ibv_dereg_mr(mr));
	expect_refusal(end, REQUEST(.opcode = row->opcode), IBV_WC_REM_ACCESS_ERR);
}

static struct end *refuse_by_qp_flags(enum ibv_wr_opcode opcode)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_qp_attr attributes = { .qp_access_flags = REMOTE_ACCESS & ~right_for(opcode) };

	if (end->requester)
		perform(end, opcode);
	meet(end->peer);
	if (end->responder)
		EXPECT_OK(ibv_modify_qp(end->qp, &attributes, IBV_QP_ACCESS_FLAGS));
	expect_refusal(end, REQUEST(.opcode = opcode), IBV_WC_REM_INV_REQ_ERR);
	return end;
}

CASES(remote_access, qp_flags, one_sided_operations)
{
	refuse_by_qp_flags(row->opcode);
}

static struct end *refuse_misaligned_atomic(void)
{
	struct end *end = connect_pair(SETUP());

	expect_refusal(end, REQUEST(.opcode = IBV_WR_ATOMIC_CMP_AND_SWP, .remote_offset = 4),
		       IBV_WC_REM_INV_REQ_ERR);
	return end;
}

CASE(remote_access, misaligned_atomic)
{
	refuse_misaligned_atomic();
}

CASE(remote_access, read_without_responder_resources)
{
	struct end *end = introduce_pair(SETUP());
	struct ibv_qp_attr attributes = qp_attributes(end, IBV_QPS_RTR);

	advance_to(end, IBV_QPS_INIT);
	attributes.max_dest_rd_atomic = 0;
	EXPECT_OK(ibv_modify_qp(end->qp, &attributes, required_mask(IBV_QPT_RC, IBV_QPS_RTR)));
	advance_to(end, IBV_QPS_RTS);
	expect_refusal(end, REQUEST(.opcode = IBV_WR_RDMA_READ), IBV_WC_REM_INV_REQ_ERR);
}

/* With no completion to carry the error, the responder hears of it through one event. */
static void expect_responder_event(struct end *end, enum ibv_event_type type)
{
	if (end->responder)
		EXPECT_EVENT(end, type, end->qp);
	EXPECT_NO_EVENT(end);
}

CASES(responder_event, bad_key, one_sided_operations)
{
	expect_responder_event(refuse_access(row->opcode, UNKNOWN_KEY), IBV_EVENT_QP_ACCESS_ERR);
}

CASE(responder_event, misaligned_atomic)
{
	expect_responder_event(refuse_misaligned_atomic(), IBV_EVENT_QP_ACCESS_ERR);
}

CASE(responder_event, qp_flags)
{
	expect_responder_event(refuse_by_qp_flags(IBV_WR_RDMA_WRITE), IBV_EVENT_QP_REQ_ERR);
}

/* The requester's own memory is at fault, so the responder carries on. */
static void fail_locally(enum ibv_wr_opcode opcode, enum flaw flaw)
{
	struct end *end = connect_pair(SETUP());
	struct region region = flawed_region(end, flaw, IBV_ACCESS_LOCAL_WRITE, length_of(opcode));
	struct ibv_wc wc;

	fill_pattern(end->buffer, 3 * LENGTH, end->requester);
	if (end->responder)
		post_receive(end);
	meet(end->peer);
	if (end->requester)
		expect_request_fails(end, REQUEST(.opcode = opcode, .local = &region),
				     IBV_WC_LOC_PROT_ERR);
	meet(end->peer);
	if (end->responder) {
		EXPECT(!poll_one(end->receive_cq, &wc));
		EXPECT_STATE(end, IBV_QPS_RTS);
	}
	if (end->requester || !is_atomic(opcode)) /* only its result was refused */
		EXPECT_PATTERN(end->buffer, 3 * LENGTH, end->requester);
}

static const struct flaw_row source_flaws[] = {
	{ "unknown_key", UNKNOWN_KEY },
	{ "deregistered", DEREGISTERED },
	{ "other_pd", OTHER_PD },
	{ "past_the_end", PAST_THE_END },
	{ "before_the_start", BEFORE_THE_START },
};

CASES(local_access, send, source_flaws)
{
	fail_locally(IBV_WR_SEND, row->flaw);
}

CASES(local_access, write, source_flaws)
{
	fail_locally(IBV_WR_RDMA_WRITE, row->flaw);
}

CASES(local_access, read, flaws)
{
	fail_locally(IBV_WR_RDMA_READ, row->flaw);
}

CASE(local_access, atomic_without_local_write)
{
	fail_locally(IBV_WR_ATOMIC_FETCH_AND_ADD, MISSING_RIGHT);
}

/* The local key is needed only when the answer comes, so the responder has acted by then. */
CASE(local_access, atomic_with_a_bad_key_changes_its_target_once)
{
	struct end *end = connect_pair(SETUP());
	struct region local = flawed_region(end, UNKNOWN_KEY, IBV_ACCESS_LOCAL_WRITE, 8);

	if (end->requester)
		expect_request_fails(end, REQUEST(.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .local = &local),
				     IBV_WC_LOC_PROT_ERR);
	meet(end->peer);
	EXPECT_EQ(*(uint64_t *)end->buffer, end->responder);
}

CASES(remote_access, both_keys_bad, one_sided_operations)
{
	struct end *end = connect_pair(SETUP());
	struct region local = flawed_region(end, UNKNOWN_KEY, IBV_ACCESS_LOCAL_WRITE, SMALL);

	end->remote.buffer.key ^= KEY_FLIP;
	if (end->requester)
		expect_request_fails(end, REQUEST(.opcode = row->opcode, .local = &local),
				     row->opcode == IBV_WR_RDMA_WRITE ? IBV_WC_LOC_PROT_ERR :
									IBV_WC_REM_ACCESS_ERR);
}

static const struct {
	const char *name;
	uint32_t length;
	enum ibv_wc_status at_responder;
} immediates[] = {
	{ "one_packet", SMALL, IBV_WC_LOC_ACCESS_ERR },
	{ "many_packets", 16 * KIB, IBV_WC_WR_FLUSH_ERR }, /* only the last takes the receive */
};

CASES(remote_access, write_with_immediate, immediates)
{
	struct end *end = connect_pair(SETUP());

	end->remote.buffer.key ^= KEY_FLIP;
	if (end->responder)
		post_receive(end);
	meet(end->peer);
	if (end->requester)
		expect_request_fails(end, REQUEST(.opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .length = row->length),
				     IBV_WC_REM_ACCESS_ERR);
	else
		EXPECT_COMPLETION(end->receive_cq, 0, row->at_responder);
	EXPECT_STATE(end, IBV_QPS_ERR);
}

/* UCX fences with this READ. The key serves for nothing else. */
CASES(remote_access, flush_key, one_sided_operations)
{
	struct end *end = connect_pair(SETUP());
	struct request request = REQUEST(.opcode = row->opcode, .length = 8,
					 .remote = &(struct region){ 0, 0xff });

	if (end->requester && row->opcode == IBV_WR_RDMA_READ) {
		perform_request(HERE, end, request);
		request.length = 9;
	}
	expect_refusal(end, request, IBV_WC_REM_ACCESS_ERR);
}

/* Both ends: a SEND of `length` bytes fails on the receive that the responder has posted. */
static void expect_receive_fails(struct end *end, uint32_t length, enum ibv_wc_status at_requester,
				 enum ibv_wc_status at_responder)
{
	if (end->responder)
		post_receive(end, .id = WITNESS_ID);
	else
		fill_pattern(end->buffer, length, 1);
	meet(end->peer);
	if (end->requester)
		expect_request_fails(end, REQUEST(.opcode = IBV_WR_SEND, .length = length),
				     at_requester);
	meet(end->peer);
	if (end->responder) {
		EXPECT_COMPLETION(end->receive_cq, 0, at_responder);
		EXPECT_COMPLETION(end->receive_cq, WITNESS_ID, IBV_WC_WR_FLUSH_ERR);
		EXPECT_STATE(end, IBV_QPS_ERR);
		EXPECT(!becomes_readable(end->context->async_fd, 0));
	}
}

CASES(local_access, receive, flaws)
{
	enum { BEYOND_INLINE_SCATTER = 1000 }; /* mlx5 copies shorter ones without the key */
	struct end *end = connect_pair(SETUP());
	struct region region =
		flawed_region(end, row->flaw, IBV_ACCESS_LOCAL_WRITE, BEYOND_INLINE_SCATTER);

	if (end->responder)
		post_receive(end, .local = &region, .length = BEYOND_INLINE_SCATTER);
	expect_receive_fails(end, BEYOND_INLINE_SCATTER, IBV_WC_REM_OP_ERR, IBV_WC_LOC_PROT_ERR);
	if (end->responder)
		EXPECT_UNTOUCHED(end->buffer, 3 * LENGTH);
}

static const struct {
	const char *name;
	uint32_t room;
} short_receives[] = { { "empty", 0 }, { "one_packet", 100 }, { "many_packets", 64 * KIB } };

CASES(length, receive_too_short, short_receives)
{
	struct end *end = connect_pair(SETUP());

	if (end->responder)
		post_receive(end, .length = row->room);
	expect_receive_fails(end, row->room + 1, IBV_WC_REM_INV_REQ_ERR, IBV_WC_LOC_LEN_ERR);
	if (end->responder)
		EXPECT_UNTOUCHED(end->buffer + row->room, SMALL);
}

static const struct {
	const char *name;
	enum ibv_mtu requester, responder;
	enum ibv_wr_opcode opcode;
	uint32_t length;
} mtu_mismatches[] = {
	{ "send_from_the_larger", IBV_MTU_1024, IBV_MTU_512, IBV_WR_SEND, 513 },
	{ "send_from_the_smaller", IBV_MTU_512, IBV_MTU_1024, IBV_WR_SEND, 513 },
	{ "write_from_the_larger", IBV_MTU_1024, IBV_MTU_512, IBV_WR_RDMA_WRITE, 4096 },
	{ "write_from_the_smaller", IBV_MTU_512, IBV_MTU_1024, IBV_WR_RDMA_WRITE, 4096 },
};

/* It goes unnoticed for as long as messages fit the smaller MTU. */
CASES(length, mtu_mismatch, mtu_mismatches)
{
	struct end *end = fork_pair(SETUP());

	end->setup.mtu = end->requester ? row->requester : row->responder;
	connect_end(end);
	EXPECT_TRANSFER(end, row->opcode, .length = 512);
	if (end->responder)
		post_receive(end, .length = LENGTH);
	meet(end->peer);
	if (end->requester)
		expect_request_fails(end, REQUEST(.opcode = row->opcode, .length = row->length),
				     IBV_WC_REM_INV_REQ_ERR);
	meet(end->peer);
	EXPECT_STATE(end, IBV_QPS_ERR);
}

CASE(state, error_then_reset_allows_reuse)
{
	struct end *end = connect_pair(SETUP());

	expect_refusal(end, REQUEST(.opcode = IBV_WR_RDMA_WRITE, .remote_offset = GIB),
		       IBV_WC_REM_ACCESS_ERR);
	reconnect(end);
	EXPECT_DELIVERY(end);
	EXPECT_REPLY(end);
}
