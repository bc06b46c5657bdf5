/* Making connections, and refusing them. */
#include "cm.h"

static const struct listening {
	const char *name;
	int family;
	struct sockaddr *(*address)(int, in_port_t);
} listenings[] = {
	{ "ipv4", AF_INET, own_address },
	{ "ipv6", AF_INET6, own_address },
	{ "ipv4_wildcard", AF_INET, wildcard_address },
	{ "ipv6_wildcard", AF_INET6, wildcard_address },
};

static void check_addresses(struct side *side)
{
	in_port_t mine = rdma_get_src_port(side->id), theirs = SWAP(side, mine);

	EXPECT_EQ(side->server ? mine : theirs, side->port);
	EXPECT_EQ(rdma_get_dst_port(side->id), theirs);
	EXPECT_ADDRESS(rdma_get_local_addr(side->id), own_address(side->plan.family, mine));
	EXPECT_ADDRESS(rdma_get_peer_addr(side->id), own_address(side->plan.family, theirs));
}

CASES(cm_connect, addresses_at_both_ends, listenings)
{
	struct side *side = ready_sides(
		PLAN(.family = row->family, .listen_address = row->address(row->family, 0)));

	send_request(side, PARAM());
	check_addresses(side);
	accept_request(side, PARAM());
	check_addresses(side);
	EXPECT_MESSAGES(side);
}

/* The server listens on the IPv6 wildcard, and the client is ready to connect over IPv4. */
static struct side *mixed_sides(bool afonly)
{
	struct side *side = fork_sides(PLAN());
	struct rdma_cm_id *id = create_id(side->channel, RDMA_PS_TCP);

	if (side->server) {
		EXPECT_CM_OK(set_flag(id, RDMA_OPTION_ID_AFONLY, afonly));
		EXPECT_CM_OK(rdma_bind_addr(id, wildcard_address(AF_INET6, 0)));
		EXPECT_CM_OK(rdma_listen(side->listener = id, BACKLOG));
	}
	share_port(side);
	if (side->client) {
		side->id = id;
		resolve_server(side);
		give_qp(side);
	}
	return side;
}

/* Unlike a socket, the new id has IPv4 addresses and not mapped ones. */
CASE(cm_connect, dual_stack_wildcard)
{
	struct side *side = mixed_sides(false);

	establish(side);
	check_addresses(side);
	EXPECT_MESSAGES(side);
}

CASE(cm_connect, new_id_takes_after_its_listener)
{
	struct side *side = ready_sides(PLAN(.listen_address = wildcard_address(AF_INET, 0)));

	if (side->server)
		side->listener->context = side;
	send_request(side, PARAM());
	if (side->client)
		return;
	struct rdma_cm_id *id = side->id;
	EXPECT(id != side->listener && id->context == side && id->channel == side->channel);
	EXPECT(id->verbs && !id->qp && !side->listener->verbs);
	EXPECT_EQ(id->ps, RDMA_PS_TCP);
	EXPECT_EQ(id->qp_type, IBV_QPT_RC);
	EXPECT_EQ(id->port_num, PORT);
	EXPECT_EQ(id->route.num_paths, 1);
	EXPECT_EQ(id->route.path_rec->mtu, port_of(id).active_mtu);
}

CASE(cm_connect, outlives_its_listener)
{
	struct side *side = ready_sides(PLAN());

	send_request(side, PARAM());
	if (side->server)
		EXPECT_CM_OK(rdma_destroy_id(side->listener));
	accept_request(side, PARAM());
	EXPECT_MESSAGES(side);
}

CASE(cm_connect, within_one_thread)
{
	struct rdma_event_channel *channel = open_channel();
	struct side client = { .id = create_id(channel, RDMA_PS_TCP) };
	struct side server = { .listener = bound_id(channel, RDMA_PS_TCP, own_address(AF_INET, 0)) };

	EXPECT_CM_OK(rdma_listen(server.listener, BACKLOG));
	resolve(client.id, rdma_get_local_addr(server.listener));
	give_qp(&client);
	EXPECT_CM_OK(rdma_connect(client.id, PARAM()));
	take_request(&server);
	give_qp(&server);
	expect_message(&server, 1);
	EXPECT_CM_OK(rdma_accept(server.id, PARAM()));
	EXPECT_CM_EVENT(client.id, ESTABLISHED);
	EXPECT_CM_EVENT(server.id, ESTABLISHED);
	send_message(&client, 2);
	EXPECT_COMPLETION(server.qp->recv_cq, 1, IBV_WC_SUCCESS);
	EXPECT_PATTERN(server.buffer, SMALL, 2);
}

CASE(cm_connect, ib_port_space)
{
	struct side *side = connected_sides(PLAN(.space = RDMA_PS_IB));

	EXPECT_EQ(side->id->ps, RDMA_PS_IB);
	EXPECT_EQ(side->id->qp_type, IBV_QPT_RC);
	check_addresses(side);
	EXPECT_MESSAGES(side);
}

CASE(cm_connect, write_and_read)
{
	struct side *side = connected_sides(PLAN());
	struct region remote = SWAP(side, remote_region(side->mr));
	const size_t half = BUFFER_SIZE / 2;

	for (int turn = 0; turn < 2; turn++, meet(side->peer)) {
		if (side->server == turn) {
			fill_pattern(side->buffer, half, turn);
			EXPECT_CM_OK(rdma_post_write(side->id, NULL, side->buffer, half, side->mr, 0,
						     remote.address, remote.key));
			EXPECT_CM_OK(rdma_post_read(side->id, NULL, side->buffer + half, half,
						    side->mr, 0, remote.address, remote.key));
			EXPECT_COMPLETION(side->qp->send_cq, 0, IBV_WC_SUCCESS);
			EXPECT_COMPLETION(side->qp->send_cq, 0, IBV_WC_SUCCESS);
			EXPECT_PATTERN(side->buffer + half, half, turn);
		}
		meet(side->peer);
		EXPECT_PATTERN(side->buffer, half, turn);
	}
}

enum { CROWD = 200 };

/* Takes an id of the crowd one step on. Each id's context ends up as the number in its request. */
static void advance(const struct rdma_cm_event *event, struct ibv_cq **cq)
{
	struct rdma_cm_id *id = event->id;
	struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC);

	if (event->event == RDMA_CM_EVENT_ADDR_RESOLVED) {
		EXPECT_CM_OK(rdma_resolve_route(id, RESOLVE_MS));
		return;
	}
	*cq = *cq ?: CREATED(ibv_create_cq(id->verbs, 2 * CROWD, NULL, NULL, 0));
	init.send_cq = init.recv_cq = *cq;
	EXPECT_CM_OK(rdma_create_qp(id, NULL, &init));
	struct rdma_conn_param *param =
		PARAM(.private_data = &id->context, .private_data_len = sizeof(id->context));
	if (event->event == RDMA_CM_EVENT_ROUTE_RESOLVED) {
		EXPECT_CM_OK(rdma_connect(id, param));
		return;
	}
	EXPECT_KIND(event, CONNECT_REQUEST, 0);
	memcpy(&id->context, event->param.conn.private_data, sizeof(id->context));
	struct ibv_recv_wr wr = { .wr_id = (uintptr_t)id->context }, *bad;
	EXPECT_OK(ibv_post_recv(id->qp, &wr, &bad));
	EXPECT_CM_OK(rdma_accept(id, param));
}

static void connect_crowd(struct side *side, struct rdma_cm_id **ids, struct ibv_cq **cq)
{
	for (uintptr_t i = 0; side->client && i < CROWD; i++) {
		struct rdma_cm_id *id = create_id(side->channel, RDMA_PS_TCP);
		id->context = (void *)i;
		start_resolving(id, own_address(AF_INET, side->port));
	}
	for (int established = 0; established < CROWD;) {
		struct rdma_cm_event event = keep_event(TAKE_EVENT(side->channel));
		uintptr_t number = (uintptr_t)event.id->context;
		if (event.event != RDMA_CM_EVENT_ESTABLISHED) {
			advance(&event, cq);
			continue;
		}
		EXPECT(number < CROWD && !ids[number]);
		EXPECT(side->server || !memcmp(event.param.conn.private_data, &number, sizeof(number)));
		ids[number] = event.id;
		established++;
	}
}

CASE(cm_connect, two_hundred_at_once)
{
	struct side *side = listening_sides(PLAN());
	struct rdma_cm_id *ids[CROWD] = { 0 };
	struct ibv_cq *cq = NULL;

	connect_crowd(side, ids, &cq);
	for (uint32_t i = 0; side->client && i < CROWD; i++) {
		struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_SEND_WITH_IMM, .imm_data = i };
		EXPECT_OK(ibv_post_send(ids[i]->qp, &wr, &bad));
	}
	for (int i = 0; i < CROWD; i++) {
		struct ibv_wc wc = NEXT_COMPLETION(cq);
		EXPECT_STATUS(wc, IBV_WC_SUCCESS);
		EXPECT(side->client || wc.imm_data == wc.wr_id);
	}
	meet(side->peer);
	for (int i = 0; side->client && i < CROWD; i++)
		EXPECT_CM_OK(rdma_disconnect(ids[i]));
	for (int i = 0; i < CROWD; i++) {
		struct rdma_cm_event event = keep_event(TAKE_EVENT(side->channel));
		EXPECT_KIND(&event, DISCONNECTED, 0);
		side->id = event.id;
		EXPECT_CM_OK(side->server ? rdma_disconnect(side->id) : 0);
		destroy_connection(side);
	}
	EXPECT_NO_CM_EVENT(side->channel);
}

static void expect_no_listener(struct side *side)
{
	meet(side->peer);
	if (side->client) {
		EXPECT_CM_OK(rdma_connect(side->id, PARAM()));
		EXPECT_CM_FAILURE(side->id, REJECTED, REJ_NO_LISTENER);
	}
	meet(side->peer);
	EXPECT_NO_CM_EVENT(side->channel);
}

CASE(cm_reject, no_listener)
{
	struct side *side = ready_sides(PLAN());

	if (side->server)
		EXPECT_CM_OK(rdma_destroy_id(side->listener));
	expect_no_listener(side);
}

CASE(cm_reject, bound_but_not_listening)
{
	struct side *side = fork_sides(PLAN());

	if (side->server)
		side->listener = bound_id(side->channel, RDMA_PS_TCP, own_address(AF_INET, 0));
	share_port(side);
	if (side->client) {
		side->id = create_id(side->channel, RDMA_PS_TCP);
		resolve_server(side);
		give_qp(side);
	}
	expect_no_listener(side);
}

/* The port has a listener, so the reason is not the one for an unknown service. */
CASE(cm_reject, afonly_listener_refuses_ipv4)
{
	struct side *side = mixed_sides(true);

	if (side->client) {
		EXPECT_CM_OK(rdma_connect(side->id, PARAM()));
		EXPECT_CM_FAILURE(side->id, REJECTED, REJ_CONSUMER);
	}
	meet(side->peer);
	EXPECT_NO_CM_EVENT(side->channel);
}

CASE(cm_reject, flushes_the_client_and_spares_the_listener)
{
	struct side *side = ready_sides(PLAN());

	if (side->client)
		expect_message(side, 1);
	send_request(side, PARAM());
	if (side->server) {
		EXPECT_CM_OK(rdma_reject(side->id, NULL, 0));
	} else {
		EXPECT_CM_FAILURE(side->id, REJECTED, REJ_CONSUMER);
		EXPECT_EQ(attributes_of(side->qp).qp_state, IBV_QPS_ERR);
		EXPECT_COMPLETION(side->qp->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
	}
	EXPECT_NO_CM_EVENT(side->channel);
	destroy_connection(side);
	meet(side->peer);
	if (side->client) {
		side->id = create_id(side->channel, RDMA_PS_TCP);
		resolve_server(side);
		give_qp(side);
	}
	establish(side);
}

/*
 * An id gets no events until it is accepted, so the server learns from rdma_accept that the client
 * has given up. REJECTED comes only if the reply and the client's last word cross.
 */
static void expect_abandoned(struct side *side)
{
	EXPECT_NO_CM_EVENT(side->channel);
	int error = CM_ERRNO(rdma_accept(side->id, PARAM()));
	if (error)
		EXPECT_ERRNO(error, EINVAL);
	else
		EXPECT_CM_FAILURE(side->id, REJECTED, REJ_TIMEOUT);
	EXPECT_NO_CM_EVENT(side->channel);
	destroy_connection(side);
}

CASE(cm_reject, client_destroyed_while_its_request_waits)
{
	struct side *side = ready_sides(PLAN());

	send_request(side, PARAM());
	if (side->server)
		give_qp(side);
	meet(side->peer);
	if (side->client)
		destroy_connection(side);
	meet(side->peer);
	if (side->server)
		expect_abandoned(side);
}

/* The client's QP is moved, and the server answered, only when the client reads its event. */
CASE(cm_reject, client_destroyed_with_an_unread_reply)
{
	struct side *side = ready_sides(PLAN());

	send_request(side, PARAM());
	if (side->client) {
		EXPECT(becomes_readable(side->channel->fd, PATIENCE));
		destroy_connection(side);
		return;
	}
	give_qp(side);
	EXPECT_CM_OK(rdma_accept(side->id, PARAM()));
	EXPECT_CM_FAILURE(side->id, REJECTED, REJ_CONSUMER);
}

CASE(cm_reject, listener_destroyed_with_an_unread_request)
{
	struct side *side = ready_sides(PLAN());

	if (side->client) {
		EXPECT_CM_OK(rdma_connect(side->id, PARAM()));
		EXPECT_CM_FAILURE(side->id, REJECTED, REJ_CONSUMER);
		return;
	}
	EXPECT(becomes_readable(side->channel->fd, PATIENCE));
	EXPECT_CM_OK(rdma_destroy_id(side->listener));
	EXPECT_NO_CM_EVENT(side->channel);
}

CASES(cm_reject, killed_during_the_request, roles)
{
	struct side *side = ready_sides(PLAN(.child_serves = row->server));

	send_request(side, PARAM());
	if (side->server)
		give_qp(side);
	meet(side->peer);
	if (side->peer->is_parent)
		return;
	kill_child(side->peer);
	if (side->client)
		EXPECT_CM_FAILURE(side->id, REJECTED, REJ_CONSUMER);
	else
		expect_abandoned(side);
}
