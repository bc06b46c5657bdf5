/* The QP state machine and its attributes. */
#include "end.h"

static int modify(const struct end *end, enum ibv_qp_state state, int mask)
{
	struct ibv_qp_attr attributes = qp_attributes(end, state);
	return ibv_modify_qp(end->qp, &attributes, mask);
}

/* What a step may carry besides its required attributes, leaving out path migration. */
static int optional_mask(enum ibv_qp_type type, enum ibv_qp_state state)
{
	int rights = type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;

	if (state == IBV_QPS_RTR)
		return rights | IBV_QP_PKEY_INDEX;
	if (state == IBV_QPS_RTS)
		return rights | (type == IBV_QPT_RC ? IBV_QP_MIN_RNR_TIMER : 0);
	return 0;
}

CASES(state, attribute_masks, transports)
{
	const int untried =
		IBV_QP_STATE | IBV_QP_CUR_STATE | IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE;
	struct end *end = open_lone_end(SETUP(.type = row->type));

	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		int required = required_mask(row->type, state);
		int optional = optional_mask(row->type, state);

		/* Each flipped bit either takes a required attribute out or puts a forbidden one
		 * in. */
		for (int bit = 1; bit <= IBV_QP_DEST_QPN; bit <<= 1) {
			if (bit & (untried | optional))
				continue;
			note("to state %d %s attribute 0x%x", state,
			     bit & required ? "without" : "with", bit);
			EXPECT_ERRNO(modify(end, state, required ^ bit), EINVAL);
			EXPECT_EQ(query_qp(end).qp_state, state - 1);
		}
		note("to state %d", state);
		EXPECT_OK(modify(end, state, required | optional));
		EXPECT_EQ(end->qp->state, state);
	}
}

static void enter(struct end *end, enum ibv_qp_state state)
{
	EXPECT_OK(move_to(end, IBV_QPS_RESET));
	advance_to(end, state < IBV_QPS_RTS ? state : IBV_QPS_RTS);
	if (state > IBV_QPS_RTS)
		EXPECT_OK(move_to(end, state));
}

#define TO(state) (1u << IBV_QPS_##state)

CASES(state, transitions, transports)
{
	static const struct {
		enum ibv_qp_state from;
		unsigned allowed;
	} rules[] = {
		{ IBV_QPS_RESET, TO(RESET) | TO(INIT) },
		{ IBV_QPS_INIT, TO(RESET) | TO(ERR) | TO(INIT) | TO(RTR) },
		{ IBV_QPS_RTR, TO(RESET) | TO(ERR) | TO(RTS) },
		{ IBV_QPS_RTS, TO(RESET) | TO(ERR) | TO(RTS) | TO(SQD) },
		{ IBV_QPS_ERR, TO(RESET) | TO(ERR) },
	};
	struct end *end = open_lone_end(SETUP(.type = row->type));

	for (size_t i = 0; i < COUNT(rules); i++) {
		for (enum ibv_qp_state from = rules[i].from, to = 0; to <= IBV_QPS_ERR; to++) {
			bool allowed = rules[i].allowed & 1u << to;
			note("from state %d to %d", from, to);
			enter(end, from);
			EXPECT_ERRNO(modify(end, to, from == to ? IBV_QP_STATE :
								  required_mask(row->type, to)),
				     allowed ? 0 : EINVAL);
			EXPECT_STATE(end, allowed ? to : from);
		}
	}
}

#define FIELD(name) offsetof(struct ibv_qp_attr, name), sizeof(((struct ibv_qp_attr *)0)->name)

static const struct {
	const char *name;
	enum ibv_qp_state state;
	size_t offset, size;
	uint32_t value;
} bad_values[] = {
	{ "state", IBV_QPS_INIT, FIELD(qp_state), 99 },
	{ "port_0", IBV_QPS_INIT, FIELD(port_num), 0 },
	{ "port_200", IBV_QPS_INIT, FIELD(port_num), 200 },
	{ "pkey_index", IBV_QPS_INIT, FIELD(pkey_index), 0xffff },
	{ "path_mtu_0", IBV_QPS_RTR, FIELD(path_mtu), 0 },
	{ "path_mtu_6", IBV_QPS_RTR, FIELD(path_mtu), IBV_MTU_4096 + 1 },
	{ "path_port", IBV_QPS_RTR, FIELD(ah_attr.port_num), 200 },
	{ "timeout", IBV_QPS_RTS, FIELD(timeout), 32 },
};

CASES(state, bad_value, bad_values)
{
	struct end *end = open_lone_end(SETUP());
	struct ibv_qp_attr attributes = qp_attributes(end, row->state);

	advance_to(end, row->state - 1);
	size_t skipped =
		__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? sizeof(row->value) - row->size : 0;
	memcpy((char *)&attributes + row->offset, (const char *)&row->value + skipped, row->size);
	EXPECT_ERRNO(ibv_modify_qp(end->qp, &attributes, required_mask(IBV_QPT_RC, row->state)),
		     EINVAL);
	EXPECT_EQ(query_qp(end).qp_state, row->state - 1);
	advance_to(end, IBV_QPS_RTS);
}

CASE(state, refused_change_applies_no_attribute)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_qp_attr attributes = { .min_rnr_timer = 1, .path_mtu = IBV_MTU_256 };

	EXPECT_ERRNO(ibv_modify_qp(end->qp, &attributes,
				   IBV_QP_MIN_RNR_TIMER | IBV_QP_ACCESS_FLAGS | IBV_QP_PATH_MTU),
		     EINVAL);
	EXPECT_EQ(query_qp(end).min_rnr_timer, end->setup.min_rnr_timer);
	EXPECT_TRANSFER(end, IBV_WR_RDMA_WRITE);
}

/* Many programs pass 32 random bits. */
CASE(state, psns_are_cut_to_24_bits)
{
	struct end *end = introduce_pair(SETUP());

	end->local.psn |= 0x5a000000;
	end->remote.psn |= 0xa5000000;
	advance_to(end, IBV_QPS_RTS);
	EXPECT_DELIVERY(end);
}

/* Soft-RoCE stores such values whole, and mlx5 cuts them, so only the bits that fit are compared. */
CASE(state, oversized_values_are_taken)
{
	struct end *end = introduce_pair(SETUP());

	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attributes = qp_attributes(end, state);
		attributes.retry_cnt = 8 + 5;
		attributes.rnr_retry = 255;
		attributes.min_rnr_timer = 32 + 12;
		attributes.ah_attr.sl = 16;
		attributes.ah_attr.grh.flow_label = 1 << 20;
		EXPECT_OK(ibv_modify_qp(end->qp, &attributes, required_mask(IBV_QPT_RC, state)));
	}
	EXPECT_EQ(query_qp(end).retry_cnt % 8, 5);
	EXPECT_EQ(query_qp(end).rnr_retry % 8, 7);
	EXPECT_EQ(query_qp(end).min_rnr_timer % 32, 12);
	meet(end->peer);
	EXPECT_DELIVERY(end);
}

CASE(state, migrated_needs_no_alternate_path)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_qp_attr attributes = { .path_mig_state = IBV_MIG_MIGRATED };

	EXPECT_OK(ibv_modify_qp(end->qp, &attributes, IBV_QP_PATH_MIG_STATE));
	EXPECT_EQ(query_qp(end).path_mig_state, IBV_MIG_MIGRATED);
	EXPECT_DELIVERY(end);
}

/* On RoCE Linux resolves the destination in these calls. InfiniBand takes any. */
CASE(state, destination_of_the_other_ip_version)
{
	static const union ibv_gid ipv4 = { .raw = { [10] = 0xff, 0xff, 127, 0, 0, 1 } };
	struct end *end = open_lone_end(SETUP());
	int expected = end->port.link_layer == IBV_LINK_LAYER_ETHERNET ? EINVAL : 0;

	advance_to(end, IBV_QPS_INIT);
	end->by_gid = true;
	end->remote.gid = is_ipv4_mapped(&end->local.gid) ? (union ibv_gid){ .raw[15] = 1 } : ipv4;
	struct ibv_qp_attr attributes = qp_attributes(end, IBV_QPS_RTR);
	EXPECT_ERRNO(CREATION_ERRNO(ibv_create_ah(end->pd, &attributes.ah_attr)), expected);
	EXPECT_ERRNO(ibv_modify_qp(end->qp, &attributes, required_mask(IBV_QPT_RC, IBV_QPS_RTR)),
		     expected);
}

#define EXPECT_SAME(field) EXPECT_EQ(got.field, set.field)

CASE(state, query_returns_what_was_set)
{
	struct end *end = connect_pair(SETUP(.mtu = IBV_MTU_512, .timeout = 17, .retry_cnt = 5,
					     .rnr_retry = 4, .qp_access = IBV_ACCESS_REMOTE_READ));
	struct ibv_qp_attr set = qp_attributes(end, IBV_QPS_RTS), got = query_qp(end);

	EXPECT_SAME(qp_state);
	EXPECT_SAME(path_mtu);
	EXPECT_SAME(dest_qp_num);
	EXPECT_SAME(rq_psn);
	EXPECT_SAME(sq_psn);
	EXPECT_SAME(qp_access_flags);
	EXPECT_SAME(port_num);
	EXPECT_SAME(max_rd_atomic);
	EXPECT_SAME(max_dest_rd_atomic);
	EXPECT_SAME(min_rnr_timer);
	EXPECT_SAME(timeout);
	EXPECT_SAME(retry_cnt);
	EXPECT_SAME(rnr_retry);
	EXPECT_SAME(ah_attr.dlid);
	EXPECT_SAME(ah_attr.is_global);
	EXPECT(!end->by_gid ||
	       !memcmp(&got.ah_attr.grh.dgid, &end->remote.gid, sizeof(union ibv_gid)));
}

CASES(state, query_returns_how_it_was_made, transports)
{
	struct end *end = open_lone_end(SETUP(.type = row->type, .depth = 100, .sges = 3,
					      .inline_size = 40, .signal_all = true));
	struct ibv_qp_attr attributes;
	struct ibv_qp_init_attr init;

	EXPECT_GE(end->qp->qp_num, 2);
	EXPECT_LE(end->qp->qp_num, 0xfffffe);
	EXPECT(end->cap.max_send_wr >= 100 && end->cap.max_recv_wr >= 100);
	EXPECT(end->cap.max_send_sge >= 3 && end->cap.max_recv_sge >= 3);
	EXPECT_OK(ibv_query_qp(end->qp, &attributes, IBV_QP_STATE | IBV_QP_CAP, &init));
	EXPECT_EQ(attributes.qp_state, IBV_QPS_RESET);
	EXPECT(init.qp_context == end && init.srq == NULL);
	EXPECT(init.send_cq == end->send_cq && init.recv_cq == end->receive_cq);
	EXPECT_EQ(init.qp_type, row->type);
	EXPECT(init.sq_sig_all);
}

CASE(state, creation_reports_the_real_capacities)
{
	struct end *end = open_lone_end(SETUP(.depth = 100, .sges = 3, .inline_size = 40));
	struct ibv_qp_attr set = { .cap = end->cap }, got = query_qp(end);

	EXPECT_SAME(cap.max_send_wr);
	EXPECT_SAME(cap.max_recv_wr);
	EXPECT_SAME(cap.max_send_sge);
	EXPECT_SAME(cap.max_recv_sge);
	EXPECT_SAME(cap.max_inline_data);
}

CASE(state, sends_are_refused_before_rts)
{
	struct end *end = open_lone_end(SETUP());

	for (enum ibv_qp_state state = IBV_QPS_RESET; state < IBV_QPS_RTS; state++) {
		note("in state %d", state);
		advance_to(end, state);
		EXPECT_ERRNO(try_post(end, IBV_WR_RDMA_WRITE), EINVAL);
	}
	advance_to(end, IBV_QPS_RTS);
	EXPECT_NO_COMPLETION(end->send_cq);
}

CASE(state, receives_are_taken_from_init_on)
{
	struct end *end = open_lone_end(SETUP());

	EXPECT_ERRNO(try_post_receive(end, .id = 1), EINVAL);
	advance_to(end, IBV_QPS_INIT);
	post_receive(end, .id = 2);
	advance_to(end, IBV_QPS_RTS);
	perform(end, IBV_WR_SEND);
	EXPECT_RECEIVED(end, 2);
}

CASES(state, rtr_receives, transports)
{
	struct end *end = introduce_pair(SETUP(.type = row->type));

	advance_to(end, end->requester ? IBV_QPS_RTS : IBV_QPS_RTR);
	EXPECT_DELIVERY(end);
}

CASES(state, first_message_in_rtr_raises_comm_est, connected_transports)
{
	struct end *end = introduce_pair(SETUP(.type = row->type));

	advance_to(end, end->requester ? IBV_QPS_RTS : IBV_QPS_RTR);
	EXPECT_DELIVERY(end);
	EXPECT_DELIVERY(end);
	if (end->responder)
		EXPECT_EVENT(end, IBV_EVENT_COMM_EST, end->qp);
	EXPECT_NO_EVENT(end);
}

CASES(state, reset_discards_work_and_allows_reuse, transports)
{
	struct end *end = connect_pair(SETUP(.type = row->type));

	EXPECT_DELIVERY(end);
	if (end->requester)
		post_receive(end, .id = 1);
	if (end->requester && row->type == IBV_QPT_RC)
		post(end, IBV_WR_SEND, .id = 2); /* waits for a receive */
	reconnect(end);
	EXPECT_NO_COMPLETION(end->send_cq);
	EXPECT_DELIVERY(end);
	EXPECT_REPLY(end);
}

static void start_draining(const struct end *end, bool notify)
{
	struct ibv_qp_attr attributes = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = notify };

	EXPECT_OK(ibv_modify_qp(end->qp, &attributes, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
}

CASES(state, sqd_holds_sends_and_still_receives, transports)
{
	struct end *end = connect_pair(SETUP(.type = row->type));

	if (end->requester) {
		start_draining(end, true);
		EXPECT_EVENT(end, IBV_EVENT_SQ_DRAINED, end->qp);
		EXPECT_STATE(end, IBV_QPS_SQD);
	}
	EXPECT_REPLY(end);
	if (end->responder)
		post_receive(end);
	else
		post(end, IBV_WR_SEND, .id = 1);
	meet(end->peer);
	EXPECT_NO_COMPLETION(end->requester ? end->send_cq : end->receive_cq);
	meet(end->peer);
	if (end->requester) {
		EXPECT_OK(move_to(end, IBV_QPS_RTS));
		EXPECT_SENT(end, 1);
	} else {
		EXPECT_RECEIVED(end, 0);
	}
}

CASE(state, sqd_finishes_what_has_started)
{
	struct end *end = connect_pair(SETUP());

	if (end->responder) {
		meet(end->peer);
		post_receive(end);
		return;
	}
	post(end, IBV_WR_SEND, .id = 1);
	EXPECT_NO_COMPLETION(end->send_cq);
	start_draining(end, true);
	EXPECT_NO_EVENT(end);
	EXPECT(query_qp(end).sq_draining);
	meet(end->peer);
	EXPECT_SENT(end, 1);
	EXPECT_EVENT(end, IBV_EVENT_SQ_DRAINED, end->qp);
	EXPECT(!query_qp(end).sq_draining);
}

CASE(state, sqd_is_silent_unless_asked)
{
	struct end *end = connect_pair(SETUP());

	start_draining(end, false);
	EXPECT_NO_EVENT(end);
}

CASE(state, sqd_allows_new_timers)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_qp_attr attributes = { .qp_state = IBV_QPS_SQD, .timeout = 18, .retry_cnt = 3 };

	start_draining(end, false);
	AWAIT(!query_qp(end).sq_draining);
	EXPECT_OK(ibv_modify_qp(end->qp, &attributes,
				IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT));
	EXPECT_OK(move_to(end, IBV_QPS_RTS));
	EXPECT_EQ(query_qp(end).timeout, 18);
	EXPECT_DELIVERY(end);
}

CASES(state, sqe_stops_only_the_send_queue, unreliable_transports)
{
	struct end *end = connect_pair(SETUP(.type = row->type));
	struct region unknown = { (uintptr_t)end->buffer, end->mr->lkey ^ KEY_FLIP };

	if (end->requester) {
		post(end, IBV_WR_SEND, .id = 1, .local = &unknown);
		post(end, IBV_WR_SEND, .id = 2);
		EXPECT_COMPLETION(end->send_cq, 1, IBV_WC_LOC_PROT_ERR);
		EXPECT_COMPLETION(end->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
		EXPECT_STATE(end, IBV_QPS_SQE);
	}
	EXPECT_REPLY(end);
	if (end->requester)
		EXPECT_OK(move_to(end, IBV_QPS_RTS));
	EXPECT_DELIVERY(end);
}
