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
