/*
 * Many objects, many processes and large sizes, with every byte checked. It prints figures as
 * "NAME VALUE" for scripts/benchmark-scale, and judges none of them.
 *
 *   scale mesh PROCESSES QPS_EACH    PROCESSES is a power of two; each QP has an MR of its own
 *   scale crowd QPS                  all wait for one SRQ, and their events are never read
 *   scale pollers PROCESSES TRIPS    pairs that never sleep, on two cores
 *   scale message BYTES              a SEND, a WRITE and a READ
 *   scale region BYTES
 */
#include "common.h"

#include <pthread.h>
#include <sched.h>

/* What one end of a connection shows the other. */
struct card {
	uint32_t qpn;
	struct remote memory;
};

static struct card *cards;
static pthread_barrier_t *barrier;
static unsigned rank;

/* Returns in each of the new processes. The first only waits, so that a failure ends them all. */
static void start(unsigned processes, size_t card_count)
{
	pthread_barrierattr_t shared;

	cards = map(card_count * sizeof *cards, MAP_SHARED);
	barrier = map(sizeof *barrier, MAP_SHARED);
	pthread_barrierattr_init(&shared);
	pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
	pthread_barrier_init(barrier, &shared, processes);
	for (rank = 0; rank < processes; rank++)
		if (fork_bound() == 0)
			return;
	expect_children_to_succeed();
	exit(0);
}

/* Waits for all, and reports the seconds since the last meeting if they have a name. */
static void meet(const char *name)
{
	static double last;

	pthread_barrier_wait(barrier);
	if (name && rank == 0)
		printf("%s %.9f\n", name, now() - last);
	last = now();
}

static struct ibv_cq *create_cq(struct ibv_pd *pd, int depth, bool sleeps)
{
	struct ibv_comp_channel *channel = sleeps ? ibv_create_comp_channel(pd->context) : NULL;
	struct ibv_cq *cq = ibv_create_cq(pd->context, depth, NULL, channel, 0);

	CHECK(cq && !channel == !sleeps);
	return cq;
}

struct link {
	struct ibv_qp *qp;
	struct ibv_mr *mr;
};

struct words {
	uint64_t sent, received, written;
};

/* For QPs that are connected to themselves. Takes `spread` of them in turn. */
static double time_sends(struct link *links, struct words *words, unsigned spread)
{
	enum { SENDS = 500000 };
	double start = now();

	for (unsigned number = 0; number < SENDS; number++) {
		unsigned index = number % spread;
		struct link *link = &links[index];

		words[index].sent = number;
		RECEIVE(link->qp, 0, part(link->mr, offsetof(struct words, received), 8));
		POST(link->qp, IBV_WR_SEND, 0, part(link->mr, 0, 8), NOWHERE);
		next_success(link->qp->send_cq);
		next_success(link->qp->send_cq);
		CHECK(words[index].received == number);
	}
	return (now() - start) / SENDS;
}

/* The shared CQ grows with the QPs, and a longer ring of completions is slower to walk. */
static double time_sends_apart(struct ibv_pd *pd)
{
	static struct words words;
	struct link link = { create_rc(pd, create_cq(pd, 64, false), 2),
			     pin(pd, &words, sizeof words, ACCESS) };

	connect_rc(link.qp, link.qp->qp_num);
	return time_sends(&link, &words, 1);
}

static double time_empty_polls(struct ibv_cq *cq)
{
	enum { POLLS = 2000000 };
	double start = now();
	struct ibv_wc wc;

	for (int poll = 0; poll < POLLS; poll++)
		CHECK(!poll_one(cq, &wc));
	return (now() - start) / POLLS;
}

static void mesh(unsigned processes, unsigned each)
{
	start(processes, (size_t)processes * each);
	struct link *links = calloc(each, sizeof *links);
	struct words *words = calloc(each, sizeof *words);
	struct ibv_pd *pd = open_pd();
	struct ibv_cq *cq = create_cq(pd, 3 * each, processes > 1);
#define PEER(index) ((processes > 1 ? rank ^ (1 + (index) % (processes - 1)) : 0) * each + (index))

	meet(NULL);
	for (unsigned index = 0; index < each; index++)
		links[index].mr = pin(pd, &words[index], sizeof *words, ACCESS);
	meet("register");
	for (unsigned index = 0; index < each; index++) {
		links[index].qp = create_rc(pd, cq, 2);
		cards[rank * each + index] =
			(struct card){ links[index].qp->qp_num, remote_of(links[index].mr) };
	}
	meet("create");
	for (unsigned index = 0; index < each; index++)
		connect_rc(links[index].qp, cards[PEER(index)].qpn);
	meet("connect");

	for (unsigned index = 0; index < each; index++) {
		struct link *link = &links[index];
		struct remote target = cards[PEER(index)].memory;

		words[index].sent = mix(rank * each + index);
		target.address += offsetof(struct words, written);
		RECEIVE(link->qp, index, part(link->mr, offsetof(struct words, received), 8));
		POST(link->qp, IBV_WR_RDMA_WRITE, index, part(link->mr, 0, 8), target);
		POST(link->qp, IBV_WR_SEND, index, part(link->mr, 0, 8), NOWHERE);
	}
	for (unsigned left = 3 * each; left > 0; left--) {
		struct ibv_wc wc = next_success(cq);
		CHECK(wc.qp_num == links[wc.wr_id].qp->qp_num);
	}
	for (unsigned index = 0; index < each; index++)
		CHECK(words[index].received == mix(PEER(index)) &&
		      words[index].written == mix(PEER(index)));
	meet("exchange");

	if (processes == 1) {
		printf("send_apart %.12f\n", time_sends_apart(pd));
		printf("send_on_one %.12f\n", time_sends(links, words, 1));
		printf("send_on_each %.12f\n", time_sends(links, words, each));
		printf("empty_poll %.12f\n", time_empty_polls(cq));
	}
	if (rank == 0)
		checkpoint("full");
	/* In no order, which leaves the most holes in the fabric's memory. */
	for (uint64_t left = each, state = rank; left > 1; left--) {
		struct link *other = &links[draw(&state, left)], last = links[left - 1];
		links[left - 1] = *other;
		*other = last;
	}
	meet(NULL);
	for (unsigned index = 0; index < each; index++)
		CHECK(ibv_destroy_qp(links[index].qp) == 0 && ibv_dereg_mr(links[index].mr) == 0);
	meet("destroy");
}

static void crowd(unsigned count)
{
	enum { RECEIVES = 64 };
	static uint64_t inbox[RECEIVES];

	start(1, 1);
	struct ibv_pd *pd = open_pd();
	struct ibv_qp **qps = calloc(count, sizeof *qps);
	uint64_t *numbers = calloc(count, sizeof *numbers);
	struct ibv_mr *source = pin(pd, numbers, count * sizeof *numbers, 0);
	struct ibv_mr *target = pin(pd, inbox, sizeof inbox, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_qp_init_attr attributes = rc_attributes(create_cq(pd, 2 * count, false), 1);

	attributes.srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { RECEIVES, 1, 0 } });
	for (unsigned index = 0; index < count; index++) {
		CHECK(attributes.srq && (qps[index] = ibv_create_qp(pd, &attributes)));
		numbers[index] = qps[index]->qp_num;
		connect_rc(qps[index], numbers[index]);
	}
	meet(NULL);
	for (unsigned index = 0; index < count; index++)
		POST(qps[index], IBV_WR_SEND, 0, part(source, 8 * index, 8), NOWHERE);
	for (int slot = 0; slot < RECEIVES; slot++)
		SHARED_RECEIVE(attributes.srq, slot, part(target, 8 * slot, 8));
	for (unsigned left = 2 * count; left > 0; left--) {
		struct ibv_wc wc = next_success(attributes.send_cq);
		if (wc.opcode != IBV_WC_RECV)
			continue;
		CHECK(inbox[wc.wr_id] == wc.qp_num);
		SHARED_RECEIVE(attributes.srq, wc.wr_id, part(target, 8 * wc.wr_id, 8));
	}
	meet("exchange");
	for (unsigned index = 0; index < count; index++)
		fail_qp(qps[index]);
	for (unsigned index = 0; index < count; index++)
		CHECK(ibv_destroy_qp(qps[index]) == 0);
	meet("destroy");
}

static void keep_to_two_cores(void)
{
	cpu_set_t cores;

	CHECK(sched_getaffinity(0, sizeof cores, &cores) == 0);
	for (int core = CPU_SETSIZE - 1; CPU_COUNT(&cores) > 2; core--)
		CPU_CLR(core, &cores);
	CHECK(sched_setaffinity(0, sizeof cores, &cores) == 0);
}

/* Connects to the process whose rank differs in the lowest bit. */
static struct link pair_up(void *bytes, size_t length, int access, bool sleeps)
{
	struct ibv_pd *pd = open_pd();
	struct link link = { create_rc(pd, create_cq(pd, 4, sleeps), 2), NULL };

	meet(NULL);
	link.mr = pin(pd, bytes, length, access);
	cards[rank] = (struct card){ link.qp->qp_num, remote_of(link.mr) };
	meet("register");
	connect_rc(link.qp, cards[rank ^ 1].qpn);
	meet(NULL);
	return link;
}

static void pollers(unsigned processes, unsigned trips)
{
	static struct words words;

	keep_to_two_cores();
	start(processes, processes);
	struct link link = pair_up(&words, sizeof words, ACCESS, false);
	double first = now(), last = first, longest = 0;

	for (unsigned trip = 0; trip < trips; trip++) {
		words.sent = mix(trip) + rank;
		RECEIVE(link.qp, 0, part(link.mr, offsetof(struct words, received), 8));
		if (rank % 2)
			next_success(link.qp->recv_cq);
		POST(link.qp, IBV_WR_SEND, 0, part(link.mr, 0, 8), NOWHERE);
		for (int left = 2 - rank % 2; left > 0; left--)
			next_success(link.qp->send_cq);
		CHECK(words.received == mix(trip) + (rank ^ 1));
		double time = now();
		longest = time - last > longest ? time - last : longest;
		last = time;
	}
	if (rank % 2 == 0)
		printf("pair %.9f\nlongest_trip %.9f\n", last - first, longest);
	meet(NULL);
}

static void fill(uint64_t *words, size_t bytes, uint64_t seed)
{
	for (size_t index = 0; index < bytes / 8; index++)
		words[index] = (index + 1) * (2 * seed + 1);
}

static void expect_filled(const uint64_t *words, size_t bytes, uint64_t seed)
{
	for (size_t index = 0; index < bytes / 8; index++)
		CHECK(words[index] == (index + 1) * (2 * seed + 1));
}

static void message(size_t bytes)
{
	static const struct {
		const char *name;
		enum ibv_wr_opcode opcode;
		unsigned source;
	} steps[] = {
		{ "send", IBV_WR_SEND, 0 },
		{ "write", IBV_WR_RDMA_WRITE, 0 },
		{ "read", IBV_WR_RDMA_READ, 1 },
	};

	start(2, 2);
	uint64_t *words = map(bytes, MAP_PRIVATE);
	struct link link = pair_up(words, bytes, ACCESS, true);

	for (size_t step = 0; step < COUNT(steps); step++) {
		bool receives = rank == 1 && steps[step].opcode == IBV_WR_SEND;

		if (rank == steps[step].source)
			fill(words, bytes, step);
		if (receives)
			RECEIVE(link.qp, 0, part(link.mr, 0, bytes));
		meet(NULL);
		if (rank == 0)
			POST(link.qp, steps[step].opcode, 0, part(link.mr, 0, bytes), cards[1].memory);
		if (rank == 0 || receives) {
			struct ibv_wc wc = next_success(link.qp->send_cq);
			CHECK(!receives || wc.byte_len == bytes);
		}
		meet(steps[step].name);
		expect_filled(words, bytes, step);
		meet(NULL);
	}
}

/* Pinned pages that can be written would all be resident, so the pinned region is only read. */
static void region(size_t bytes)
{
	enum { PIECES = 64 };

	start(2, 3);
	size_t length = rank ? bytes : MIB;
	void *memory = map(length, MAP_PRIVATE);
	struct link link = pair_up(memory, length, rank ? IBV_ACCESS_REMOTE_READ : ACCESS, true);
#define OFFSET(piece) ((bytes - MIB) / (PIECES - 1) * (piece) / 8 * 8)

	if (rank == 1)
		cards[2].memory = remote_of(pin(link.qp->pd, memory, bytes, ACCESS | IBV_ACCESS_ON_DEMAND));
	meet(NULL);
	for (int piece = 0; rank == 0 && piece < 2 * PIECES; piece++) {
		bool writes = piece < PIECES;
		struct remote target = cards[writes ? 2 : 1].memory;

		target.address += OFFSET(piece % PIECES);
		fill(memory, MIB, piece);
		POST(link.qp, writes ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, 0, part(link.mr, 0, MIB),
		     target);
		next_success(link.qp->send_cq);
		expect_filled(memory, MIB, piece % PIECES);
	}
	meet(NULL);
	for (int piece = 0; rank == 1 && piece < PIECES; piece++)
		expect_filled(memory + OFFSET(piece), MIB, piece);
	meet(NULL);
	CHECK(ibv_dereg_mr(link.mr) == 0);
	meet("deregister");
}

int main(int count, char **words)
{
	size_t first = count > 2 ? strtoull(words[2], NULL, 0) : 0;

	if (count == 4 && !strcmp(words[1], "mesh"))
		mesh(first, atoi(words[3]));
	else if (count == 4 && !strcmp(words[1], "pollers"))
		pollers(first, atoi(words[3]));
	else if (count == 3 && !strcmp(words[1], "crowd"))
		crowd(first);
	else if (count == 3 && !strcmp(words[1], "message"))
		message(first);
	else if (count == 3 && !strcmp(words[1], "region"))
		region(first);
	else
		FAIL("usage: see the top of this file");
}
