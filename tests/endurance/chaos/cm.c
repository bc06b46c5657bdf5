/* QPs that rdma_cm connects. */
#include "traffic.h"

#include <rdma/rdma_cma.h>

static struct rdma_conn_param parameters(const struct hello *hello)
{
	return (struct rdma_conn_param){ .private_data = hello, .private_data_len = sizeof *hello,
					 .responder_resources = 1, .initiator_depth = 1,
					 .retry_count = RETRIES, .rnr_retry_count = 7 };
}

static void shorten_timeout(struct rdma_cm_id *id)
{
	uint8_t timeout = ACK_TIMEOUT;
	CHECK(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
}

/* `hello` gets its private data, if it has any. */
static struct rdma_cm_event next_event(struct rdma_event_channel *channel, struct hello *hello)
{
	struct rdma_cm_event *event, copy;

	CHECK(rdma_get_cm_event(channel, &event) == 0);
	copy = *event;
	if (copy.param.conn.private_data_len >= sizeof *hello)
		memcpy(hello, copy.param.conn.private_data, sizeof *hello);
	CHECK(rdma_ack_cm_event(event) == 0);
	return copy;
}

static void hang_up(struct rdma_cm_id *id)
{
	dismiss(id->context);
	rdma_destroy_qp(id);
	CHECK(rdma_destroy_id(id) == 0);
}

static void serve(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *listener;
	struct ibv_pd *pd;

	CHECK(channel && rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP) == 0);
	CHECK(rdma_bind_addr(listener, (void *)&address) == 0 && rdma_listen(listener, GUESTS) == 0);
	CHECK((pd = ibv_alloc_pd(rdma_get_devices(NULL)[0])));
	open_server(pd);
	announce_ready();
	for (;;) {
		struct pollfd sources[2] = { { .fd = channel->fd, .events = POLLIN } };
		struct hello hello;

		serve_until(sources, 1);
		struct rdma_cm_event event = next_event(channel, &hello);
		if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
			struct ibv_qp_init_attr attributes = guest_attributes();
			struct rdma_conn_param reply = parameters(&hello);

			shorten_timeout(event.id);
			CHECK(rdma_create_qp(event.id, pd, &attributes) == 0);
			event.id->context = admit(event.id->qp, &hello);
			if (rdma_accept(event.id, &reply) != 0)
				hang_up(event.id);
		} else if (event.event != RDMA_CM_EVENT_ESTABLISHED) {
			CHECK(event.event == RDMA_CM_EVENT_DISCONNECTED ||
			      event.event == RDMA_CM_EVENT_REJECTED);
			hang_up(event.id);
		}
	}
}

static bool visit_server(void)
{
	static struct ibv_pd *pd;
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct hello hello = { .seed = random_below(UINT64_MAX) }, unused;
	struct rdma_conn_param request = parameters(&hello);
	struct rdma_cm_id *id;

	CHECK(channel && rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0);
	shorten_timeout(id);
	CHECK(rdma_resolve_addr(id, NULL, (void *)&address, 1000) == 0);
	CHECK(next_event(channel, &unused).event == RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(rdma_resolve_route(id, 1000) == 0);
	CHECK(next_event(channel, &unused).event == RDMA_CM_EVENT_ROUTE_RESOLVED);
	CHECK((pd = pd ?: ibv_alloc_pd(id->verbs)));

	struct visit visit = { .hangup = channel->fd };
	struct ibv_qp_init_attr attributes = begin_visit(&visit, pd);
	CHECK(rdma_create_qp(id, pd, &attributes) == 0 && rdma_connect(id, &request) == 0);
	visit.qp = id->qp;
	bool is_whole = next_event(channel, &hello).event == RDMA_CM_EVENT_ESTABLISHED &&
			converse(&visit, &hello);
	if (is_whole && random_below(2)) {
		CHECK(rdma_disconnect(id) == 0);
		CHECK(next_event(channel, &unused).event == RDMA_CM_EVENT_DISCONNECTED);
	}
	rdma_destroy_qp(id);
	end_visit(&visit);
	CHECK(rdma_destroy_id(id) == 0);
	rdma_destroy_event_channel(channel);
	return is_whole;
}

const struct service by_cm = { "cm", NULL, serve, visit_server };
