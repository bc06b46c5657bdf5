#include "end.h"

const struct transport transports[] = {
	{ "rc", IBV_QPT_RC }, { "uc", IBV_QPT_UC }, { "ud", IBV_QPT_UD }
};
const struct transport connected_transports[] = { { "rc", IBV_QPT_RC }, { "uc", IBV_QPT_UC } };
const struct transport unreliable_transports[] = { { "uc", IBV_QPT_UC }, { "ud", IBV_QPT_UD } };

const struct receive_queue receive_queues[] = { { "rq", false }, { "srq", true } };

const struct operation one_sided_operations[] = {
	{ "write", IBV_WR_RDMA_WRITE },
	{ "read", IBV_WR_RDMA_READ },
	{ "atomic", IBV_WR_ATOMIC_FETCH_AND_ADD },
};

struct ibv_context *open_device(void)
{
	struct ibv_device **devices = CREATED(ibv_get_device_list(NULL)), **device = devices;

	while (*device && options.device && strcmp(ibv_get_device_name(*device), options.device))
		device++;
	if (!*device)
		FAIL("expected %s, got none", options.device ?: "an RDMA device");
	struct ibv_context *context = CREATED(ibv_open_device(*device));
	ibv_free_device_list(devices);
	return context;
}

static void choose_address(struct end *end)
{
	bool ethernet = end->port.link_layer == IBV_LINK_LAYER_ETHERNET;

	end->by_gid = options.gid_index >= 0 || (ethernet && !options.lid);
	end->by_lid = options.lid || !end->by_gid;
	end->gid_index = options.gid_index >= 0 ? options.gid_index : ethernet;
	EXPECT_OK(ibv_query_gid(end->context, PORT, end->gid_index, &end->local.gid));
	end->local.lid = end->port.lid;
	/* The requester's PSNs wrap around after a few packets. */
	end->local.psn = end->requester ? PSN_MASK - 5 : 0x123456;
}

struct end *open_end(struct setup setup, struct peer *peer)
{
	struct end *end = CREATED(calloc(1, sizeof(*end)));

	end->setup = setup;
	end->peer = peer;
	end->requester = !peer || peer->is_parent == setup.child_requests;
	end->responder = !end->requester;
	end->context = open_device();
	EXPECT_OK(ibv_query_device(end->context, &end->device));
	EXPECT_OK(ibv_query_port(end->context, PORT, &end->port));
	choose_address(end);
	end->pd = CREATED(ibv_alloc_pd(end->context));
	if (setup.with_channel)
		end->channel = CREATED(ibv_create_comp_channel(end->context));
	end->send_cq = create_cq(end, setup.depth);
	end->receive_cq = CREATED(ibv_create_cq(end->context, setup.depth, end, end->channel, 0));
	if (setup.with_srq) {
		struct ibv_srq_init_attr init = { .attr = { setup.depth, setup.sges, 0 } };
		end->srq = CREATED(ibv_create_srq(end->pd, &init));
	}
	end->buffer = map_private(setup.buffer_size);
	end->mr = register_memory(end, end->buffer, setup.buffer_size, FULL_ACCESS);
	end->local.buffer = remote_region(end->mr);
	return end;
}

struct end *open_lone_end(struct setup setup)
{
	struct end *end = open_end(setup, NULL);
	create_qp(end);
	end->remote = end->local;
	return end;
}

struct end *clone_end(const struct end *end)
{
	struct end *clone = CREATED(malloc(sizeof(*clone)));
	*clone = *end;
	return clone;
}

static void introduce(struct end *end)
{
	create_qp(end);
	tell(end->peer, &end->local, sizeof(end->local));
	hear(end->peer, &end->remote, sizeof(end->remote));
}

struct end *connect_end(struct end *end)
{
	introduce(end);
	advance_to(end, IBV_QPS_RTS);
	meet(end->peer);
	return end;
}

struct end *fork_pair(struct setup setup)
{
	return open_end(setup, fork_peer());
}

struct end *introduce_pair(struct setup setup)
{
	struct end *end = fork_pair(setup);
	introduce(end);
	return end;
}

struct end *connect_pair(struct setup setup)
{
	return connect_end(fork_pair(setup));
}

struct ibv_cq *create_cq(const struct end *end, int entries)
{
	return CREATED(ibv_create_cq(end->context, entries, NULL, NULL, 0));
}

struct ibv_qp_init_attr qp_init_attributes(const struct end *end)
{
	const struct setup *setup = &end->setup;
	return (struct ibv_qp_init_attr){
		.qp_context = (void *)end,
		.send_cq = end->send_cq,
		.recv_cq = end->receive_cq,
		.srq = end->srq,
		.cap = { setup->depth, setup->depth, setup->sges, setup->sges, setup->inline_size },
		.qp_type = setup->type,
		.sq_sig_all = setup->signal_all,
	};
}

void create_qp(struct end *end)
{
	union { /* the extended form starts with the plain one */
		struct ibv_qp_init_attr_ex extended;
		struct ibv_qp_init_attr plain;
	} init = { 0 };

	init.plain = qp_init_attributes(end);
	if (end->setup.send_ops) {
		init.extended.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
		init.extended.pd = end->pd;
		init.extended.send_ops_flags = end->setup.send_ops;
		end->qp = CREATED(ibv_create_qp_ex(end->context, &init.extended));
	} else {
		end->qp = CREATED(ibv_create_qp(end->pd, &init.plain));
	}
	end->cap = init.plain.cap;
	end->local.qp_num = end->qp->qp_num;
}

struct ibv_mr *register_memory(const struct end *end, void *bytes, size_t length, unsigned access)
{
	return CREATED(ibv_reg_mr(end->pd, bytes, length, access));
}

struct ibv_ah_attr path_to(const struct end *end, const struct card *card)
{
	struct ibv_ah_attr path = { .dlid = end->by_lid ? card->lid : 0, .port_num = PORT };

	if (end->by_gid) {
		path.is_global = true;
		path.grh.dgid = card->gid;
		path.grh.sgid_index = end->gid_index;
		path.grh.hop_limit = 1;
	}
	return path;
}

bool is_ipv4_mapped(const union ibv_gid *gid)
{
	static const uint8_t prefix[12] = { [10] = 0xff, 0xff };
	return memcmp(gid->raw, prefix, sizeof(prefix)) == 0;
}

struct region local_region(const struct ibv_mr *mr)
{
	return (struct region){ (uintptr_t)mr->addr, mr->lkey };
}

struct region remote_region(const struct ibv_mr *mr)
{
	return (struct region){ (uintptr_t)mr->addr, mr->rkey };
}

void offer_region(struct end *end, struct region region)
{
	if (end->responder)
		tell(end->peer, &region, sizeof(region));
	else
		hear(end->peer, &end->remote.buffer, sizeof(region));
}

struct ibv_qp_attr qp_attributes(const struct end *end, enum ibv_qp_state state)
{
	return (struct ibv_qp_attr){
		.qp_state = state,
		.port_num = PORT,
		.qkey = QKEY,
		.qp_access_flags = end->setup.qp_access,
		.ah_attr = path_to(end, &end->remote),
		.path_mtu = end->setup.mtu ?: end->port.active_mtu,
		.dest_qp_num = end->remote.qp_num,
		.rq_psn = end->remote.psn,
		.sq_psn = end->local.psn,
		.max_rd_atomic = RD_ATOMIC,
		.max_dest_rd_atomic = RD_ATOMIC,
		.min_rnr_timer = end->setup.min_rnr_timer,
		.timeout = end->setup.timeout,
		.retry_cnt = end->setup.retry_cnt,
		.rnr_retry = end->setup.rnr_retry,
	};
}

/* The tables of ibv_modify_qp(3). */
int required_mask(enum ibv_qp_type type, enum ibv_qp_state state)
{
	bool connected = type != IBV_QPT_UD, reliable = type == IBV_QPT_RC;
	int mask = IBV_QP_STATE;

	if (state == IBV_QPS_INIT)
		mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT |
			(connected ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY);
	if (state == IBV_QPS_RTR && connected)
		mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	if (state == IBV_QPS_RTR && reliable)
		mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	if (state == IBV_QPS_RTS)
		mask |= IBV_QP_SQ_PSN;
	if (state == IBV_QPS_RTS && reliable)
		mask |= IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			IBV_QP_TIMEOUT;
	return mask;
}

void advance_to(struct end *end, enum ibv_qp_state state)
{
	for (enum ibv_qp_state next = end->qp->state + 1; next <= state; next++) {
		struct ibv_qp_attr attributes = qp_attributes(end, next);
		EXPECT_OK(
			ibv_modify_qp(end->qp, &attributes, required_mask(end->setup.type, next)));
		if (next == IBV_QPS_RTS && end->setup.type == IBV_QPT_UD)
			end->ah = CREATED(ibv_create_ah(end->pd, &attributes.ah_attr));
	}
}

int move_to(const struct end *end, enum ibv_qp_state state)
{
	return ibv_modify_qp(end->qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE);
}

struct ibv_qp_attr query_qp(const struct end *end)
{
	struct ibv_qp_attr attributes = { 0 };
	struct ibv_qp_init_attr init;
	int mask = IBV_QP_CAP;

	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		mask |= required_mask(end->setup.type, state);
	EXPECT_OK(ibv_query_qp(end->qp, &attributes, mask, &init));
	return attributes;
}

void reconnect(struct end *end)
{
	meet(end->peer);
	EXPECT_OK(move_to(end, IBV_QPS_RESET));
	meet(end->peer);
	advance_to(end, IBV_QPS_RTS);
	meet(end->peer);
}

uint32_t mtu_bytes(const struct end *end)
{
	return 128u << (end->setup.mtu ?: end->port.active_mtu);
}

uint32_t header_size(const struct end *end)
{
	return end->setup.type == IBV_QPT_UD ? GRH_SIZE : 0;
}
