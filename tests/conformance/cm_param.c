/* What the two sides tell each other: private data, and the attributes of their QPs. */
#include "cm.h"

static const struct amount {
	const char *name;
	int percent; /* of the room */
} amounts[] = { { "none", 0 }, { "some", 30 }, { "full", 100 } };

#define SHARE_OF(room) ((room) * row->percent / 100)

CASES(cm_data, request_and_reply, amounts)
{
	struct side *side = ready_sides(PLAN());

	send_request(side, WITH_DATA(SHARE_OF(REQ_ROOM)));
	accept_request(side, WITH_DATA(SHARE_OF(REP_ROOM)));
	if (side->client) {
		EXPECT_PRIVATE_DATA(&side->established, SHARE_OF(REP_ROOM), REP_ROOM);
	} else {
		EXPECT_PRIVATE_DATA(&side->request, SHARE_OF(REQ_ROOM), REQ_ROOM);
		EXPECT(!side->established.param.conn.private_data);
		EXPECT_EQ(side->established.param.conn.private_data_len, 0);
	}
}

CASES(cm_data, reject, amounts)
{
	struct side *side = ready_sides(PLAN());
	size_t length = SHARE_OF(REJ_ROOM);

	send_request(side, PARAM());
	if (side->server) {
		EXPECT_CM_OK(rdma_reject(side->id, private_data(length), length));
	} else {
		struct rdma_cm_event event = EXPECT_CM_FAILURE(side->id, REJECTED, REJ_CONSUMER);
		EXPECT_PRIVATE_DATA(&event, length, REJ_ROOM);
	}
}

CASES(cm_data, datagram_lookup, amounts)
{
	struct side *side = ready_sides(PLAN(.space = RDMA_PS_UDP));

	send_request(side, WITH_DATA(SHARE_OF(SIDR_REQ_ROOM)));
	accept_request(side, WITH_DATA(SHARE_OF(SIDR_REP_ROOM)));
	if (side->client)
		EXPECT_PRIVATE_DATA(&side->established, SHARE_OF(SIDR_REP_ROOM), SIDR_REP_ROOM);
	else
		EXPECT_PRIVATE_DATA(&side->request, SHARE_OF(SIDR_REQ_ROOM), SIDR_REQ_ROOM);
}

static const struct service {
	const char *name;
	enum rdma_port_space space;
	int request_room, reply_room, reject_room;
	enum rdma_cm_event_type refusal;
	int reason;
} services[] = {
	{ "tcp", RDMA_PS_TCP, REQ_ROOM, REP_ROOM, REJ_ROOM, RDMA_CM_EVENT_REJECTED, REJ_CONSUMER },
	{ "udp", RDMA_PS_UDP, SIDR_REQ_ROOM, SIDR_REP_ROOM, SIDR_REP_ROOM,
	  RDMA_CM_EVENT_UNREACHABLE, SIDR_REJECTED },
};

CASES(cm_data, too_long_can_be_tried_again, services)
{
	struct side *side = ready_sides(PLAN(.space = row->space));
	int room = row->reject_room;

	if (side->client)
		EXPECT_CM_ERRNO(rdma_connect(side->id, WITH_DATA(row->request_room + 1)), EINVAL);
	send_request(side, WITH_DATA(1));
	if (side->server) {
		EXPECT_PRIVATE_DATA(&side->request, 1, row->request_room);
		EXPECT_CM_ERRNO(rdma_reject(side->id, private_data(room + 1), room + 1), EINVAL);
		EXPECT_CM_OK(rdma_reject(side->id, private_data(room), room));
	} else {
		struct rdma_cm_event event = check_cm_event(HERE, side->id, row->refusal, row->reason);
		EXPECT_PRIVATE_DATA(&event, room, room);
	}
}

CASES(cm_data, too_long_a_reply_rejects, services)
{
	struct side *side = ready_sides(PLAN(.space = row->space));

	send_request(side, PARAM());
	if (side->server) {
		give_qp(side);
		EXPECT_CM_ERRNO(rdma_accept(side->id, WITH_DATA(row->reply_room + 1)), EINVAL);
	} else {
		check_cm_event(HERE, side->id, row->refusal, row->reason);
	}
}

/* The event in which the other side's parameters arrived. */
static const struct rdma_conn_param *heard(const struct side *side)
{
	return side->server ? &side->request.param.conn : &side->established.param.conn;
}

static struct side *negotiate(struct rdma_conn_param *request, struct rdma_conn_param *reply)
{
	struct side *side = ready_sides(PLAN());

	note(side->server ? "server" : "client");
	send_request(side, request);
	accept_request(side, reply);
	return side;
}

/* Powers of two throughout, because devices round up to them. */
#define DEPTHS(incoming, outgoing) PARAM(.responder_resources = incoming, .initiator_depth = outgoing)

CASE(cm_param, read_depths_are_swapped_and_the_reply_decides)
{
	struct side *side = negotiate(DEPTHS(4, 16), DEPTHS(8, 2));
	struct ibv_qp_attr qp = attributes_of(side->qp);

	EXPECT_EQ(heard(side)->responder_resources, side->server ? 16 : 2);
	EXPECT_EQ(heard(side)->initiator_depth, side->server ? 4 : 8);
	EXPECT_EQ(qp.max_dest_rd_atomic, side->server ? 8 : 2);
	EXPECT_EQ(qp.max_rd_atomic, side->server ? 2 : 8);
}

static void expect_device_maximum(struct side *side)
{
	struct ibv_device_attr device = device_of(side->id);
	struct ibv_qp_attr qp = attributes_of(side->qp);
	int both = device.max_qp_rd_atom < device.max_qp_init_rd_atom ? device.max_qp_rd_atom :
									device.max_qp_init_rd_atom;

	EXPECT_EQ(heard(side)->responder_resources, side->server ? device.max_qp_init_rd_atom : both);
	EXPECT_EQ(heard(side)->initiator_depth, side->server ? device.max_qp_rd_atom : both);
	EXPECT_EQ(qp.max_dest_rd_atomic, both);
	EXPECT_EQ(qp.max_rd_atomic, both);
}

CASE(cm_param, rdma_max_means_the_devices_limit)
{
	struct rdma_conn_param *most = DEPTHS(RDMA_MAX_RESP_RES, RDMA_MAX_INIT_DEPTH);
	expect_device_maximum(negotiate(most, most));
}

CASE(cm_param, none_means_the_limits_and_seven_retries)
{
	struct side *side = negotiate(NULL, NULL);

	expect_device_maximum(side);
	EXPECT_EQ(attributes_of(side->qp).retry_cnt, 7);
	EXPECT_EQ(attributes_of(side->qp).rnr_retry, 7);
	EXPECT_MESSAGES(side);
}

static const struct echo {
	const char *name;
	struct rdma_conn_param *reply;
} echoes[] = {
	{ "none", NULL },
	{ "rdma_max", DEPTHS(RDMA_MAX_RESP_RES, RDMA_MAX_INIT_DEPTH) },
};

CASES(cm_param, reply_grants_what_was_asked, echoes)
{
	struct side *side = negotiate(DEPTHS(2, 8), row->reply);

	EXPECT_EQ(attributes_of(side->qp).max_dest_rd_atomic, side->server ? 8 : 2);
	EXPECT_EQ(attributes_of(side->qp).max_rd_atomic, side->server ? 2 : 8);
}

CASE(cm_param, too_deep_can_be_tried_again)
{
	struct side *side = ready_sides(PLAN());
	int (*call)(struct rdma_cm_id *, struct rdma_conn_param *) =
		side->server ? rdma_accept : rdma_connect;

	if (side->server) {
		take_request(side);
		give_qp(side);
	}
	struct ibv_device_attr device = device_of(side->id);
	EXPECT_LE(device.max_qp_rd_atom + 1, RDMA_MAX_RESP_RES - 1);
	EXPECT_CM_ERRNO(call(side->id, DEPTHS(device.max_qp_rd_atom + 1, 1)), EINVAL);
	EXPECT_CM_ERRNO(call(side->id, DEPTHS(1, device.max_qp_init_rd_atom + 1)), EINVAL);
	EXPECT_CM_OK(call(side->id, PARAM()));
	EXPECT_CM_EVENT(side->id, ESTABLISHED);
}

CASE(cm_param, clients_retries_serve_both_and_rnr_retries_cross)
{
	struct side *side = negotiate(PARAM(.retry_count = 5, .rnr_retry_count = 3, .flow_control = 1),
				      PARAM(.retry_count = 2, .rnr_retry_count = 6));
	struct ibv_qp_attr qp = attributes_of(side->qp);

	EXPECT_EQ(heard(side)->retry_count, side->server ? 5 : 0);
	EXPECT_EQ(heard(side)->rnr_retry_count, side->server ? 3 : 6);
	EXPECT_EQ(heard(side)->flow_control, side->server);
	EXPECT_EQ(qp.retry_cnt, 5);
	EXPECT_EQ(qp.rnr_retry, side->server ? 3 : 6);
}

CASE(cm_param, retries_are_capped_at_seven)
{
	struct rdma_conn_param *many = PARAM(.retry_count = 8, .rnr_retry_count = 10);
	struct ibv_qp_attr qp = attributes_of(negotiate(many, many)->qp);

	EXPECT_EQ(qp.retry_cnt, 7);
	EXPECT_EQ(qp.rnr_retry, 7);
}

CASE(cm_param, reads_need_responder_resources)
{
	struct side *side = negotiate(DEPTHS(0, 1), DEPTHS(1, 0));

	EXPECT_EQ(attributes_of(side->qp).qp_access_flags & REMOTE_ACCESS,
		  side->server ? REMOTE_ACCESS : IBV_ACCESS_REMOTE_WRITE);
}

CASE(cm_param, qps_match_each_other)
{
	/* The last two are ignored, since the ids have QPs. */
	struct rdma_conn_param *param = PARAM(.srq = 1, .qp_num = 0x123456);
	struct side *side = negotiate(param, param);
	struct ibv_qp_attr mine = attributes_of(side->qp), theirs = SWAP(side, mine);
	uint32_t their_number = SWAP(side, side->qp->qp_num);

	EXPECT_EQ(mine.qp_state, IBV_QPS_RTS);
	EXPECT_EQ(mine.dest_qp_num, their_number);
	EXPECT_EQ(heard(side)->qp_num, their_number);
	EXPECT_EQ(heard(side)->srq, 0);
	EXPECT_EQ(mine.sq_psn & PSN_MASK, theirs.rq_psn & PSN_MASK);
	EXPECT_EQ(mine.path_mtu, port_of(side->id).active_mtu);
	EXPECT_EQ(mine.port_num, PORT);
	EXPECT_EQ(mine.min_rnr_timer, 0);
	EXPECT_NE(mine.timeout, 0);
}

CASE(cm_option, ack_timeout)
{
	struct side *side = listening_sides(PLAN());
	uint8_t timeout = side->server ? 15 : 13;

	if (side->client) {
		EXPECT_CM_OK(set_byte(side->id, RDMA_OPTION_ID_ACK_TIMEOUT, timeout));
		resolve_server(side);
		give_qp(side);
	}
	send_request(side, PARAM());
	if (side->server)
		EXPECT_CM_OK(set_byte(side->id, RDMA_OPTION_ID_ACK_TIMEOUT, timeout));
	accept_request(side, PARAM());
	EXPECT_EQ(attributes_of(side->qp).timeout, timeout);
}

/* On InfiniBand the subnet administrator decides what a type of service becomes. */
CASE(cm_option, tos_is_the_traffic_class_on_ethernet)
{
	struct side *side = listening_sides(PLAN());
	const uint8_t tos = 0x68;

	if (side->client) {
		EXPECT_CM_OK(set_byte(side->id, RDMA_OPTION_ID_TOS, tos));
		resolve_server(side);
		give_qp(side);
	}
	establish(side);
	if (port_of(side->id).link_layer == IBV_LINK_LAYER_ETHERNET)
		EXPECT_EQ(attributes_of(side->qp).ah_attr.grh.traffic_class, tos);
	EXPECT_MESSAGES(side);
}

CASE(cm_option, refused)
{
	struct rdma_event_channel *channel = open_channel();
	struct rdma_cm_id *id = create_id(channel, RDMA_PS_TCP);
	int value = 1;

	EXPECT_CM_ERRNO(set_flag(id, RDMA_OPTION_ID_TOS, 1), EINVAL);
	EXPECT_CM_ERRNO(set_flag(id, RDMA_OPTION_ID_ACK_TIMEOUT, 1), EINVAL);
	EXPECT_CM_ERRNO(set_byte(id, RDMA_OPTION_ID_REUSEADDR, 1), EINVAL);
	EXPECT_CM_ERRNO(set_byte(id, RDMA_OPTION_ID_AFONLY, 1), EINVAL);
	EXPECT_CM_ERRNO(set_flag(id, 99, 1), ENOSYS);
	EXPECT_CM_ERRNO(rdma_set_option(id, 99, 0, &value, sizeof(value)), ENOSYS);
	EXPECT_CM_ERRNO(set_byte(create_id(channel, RDMA_PS_UDP), RDMA_OPTION_ID_ACK_TIMEOUT, 14),
			EINVAL);
}
