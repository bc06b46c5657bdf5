/* The order in which bytes reach memory, whether or not anybody polls. */
#include "end.h"

enum { FIRST = 1, SECOND };
enum { BEYOND_INLINE_SCATTER = 200 }; /* mlx5 keeps shorter ones in the CQ until they are polled */

/* Both ends: a SEND of the pattern FIRST to offset 0 has completed, and the receiver is unaware. */
static void leave_send_unpolled(struct end *end, uint32_t length)
{
	if (end->responder)
		post_receive(end, .length = length);
	meet(end->peer);
	if (end->requester) {
		fill_pattern(end->buffer, length, FIRST);
		perform(end, IBV_WR_SEND, .length = length);
	}
	meet(end->peer);
}

static const struct follower {
	const char *name;
	enum ibv_wr_opcode opcode;
	uint32_t length;
} followers[] = {
	{ "write", IBV_WR_RDMA_WRITE, SMALL },
	{ "read", IBV_WR_RDMA_READ, SMALL },
	{ "atomic", IBV_WR_ATOMIC_FETCH_AND_ADD, 8 },
	{ "small_send", IBV_WR_SEND, SMALL },
	{ "medium_send", IBV_WR_SEND, BEYOND_INLINE_SCATTER },
	{ "large_send", IBV_WR_SEND, 4 * MIB },
};

/* A request on `later` touches the bytes that an unpolled SEND on `end` has already filled. */
static void follow_unpolled_send(struct end *end, struct end *later, const struct follower *row)
{
	bool fetches = row->opcode == IBV_WR_RDMA_READ || is_atomic(row->opcode);
	uint64_t *first_word = (uint64_t *)end->buffer;

	leave_send_unpolled(end, SMALL);
	if (end->responder && is_send(row->opcode))
		post_receive(later, .length = row->length);
	meet(end->peer);
	if (end->requester) {
		fill_pattern(end->buffer, row->length, SECOND);
		perform(later, row->opcode, .length = row->length, .compare_add = 1);
	}
	meet(end->peer);
	if (end->responder) {
		/* With separate CQs, this polls the later SEND first. */
		if (is_send(row->opcode))
			EXPECT_RECEIVED(later, 0);
		EXPECT_RECEIVED(end, 0);
		*first_word -= is_atomic(row->opcode);
	}
	EXPECT_PATTERN(end->buffer, row->length, fetches ? FIRST : SECOND);
}

CASES(order, unpolled_send_then_same_qp, followers)
{
	struct end *end = connect_pair(SETUP(.buffer_size = 4 * MIB));
	follow_unpolled_send(end, end, row);
}

CASES(order, unpolled_send_then_other_qp, followers)
{
	struct end *end = connect_pair(SETUP(.buffer_size = 4 * MIB)), *other = clone_end(end);

	/* An adapter that carries short messages in the CQ (mlx5) places them in polling order. */
	if (!is_send(row->opcode) || row->length > SMALL)
		other->receive_cq = create_cq(end, 1);
	other->mr = register_memory(end, end->buffer, 4 * MIB, FULL_ACCESS);
	other->local.buffer = remote_region(other->mr);
	follow_unpolled_send(end, connect_end(other), row);
}

static void deregister(struct end *end)
{
	EXPECT_OK(ibv_dereg_mr(end->mr));
}

static void destroy_qp(struct end *end)
{
	EXPECT_OK(ibv_destroy_qp(end->qp));
}

static void reset_qp(struct end *end)
{
	EXPECT_OK(move_to(end, IBV_QPS_RESET));
}

static const struct {
	const char *name;
	void (*release)(struct end *);
} releases[] = { { "dereg_mr", deregister }, { "destroy_qp", destroy_qp }, { "reset", reset_qp } };

/* The buffer is then the program's again, so a later poll must leave it alone. */
CASES(order, unpolled_send_is_in_memory_after, releases)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_wc wc;

	leave_send_unpolled(end, BEYOND_INLINE_SCATTER);
	row->release(end);
	EXPECT_PATTERN(end->buffer, BEYOND_INLINE_SCATTER, FIRST);
	memset(end->buffer, 0, BEYOND_INLINE_SCATTER);
	poll_one(end->receive_cq, &wc);
	EXPECT_UNTOUCHED(end->buffer, BEYOND_INLINE_SCATTER);
}

CASE(order, write_is_in_memory_when_a_later_send_completes)
{
	struct end *end = connect_pair(SETUP(.buffer_size = MIB + PAGE));

	for (int round = 1; round <= 20; round++) {
		if (end->responder)
			post_receive(end, .offset = MIB);
		else
			memset(end->buffer, round, MIB);
		meet(end->peer);
		if (end->requester) {
			post(end, IBV_WR_RDMA_WRITE, .length = MIB, .unsignalled = true);
			perform(end, IBV_WR_SEND);
		} else {
			EXPECT_RECEIVED(end, 0);
			EXPECT_FILLED(end->buffer, MIB, round);
		}
	}
}

CASE(order, last_byte_of_a_write_lands_last)
{
	static const uint32_t lengths[] = { 9, 100, 1000, 4097, 20000, 256 * KIB + 3 };
	struct end *end = connect_pair(SETUP(.buffer_size = MIB));

	for (int round = 1; round <= 240; round++) {
		uint32_t length = lengths[round % COUNT(lengths)];
		_Atomic uint8_t *last = (_Atomic uint8_t *)&end->buffer[length - 1];

		note("%u bytes", length);
		if (end->requester)
			memset(end->buffer, round, length);
		meet(end->peer);
		if (end->requester) {
			perform(end, IBV_WR_RDMA_WRITE, .length = length);
			continue;
		}
		for (int spins = 0; spins < 100000 && *last != round; spins++)
			continue; /* a yield here would hide the moment */
		AWAIT(*last == round);
		EXPECT_FILLED(end->buffer, length, round);
	}
}

static const struct {
	const char *name;
	enum ibv_qp_type type;
	uint32_t length;
	bool with_srq;
} unpolled[] = {
	{ "rc", IBV_QPT_RC, BEYOND_INLINE_SCATTER, false },
	{ "rc_large", IBV_QPT_RC, 64 * KIB, false },
	{ "srq", IBV_QPT_RC, BEYOND_INLINE_SCATTER, true },
	{ "uc", IBV_QPT_UC, BEYOND_INLINE_SCATTER, false },
	{ "ud", IBV_QPT_UD, BEYOND_INLINE_SCATTER, false },
};

CASES(order, send_lands_without_a_poll, unpolled)
{
	struct end *end = connect_pair(SETUP(.type = row->type, .with_srq = row->with_srq));
	uint8_t *payload = end->buffer + header_size(end);

	for (int round = 1; round <= 6; round++) {
		if (end->responder)
			post_receive(end, .length = GRH_SIZE + row->length);
		/* Some follow the last at once, and some find the device idle. */
		if (round % 2)
			sleep_for(2 * QUIET);
		meet(end->peer);
		if (end->requester) {
			memset(end->buffer, round, row->length);
			perform(end, IBV_WR_SEND, .length = row->length);
		} else {
			AWAIT(((volatile uint8_t *)payload)[row->length - 1] == round);
			EXPECT_FILLED(payload, row->length, round);
		}
	}
}

static const struct follower signals[] = {
	{ "write", IBV_WR_RDMA_WRITE, 1 },
	{ "write_with_immediate", IBV_WR_RDMA_WRITE_WITH_IMM, 1 },
	{ "atomic", IBV_WR_ATOMIC_FETCH_AND_ADD, 8 },
	{ "large_send", IBV_WR_SEND, 4 * MIB },
	{ "read", IBV_WR_RDMA_READ, 8 },
	{ "empty_read", IBV_WR_RDMA_READ, 0 },
};

/* The later request goes to other bytes, and is all that tells the receiver. */
CASES(order, unpolled_send_is_in_memory_before_a_later, signals)
{
	enum { FLAG = 4096, ROUNDS = 20 };
	struct end *end = connect_pair(SETUP(.buffer_size = 5 * MIB));

	for (int round = 1; round <= ROUNDS; round++) {
		/* A new QP has learnt nothing about its receiver. */
		reconnect(end);
		if (end->responder) {
			post_receive(end, .length = BEYOND_INLINE_SCATTER);
			if (consumes_receive(row->opcode))
				post_receive(end, .offset = FLAG, .length = row->length);
		} else {
			memset(end->buffer, round, FLAG + 1);
		}
		meet(end->peer);
		if (end->requester) {
			post(end, IBV_WR_SEND, .length = BEYOND_INLINE_SCATTER, .unsignalled = true);
			perform(end, row->opcode, .length = row->length, .offset = FLAG,
				.remote_offset = FLAG, .compare_add = 1);
		}
		if (row->opcode == IBV_WR_RDMA_READ)
			meet(end->peer);
		else if (end->responder)
			AWAIT(((volatile uint8_t *)end->buffer)[FLAG] == round);
		EXPECT_FILLED(end->buffer, BEYOND_INLINE_SCATTER, round);
	}
}

static const struct follower fetches[] = {
	{ "read", IBV_WR_RDMA_READ, BEYOND_INLINE_SCATTER },
	{ "atomic", IBV_WR_ATOMIC_FETCH_AND_ADD, 8 },
};

CASES(order, unpolled_send_then_the_receivers_own, fetches)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_mr *mr = register_memory(end, map_private(PAGE), PAGE, IBV_ACCESS_LOCAL_WRITE);
	struct region local = local_region(mr);

	fill_pattern(end->buffer + KIB, row->length, SECOND);
	if (end->responder)
		post_receive(end, .local = &local, .length = BEYOND_INLINE_SCATTER);
	meet(end->peer);
	if (end->requester)
		perform(end, IBV_WR_SEND, .length = BEYOND_INLINE_SCATTER);
	meet(end->peer);
	if (end->requester)
		return;
	perform(end, row->opcode, .local = &local, .length = row->length, .remote_offset = KIB);
	EXPECT_RECEIVED(end, 0);
	EXPECT_PATTERN(mr->addr, row->length, SECOND);
}

CASE(order, sends_to_one_buffer_through_many_cqs)
{
	enum { QPS = 7 };
	struct end *end = fork_pair(SETUP()), *ends[QPS];

	end->mr = register_memory(end, end->buffer, PAGE, IBV_ACCESS_LOCAL_WRITE);
	for (int i = 0; i < QPS; i++) {
		ends[i] = clone_end(end);
		ends[i]->receive_cq = create_cq(end, 4);
		connect_end(ends[i]);
	}
	/* The first SEND of a QP may take another path than later ones. */
	for (int round = 0; round < 3; round++) {
		for (int i = 0; end->responder && i < QPS; i++)
			post_receive(ends[i], .length = BEYOND_INLINE_SCATTER);
		meet(end->peer);
		for (int i = 0; end->requester && i < QPS; i++) {
			memset(end->buffer, round * QPS + i, BEYOND_INLINE_SCATTER);
			perform(ends[i], IBV_WR_SEND, .length = BEYOND_INLINE_SCATTER);
		}
		meet(end->peer);
		for (int i = QPS - 1; end->responder && i >= 0; i--)
			EXPECT_RECEIVED(ends[i], 0);
		EXPECT_FILLED(end->buffer, BEYOND_INLINE_SCATTER, round * QPS + QPS - 1);
	}
}

static const struct follower rails[] = {
	{ "write", IBV_WR_RDMA_WRITE, 1 },
	{ "send", IBV_WR_SEND, 1 },
};

/* Data goes over one connection, and once that has completed, word of it over another. */
CASES(order, completed_send_is_in_memory_before_another_qps, rails)
{
	enum { FLAG = 4096 };
	struct end *data = connect_pair(SETUP()), *control = clone_end(data);

	control->receive_cq = create_cq(data, 4);
	connect_end(control);
	for (int round = 1; round <= 10; round++) {
		reconnect(data);
		if (data->responder) {
			post_receive(data, .length = BEYOND_INLINE_SCATTER);
			post_receive(control, .offset = FLAG);
		} else {
			memset(data->buffer, round, FLAG + 1);
		}
		meet(data->peer);
		if (data->requester) {
			perform(data, IBV_WR_SEND, .length = BEYOND_INLINE_SCATTER);
			perform(control, row->opcode, .length = 1, .offset = FLAG, .remote_offset = FLAG);
		} else if (is_send(row->opcode)) {
			EXPECT_RECEIVED(control, 0);
		}
		AWAIT(((volatile uint8_t *)data->buffer)[FLAG] == round);
		EXPECT_FILLED(data->buffer, BEYOND_INLINE_SCATTER, round);
	}
}

CASE(order, completed_send_outlives_its_receiver_in_shared_memory)
{
	uint8_t *log = map_shared(PAGE);
	struct end *end = connect_pair(SETUP());
	struct region region = local_region(register_memory(end, log, PAGE, IBV_ACCESS_LOCAL_WRITE));

	if (end->responder)
		post_receive(end, .local = &region, .length = BEYOND_INLINE_SCATTER);
	meet(end->peer);
	if (end->responder)
		return;
	fill_pattern(end->buffer, BEYOND_INLINE_SCATTER, FIRST);
	perform(end, IBV_WR_SEND, .length = BEYOND_INLINE_SCATTER);
	kill_child(end->peer);
	EXPECT_PATTERN(log, BEYOND_INLINE_SCATTER, FIRST);
}

CASE(order, unpolled_send_then_write_to_another_address_of_its_page)
{
	struct end *end = connect_pair(SETUP());
	uint8_t *page = map_shared(PAGE), *mirror = mremap(page, 0, PAGE, MREMAP_MAYMOVE);
	struct region region = local_region(register_memory(end, page, PAGE, FULL_ACCESS));

	offer_region(end, remote_region(register_memory(end, mirror, PAGE, FULL_ACCESS)));
	if (end->responder)
		post_receive(end, .local = &region, .length = BEYOND_INLINE_SCATTER);
	meet(end->peer);
	if (end->requester) {
		perform(end, IBV_WR_SEND, .length = BEYOND_INLINE_SCATTER);
		fill_pattern(end->buffer, BEYOND_INLINE_SCATTER, SECOND);
		perform(end, IBV_WR_RDMA_WRITE, .length = BEYOND_INLINE_SCATTER);
	}
	meet(end->peer);
	if (end->responder) {
		EXPECT_RECEIVED(end, 0);
		EXPECT_PATTERN(page, BEYOND_INLINE_SCATTER, SECOND);
	}
}
