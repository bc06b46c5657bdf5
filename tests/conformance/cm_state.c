/* Calls in the wrong state, and the end of a connection. */
#include "cm.h"

/* What only an id with a request or a connection may do. */
static void expect_unconnected(struct rdma_cm_id *id, bool listening)
{
	EXPECT_CM_ERRNO(rdma_disconnect(id), listening ? 0 : EINVAL);
	EXPECT_CM_ERRNO(rdma_accept(id, PARAM(.qp_num = 2)), EINVAL);
	EXPECT_CM_ERRNO(rdma_reject(id, NULL, 0), EINVAL);
	EXPECT_CM_ERRNO(rdma_establish(id), EINVAL);
	EXPECT_CM_ERRNO(rdma_notify(id, IBV_EVENT_COMM_EST), EINVAL);
	EXPECT_NO_CM_EVENT(id->channel);
}

/* rdma-core crashes on such an id in rdma_resolve_route, in rdma_connect with parameters and in
 * rdma_create_qp without a PD. */
CASE(cm_state, without_a_device)
{
	struct rdma_cm_id *id = create_id(open_channel(), RDMA_PS_TCP), *other;
	struct ibv_pd *pd = id_on_device(id->channel, RDMA_PS_TCP)->pd;
	struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC);
	struct ibv_qp_attr attributes = { .qp_state = IBV_QPS_INIT };
	int mask;

	EXPECT_CM_ERRNO(rdma_create_qp(id, pd, &init), EINVAL);
	EXPECT_CM_ERRNO(rdma_init_qp_attr(id, &attributes, &mask), EINVAL);
	EXPECT_CM_ERRNO(rdma_connect(id, NULL), EINVAL);
	EXPECT_CM_ERRNO(rdma_reject(id, NULL, 0), EINVAL);
	EXPECT_CM_ERRNO(rdma_disconnect(id), EINVAL);
	EXPECT_CM_ERRNO(rdma_create_id(id->channel, &other, NULL, 0x7777), EINVAL);
}

CASE(cm_state, bound)
{
	struct rdma_cm_id *id = bound_id(open_channel(), RDMA_PS_TCP, own_address(AF_INET, 0));

	EXPECT_CM_ERRNO(rdma_bind_addr(id, own_address(AF_INET, 0)), EINVAL);
	EXPECT_CM_ERRNO(rdma_resolve_route(id, RESOLVE_MS), EINVAL);
	EXPECT_CM_ERRNO(rdma_connect(id, PARAM(.qp_num = 2)), EINVAL);
	EXPECT_CM_ERRNO(rdma_resolve_addr(id, NULL, own_address(AF_INET6, 0), RESOLVE_MS), EINVAL);
	expect_unconnected(id, false);
}

CASE(cm_state, listening)
{
	struct side *side = ready_sides(PLAN());
	struct rdma_cm_id *id = side->listener, *other;

	if (side->server) {
		EXPECT_CM_ERRNO(rdma_listen(id, BACKLOG), EINVAL);
		EXPECT_CM_ERRNO(rdma_bind_addr(id, own_address(AF_INET, 0)), EINVAL);
		EXPECT_CM_ERRNO(rdma_resolve_addr(id, NULL, own_address(AF_INET, 0), RESOLVE_MS),
				EINVAL);
		EXPECT_CM_ERRNO(rdma_connect(id, PARAM(.qp_num = 2)), EINVAL);
		EXPECT_CM_ERRNO(rdma_get_request(id, &other), EINVAL); /* it has a channel */
		EXPECT_CM_ERRNO(set_flag(id, RDMA_OPTION_ID_REUSEADDR, 1), EINVAL);
		EXPECT_CM_ERRNO(set_flag(id, RDMA_OPTION_ID_AFONLY, 1), EINVAL);
		expect_unconnected(id, true);
	}
	meet(side->peer);
	establish(side);
}

CASE(cm_state, resolved)
{
	struct side *side = listening_sides(PLAN());
	struct sockaddr *server = own_address(AF_INET, side->port);
	struct rdma_cm_id *id = side->id;

	if (side->client) {
		start_resolving(id, server);
		EXPECT_CM_EVENT(id, ADDR_RESOLVED);
		EXPECT_CM_ERRNO(rdma_connect(id, PARAM(.qp_num = 2)), EINVAL);
		EXPECT_CM_ERRNO(rdma_resolve_addr(id, NULL, server, RESOLVE_MS), EINVAL);
		EXPECT_CM_OK(rdma_resolve_route(id, RESOLVE_MS));
		EXPECT_CM_EVENT(id, ROUTE_RESOLVED);
		EXPECT_CM_ERRNO(rdma_resolve_route(id, RESOLVE_MS), EINVAL);
		EXPECT_CM_ERRNO(rdma_listen(id, BACKLOG), EINVAL);
		EXPECT_CM_ERRNO(rdma_connect(id, NULL), EINVAL); /* it names no QP */
		expect_unconnected(id, false);
		give_qp(side);
	}
	establish(side);
}

CASE(cm_state, connected)
{
	struct side *side = connected_sides(PLAN());
	struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC);

	EXPECT_CM_ERRNO(rdma_connect(side->id, PARAM()), EINVAL);
	if (side->server)
		EXPECT_CM_ERRNO(rdma_accept(side->id, PARAM()), EINVAL);
	EXPECT_CM_ERRNO(rdma_listen(side->id, BACKLOG), EINVAL);
	EXPECT_CM_ERRNO(rdma_resolve_route(side->id, RESOLVE_MS), EINVAL);
	EXPECT_CM_ERRNO(rdma_create_qp(side->id, NULL, &init), EINVAL);
	EXPECT_CM_ERRNO(rdma_reject(side->id, NULL, 0), EINVAL);
	EXPECT_CM_ERRNO(rdma_establish(side->id), EINVAL);
	EXPECT_CM_ERRNO(rdma_notify(side->id, IBV_EVENT_COMM_EST), EISCONN);
	EXPECT_NO_CM_EVENT(side->channel);
	EXPECT_MESSAGES(side);
}

static void disconnect_and_expect_flush(struct side *side)
{
	EXPECT_CM_OK(rdma_disconnect(side->id));
	EXPECT_EQ(attributes_of(side->qp).qp_state, IBV_QPS_ERR);
	EXPECT_COMPLETION(side->qp->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
	EXPECT_COMPLETION(side->qp->recv_cq, 2, IBV_WC_WR_FLUSH_ERR);
}

/* TIMEWAIT_EXIT may come at any time. */
static void expect_no_second_disconnected(struct side *side)
{
	meet(side->peer);
	if (becomes_readable(side->channel->fd, QUIET))
		EXPECT_CM_EVENT(side->id, TIMEWAIT_EXIT);
	EXPECT_NO_CM_EVENT(side->channel);
}

CASES(cm_disconnect, started_by, roles)
{
	struct side *side = connected_sides(PLAN());

	expect_message(side, 1);
	expect_message(side, 2);
	meet(side->peer);
	if (side->server == row->server) {
		disconnect_and_expect_flush(side);
		EXPECT_CM_EVENT(side->id, DISCONNECTED);
	} else {
		EXPECT_CM_EVENT(side->id, DISCONNECTED);
		EXPECT_EQ(attributes_of(side->qp).qp_state, IBV_QPS_RTS); /* until it answers */
		disconnect_and_expect_flush(side);
	}
	EXPECT_CM_OK(rdma_disconnect(side->id));
	expect_no_second_disconnected(side);
	destroy_connection(side);
}

CASE(cm_disconnect, both_at_once)
{
	struct side *side = connected_sides(PLAN());

	EXPECT_CM_OK(rdma_disconnect(side->id));
	EXPECT_CM_EVENT(side->id, DISCONNECTED);
	expect_no_second_disconnected(side);
}

CASE(cm_disconnect, timewait_exit_follows)
{
	struct side *side = connected_sides(PLAN());

	EXPECT_CM_OK(side->client ? rdma_disconnect(side->id) : 0);
	EXPECT_CM_EVENT(side->id, DISCONNECTED);
	EXPECT_CM_OK(side->server ? rdma_disconnect(side->id) : 0);
	EXPECT_CM_EVENT(side->id, TIMEWAIT_EXIT);
	EXPECT_NO_CM_EVENT(side->channel);
}

CASE(cm_disconnect, destroying_the_id_answers)
{
	struct side *side = connected_sides(PLAN());

	EXPECT_CM_OK(side->client ? rdma_disconnect(side->id) : 0);
	EXPECT_CM_EVENT(side->id, DISCONNECTED);
	destroy_connection(side);
}

CASES(cm_disconnect, destroyed, roles)
{
	struct side *side = connected_sides(PLAN());

	if (side->server == row->server) {
		destroy_connection(side);
		EXPECT_NO_CM_EVENT(side->channel);
	} else {
		EXPECT_CM_EVENT(side->id, DISCONNECTED);
		EXPECT_CM_OK(rdma_disconnect(side->id));
	}
}

CASES(cm_disconnect, killed, roles)
{
	struct side *side = connected_sides(PLAN(.child_serves = row->server));

	if (side->peer->is_parent)
		return;
	expect_message(side, 1);
	expect_message(side, 2);
	kill_child(side->peer);
	EXPECT_CM_EVENT(side->id, DISCONNECTED);
	disconnect_and_expect_flush(side);
	destroy_connection(side);
}
