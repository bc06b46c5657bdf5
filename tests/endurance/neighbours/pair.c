#include "pair.h"

#include <netinet/in.h>
#include <sys/socket.h>

/* Fewer receives than sends, so that requests wait in the send queue. */
enum { SENDS = 8, RECEIVES = 2, SLOT = 8 * KIB, SCRATCH = SENDS + RECEIVES };

static struct pair *pair;
static struct end *self, *peer;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static int stream;
/* The first end also talks to itself, where no garbage may reach. */
static int aside[2];
static uint64_t sent, completed;

#define EXPECT(condition) ((condition) || pair->is_damaged ? (void)0 : FAIL("%s", #condition))

static uint32_t length_of(uint64_t number)
{
	return 1 + mix(number) % (number % 3 ? 64 : SLOT);
}

static void fill(char *bytes, size_t length, uint64_t position)
{
	for (size_t at = 0; at < length; at++)
		bytes[at] = (position + at) % 251;
}

static bool holds(const char *bytes, size_t length, uint64_t position)
{
	char expected[SLOT];

	fill(expected, length, position);
	return !memcmp(bytes, expected, length);
}

static void offer_receive(unsigned slot)
{
	EXPECT(try_receive(qp, slot, part(mr, slot * SLOT, SLOT)) == 0);
}

static void connect_verbs(void)
{
	struct ibv_pd *pd = open_pd();
	struct ibv_comp_channel *channel = ibv_create_comp_channel(pd->context);
	struct ibv_cq *cq = ibv_create_cq(pd->context, 2 * SENDS, NULL, channel, 0);

	CHECK(channel && cq);
	mr = pin(pd, map((SCRATCH + 1) * SLOT, MAP_PRIVATE), (SCRATCH + 1) * SLOT, ACCESS);
	qp = create_rc(pd, cq, SENDS);
	self->memory = remote_of(mr);
	self->qpn = qp->qp_num;
	AWAIT(peer->qpn);
	connect_rc(qp, peer->qpn);
	for (int slot = SENDS; slot < SCRATCH; slot++)
		offer_receive(slot);
}

/* Every other request is a SEND. */
static void post_next(void)
{
	static const enum ibv_wr_opcode others[] = { IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
						     IBV_WR_ATOMIC_FETCH_AND_ADD };
	struct remote scratch = { peer->memory.address + SCRATCH * SLOT, peer->memory.key };
	uint32_t length = sent % 2 ? 8 : length_of(sent / 2), offset = sent % SENDS * SLOT;

	fill(mr->addr + offset, length, sent / 2);
	EXPECT(try_post(qp, sent % 2 ? others[sent % 3] : IBV_WR_SEND_WITH_IMM, sent / 2,
			part(mr, offset, length), scratch) == 0);
	sent++;
}

static void step_verbs(void)
{
	struct ibv_wc wc;

	/* A damaged queue may lose completions, and should still be posted to. */
	if ((sent - completed < SENDS && !pair->should_pause) || pair->is_damaged)
		post_next();
	if (sent % 16 == 0)
		EXPECT(ibv_req_notify_cq(qp->send_cq, 0) == 0);
	int found = ibv_poll_cq(qp->send_cq, 1, &wc);
	EXPECT(found >= 0);
	if (found <= 0) {
		usleep(20);
		return;
	}
	EXPECT(wc.status == IBV_WC_SUCCESS || pair->should_end);
	if (wc.status != IBV_WC_SUCCESS || wc.opcode != IBV_WC_RECV) {
		completed++;
		return;
	}
	uint64_t number = self->received++;
	CHECK(wc.wr_id >= SENDS && wc.wr_id < SCRATCH);
	EXPECT(wc.imm_data == number && wc.byte_len == length_of(number));
	EXPECT(holds(mr->addr + wc.wr_id * SLOT, length_of(number), number));
	offer_receive(wc.wr_id);
}

static void disconnect_verbs(void)
{
	struct ibv_cq *cq = qp->send_cq;

	fail_qp(qp);
	CHECK(!ibv_destroy_qp(qp) && !ibv_dereg_mr(mr) && !ibv_destroy_cq(cq));
}

static void connect_sdp(void)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) }, { 0 } };
	socklen_t size = sizeof address;

	CHECK((stream = socket(AF_INET, SOCK_STREAM, 0)) >= 0);
	if (self < peer) {
		CHECK(!bind(stream, (void *)&address, size) && !listen(stream, 1));
		CHECK(!getsockname(stream, (void *)&address, &size));
		CHECK((aside[0] = socket(AF_INET, SOCK_STREAM, 0)) >= 0);
		CHECK(!connect(aside[0], (void *)&address, size));
		CHECK((aside[1] = accept(stream, NULL, NULL)) >= 0);
		self->qpn = address.sin_port;
		CHECK((stream = accept(stream, NULL, NULL)) >= 0);
	} else {
		AWAIT((address.sin_port = peer->qpn));
		CHECK(!connect(stream, (void *)&address, size));
	}
}

static void step_aside(void)
{
	static uint64_t number;
	char bytes[SLOT];
	ssize_t length = length_of(++number);

	fill(bytes, length, number);
	CHECK(write(aside[number % 2], bytes, length) == length);
	CHECK(recv(aside[!(number % 2)], bytes, length, MSG_WAITALL) == length);
	CHECK(holds(bytes, length, number));
}

static void step_sdp(void)
{
	char bytes[SLOT];
	ssize_t length = length_of(sent);

	if (self < peer)
		step_aside();
	fill(bytes, length, sent);
	length = send(stream, bytes, length, MSG_DONTWAIT | MSG_NOSIGNAL);
	EXPECT(length > 0 || errno == EAGAIN || pair->should_end);
	sent += length > 0 ? length : 0;
	poll(&(struct pollfd){ stream, POLLIN, 0 }, 1, sent % 64 == 0);
	length = recv(stream, bytes, sizeof bytes, MSG_DONTWAIT);
	EXPECT(length > 0 || (length < 0 && errno == EAGAIN) || pair->should_end);
	if (length <= 0) {
		usleep(20);
		return;
	}
	CHECK(length <= SLOT);
	EXPECT(holds(bytes, length, self->received));
	self->received += length;
}

void step(void)
{
	pair->over_sdp ? step_sdp() : step_verbs();
}

static void run_end(int index, void (*meddle)(struct pair *))
{
	self = &pair->ends[index];
	peer = &pair->ends[!index];
	pair->over_sdp ? connect_sdp() : connect_verbs();
	self->is_connected = true;
	AWAIT(peer->is_connected);
	if (meddle)
		meddle(pair);
	while (!pair->should_end) {
		/* The daemon would go on working for requests that wait. */
		self->is_paused = pair->should_pause && (pair->over_sdp || sent == completed);
		self->is_paused && peer->is_paused ? (void)usleep(200) : step();
	}
	pair->over_sdp ? (void)close(stream) : disconnect_verbs();
	_exit(0);
}

struct pair *start_pair(bool over_sdp, void (*meddle)(struct pair *))
{
	pair = map(sizeof *pair, MAP_SHARED);
	pair->over_sdp = over_sdp;
	for (int index = 0; index < 2; index++) {
		pid_t pid = fork_bound();
		if (pid == 0)
			run_end(index, index ? meddle : NULL);
		pair->ends[index].pid = pid;
	}
	AWAIT(pair->ends[0].is_connected && pair->ends[1].is_connected);
	return pair;
}

void pause_pair(struct pair *paused)
{
	paused->should_pause = true;
	AWAIT(paused->ends[0].is_paused && paused->ends[1].is_paused);
}

void expect_progress(struct pair *watched)
{
	for (struct end *end = watched->ends; end < watched->ends + 2; end++) {
		unsigned long goal = end->received + 4 * SENDS;
		AWAIT(end->received > goal);
	}
}

void end_pair(struct pair *ended)
{
	int status;

	ended->should_end = true;
	for (int index = 0; index < (ended->is_damaged ? 1 : 2); index++) {
		AWAIT(waitpid(ended->ends[index].pid, &status, WNOHANG) > 0);
		if (status != 0)
			FAIL("an end has ended with wait status %#x", status);
	}
}
