/* Threads that share objects, processes that share a counter, and fork. */
#include "end.h"

#include <pthread.h>
#include <spawn.h>
#include <sys/wait.h>

enum { THREADS = 4, MESSAGES_EACH = 500, MESSAGES = THREADS * MESSAGES_EACH };

struct worker {
	struct end *end;
	int index;
	pthread_t thread;
};

static void run_workers(struct end *end, void *(*work)(void *))
{
	struct worker workers[THREADS];

	for (int i = 0; i < THREADS; i++) {
		workers[i] = (struct worker){ .end = end, .index = i };
		EXPECT_OK(pthread_create(&workers[i].thread, NULL, work, &workers[i]));
	}
	for (int i = 0; i < THREADS; i++)
		EXPECT_OK(pthread_join(workers[i].thread, NULL));
}

static atomic_int times_completed[MESSAGES], times_arrived[MESSAGES];

/* Each thread posts its share, and polls as many completions, whoever posted them. */
static void *post_and_poll(void *argument)
{
	struct worker *worker = argument;
	struct end *end = worker->end;

	for (int id = worker->index; id < MESSAGES; id += THREADS) {
		if (end->requester) {
			fill_pattern(end->buffer + id * SMALL, SMALL, id);
			post(end, IBV_WR_SEND_WITH_IMM, .id = id, .offset = id * SMALL,
			     .immediate = id);
		} else {
			post_receive(end, .id = id, .offset = id * SMALL, .length = SMALL);
		}
		struct ibv_wc wc = NEXT_COMPLETION(end->requester ? end->send_cq : end->receive_cq);
		EXPECT_STATUS(wc, IBV_WC_SUCCESS);
		EXPECT_LE(wc.wr_id, MESSAGES - 1);
		EXPECT_EQ(times_completed[wc.wr_id]++, 0);
		if (end->responder) {
			EXPECT_LE(wc.imm_data, MESSAGES - 1);
			EXPECT_EQ(times_arrived[wc.imm_data]++, 0);
			EXPECT_PATTERN(end->buffer + wc.wr_id * SMALL, SMALL, wc.imm_data);
		}
	}
	return NULL;
}

CASES(threads, share_a_qp_and_cq, receive_queues)
{
	run_workers(connect_pair(SETUP(.with_srq = row->with_srq, .min_rnr_timer = 1)),
		    post_and_poll);
}

static void *create_use_and_destroy(void *argument)
{
	struct worker *worker = argument;
	struct end *end = clone_end(worker->end);

	end->buffer += worker->index * PAGE;
	for (int round = 0; round < 25; round++) {
		end->send_cq = end->receive_cq = create_cq(end, 4);
		end->mr = register_memory(end, end->buffer, PAGE, FULL_ACCESS);
		end->local.buffer = remote_region(end->mr);
		create_qp(end);
		end->remote = end->local;
		advance_to(end, IBV_QPS_RTS);
		fill_pattern(end->buffer, SMALL, round);
		perform(end, IBV_WR_RDMA_WRITE, .remote_offset = SMALL);
		EXPECT_PATTERN(end->buffer + SMALL, SMALL, round);
		EXPECT_OK(ibv_destroy_qp(end->qp));
		EXPECT_OK(ibv_dereg_mr(end->mr));
		EXPECT_OK(ibv_destroy_cq(end->send_cq));
	}
	return NULL;
}

CASE(threads, create_and_destroy_objects)
{
	run_workers(open_end(SETUP(.buffer_size = THREADS * PAGE), NULL), create_use_and_destroy);
}

/* Returns the value that the increment replaced. */
static uint64_t increment(struct end *end, enum ibv_wr_opcode opcode)
{
	volatile uint64_t *fetched = (uint64_t *)end->buffer;

	for (;;) {
		uint64_t guess = *fetched;
		bool adds = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
		perform(end, opcode, .compare_add = adds ? 1 : guess, .swap = guess + 1);
		if (adds || *fetched == guess)
			return *fetched;
	}
}

/* Each process uses a key of its own for the counter, and one of them compares and swaps. */
CASE(atomic, from_several_processes)
{
	enum { PROCESSES = 4, INCREMENTS = 2000, TOTAL = PROCESSES * INCREMENTS };
	atomic_int *times_fetched = map_shared(TOTAL * sizeof(*times_fetched));
	struct peer *peers[PROCESSES];
	int index = fork_peers(peers, PROCESSES);
	struct end *end = open_end(SETUP(.child_requests = true), peers[0]);

	if (end->requester) {
		meet(connect_end(end)->peer);
		for (int i = 0; i < INCREMENTS; i++) {
			uint64_t value = increment(end, index == 0 ? IBV_WR_ATOMIC_CMP_AND_SWP :
								     IBV_WR_ATOMIC_FETCH_AND_ADD);
			EXPECT(value < TOTAL);
			EXPECT_EQ(times_fetched[value]++, 0);
		}
		meet(end->peer);
		return;
	}
	for (int i = 0; i < PROCESSES; i++) {
		end->peer = peers[i];
		end->local.buffer =
			remote_region(register_memory(end, end->buffer, 8, FULL_ACCESS));
		connect_end(end);
	}
	for (int i = 0; i < 2 * PROCESSES; i++) /* the start, then the finish */
		meet(peers[i % PROCESSES]);
	EXPECT_EQ(*(uint64_t *)end->buffer, TOTAL);
}

static void exit_at_once(struct end *end)
{
	(void)end;
}

static void overwrite_the_buffer(struct end *end)
{
	memset(end->buffer, 0xff, end->setup.buffer_size);
}

static void exec_a_program(struct end *end)
{
	(void)end;
	EXPECT_SYSTEM_OK(execlp("true", "true", NULL));
}

static void use_the_device(struct end *inherited)
{
	struct end *end = open_lone_end(inherited->setup);

	advance_to(end, IBV_QPS_RTS);
	fill_pattern(end->buffer, SMALL, 9);
	perform(end, IBV_WR_RDMA_WRITE, .remote_offset = SMALL);
	EXPECT_PATTERN(end->buffer + SMALL, SMALL, 9);
}

static void create_on_the_inherited_device(struct end *inherited)
{
	struct end *end = clone_end(inherited);

	end->pd = CREATED(ibv_alloc_pd(end->context));
	end->send_cq = end->receive_cq = create_cq(end, 4);
	end->mr = register_memory(end, end->buffer, PAGE, FULL_ACCESS);
	EXPECT(end->pd->context == inherited->context);
	EXPECT_OK(ibv_dereg_mr(end->mr));
	EXPECT_OK(ibv_destroy_cq(end->send_cq));
	EXPECT_OK(ibv_dealloc_pd(end->pd));
}

static const struct {
	const char *name;
	void (*run)(struct end *);
} children[] = {
	{ "exits", exit_at_once },
	{ "overwrites_its_copy", overwrite_the_buffer },
	{ "execs", exec_a_program },
	{ "opens_the_device", use_the_device },
	{ "creates_on_the_inherited_device", create_on_the_inherited_device },
};

static void expect_working(struct end *end)
{
	EXPECT_TRANSFER(end, IBV_WR_RDMA_WRITE, .length = 64 * KIB);
	EXPECT_TRANSFER(end, IBV_WR_RDMA_READ, .length = 64 * KIB);
	EXPECT_REPLY(end);
}

static void expect_clean_exit(pid_t child)
{
	int wait_status;

	EXPECT_SYSTEM_OK(waitpid(child, &wait_status, 0));
	EXPECT_EQ(wait_status, 0);
}

/* Both ends fork, the responder with a completion that it has not polled. */
CASES(fork, child, children)
{
	struct end *end = connect_pair(SETUP());
	uint8_t *message = end->buffer + 100 * KIB;

	if (end->requester) {
		fill_pattern(message, SMALL, 1);
		perform(end, IBV_WR_SEND, .offset = 100 * KIB);
	} else {
		post_receive(end, .offset = 100 * KIB);
	}
	meet(end->peer);
	pid_t child = fork();
	if (child == 0) {
		row->run(end);
		exit(EXIT_SUCCESS);
	}
	expect_clean_exit(child);
	if (end->responder)
		EXPECT_RECEIVED(end, 0);
	EXPECT_PATTERN(message, SMALL, 1);
	expect_working(end);
}

CASE(fork, child_lives_on)
{
	struct end *end = connect_pair(SETUP());

	if (fork_peer()->is_parent) {
		sleep_for(QUIET);
		EXPECT_UNTOUCHED(end->buffer, end->setup.buffer_size);
		return;
	}
	expect_working(end);
}

CASE(fork, posix_spawn_after_ibv_fork_init)
{
	pid_t child;

	EXPECT_OK(ibv_fork_init());
	EXPECT_NE(ibv_is_fork_initialized(), IBV_FORK_DISABLED);
	struct end *end = connect_pair(SETUP());
	EXPECT_OK(posix_spawnp(&child, "true", NULL, NULL, (char *[]){ "true", NULL }, environ));
	expect_clean_exit(child);
	expect_working(end);
}
