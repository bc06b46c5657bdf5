/* RC's timers: RNR and retry exhaustion. Times are checked from below only. */
#include "end.h"

enum {
	TIMEOUT = 14,
	TIMEOUT_DURATION = 67 * MS, /* 4.096 us << 14 */
	RETRIES = 2,
	RNR_TIMER = 24,
	RNR_DURATION = 40 * MS,
	SHORTEST_RNR_TIMER = 1,
};

#define IMPATIENT(...) SETUP(.timeout = TIMEOUT, .retry_cnt = RETRIES, __VA_ARGS__)

static void expect_slow_failure(struct end *end, enum ibv_wr_opcode opcode,
				enum ibv_wc_status status, int64_t least)
{
	int64_t start = now();

	post(end, opcode, .id = 1);
	post(end, IBV_WR_SEND, .id = 2);
	EXPECT_COMPLETION(end->send_cq, 1, status);
	EXPECT_GE(now() - start, least);
	EXPECT_COMPLETION(end->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
	EXPECT_STATE(end, IBV_QPS_ERR);
}

static void expect_exhaustion(struct end *end, enum ibv_wr_opcode opcode)
{
	expect_slow_failure(end, opcode, IBV_WC_RETRY_EXC_ERR, RETRIES * TIMEOUT_DURATION);
}

static const struct {
	const char *name;
	enum ibv_wr_opcode opcode;
	uint8_t retries;
	bool with_srq;
} shortages[] = {
	{ "no_retries", IBV_WR_SEND, .retries = 0 },
	{ "send", IBV_WR_SEND, .retries = 3 },
	{ "write_imm", IBV_WR_RDMA_WRITE_WITH_IMM, .retries = 3 },
	{ "srq", IBV_WR_SEND, .retries = 3, .with_srq = true },
};

/* The timer that counts is the responder's. */
CASES(rnr, exhaustion, shortages)
{
	struct end *end = fork_pair(SETUP(.rnr_retry = row->retries, .with_srq = row->with_srq));

	end->setup.min_rnr_timer = end->responder ? RNR_TIMER : SHORTEST_RNR_TIMER;
	connect_end(end);
	if (end->requester)
		expect_slow_failure(end, row->opcode, IBV_WC_RNR_RETRY_EXC_ERR,
				    row->retries * RNR_DURATION);
	meet(end->peer);
	if (end->responder)
		EXPECT_STATE(end, IBV_QPS_RTS);
}

static const struct {
	const char *name;
	uint8_t retries, timer;
	bool with_srq;
} late_receives[] = {
	{ "finite_count", .retries = 6, .timer = 30 }, /* 328 ms */
	{ "seven_is_for_ever", .retries = RNR_FOR_EVER, .timer = 10 },
	{ "srq", .retries = RNR_FOR_EVER, .timer = 10, .with_srq = true },
};

/* The WRITE waits its turn behind the SENDs. */
CASES(rnr, late_receive, late_receives)
{
	struct end *end = connect_pair(SETUP(.rnr_retry = row->retries, .min_rnr_timer = row->timer,
					     .with_srq = row->with_srq));

	if (end->requester) {
		fill_pattern(end->buffer, 3 * SMALL, 1);
		for (int id = 0; id < 3; id++)
			post(end, id < 2 ? IBV_WR_SEND : IBV_WR_RDMA_WRITE, .id = id,
			     .offset = id * SMALL, .remote_offset = id * SMALL);
		EXPECT_NO_COMPLETION(end->send_cq);
	}
	meet(end->peer);
	if (end->responder) {
		EXPECT_UNTOUCHED(end->buffer, 3 * SMALL);
		for (int id = 0; id < 2; id++) {
			post_receive(end, .id = id, .offset = id * SMALL, .length = SMALL);
			EXPECT_RECEIVED(end, id);
		}
	}
	for (int id = 0; end->requester && id < 3; id++)
		EXPECT_SENT(end, id);
	meet(end->peer);
	EXPECT_PATTERN(end->buffer, 3 * SMALL, 1);
}

/* One RNR wait, of 491 ms, outlasts all the transport retries. */
CASE(rnr, waiting_uses_up_no_transport_retries)
{
	struct end *end = connect_pair(IMPATIENT(.min_rnr_timer = 31));

	if (end->requester) {
		perform(end, IBV_WR_SEND);
	} else {
		sleep_for(2 * (RETRIES + 1) * TIMEOUT_DURATION);
		post_receive(end);
	}
}

CASE(rnr, waiting_ends_when_the_peer_dies)
{
	struct end *end = connect_pair(IMPATIENT());

	if (end->responder)
		return;
	post(end, IBV_WR_SEND);
	EXPECT_NO_COMPLETION(end->send_cq);
	kill_child(end->peer);
	EXPECT_COMPLETION(end->send_cq, 0, IBV_WC_RETRY_EXC_ERR);
}

static const struct {
	const char *name;
	enum ibv_qp_state state;
	enum ibv_wr_opcode opcode;
} deaf_states[] = {
	{ "reset", IBV_QPS_RESET, IBV_WR_RDMA_WRITE },
	{ "init", IBV_QPS_INIT, IBV_WR_SEND },
	{ "error", IBV_QPS_ERR, IBV_WR_RDMA_READ },
};

CASES(retry, peer_in, deaf_states)
{
	struct end *end = connect_pair(IMPATIENT());

	if (end->responder && row->state == IBV_QPS_INIT) {
		EXPECT_OK(move_to(end, IBV_QPS_RESET));
		advance_to(end, IBV_QPS_INIT);
		post_receive(end);
	} else if (end->responder) {
		EXPECT_OK(move_to(end, row->state));
	}
	meet(end->peer);
	if (end->requester)
		expect_exhaustion(end, row->opcode);
}

/* Traffic comes first, in case the device remembers routes. */
CASE(retry, peer_destroyed)
{
	struct end *end = connect_pair(IMPATIENT());

	EXPECT_DELIVERY(end);
	if (end->responder) {
		post_receive(end);
		EXPECT_OK(ibv_destroy_qp(end->qp));
	}
	meet(end->peer);
	if (end->requester)
		expect_exhaustion(end, IBV_WR_SEND);
}

CASES(retry, peer_killed, one_sided_operations)
{
	struct end *end = connect_pair(IMPATIENT());

	if (end->responder)
		return;
	perform(end, row->opcode);
	kill_child(end->peer);
	expect_exhaustion(end, row->opcode);
}

CASE(retry, peer_killed_with_receives_posted)
{
	struct end *end = connect_pair(IMPATIENT());

	EXPECT_DELIVERY(end);
	post_receive(end);
	meet(end->peer);
	if (end->responder)
		return;
	kill_child(end->peer);
	sleep_for(QUIET);
	expect_exhaustion(end, IBV_WR_SEND);
}

static void connect_with_receive(struct end *end)
{
	advance_to(end, IBV_QPS_RTS);
	if (end->responder)
		post_receive(end);
	meet(end->peer);
}

static void expect_nothing_received(struct end *end)
{
	meet(end->peer);
	if (end->responder) {
		EXPECT_NO_COMPLETION(end->receive_cq);
		EXPECT_STATE(end, IBV_QPS_RTS);
	}
}

/* The responder's one NAK makes the first retry come at once. */
CASE(retry, psn_ahead)
{
	struct end *end = introduce_pair(IMPATIENT());

	end->local.psn = (end->local.psn + 1000) & PSN_MASK;
	connect_with_receive(end);
	if (end->requester)
		expect_slow_failure(end, IBV_WR_SEND, IBV_WC_RETRY_EXC_ERR,
				    (RETRIES - 1) * TIMEOUT_DURATION);
	expect_nothing_received(end);
}

/* Adapters differ on whether the acknowledgement of a duplicate satisfies the requester. */
CASE(retry, psn_behind_is_taken_for_a_duplicate)
{
	struct end *end = introduce_pair(IMPATIENT());

	end->local.psn -= 1000;
	connect_with_receive(end);
	if (end->requester) {
		post(end, IBV_WR_SEND);
		enum ibv_wc_status status = NEXT_COMPLETION(end->send_cq).status;
		EXPECT(status == IBV_WC_RETRY_EXC_ERR || status == IBV_WC_SUCCESS);
	}
	expect_nothing_received(end);
}

/* The GID is a loopback address, so that no packet can reach another host. */
CASE(retry, wrong_lid_or_gid)
{
	static const union ibv_gid nobody = { .raw = { [10] = 0xff, 0xff, 127, 0, 0, 254 } };
	struct end *end = introduce_pair(IMPATIENT());

	if (end->requester) {
		end->remote.lid = 0xbffe;
		end->remote.gid =
			is_ipv4_mapped(&end->remote.gid) ? nobody : (union ibv_gid){ .raw[15] = 1 };
		advance_to(end, IBV_QPS_INIT);
		struct ibv_qp_attr attributes = qp_attributes(end, IBV_QPS_RTR);
		int error =
			ibv_modify_qp(end->qp, &attributes, required_mask(IBV_QPT_RC, IBV_QPS_RTR));
		if (error && end->port.link_layer == IBV_LINK_LAYER_ETHERNET) {
			/* Linux looks the neighbour up at this step. */
			EXPECT_EITHER_ERRNO(error, ETIMEDOUT, ENETUNREACH);
			meet(end->peer);
			meet(end->peer);
			return;
		}
		EXPECT_OK(error);
	}
	connect_with_receive(end);
	if (end->requester)
		expect_exhaustion(end, IBV_WR_SEND);
	expect_nothing_received(end);
}

CASE(retry, peer_of_another_transport)
{
	struct end *end = fork_pair(IMPATIENT());

	if (end->responder)
		end->setup.type = IBV_QPT_UC;
	connect_with_receive(connect_end(end));
	if (end->requester)
		expect_exhaustion(end, IBV_WR_SEND);
	expect_nothing_received(end);
}

CASE(retry, timeout_0_waits_for_ever)
{
	struct end *end = introduce_pair(SETUP(.timeout = 0, .retry_cnt = 0));

	if (end->responder)
		return;
	advance_to(end, IBV_QPS_RTS);
	post(end, IBV_WR_SEND);
	sleep_for(2 * TIMEOUT_DURATION);
	EXPECT_NO_COMPLETION(end->send_cq);
}

static const struct {
	const char *name;
	bool late_rtr, stopped;
} absences[] = {
	{ "late_rtr_while_sender_sleeps", .late_rtr = true },
	{ "late_rtr_while_sender_is_stopped", .late_rtr = true, .stopped = true },
	{ "late_receive_while_sender_sleeps", .late_rtr = false },
	{ "late_receive_while_sender_is_stopped", .late_rtr = false, .stopped = true },
};

CASES(retry, gets_through, absences)
{
	struct end *end = introduce_pair(SETUP(.child_requests = true));

	advance_to(end, end->responder && row->late_rtr ? IBV_QPS_INIT : IBV_QPS_RTS);
	meet(end->peer);
	if (end->requester) {
		fill_pattern(end->buffer, 64 * KIB, 1);
		post(end, IBV_WR_SEND, .length = 64 * KIB);
		meet(end->peer);
		meet(end->peer);
		EXPECT_SENT(end, 0);
		return;
	}
	meet(end->peer);
	if (row->stopped)
		stop_child(end->peer);
	sleep_for(QUIET);
	post_receive(end, .length = 64 * KIB);
	advance_to(end, IBV_QPS_RTS);
	EXPECT_RECEIVED(end, 0);
	EXPECT_PATTERN(end->buffer, 64 * KIB, 1);
	resume_child(end->peer);
	meet(end->peer);
}

CASE(retry, exhaustion_wakes_a_sleeping_sender)
{
	struct end *end = introduce_pair(IMPATIENT(.with_channel = true));

	if (end->responder)
		return;
	end->send_cq = end->receive_cq;
	create_qp(end);
	advance_to(end, IBV_QPS_RTS);
	EXPECT_OK(ibv_req_notify_cq(end->send_cq, 0));
	post(end, IBV_WR_SEND);
	EXPECT(becomes_readable(end->channel->fd, PATIENCE));
	EXPECT_COMPLETION(end->send_cq, 0, IBV_WC_RETRY_EXC_ERR);
}
