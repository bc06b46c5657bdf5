/*
 * Several processes stream numbered messages into one SRQ and CQ, while some of them are killed
 * or stopped at seeded instants. Credits, kept outside the device, ensure that no message finds
 * the SRQ empty, so that even UD may lose none.
 */
#include "end.h"

enum {
	SURVIVORS = 2,
	VICTIMS = 10,
	SENDERS = SURVIVORS + VICTIMS,
	WINDOW = 32,
	RECEIVES = SENDERS * WINDOW,
	SLOT = 32 * KIB,
	STOPS_EACH = 3,
};

/* Shared between the receiver and one sender. */
struct ledger {
	atomic_uint allowed, completed;
	atomic_int strike; /* the signal that the sender should arrange for itself */
	atomic_bool finished;
};

static uint32_t length_of(const struct end *end, unsigned number)
{
	static const uint32_t lengths[] = { 8, 200, 8, 1000, 64, 20000 };
	uint32_t length = lengths[number % COUNT(lengths)];

	return end->setup.type == IBV_QPT_UD && length > mtu_bytes(end) ? mtu_bytes(end) : length;
}

static uint64_t seed_of(int sender, unsigned number)
{
	return (uint64_t)number * SENDERS + sender;
}

static void run_sender(struct end *end, int index, struct ledger *ledger)
{
	unsigned posted = 0, strikes = 0;
	struct ibv_wc wc;

	while (!ledger->finished) {
		if (posted < ledger->allowed && posted < ledger->completed + WINDOW) {
			size_t offset = posted % WINDOW * SLOT;
			uint32_t length = length_of(end, posted);
			int signal = atomic_exchange(&ledger->strike, 0);

			fill_pattern(end->buffer + offset, length, seed_of(index, posted));
			if (signal)
				strike_self_soon(signal, seed_of(index, strikes++));
			post(end, IBV_WR_SEND_WITH_IMM, .id = posted, .immediate = posted,
			     .offset = offset, .length = length);
			posted++;
		} else if (poll_one(end->send_cq, &wc)) {
			EXPECT_STATUS(wc, IBV_WC_SUCCESS);
			EXPECT_EQ(wc.wr_id, ledger->completed++);
		} else {
			sleep_for(ledger->allowed == posted ? MS : 0);
		}
	}
}

struct receiver {
	struct end *ends[SENDERS];
	struct ledger *ledgers;
	unsigned received[SENDERS];
	bool is_posted[RECEIVES];
	int posted_count;
	bool reposting;
};

static void post_slot(struct receiver *receiver, int slot)
{
	post_receive(receiver->ends[0], .id = slot, .offset = slot * SLOT, .length = SLOT);
	receiver->is_posted[slot] = true;
	receiver->posted_count++;
}

static void take_completion(struct receiver *receiver)
{
	struct ibv_wc wc = NEXT_COMPLETION(receiver->ends[0]->receive_cq);
	int sender = 0;

	while (receiver->ends[sender]->qp->qp_num != wc.qp_num)
		EXPECT_LE(++sender, SENDERS - 1);
	struct end *end = receiver->ends[sender];
	EXPECT(wc.wr_id < RECEIVES && receiver->is_posted[wc.wr_id]);
	receiver->is_posted[wc.wr_id] = false;
	receiver->posted_count--;

	/* A message that died half sent gives its receive back by flushing it. */
	if (!end->peer->gone || wc.status != IBV_WC_WR_FLUSH_ERR) {
		unsigned number = receiver->received[sender]++;
		EXPECT_STATUS(wc, IBV_WC_SUCCESS);
		EXPECT_EQ(wc.imm_data, number);
		EXPECT_EQ(wc.byte_len, header_size(end) + length_of(end, number));
		EXPECT_PATTERN(end->buffer + wc.wr_id * SLOT + header_size(end),
			       length_of(end, number), seed_of(sender, number));
	}
	if (receiver->reposting)
		post_slot(receiver, wc.wr_id);
}

static void grant_window(struct receiver *receiver, int sender)
{
	receiver->ledgers[sender].allowed = receiver->received[sender] + WINDOW;
}

static void collect_granted(struct receiver *receiver, int sender)
{
	while (receiver->received[sender] < receiver->ledgers[sender].allowed)
		take_completion(receiver);
}

static void stream_one_window(struct receiver *receiver, int senders)
{
	for (int sender = 0; sender < senders; sender++)
		grant_window(receiver, sender);
	for (int sender = 0; sender < senders; sender++)
		collect_granted(receiver, sender);
}

static void strike(struct receiver *receiver, int victim, int signal)
{
	struct end *end = receiver->ends[victim];

	receiver->ledgers[victim].strike = signal;
	do {
		grant_window(receiver, victim);
		stream_one_window(receiver, SURVIVORS);
	} while (!child_was_struck(end->peer));
	stream_one_window(receiver, SURVIVORS);

	if (signal == SIGSTOP) {
		resume_child(end->peer);
		collect_granted(receiver, victim);
		return;
	}
	while (receiver->received[victim] < receiver->ledgers[victim].completed)
		take_completion(receiver);
	EXPECT_OK(move_to(end, IBV_QPS_ERR));
}

/* A leaked receive never completes, however many messages come. */
static void expect_every_receive_back(struct receiver *receiver)
{
	receiver->reposting = false;
	while (receiver->posted_count > 0) {
		note("%d receives not back", receiver->posted_count);
		receiver->ledgers[0].allowed = receiver->received[0] + receiver->posted_count;
		take_completion(receiver);
	}
}

static const struct {
	const char *name;
	enum ibv_qp_type type;
	int signal;
} ordeals[] = {
	{ "rc_unharmed", IBV_QPT_RC, 0 },      { "ud_unharmed", IBV_QPT_UD, 0 },
	{ "rc_killed", IBV_QPT_RC, SIGKILL },  { "ud_killed", IBV_QPT_UD, SIGKILL },
	{ "rc_stopped", IBV_QPT_RC, SIGSTOP }, { "ud_stopped", IBV_QPT_UD, SIGSTOP },
};

CASES(survival, senders_to_one_srq, ordeals)
{
	struct receiver receiver = {
		.ledgers = map_shared(SENDERS * sizeof(struct ledger)),
		.reposting = true,
	};
	struct peer *peers[SENDERS];
	int index = fork_peers(peers, SENDERS);
	int slots = index < 0 ? RECEIVES : WINDOW;
	struct end *end = open_end(SETUP(.type = row->type, .child_requests = true, .depth = slots,
					 .with_srq = index < 0, .buffer_size = slots * SLOT),
				   peers[0]);

	if (end->requester) {
		run_sender(connect_end(end), index, &receiver.ledgers[index]);
		return;
	}
	for (int sender = 0; sender < SENDERS; sender++) {
		end->peer = peers[sender];
		receiver.ends[sender] = connect_end(clone_end(end));
	}
	for (int slot = 0; slot < RECEIVES; slot++)
		post_slot(&receiver, slot);

	for (int round = 0; round < (row->signal ? 1 : 10); round++)
		stream_one_window(&receiver, SENDERS);
	int strikes = row->signal == SIGKILL ? VICTIMS : row->signal ? STOPS_EACH * VICTIMS : 0;
	for (int i = 0; i < strikes; i++) {
		note("strike %d", i);
		strike(&receiver, SURVIVORS + i % VICTIMS, row->signal);
	}
	expect_every_receive_back(&receiver);
	for (int sender = 0; sender < SENDERS; sender++)
		receiver.ledgers[sender].finished = true;
}
