/* UD: address handles, the GRH, Q_Keys and multicast. Also what UC and UD drop silently. */
#include "end.h"

#include <arpa/inet.h>
#include <netinet/ip.h>

static struct end *connect_datagram_pair(void)
{
	return connect_pair(SETUP(.type = IBV_QPT_UD));
}

/* Both ends. Returns the receiver's completion. */
static struct ibv_wc send_datagram(struct end *end, uint32_t qkey)
{
	if (end->responder)
		post_receive(end);
	meet(end->peer);
	if (end->responder)
		return EXPECT_RECEIVED(end, 0);
	perform(end, IBV_WR_SEND, .qkey = qkey);
	return (struct ibv_wc){ 0 };
}

static void aim_at(struct end *end, struct ibv_ah_attr path)
{
	end->ah = CREATED(ibv_create_ah(end->pd, &path));
}

CASE(ud, completion_names_the_sender)
{
	struct end *end = connect_datagram_pair();
	struct ibv_ah_attr path = path_to(end, &end->remote);

	path.sl = 3;
	aim_at(end, path);
	struct ibv_wc wc = send_datagram(end, QKEY);
	if (end->requester)
		return;
	EXPECT_EQ(wc.src_qp, end->remote.qp_num);
	EXPECT_EQ(!!(wc.wc_flags & IBV_WC_GRH), end->by_gid);
	if (end->by_lid) {
		EXPECT_EQ(wc.slid, end->remote.lid);
		EXPECT_EQ(wc.sl, path.sl);
	}
}

enum { TRAFFIC_CLASS = 0x28, FLOW_LABEL = 0x12345, HOP_LIMIT = 9 };

/* RoCEv2 over IPv4 puts the IP header in the second half of the GRH's space. */
static void check_ipv4_header(const struct end *end)
{
	const struct iphdr *header = (const void *)(end->buffer + GRH_SIZE - sizeof(*header));

	EXPECT_EQ(header->version, 4);
	EXPECT_EQ(header->tos, TRAFFIC_CLASS);
	EXPECT(memcmp(&header->saddr, end->remote.gid.raw + 12, 4) == 0);
	EXPECT(memcmp(&header->daddr, end->local.gid.raw + 12, 4) == 0);
}

CASE(ud, grh_contents)
{
	struct end *end = fork_pair(SETUP(.type = IBV_QPT_UD));
	const struct ibv_grh *grh = (const void *)end->buffer;

	end->by_gid = true;
	connect_end(end);
	struct ibv_ah_attr path = path_to(end, &end->remote);
	path.grh.traffic_class = TRAFFIC_CLASS;
	path.grh.flow_label = FLOW_LABEL;
	path.grh.hop_limit = HOP_LIMIT;
	aim_at(end, path);
	struct ibv_wc wc = send_datagram(end, QKEY);
	if (end->requester)
		return;

	EXPECT(wc.wc_flags & IBV_WC_GRH);
	uint32_t first_word = ntohl(grh->version_tclass_flow);
	if (is_ipv4_mapped(&end->local.gid) &&
	    (end->port.link_layer == IBV_LINK_LAYER_ETHERNET || first_word >> 28 != 6)) {
		check_ipv4_header(end);
		return;
	}
	EXPECT_EQ(first_word, 6 << 28 | TRAFFIC_CLASS << 20 | FLOW_LABEL);
	if (end->port.link_layer != IBV_LINK_LAYER_ETHERNET) /* there, Linux takes the route's */
		EXPECT_EQ(grh->hop_limit, HOP_LIMIT);
	EXPECT(memcmp(&grh->sgid, &end->remote.gid, sizeof(grh->sgid)) == 0);
	EXPECT(memcmp(&grh->dgid, &end->local.gid, sizeof(grh->dgid)) == 0);
}

static const struct {
	const char *name;
	bool force_grh;
} replies[] = { { "default_path", false }, { "with_grh", true } };

CASES(ud, reply_through_ah_from_wc, replies)
{
	struct end *end = fork_pair(SETUP(.type = IBV_QPT_UD));

	end->by_gid |= row->force_grh;
	connect_end(end);
	struct ibv_wc wc = send_datagram(end, QKEY);
	if (end->responder) {
		EXPECT_OK(ibv_destroy_ah(end->ah));
		end->ah = CREATED(ibv_create_ah_from_wc(end->pd, &wc, (void *)end->buffer, PORT));
	}
	EXPECT_REPLY(end);
}

CASE(ud, one_qp_reaches_many)
{
	struct end *end = connect_datagram_pair(), *other = connect_end(clone_end(end));

	if (end->requester)
		other->qp = end->qp;
	else
		other->remote.qp_num = end->remote.qp_num;
	EXPECT_DELIVERY(end);
	EXPECT_DELIVERY(other);
	EXPECT_DELIVERY(end);
}

/* Both ends: the request succeeds, but nothing arrives and the receive stays posted. */
static void expect_dropped(struct end *end, struct request request)
{
	fill_pattern(end->buffer + KIB, SMALL, end->requester);
	request.offset = KIB;
	if (end->responder)
		post_receive(end, .id = 1);
	meet(end->peer);
	if (end->requester)
		perform_request(HERE, end, request);
	meet(end->peer);
	EXPECT_NO_COMPLETION(end->receive_cq);
	EXPECT_UNTOUCHED(end->buffer, KIB);
	EXPECT_STATE(end, IBV_QPS_RTS);
	meet(end->peer);
}

/* Both ends, after expect_dropped(). */
static void expect_next_delivered(struct end *end, uint32_t qkey)
{
	if (end->requester) {
		perform(end, IBV_WR_SEND, .offset = KIB, .qkey = qkey);
	} else {
		EXPECT_RECEIVED(end, 1);
		EXPECT_PATTERN(end->buffer + header_size(end), SMALL, true);
	}
}

CASE(ud, wrong_qkey_is_dropped)
{
	struct end *end = connect_datagram_pair();

	expect_dropped(end, REQUEST(.opcode = IBV_WR_SEND, .qkey = QKEY + 1));
	expect_next_delivered(end, QKEY);
}

CASE(ud, qkey_with_the_high_bit_means_the_qps_own)
{
	send_datagram(connect_datagram_pair(), 0x80000000);
}

CASE(ud, qkey_can_change_in_rts)
{
	struct end *end = connect_datagram_pair();

	if (end->responder)
		EXPECT_OK(ibv_modify_qp(end->qp, &(struct ibv_qp_attr){ .qkey = 5 }, IBV_QP_QKEY));
	expect_dropped(end, REQUEST(.opcode = IBV_WR_SEND));
	expect_next_delivered(end, 5);
}

CASE(ud, send_to_a_destroyed_qp_is_dropped)
{
	struct end *end = connect_datagram_pair(), *gone = connect_end(clone_end(end));

	EXPECT_OK(ibv_destroy_qp(gone->qp));
	gone->qp = end->qp;
	expect_dropped(gone, REQUEST(.opcode = IBV_WR_SEND));
	expect_next_delivered(end, QKEY);
}

CASE(ud, send_to_an_rc_qp_is_dropped)
{
	struct end *end = fork_pair(SETUP());

	if (end->requester)
		end->setup.type = IBV_QPT_UD;
	expect_dropped(connect_end(end), REQUEST(.opcode = IBV_WR_SEND));
}

CASE(ud, receive_needs_room_for_the_grh)
{
	struct end *end = connect_datagram_pair();

	post_receive(end, .length = GRH_SIZE + SMALL - 1);
	meet(end->peer);
	if (end->requester)
		perform(end, IBV_WR_SEND);
	else
		EXPECT_COMPLETION(end->receive_cq, 0, IBV_WC_LOC_LEN_ERR);
}

CASE(ud, longer_than_the_mtu)
{
	struct end *end = connect_datagram_pair();

	post_receive(end, .length = 2 * mtu_bytes(end));
	meet(end->peer);
	if (end->requester) {
		post(end, IBV_WR_SEND, .length = mtu_bytes(end) + 1);
		EXPECT_COMPLETION(end->send_cq, 0, IBV_WC_LOC_LEN_ERR);
	}
	meet(end->peer);
	EXPECT_NO_COMPLETION(end->receive_cq);
}

CASES(unreliable, send_without_a_receive_is_dropped, unreliable_transports)
{
	struct end *end = connect_pair(SETUP(.type = row->type));

	if (end->requester)
		perform(end, IBV_WR_SEND, .length = 1);
	meet(end->peer);
	/* A device in software answers once it is done with the packet. */
	EXPECT_STATE(end, IBV_QPS_RTS);
	sleep_for(QUIET);
	EXPECT_DELIVERY(end);
}

CASES(unreliable, message_too_long_for_its_receive_leaves_the_qp_working, unreliable_transports)
{
	struct end *end = connect_pair(SETUP(.type = row->type));
	struct ibv_wc wc;

	if (end->responder) {
		post_receive(end, .id = 1);
		post_receive(end, .id = 2);
	}
	meet(end->peer);
	if (end->requester) {
		perform(end, IBV_WR_SEND, .length = 4 * SMALL);
		perform(end, IBV_WR_SEND);
		return;
	}
	/* The long one may have been dropped instead. */
	wc = NEXT_COMPLETION(end->receive_cq);
	if (wc.status == IBV_WC_LOC_LEN_ERR)
		wc = NEXT_COMPLETION(end->receive_cq);
	EXPECT_STATUS(wc, IBV_WC_SUCCESS);
	EXPECT_EQ(wc.byte_len, header_size(end) + SMALL);
	EXPECT_STATE(end, IBV_QPS_RTS);
}

/* The slow receiver takes a datagram only when the healthy one's has not come yet. */
CASE(ud, slow_receiver_holds_up_no_other)
{
	enum { DATAGRAMS = 300 };
	struct end *slow = connect_pair(SETUP(.type = IBV_QPT_UD, .depth = 2 * DATAGRAMS));
	struct end *healthy = clone_end(slow);
	struct ibv_wc wc;
	int taken = 0;

	healthy->receive_cq = create_cq(slow, 1);
	connect_end(healthy);
	for (int i = 0; slow->responder && i <= 8; i++)
		post_receive(i < 8 ? slow : healthy);
	meet(slow->peer);
	if (slow->requester) {
		healthy->qp = slow->qp;
		for (int i = 0; i < DATAGRAMS; i++)
			post(slow, IBV_WR_SEND, .unsignalled = true);
		perform(healthy, IBV_WR_SEND);
		return;
	}
	for (; !poll_one(healthy->receive_cq, &wc) && taken < DATAGRAMS / 2; sleep_for(20 * MS)) {
		if (poll_one(slow->receive_cq, &wc)) {
			post_receive(slow);
			taken++;
		}
	}
	EXPECT_LE(taken, DATAGRAMS / 2 - 1);
}

CASE(uc, write_with_a_wrong_key_is_dropped)
{
	struct end *end = connect_pair(SETUP(.type = IBV_QPT_UC));

	end->remote.buffer.key ^= KEY_FLIP;
	expect_dropped(end, REQUEST(.opcode = IBV_WR_RDMA_WRITE));
	expect_next_delivered(end, QKEY);
}

CASE(uc, a_new_message_may_have_any_psn)
{
	struct end *end = introduce_pair(SETUP(.type = IBV_QPT_UC));

	end->remote.psn ^= 0x1000;
	advance_to(end, IBV_QPS_RTS);
	EXPECT_DELIVERY(end);
}

/* A group named after a pid, so that suites running at once stay apart. */
static struct card group_of(const struct end *end, pid_t pid)
{
	static const union ibv_gid ipv4 = { .raw = { [10] = 0xff, 0xff, 239, 255 } };
	static const union ibv_gid other = { .raw = { 0xff, 0x12, 0x40, 0x1b, 0xff, 0xff } };
	struct card group = {
		.gid = end->port.link_layer == IBV_LINK_LAYER_ETHERNET &&
		       is_ipv4_mapped(&end->local.gid) ? ipv4 : other,
		.lid = 0xc001,
		.qp_num = 0xffffff,
	};

	group.gid.raw[14] = pid >> 8;
	group.gid.raw[15] = pid;
	return group;
}

static struct card aim_at_group(struct end *end)
{
	struct card group = group_of(end, getpgrp());

	end->by_gid = true;
	end->by_lid = end->port.link_layer != IBV_LINK_LAYER_ETHERNET;
	aim_at(end, path_to(end, &group));
	end->remote.qp_num = group.qp_num;
	return group;
}

static int attach(const struct end *end, struct card group)
{
	return ibv_attach_mcast(end->qp, &group.gid, group.lid);
}

static int detach(const struct end *end, struct card group)
{
	return ibv_detach_mcast(end->qp, &group.gid, group.lid);
}

/* Both ends: the requester sends to the group, and each member, in either process, gets a copy. */
static void expect_copies(struct end *end, struct end **members, int count, uint64_t seed)
{
	unsigned reached = 0;

	fill_pattern(end->buffer + 8 * KIB, SMALL, seed);
	meet(end->peer);
	if (end->requester)
		perform(end, IBV_WR_SEND, .offset = 8 * KIB);
	for (int copy = 0; copy < count; copy++) {
		struct ibv_wc wc = NEXT_COMPLETION(end->receive_cq);
		EXPECT_STATUS(wc, IBV_WC_SUCCESS);
		EXPECT(wc.wc_flags & IBV_WC_GRH);
		EXPECT_PATTERN(end->buffer + wc.wr_id * KIB + GRH_SIZE, SMALL, seed);
		EXPECT_EQ(wc.qp_num, members[wc.wr_id]->qp->qp_num);
		reached |= 1u << wc.wr_id;
	}
	EXPECT_EQ(reached, (1u << count) - 1);
	EXPECT_NO_COMPLETION(end->receive_cq);
}

CASE(multicast, reaches_each_member_once)
{
	struct end *end = connect_datagram_pair();
	struct end *members[] = { end, connect_end(clone_end(end)), connect_end(clone_end(end)) };
	struct card group = aim_at_group(end);

	for (size_t i = 0; i < 2 * COUNT(members); i++)
		post_receive(members[i / 2], .id = i / 2, .offset = i / 2 * KIB);
	EXPECT_OK(attach(members[0], group));
	EXPECT_OK(attach(members[1], group));
	EXPECT_OK(attach(members[1], group));
	EXPECT_OK(attach(members[2], group_of(end, ~getpgrp())));
	expect_copies(end, members, 2, 1);
	EXPECT_OK(detach(members[1], group));
	expect_copies(end, members, 1, 2);
}

CASE(multicast, invalid_arguments)
{
	struct end *end = open_lone_end(SETUP(.type = IBV_QPT_UD)), *rc = open_lone_end(SETUP());
	struct card group = group_of(end, getpgrp()),
		    unicast = { end->local.gid, .lid = group.lid };

	advance_to(end, IBV_QPS_RTS);
	advance_to(rc, IBV_QPS_RTS);
	EXPECT_ERRNO(attach(rc, group), EINVAL);
	EXPECT_ERRNO(attach(end, unicast), EINVAL);
	EXPECT_ERRNO(detach(end, group), EINVAL);
}

CASE(multicast, attached_qp_cannot_be_destroyed)
{
	struct end *end = open_lone_end(SETUP(.type = IBV_QPT_UD));
	struct card group = group_of(end, getpgrp());

	advance_to(end, IBV_QPS_RTS);
	EXPECT_OK(attach(end, group));
	EXPECT_ERRNO(ibv_destroy_qp(end->qp), EBUSY);
	EXPECT_OK(detach(end, group));
	EXPECT_OK(ibv_destroy_qp(end->qp));
}

CASE(large, members_of_one_group)
{
	struct end *end = open_end(SETUP(.type = IBV_QPT_UD, .depth = 1), NULL);
	int limit = end->device.max_mcast_qp_attach;

	for (int members = 0; members <= limit; members++) {
		create_qp(end);
		advance_to(end, IBV_QPS_INIT);
		EXPECT_ERRNO(attach(end, group_of(end, getpgrp())), members < limit ? 0 : ENOMEM);
	}
}
