/* SENDs and WRITEs that the server checks and answers, WRITEs that are read back, and atomics. */
#include "traffic.h"

enum { BURST = 4, SLOTS = BURST + 1, SHARED_RECEIVES = 16 };

struct guest guests[GUESTS];

static struct ibv_cq *server_cq;
static struct ibv_srq *srq;
static struct ibv_mr *answers, *receives, *counter;

static struct ibv_sge payload(const struct ibv_mr *source, uint64_t seed)
{
	return part(source, mix(seed + 1) % NOISE_PERIOD, length_of(seed));
}

static void check_payload(const struct ibv_mr *mr, int slot, uint32_t length, uint64_t seed)
{
	CHECK(length == length_of(seed));
	CHECK(!memcmp(mr->addr + slot * LONGEST, noise + mix(seed + 1) % NOISE_PERIOD, length));
}

static struct ibv_mr *new_slots(struct ibv_pd *pd, int slots)
{
	return pin(pd, map(slots * LONGEST, MAP_PRIVATE), slots * LONGEST, ACCESS);
}

static void free_slots(struct ibv_mr *mr)
{
	struct ibv_mr copy = *mr;
	CHECK(ibv_dereg_mr(mr) == 0 && munmap(copy.addr, copy.length) == 0);
}

static struct ibv_cq *new_cq(struct ibv_pd *pd, int depth)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(pd->context);
	struct ibv_cq *cq;

	CHECK(channel && (cq = ibv_create_cq(pd->context, depth, NULL, channel, 0)));
	return cq;
}

static void offer_receive(int slot)
{
	SHARED_RECEIVE(srq, slot, part(receives, slot * LONGEST, LONGEST));
}

void open_server(struct ibv_pd *pd)
{
	server_cq = new_cq(pd, 256);
	srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { SHARED_RECEIVES, 1, 0 } });
	CHECK(srq);
	answers = pin(pd, noise, NOISE_BYTES, 0);
	counter = pin(pd, map(8, MAP_PRIVATE), 8, ACCESS);
	receives = new_slots(pd, SHARED_RECEIVES);
	for (int slot = 0; slot < SHARED_RECEIVES; slot++)
		offer_receive(slot);
}

struct ibv_qp_init_attr guest_attributes(void)
{
	struct ibv_qp_init_attr attributes = rc_attributes(server_cq, 16 * BURST);
	attributes.srq = srq;
	return attributes;
}

struct guest *admit(struct ibv_qp *qp, struct hello *hello)
{
	struct guest *guest = guests;

	while (guest->qp)
		CHECK(++guest < guests + GUESTS);
	*guest = (struct guest){ .qp = qp, .area = new_slots(qp->pd, SLOTS), .seed = hello->seed };
	*hello = (struct hello){ hello->seed, qp->qp_num, remote_of(guest->area), remote_of(counter) };
	return guest;
}

/* The ids of answers lie above those of receives, as a failed completion has no opcode. */
static void answer(const struct ibv_wc *wc)
{
	struct guest *guest = guests;

	while (!guest->qp || guest->qp->qp_num != wc->qp_num)
		CHECK(++guest < guests + GUESTS);
	if (wc->status != IBV_WC_SUCCESS) {
		CHECK(wc->status == IBV_WC_WR_FLUSH_ERR || wc->status == IBV_WC_RETRY_EXC_ERR);
	} else if (wc->wr_id < SHARED_RECEIVES) {
		uint32_t number = guest->received++;
		uint64_t seed = guest->seed + number;

		CHECK(wc->imm_data == number);
		if (wc->opcode == IBV_WC_RECV)
			check_payload(receives, wc->wr_id, wc->byte_len, seed);
		else
			check_payload(guest->area, number % BURST, wc->byte_len, seed);
		POST(guest->qp, IBV_WR_SEND_WITH_IMM, SHARED_RECEIVES + number,
		     payload(answers, ~seed), NOWHERE);
	}
	if (wc->wr_id < SHARED_RECEIVES)
		offer_receive(wc->wr_id);
}

static void answer_waiting(void)
{
	struct ibv_wc wc;

	/* More than the CQ holds, but not so many that busy clients keep the others out. */
	for (int left = 512; left > 0 && poll_one(server_cq, &wc); left--) {
		offer_strike();
		answer(&wc);
	}
}

void dismiss(struct guest *guest)
{
	fail_qp(guest->qp);
	answer_waiting();
	free_slots(guest->area);
	guest->qp = NULL;
}

void serve_until(struct pollfd *others, int count)
{
	struct pollfd *own = &others[count];
	struct ibv_wc wc;

	*own = (struct pollfd){ .fd = server_cq->channel->fd, .events = POLLIN };
	for (;;) {
		offer_strike();
		answer_waiting();
		CHECK(ibv_req_notify_cq(server_cq, 0) == 0);
		bool has_more = poll_one(server_cq, &wc);
		if (has_more)
			answer(&wc);
		int ready = poll(others, count + 1, has_more ? 0 : -1);
		CHECK(ready >= 0);
		if (own->revents)
			take_cq_event(server_cq->channel);
		if (ready > !!own->revents)
			return;
	}
}

struct ibv_qp_init_attr begin_visit(struct visit *visit, struct ibv_pd *pd)
{
	visit->cq = new_cq(pd, 2 * BURST);
	visit->source = pin(pd, noise, NOISE_BYTES, 0);
	visit->area = new_slots(pd, SLOTS);
	return rc_attributes(visit->cq, BURST);
}

void end_visit(struct visit *visit)
{
	struct ibv_comp_channel *channel = visit->cq->channel;

	CHECK(!ibv_destroy_cq(visit->cq) && !ibv_destroy_comp_channel(channel));
	CHECK(!ibv_dereg_mr(visit->source));
	free_slots(visit->area);
}

/* A request must complete whatever becomes of the server, so only answers are given up on. */
static bool next(struct visit *visit, struct ibv_wc *wc, bool has_requests)
{
	struct pollfd sources[] = { { .fd = visit->cq->channel->fd, .events = POLLIN },
				    { .fd = visit->hangup, .events = POLLIN } };

	for (int spins = random_below(200); !poll_one(visit->cq, wc); spins--) {
		if (spins > 0)
			continue;
		CHECK(ibv_req_notify_cq(visit->cq, 0) == 0);
		if (poll_one(visit->cq, wc))
			break;
		CHECK(poll(sources, has_requests ? 1 : 2, -1) > 0);
		if (!sources[0].revents)
			return false;
		take_cq_event(visit->cq->channel);
	}
	CHECK(wc->status == IBV_WC_SUCCESS || wc->status == IBV_WC_WR_FLUSH_ERR ||
	      wc->status == IBV_WC_RETRY_EXC_ERR);
	return wc->status == IBV_WC_SUCCESS;
}

static struct remote slot_of(const struct hello *server, int slot)
{
	return (struct remote){ server->area.address + slot * LONGEST, server->area.key };
}

static bool exchange_burst(struct visit *visit, const struct hello *server, uint32_t *sent)
{
	uint32_t completed = *sent, answered = *sent;
	size_t bytes = 0;
	struct ibv_wc wc;

	for (int left = 1 + random_below(BURST); left > 0; left--, ++*sent) {
		int slot = *sent % BURST;
		RECEIVE(visit->qp, slot, part(visit->area, slot * LONGEST, LONGEST));
		POST(visit->qp, random_below(3) ? IBV_WR_SEND_WITH_IMM : IBV_WR_RDMA_WRITE_WITH_IMM,
		     *sent, payload(visit->source, server->seed + *sent), slot_of(server, slot));
		bytes += length_of(server->seed + *sent);
	}
	while (completed < *sent || answered < *sent) {
		if (!next(visit, &wc, completed < *sent))
			return false;
		if (wc.opcode != IBV_WC_RECV) {
			CHECK(wc.wr_id == completed++);
			continue;
		}
		CHECK(wc.imm_data == SHARED_RECEIVES + answered && wc.wr_id == answered % BURST);
		check_payload(visit->area, wc.wr_id, wc.byte_len, ~(server->seed + answered++));
		bytes += wc.byte_len;
	}
	count_exchange(bytes);
	return true;
}

static bool write_and_read(struct visit *visit, const struct hello *server)
{
	uint64_t seed = random_below(UINT64_MAX);
	struct ibv_wc wc;

	POST(visit->qp, IBV_WR_RDMA_WRITE, seed, payload(visit->source, seed), slot_of(server, BURST));
	POST(visit->qp, IBV_WR_RDMA_READ, 0, part(visit->area, BURST * LONGEST, length_of(seed)),
	     slot_of(server, BURST));
	if (!next(visit, &wc, true) || !next(visit, &wc, true))
		return false;
	check_payload(visit->area, BURST, wc.byte_len, seed);
	count_bytes(2 * wc.byte_len);
	return true;
}

/* All clients add to one word, so it can only be seen to grow. */
static bool add(struct visit *visit, const struct hello *server, uint64_t *least)
{
	uint64_t *found = visit->area->addr + BURST * LONGEST;
	struct ibv_wc wc;

	POST(visit->qp, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, part(visit->area, BURST * LONGEST, 8),
	     server->counter);
	if (!next(visit, &wc, true))
		return false;
	CHECK(*found >= *least && *found < UINT32_MAX);
	*least = *found + 1;
	return true;
}

bool converse(struct visit *visit, const struct hello *server)
{
	uint32_t sent = 0;
	uint64_t least = 0;
	bool is_alive = true;

	for (int left = random_below(200); is_alive && left > 0; left--) {
		int choice = random_below(4);

		offer_strike();
		is_alive = choice == 0 ? write_and_read(visit, server) :
			   choice == 1 ? add(visit, server, &least) :
					 exchange_burst(visit, server, &sent);
	}
	return is_alive;
}
