/* Looking up datagram services, and multicast. */
#include "cm.h"

static void send_datagram(struct side *side, struct rdma_ud_param *to, uint64_t seed)
{
	uint8_t *bytes = side->buffer + BUFFER_SIZE / 2;
	struct ibv_sge sge = { (uintptr_t)bytes, SMALL, side->mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND,
		.wr.ud = { CREATED(ibv_create_ah(side->qp->pd, &to->ah_attr)), to->qp_num, to->qkey },
	};

	fill_pattern(bytes, SMALL, seed);
	EXPECT_OK(ibv_post_send(side->qp, &wr, &bad));
	EXPECT_COMPLETION(side->qp->send_cq, 0, IBV_WC_SUCCESS);
}

static struct ibv_wc receive_datagram(struct side *side, uint64_t seed)
{
	struct ibv_wc wc = EXPECT_COMPLETION(side->qp->recv_cq, 1, IBV_WC_SUCCESS);

	EXPECT_EQ(wc.byte_len, GRH_SIZE + SMALL);
	EXPECT_PATTERN(side->buffer + GRH_SIZE, SMALL, seed);
	return wc;
}

/* Both sides: the client sends to where its event says, and the server answers the sender. */
static void exchange_datagrams(struct side *side)
{
	struct rdma_ud_param *server = &side->established.param.ud;

	expect_message(side, 1);
	uint32_t their_number = SWAP(side, side->qp->qp_num);
	if (side->client) {
		EXPECT_EQ(server->qp_num, their_number);
		EXPECT_EQ(server->qkey, RDMA_UDP_QKEY);
		send_datagram(side, server, 1);
		receive_datagram(side, 2);
	} else {
		struct ibv_wc wc = receive_datagram(side, 1);
		struct rdma_ud_param client = { .qp_num = wc.src_qp, .qkey = RDMA_UDP_QKEY };
		EXPECT_SYSTEM_OK(ibv_init_ah_from_wc(side->id->verbs, side->id->port_num, &wc,
						     (struct ibv_grh *)side->buffer, &client.ah_attr));
		send_datagram(side, &client, 2);
	}
}

CASES(cm_udp, lookup_gives_the_servers_address, families)
{
	struct side *side = connected_sides(PLAN(.space = RDMA_PS_UDP, .family = row->family));

	EXPECT_EQ(side->id->qp_type, IBV_QPT_UD);
	exchange_datagrams(side);
	EXPECT_NO_CM_EVENT(side->channel); /* the server gets no ESTABLISHED */
	meet(side->peer);
	if (side->client)
		destroy_connection(side);
	meet(side->peer);
	EXPECT_NO_CM_EVENT(side->channel); /* and no DISCONNECTED */
}

CASE(cm_udp, qp_is_ready_at_once)
{
	struct side side = { .id = id_on_device(open_channel(), RDMA_PS_UDP) };

	give_qp(&side);
	EXPECT_EQ(attributes_of(side.qp).qp_state, IBV_QPS_RTS);
	EXPECT_EQ(attributes_of(side.qp).qkey, RDMA_UDP_QKEY);
}

CASE(cm_udp, no_listener)
{
	struct side *side = ready_sides(PLAN(.space = RDMA_PS_UDP));

	if (side->server)
		EXPECT_CM_OK(rdma_destroy_id(side->listener));
	meet(side->peer);
	if (side->client) {
		EXPECT_CM_OK(rdma_connect(side->id, PARAM()));
		EXPECT_CM_FAILURE(side->id, UNREACHABLE, SIDR_NO_LISTENER);
	}
}

CASE(cm_udp, destroying_the_request_rejects)
{
	struct side *side = ready_sides(PLAN(.space = RDMA_PS_UDP));

	send_request(side, PARAM());
	if (side->server)
		destroy_connection(side);
	else
		EXPECT_CM_FAILURE(side->id, UNREACHABLE, SIDR_REJECTED);
}

CASE(cm_udp, synchronous_endpoints_in_the_ib_port_space)
{
	struct side *side = fork_sides(PLAN(.synchronous = true));
	struct ibv_qp_init_attr init = small_qp(IBV_QPT_UD);
	struct rdma_addrinfo *info, hints = { .ai_flags = side->server ? RAI_PASSIVE : 0,
					      .ai_port_space = RDMA_PS_IB,
					      .ai_qp_type = IBV_QPT_UD };

	if (side->client)
		share_port(side);
	EXPECT_EQ(rdma_getaddrinfo(options.ipv4, service_of(side->port), &hints, &info), 0);
	EXPECT_CM_OK(rdma_create_ep(side->server ? &side->listener : &side->id, info, NULL, &init));
	if (side->server) {
		EXPECT_CM_OK(rdma_listen(side->listener, BACKLOG));
		share_port(side);
	}
	establish(side);
	side->qp = side->id->qp;
	EXPECT_EQ(side->qp->qp_type, IBV_QPT_UD);
	give_buffer(side, side->qp->pd);
	exchange_datagrams(side);
}

enum { MULTICAST_QPN = 0xffffff };

/* Of local scope, and the same for all processes of a case but not for suites that run together. */
static struct sockaddr *group_address(void)
{
	struct sockaddr *address = parse_address("239.255.0.0", 0);
	((struct sockaddr_in *)address)->sin_addr.s_addr |= htonl(getpgrp() % 0xf000 + 1);
	return address;
}

static struct side *open_member(void)
{
	struct side *member = CREATED(calloc(1, sizeof(*member)));

	member->id = id_on_device(open_channel(), RDMA_PS_UDP);
	give_qp(member);
	return member;
}

static struct rdma_ud_param join(struct side *member, enum rdma_cm_mc_join_flags flag)
{
	struct rdma_cm_join_mc_attr_ex attributes = {
		.comp_mask = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
		.join_flags = flag,
		.addr = group_address(),
	};

	if (flag == RDMA_MC_JOIN_FLAG_FULLMEMBER)
		EXPECT_CM_OK(rdma_join_multicast(member->id, attributes.addr, member));
	else
		EXPECT_CM_OK(rdma_join_multicast_ex(member->id, &attributes, member));
	struct rdma_ud_param group = EXPECT_CM_EVENT(member->id, MULTICAST_JOIN).param.ud;
	EXPECT(group.private_data == member);
	EXPECT_EQ(group.qp_num, MULTICAST_QPN);
	EXPECT_EQ(group.qkey, RDMA_UDP_QKEY);
	EXPECT(group.ah_attr.is_global);
	EXPECT_EQ(group.ah_attr.port_num, PORT);
	group.ah_attr.grh.hop_limit = 1;
	return group;
}

static const struct membership {
	const char *name;
	enum rdma_cm_mc_join_flags flag;
} memberships[] = {
	{ "full", RDMA_MC_JOIN_FLAG_FULLMEMBER },
	{ "send_only", RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER },
};

CASES(cm_multicast, join_and_leave, memberships)
{
	struct side *member = open_member();

	for (int round = 0; round < 2; round++) {
		join(member, row->flag);
		EXPECT_CM_OK(rdma_leave_multicast(member->id, group_address()));
		EXPECT_CM_ERRNO(rdma_leave_multicast(member->id, group_address()), EADDRNOTAVAIL);
	}
	EXPECT_NO_CM_EVENT(member->id->channel);
	EXPECT_OK(ibv_destroy_qp(member->qp)); /* refused while it is attached */
}

CASE(cm_multicast, reading_the_event_attaches_the_qp)
{
	struct side *member = open_member();
	struct rdma_ud_param group = join(member, RDMA_MC_JOIN_FLAG_FULLMEMBER);

	EXPECT_OK(ibv_detach_mcast(member->qp, &group.ah_attr.grh.dgid, group.ah_attr.dlid));
}

CASE(cm_multicast, needs_a_device_and_datagrams)
{
	struct rdma_event_channel *channel = open_channel();
	struct rdma_cm_id *idle = create_id(channel, RDMA_PS_UDP);
	struct rdma_cm_id *reliable = id_on_device(channel, RDMA_PS_TCP);

	EXPECT_CM_ERRNO(rdma_join_multicast(idle, group_address(), NULL), EINVAL);
	EXPECT_CM_ERRNO(rdma_join_multicast(reliable, group_address(), NULL), EINVAL);
	EXPECT_NO_CM_EVENT(channel);
}

CASE(cm_multicast, resolving_the_group_gives_a_device)
{
	struct side member = { .id = create_id(open_channel(), RDMA_PS_UDP) };

	EXPECT_CM_OK(rdma_resolve_addr(member.id, own_address(AF_INET, 0), group_address(),
				       RESOLVE_MS));
	EXPECT_CM_EVENT(member.id, ADDR_RESOLVED);
	give_qp(&member);
	join(&member, RDMA_MC_JOIN_FLAG_FULLMEMBER);
}

CASE(cm_multicast, datagram_reaches_full_members_only)
{
	struct peer *peer = fork_peer();
	struct side *member = open_member();

	expect_message(member, 1);
	if (peer->is_parent) {
		struct rdma_ud_param group = join(member, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER);
		meet(peer);
		send_datagram(member, &group, 1);
		meet(peer);
		EXPECT_NO_COMPLETION(member->qp->recv_cq);
		return;
	}
	struct side *former = open_member();
	expect_message(former, 1);
	join(former, RDMA_MC_JOIN_FLAG_FULLMEMBER);
	join(member, RDMA_MC_JOIN_FLAG_FULLMEMBER);
	EXPECT_CM_OK(rdma_leave_multicast(former->id, group_address()));
	meet(peer);
	receive_datagram(member, 1);
	meet(peer);
	EXPECT_NO_COMPLETION(former->qp->recv_cq);
}
