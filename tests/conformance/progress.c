/* Work completes, in order, with no help from the responding program. */
#include "end.h"

#include <pthread.h>

static const struct {
	const char *name;
	enum ibv_qp_type type;
	uint32_t messages, length;
	bool stopped;
} backlogs[] = {
	{ "blocked", IBV_QPT_RC, 16, SMALL, .stopped = false },
	{ "stopped", IBV_QPT_RC, 16, SMALL, .stopped = true },
	{ "stopped_uc", IBV_QPT_UC, 16, SMALL, .stopped = true },
	{ "stopped_ud", IBV_QPT_UD, 16, SMALL, .stopped = true },
	{ "stopped_48_mib_in_large_messages", IBV_QPT_RC, 768, 64 * KIB, .stopped = true },
	{ "stopped_32_mib_in_small_messages", IBV_QPT_RC, 16384, 2 * KIB, .stopped = true },
};

CASES(progress, sends_to_a_receiver_that_is, backlogs)
{
	size_t slot = GRH_SIZE + row->length;
	struct end *end = connect_pair(SETUP(.type = row->type, .depth = row->messages,
					     .buffer_size = row->messages * slot));

	for (uint32_t id = 0; end->responder && id < row->messages; id++)
		post_receive(end, .id = id, .offset = id * slot, .length = slot);
	meet(end->peer);
	if (end->requester) {
		if (row->stopped)
			stop_child(end->peer);
		for (uint32_t id = 0; id < row->messages; id++) {
			fill_pattern(end->buffer, row->length, id);
			perform(end, IBV_WR_SEND, .id = id, .length = row->length);
		}
		resume_child(end->peer);
	}
	meet(end->peer);
	for (uint32_t id = 0; end->responder && id < row->messages; id++) {
		EXPECT_EQ(EXPECT_RECEIVED(end, id).byte_len, header_size(end) + row->length);
		EXPECT_PATTERN(end->buffer + id * slot + header_size(end), row->length, id);
	}
}

CASE(progress, one_sided_requests_to_a_stopped_process)
{
	struct end *end = connect_pair(SETUP(.buffer_size = 3 * MIB));
	uint64_t *counter = (uint64_t *)(end->buffer + 2 * MIB);

	fill_pattern(end->buffer + end->requester * MIB, MIB, end->requester);
	meet(end->peer);
	if (end->requester) {
		stop_child(end->peer);
		perform(end, IBV_WR_RDMA_READ, .length = MIB);
		perform(end, IBV_WR_RDMA_WRITE, .length = MIB, .offset = MIB, .remote_offset = MIB);
		perform(end, IBV_WR_ATOMIC_FETCH_AND_ADD, .offset = 2 * MIB,
			.remote_offset = 2 * MIB, .compare_add = 5);
		perform(end, IBV_WR_ATOMIC_CMP_AND_SWP, .offset = 2 * MIB, .remote_offset = 2 * MIB,
			.compare_add = 5, .swap = 9);
		resume_child(end->peer);
	}
	meet(end->peer);
	EXPECT_PATTERN(end->buffer, MIB, false);
	EXPECT_PATTERN(end->buffer + MIB, MIB, true);
	EXPECT_EQ(*counter, end->requester ? 5 : 9);
}

enum { FIRST = 1, SECOND };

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
	enum { BEYOND_INLINE_SCATTER = 200 }; /* mlx5 keeps shorter ones in the CQ */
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
} last_words[] = {
	{ "small", IBV_QPT_RC, SMALL },
	{ "large", IBV_QPT_RC, MIB },
	{ "datagram", IBV_QPT_UD, SMALL },
};

CASES(survival, completed_send_outlives_its_sender, last_words)
{
	struct end *end = connect_pair(
		SETUP(.type = row->type, .child_requests = true, .buffer_size = 2 * MIB));

	if (end->responder)
		post_receive(end, .length = 2 * MIB);
	meet(end->peer);
	if (end->requester) {
		fill_pattern(end->buffer, row->length, 1);
		perform(end, IBV_WR_SEND, .length = row->length);
		raise(SIGKILL);
	}
	AWAIT(child_was_struck(end->peer));
	sleep_for(QUIET); /* lets the device clean up after it */
	EXPECT_RECEIVED(end, 0);
	EXPECT_PATTERN(end->buffer + header_size(end), row->length, 1);
}

static pthread_t main_thread;

static void transfer_every_way(struct end *end)
{
	EXPECT_TRANSFER(end, IBV_WR_RDMA_WRITE);
	EXPECT_TRANSFER(end, IBV_WR_RDMA_READ);
	EXPECT_TRANSFER(end, IBV_WR_SEND, .length = 4 * MIB);
}

static void *outlive_main_thread(void *end)
{
	EXPECT_OK(pthread_join(main_thread, NULL));
	sleep_for(QUIET); /* the join returns before the thread has let go of its memory */
	transfer_every_way(end);
	finish_process();
}

CASE(survival, memory_outlives_the_main_thread)
{
	struct end *end = connect_pair(SETUP(.buffer_size = 8 * MIB));
	pthread_t successor;

	transfer_every_way(end);
	if (end->responder) {
		main_thread = pthread_self();
		EXPECT_OK(pthread_create(&successor, NULL, outlive_main_thread, end));
		pthread_exit(NULL);
	}
	transfer_every_way(end);
}
