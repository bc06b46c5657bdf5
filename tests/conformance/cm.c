#include "cm.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>

const struct family families[] = { { "ipv4", AF_INET }, { "ipv6", AF_INET6 } };
const struct role roles[] = { { "client", false }, { "server", true } };

struct sockaddr *parse_address(const char *text, in_port_t port)
{
	void *address = CREATED(calloc(1, sizeof(struct sockaddr_storage)));
	struct sockaddr_in *ipv4 = address;
	struct sockaddr_in6 *ipv6 = address;

	if (strchr(text, ':')) {
		*ipv6 = (struct sockaddr_in6){ .sin6_family = AF_INET6, .sin6_port = port };
		EXPECT_EQ(inet_pton(AF_INET6, text, &ipv6->sin6_addr), 1);
	} else {
		*ipv4 = (struct sockaddr_in){ .sin_family = AF_INET, .sin_port = port };
		EXPECT_EQ(inet_pton(AF_INET, text, &ipv4->sin_addr), 1);
	}
	return address;
}

const char *own_host(int family)
{
	return family == AF_INET ? options.ipv4 : options.ipv6;
}

struct sockaddr *own_address(int family, in_port_t port)
{
	return parse_address(own_host(family), port);
}

struct sockaddr *wildcard_address(int family, in_port_t port)
{
	return parse_address(family == AF_INET ? "0.0.0.0" : "::", port);
}

const char *service_of(in_port_t port)
{
	char *text;
	EXPECT_SYSTEM_OK(asprintf(&text, "%u", ntohs(port)));
	return text;
}

static const char *address_text(const struct sockaddr *address)
{
	char host[NI_MAXHOST], service[NI_MAXSERV], *text;

	if (!address || getnameinfo(address, sizeof(struct sockaddr_in6), host, sizeof(host),
				    service, sizeof(service), NI_NUMERICHOST | NI_NUMERICSERV))
		return "no IP address";
	EXPECT_SYSTEM_OK(asprintf(&text, "%s port %s", host, service));
	return text;
}

void check_address(struct site site, const struct sockaddr *actual, const struct sockaddr *expected)
{
	if (strcmp(address_text(actual), address_text(expected)) != 0)
		fail_at(site, "expected %s, got %s", address_text(expected), address_text(actual));
}

struct rdma_event_channel *open_channel(void)
{
	struct rdma_event_channel *channel = CREATED(rdma_create_event_channel());
	set_nonblocking(channel->fd);
	return channel;
}

struct rdma_cm_event *take_event(struct site site, struct rdma_event_channel *channel)
{
	struct rdma_cm_event *event;

	if (!becomes_readable(channel->fd, PATIENCE))
		fail_at(site, "expected a CM event, got a time-out");
	check_errno(site, "rdma_get_cm_event", CM_ERRNO(rdma_get_cm_event(channel, &event)), 0, 0);
	return event;
}

/* param.conn and param.ud begin alike, with the private data. */
struct rdma_cm_event keep_event(struct rdma_cm_event *event)
{
	struct rdma_cm_event copy = *event;
	size_t length = event->param.conn.private_data_len;

	if (length && event->param.conn.private_data)
		copy.param.conn.private_data =
			memcpy(CREATED(malloc(length)), event->param.conn.private_data, length);
	EXPECT_CM_OK(rdma_ack_cm_event(event));
	return copy;
}

void check_event_kind(struct site site, const struct rdma_cm_event *event,
		      enum rdma_cm_event_type type, int status)
{
	if (!event)
		fail_at(site, "expected %s, got no event", rdma_event_str(type));
	if (event->event != type || event->status != status)
		fail_at(site, "expected %s with status %d, got %s with status %d",
			rdma_event_str(type), status, rdma_event_str(event->event), event->status);
}

struct rdma_cm_event check_cm_event(struct site site, struct rdma_cm_id *id,
				    enum rdma_cm_event_type type, int status)
{
	struct rdma_cm_event event = keep_event(take_event(site, id->channel));

	check_event_kind(site, &event, type, status);
	if ((type == RDMA_CM_EVENT_CONNECT_REQUEST ? event.listen_id : event.id) != id)
		fail_at(site, "expected %s for this id, got it for another", rdma_event_str(type));
	return event;
}

const void *private_data(size_t length)
{
	void *bytes = CREATED(malloc(UINT8_MAX));
	fill_pattern(bytes, UINT8_MAX, length);
	return bytes;
}

void check_private_data(struct site site, const struct rdma_cm_event *event, size_t sent,
			size_t room)
{
	const uint8_t *bytes = event->param.conn.private_data;

	COMPARE_AT(site, "private_data_len", event->param.conn.private_data_len, ==, room);
	if (!bytes)
		fail_at(site, "expected private data, got NULL");
	check_pattern(site, bytes, sent, sent);
	check_filled(site, bytes + sent, room - sent, 0);
}

struct rdma_cm_id *create_id(struct rdma_event_channel *channel, enum rdma_port_space space)
{
	struct rdma_cm_id *id;
	EXPECT_CM_OK(rdma_create_id(channel, &id, NULL, space));
	return id;
}

struct rdma_cm_id *bound_id(struct rdma_event_channel *channel, enum rdma_port_space space,
			    struct sockaddr *address)
{
	struct rdma_cm_id *id = create_id(channel, space);
	EXPECT_CM_OK(rdma_bind_addr(id, address));
	return id;
}

void start_resolving(struct rdma_cm_id *id, struct sockaddr *destination)
{
	EXPECT_CM_OK(rdma_resolve_addr(id, NULL, destination, RESOLVE_MS));
}

/* A synchronous call has left its event in the id. */
static struct rdma_cm_event outcome(struct site site, struct rdma_cm_id *id,
				    enum rdma_cm_event_type type)
{
	if (!id->event)
		return check_cm_event(site, id, type, 0);
	check_event_kind(site, id->event, type, 0);
	return *id->event;
}

struct rdma_cm_id *id_on_device(struct rdma_event_channel *channel, enum rdma_port_space space)
{
	struct rdma_cm_id *id = bound_id(channel, space, own_address(AF_INET, 0));

	if (!id->verbs) {
		start_resolving(id, own_address(AF_INET, rdma_get_src_port(id)));
		outcome(HERE, id, RDMA_CM_EVENT_ADDR_RESOLVED);
	}
	return id;
}

void resolve(struct rdma_cm_id *id, struct sockaddr *destination)
{
	start_resolving(id, destination);
	outcome(HERE, id, RDMA_CM_EVENT_ADDR_RESOLVED);
	EXPECT_CM_OK(rdma_resolve_route(id, RESOLVE_MS));
	outcome(HERE, id, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

int set_flag(struct rdma_cm_id *id, int option, int value)
{
	return rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof(value));
}

int set_byte(struct rdma_cm_id *id, int option, uint8_t value)
{
	return rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof(value));
}

struct ibv_qp_init_attr small_qp(enum ibv_qp_type type)
{
	return (struct ibv_qp_init_attr){
		.qp_type = type,
		.sq_sig_all = true,
		.cap = { .max_send_wr = QUEUE_DEPTH, .max_recv_wr = QUEUE_DEPTH,
			 .max_send_sge = 1, .max_recv_sge = 1 },
	};
}

struct ibv_qp_attr attributes_of(struct ibv_qp *qp)
{
	int mask = IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY | IBV_QP_AV | IBV_QP_PATH_MTU |
		   IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_RQ_PSN |
		   IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC |
		   IBV_QP_MIN_RNR_TIMER | IBV_QP_DEST_QPN | IBV_QP_PORT;
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attributes;

	EXPECT_OK(ibv_query_qp(qp, &attributes, mask, &init));
	return attributes;
}

struct ibv_device_attr device_of(const struct rdma_cm_id *id)
{
	struct ibv_device_attr device;
	EXPECT_OK(ibv_query_device(id->verbs, &device));
	return device;
}

struct ibv_port_attr port_of(const struct rdma_cm_id *id)
{
	struct ibv_port_attr port;
	EXPECT_OK(ibv_query_port(id->verbs, id->port_num, &port));
	return port;
}

struct side *fork_sides(struct plan plan)
{
	struct side *side = CREATED(calloc(1, sizeof(*side)));

	side->plan = plan;
	side->peer = fork_peer();
	side->server = side->peer->is_parent == plan.child_serves;
	side->client = !side->server;
	side->channel = plan.synchronous ? NULL : open_channel();
	return side;
}

void share_port(struct side *side)
{
	if (side->server) {
		side->port = rdma_get_src_port(side->listener);
		tell(side->peer, &side->port, sizeof(side->port));
	} else {
		hear(side->peer, &side->port, sizeof(side->port));
	}
}

struct side *listening_sides(struct plan plan)
{
	struct side *side = fork_sides(plan);

	if (side->server) {
		side->listener = bound_id(side->channel, plan.space,
					  plan.listen_address ?: own_address(plan.family, 0));
		EXPECT_CM_OK(rdma_listen(side->listener, BACKLOG));
	} else {
		side->id = create_id(side->channel, plan.space);
	}
	share_port(side);
	return side;
}

struct side *ready_sides(struct plan plan)
{
	struct side *side = listening_sides(plan);

	if (side->client) {
		resolve_server(side);
		give_qp(side);
	}
	return side;
}

struct side *connected_sides(struct plan plan)
{
	struct side *side = ready_sides(plan);
	establish(side);
	return side;
}

void resolve_server(struct side *side)
{
	resolve(side->id, own_address(side->plan.family, side->port));
}

void give_buffer(struct side *side, struct ibv_pd *pd)
{
	side->buffer = map_private(BUFFER_SIZE);
	side->mr = CREATED(
		ibv_reg_mr(pd, side->buffer, BUFFER_SIZE, IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS));
}

void give_qp(struct side *side)
{
	struct ibv_qp_init_attr init = small_qp(side->id->qp_type);

	EXPECT_CM_OK(rdma_create_qp(side->id, NULL, &init));
	side->qp = side->id->qp;
	give_buffer(side, side->qp->pd);
}

void take_request(struct side *side)
{
	if (side->plan.synchronous) {
		EXPECT_CM_OK(rdma_get_request(side->listener, &side->id));
		EXPECT_KIND(side->id->event, CONNECT_REQUEST, 0);
		side->request = *side->id->event;
	} else {
		side->request = EXPECT_CM_EVENT(side->listener, CONNECT_REQUEST);
		side->id = side->request.id;
	}
}

void send_request(struct side *side, struct rdma_conn_param *param)
{
	if (side->client)
		EXPECT_CM_OK(rdma_connect(side->id, param));
	else
		take_request(side);
}

void accept_request(struct side *side, struct rdma_conn_param *param)
{
	if (side->server) {
		if (!side->id->qp)
			give_qp(side);
		EXPECT_CM_OK(rdma_accept(side->id, param));
	}
	if (side->client || side->id->qp_type != IBV_QPT_UD)
		side->established = outcome(HERE, side->id, RDMA_CM_EVENT_ESTABLISHED);
	meet(side->peer);
}

void establish(struct side *side)
{
	send_request(side, PARAM());
	accept_request(side, PARAM());
}

void destroy_connection(struct side *side)
{
	if (side->id->qp)
		rdma_destroy_qp(side->id);
	EXPECT_CM_OK(rdma_destroy_id(side->id));
	side->id = NULL;
	side->qp = NULL;
}

/* Messages arrive at the start of the buffer, and leave from its second half. */
void expect_message(struct side *side, uint64_t id)
{
	struct ibv_sge sge = { (uintptr_t)side->buffer, GRH_SIZE + SMALL, side->mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1 }, *bad;

	memset(side->buffer, 0, sge.length);
	EXPECT_OK(side->qp->srq ? ibv_post_srq_recv(side->qp->srq, &wr, &bad) :
				  ibv_post_recv(side->qp, &wr, &bad));
}

void send_message(struct side *side, uint64_t seed)
{
	uint8_t *bytes = side->buffer + BUFFER_SIZE / 2;
	struct ibv_sge sge = { (uintptr_t)bytes, SMALL, side->mr->lkey };
	struct ibv_send_wr *bad, wr = { .wr_id = seed, .sg_list = &sge, .num_sge = 1,
					.opcode = IBV_WR_SEND };

	fill_pattern(bytes, SMALL, seed);
	EXPECT_OK(ibv_post_send(side->qp, &wr, &bad));
}

void check_message(struct site site, struct side *side, bool sending)
{
	if (!sending)
		expect_message(side, 1);
	meet_at(site, side->peer);
	if (sending) {
		send_message(side, 2);
		check_completion(site, side->qp->send_cq, 2, IBV_WC_SUCCESS);
	} else {
		struct ibv_wc wc = check_completion(site, side->qp->recv_cq, 1, IBV_WC_SUCCESS);
		COMPARE_AT(site, "byte_len", wc.byte_len, ==, SMALL);
		check_pattern(site, side->buffer, SMALL, 2);
	}
	meet_at(site, side->peer);
}
