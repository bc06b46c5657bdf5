/* A requester that is stopped in mid-stream holds nobody up, and lands nothing late. */
#include "end.h"

enum { ROUNDS = 24, WINDOW = 16, RECEIVES = 512, PAYLOAD = 0xaa, MINE = 0x55 };

static volatile sig_atomic_t resumed;

static void on_resume(int signal)
{
	resumed = signal == SIGCONT;
}

/* Posts until this process has been stopped and resumed. Returns how many requests it posted. */
static uint64_t stream_through_a_stop(struct end *end, struct request request, int round)
{
	uint64_t posted = 0, completed = 0;
	struct ibv_wc wc;

	resumed = false;
	signal(SIGCONT, on_resume);
	strike_self_soon(SIGSTOP, round);
	while (!resumed) {
		if (posted < completed + WINDOW) {
			EXPECT_OK(try_send_request(end, request));
			posted++;
		}
		completed += poll_one(end->send_cq, &wc);
	}
	for (; completed < posted; completed++)
		NEXT_COMPLETION(end->send_cq);
	return posted;
}

static struct end *fork_streamer(uint32_t length)
{
	/* The time-out ends the requests that are left when the responder's QP fails. */
	struct end *end = fork_pair(SETUP(.child_requests = true, .buffer_size = length,
					  .depth = RECEIVES, .timeout = 10, .retry_cnt = 2));
	memset(end->buffer, PAYLOAD, length);
	return end;
}

/* The responder takes its buffer back, lets the requester go on, and finds it unchanged. */
static void expect_nothing_lands(struct end *end)
{
	memset(end->buffer, MINE, end->setup.buffer_size);
	resume_child(end->peer);
	meet(end->peer);
	EXPECT_FILLED(end->buffer, end->setup.buffer_size, MINE);
}

static const struct {
	const char *name;
	uint32_t length;
} lengths[] = { { "small", 8 }, { "medium", 4 * KIB }, { "large", 256 * KIB } };

CASES(stopped_peer, no_write_lands_after_dereg, lengths)
{
	struct end *end = fork_streamer(row->length);

	for (int round = 0; round < ROUNDS; round++) {
		note("round %d", round);
		struct ibv_mr *mr = register_memory(end, end->buffer, row->length, FULL_ACCESS);
		end->local.buffer = remote_region(mr);
		connect_end(end);
		if (end->requester) {
			stream_through_a_stop(
				end, REQUEST(.opcode = IBV_WR_RDMA_WRITE, .length = row->length),
				round);
			meet(end->peer);
		} else {
			AWAIT(child_was_struck(end->peer));
			EXPECT_OK(ibv_dereg_mr(mr));
			expect_nothing_lands(end);
		}
	}
}

CASES(stopped_peer, flush_returns_every_receive, lengths)
{
	struct end *end = fork_streamer(row->length);

	for (int round = 0; round < ROUNDS; round++) {
		note("round %d", round);
		connect_end(end);
		for (int id = 0; end->responder && id < RECEIVES; id++)
			post_receive(end, .id = id, .length = row->length);
		meet(end->peer);
		if (end->requester) {
			stream_through_a_stop(
				end, REQUEST(.opcode = IBV_WR_SEND, .length = row->length), round);
			meet(end->peer);
			continue;
		}
		AWAIT(child_was_struck(end->peer));
		EXPECT_OK(move_to(end, IBV_QPS_ERR));
		bool flushing = false;
		for (int id = 0; id < RECEIVES; id++) {
			struct ibv_wc wc = NEXT_COMPLETION(end->receive_cq);
			flushing |= wc.status != IBV_WC_SUCCESS;
			EXPECT_STATUS(wc, flushing ? IBV_WC_WR_FLUSH_ERR : IBV_WC_SUCCESS);
			EXPECT_EQ(wc.wr_id, id);
		}
		expect_nothing_lands(end);
	}
}

/* The requester spends nearly all its time in a post, so that is where it stops. */
CASE(stopped_peer, destroyed_queues_are_freed)
{
	enum { CQS = 6000, ENTRIES = 256 };
	struct end *end = connect_pair(SETUP(.child_requests = true, .buffer_size = 4 * MIB));

	memset(end->buffer, end->requester ? PAYLOAD : 0, 4 * MIB);
	meet(end->peer);
	while (end->requester)
		perform(end, IBV_WR_RDMA_WRITE, .length = 4 * MIB);
	AWAIT(*(volatile uint8_t *)end->buffer == PAYLOAD);
	stop_child(end->peer);
	for (int round = 0; round < CQS; round++) {
		note("round %d", round);
		EXPECT_OK(ibv_destroy_cq(create_cq(end, ENTRIES)));
	}
	kill_child(end->peer);
}

/* The target's owner adds through a QP of its own, to the upper half of the counter. */
CASE(stopped_peer, atomics_of_others_go_on)
{
	const uint64_t upper_one = 1ULL << 32;
	struct end *end = connect_pair(SETUP(.child_requests = true)), *own = clone_end(end);
	uint64_t streamed = 0;

	create_qp(own);
	own->remote = own->local;
	advance_to(own, IBV_QPS_RTS);
	for (int round = 0; round < 4 * ROUNDS; round++) {
		note("round %d", round);
		if (end->requester) {
			streamed += stream_through_a_stop(
				end,
				REQUEST(.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 1),
				round);
			tell(end->peer, &streamed, sizeof(streamed));
		} else {
			AWAIT(child_was_struck(end->peer));
			perform(own, IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = upper_one,
				.offset = 8);
			resume_child(end->peer);
			hear(end->peer, &streamed, sizeof(streamed));
			EXPECT_EQ(*(uint64_t *)end->buffer, (round + 1) * upper_one + streamed);
		}
		meet(end->peer);
	}
}

CASE(order, no_write_lands_after_dereg_under_traffic)
{
	enum { LENGTH = 256 * KIB };
	struct end *end = fork_pair(SETUP(.buffer_size = LENGTH));

	for (int round = 0; round < ROUNDS; round++) {
		note("round %d", round);
		struct ibv_mr *mr = register_memory(end, end->buffer, LENGTH, FULL_ACCESS);
		memset(end->buffer, end->requester ? PAYLOAD : 0, LENGTH);
		end->local.buffer = remote_region(mr);
		connect_end(end);
		if (end->requester) {
			struct ibv_wc wc;
			do {
				post(end, IBV_WR_RDMA_WRITE, .length = LENGTH);
				wc = NEXT_COMPLETION(end->send_cq);
			} while (wc.status == IBV_WC_SUCCESS);
			EXPECT_STATUS(wc, IBV_WC_REM_ACCESS_ERR);
			meet(end->peer);
		} else {
			AWAIT(*(volatile uint8_t *)end->buffer == PAYLOAD);
			EXPECT_OK(ibv_dereg_mr(mr));
			expect_nothing_lands(end);
		}
	}
}
