/*
 * One side of a connection made through librdmacm. Both processes run the same case and branch on
 * `side->client`; a function marked "both sides" must be called by both. Ports are in network order.
 */
#pragma once

#include "end.h"

#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>

enum {
	RESOLVE_MS = 2000,
	BACKLOG = 512,
	QUEUE_DEPTH = 8,
	BUFFER_SIZE = 64 * KIB,
};

/* The private data that each message has room for. */
enum { REQ_ROOM = 56, REP_ROOM = 196, REJ_ROOM = 148, SIDR_REQ_ROOM = 180, SIDR_REP_ROOM = 136 };

/* The status of a REJECTED event, and of an UNREACHABLE event that answers a datagram lookup. */
enum { REJ_TIMEOUT = 4, REJ_NO_LISTENER = 8, REJ_CONSUMER = 28, REJ_VENDOR_OPTION = 35 };
enum { SIDR_NO_LISTENER = 1, SIDR_REJECTED = 2 };

#define NOBODYS_ADDRESS "192.0.2.77" /* reserved for documentation */

/* For librdmacm's calls, which return 0, or -1 and set errno. Anything else counts as -1. */
#define CM_ERRNO(call)                                              \
	({                                                          \
		errno = 0;                                          \
		int result_ = (call);                               \
		result_ == 0 ? 0 : result_ == -1 && errno ? errno : -1; \
	})
#define EXPECT_CM_OK(call) check_errno(HERE, #call, CM_ERRNO(call), 0, 0)
#define EXPECT_CM_ERRNO(call, expected) check_errno(HERE, #call, CM_ERRNO(call), expected, expected)

/* Addresses. */

struct family {
	const char *name;
	int family;
};
extern const struct family families[2];

struct sockaddr *parse_address(const char *text, in_port_t port);
const char *own_host(int family);
struct sockaddr *own_address(int family, in_port_t port);
struct sockaddr *wildcard_address(int family, in_port_t port);
/* The port as rdma_getaddrinfo takes it. */
const char *service_of(in_port_t port);
void check_address(struct site site, const struct sockaddr *actual, const struct sockaddr *expected);
#define EXPECT_ADDRESS(...) check_address(HERE, __VA_ARGS__)

/* Events. */

/* A non-blocking channel, so that an event which poll() promises in vain fails a case at once. */
struct rdma_event_channel *open_channel(void);
/* Waits for the next event. The caller acknowledges it. */
struct rdma_cm_event *take_event(struct site site, struct rdma_event_channel *channel);
/* Acknowledges an event and returns a copy, private data included. */
struct rdma_cm_event keep_event(struct rdma_cm_event *event);
void check_event_kind(struct site site, const struct rdma_cm_event *event,
		      enum rdma_cm_event_type type, int status);
/* The next event on the id's channel is this one, and is for the id or from it as a listener. */
struct rdma_cm_event check_cm_event(struct site site, struct rdma_cm_id *id,
				    enum rdma_cm_event_type type, int status);
void check_private_data(struct site site, const struct rdma_cm_event *event, size_t sent,
			size_t room);
/* `length` bytes for EXPECT_PRIVATE_DATA to find, followed by others that must not be sent. */
const void *private_data(size_t length);

#define TAKE_EVENT(channel) take_event(HERE, channel)
#define EXPECT_KIND(event, type, status) check_event_kind(HERE, event, RDMA_CM_EVENT_##type, status)
#define EXPECT_CM_EVENT(id, type) check_cm_event(HERE, id, RDMA_CM_EVENT_##type, 0)
#define EXPECT_CM_FAILURE(id, type, status) check_cm_event(HERE, id, RDMA_CM_EVENT_##type, status)
#define EXPECT_NO_CM_EVENT(channel) EXPECT(!becomes_readable((channel)->fd, QUIET))
#define EXPECT_PRIVATE_DATA(...) check_private_data(HERE, __VA_ARGS__)

/* Ids. Without a channel they are synchronous. */

struct rdma_cm_id *create_id(struct rdma_event_channel *channel, enum rdma_port_space space);
struct rdma_cm_id *bound_id(struct rdma_event_channel *channel, enum rdma_port_space space,
			    struct sockaddr *address);
/* Bound to the device's address, and resolved too if that is the loopback, which names no device. */
struct rdma_cm_id *id_on_device(struct rdma_event_channel *channel, enum rdma_port_space space);
void start_resolving(struct rdma_cm_id *id, struct sockaddr *destination);
/* Resolves the address and the route. */
void resolve(struct rdma_cm_id *id, struct sockaddr *destination);
int set_flag(struct rdma_cm_id *id, int option, int value);
int set_byte(struct rdma_cm_id *id, int option, uint8_t value);
/* Leaves the CQs to the library. */
struct ibv_qp_init_attr small_qp(enum ibv_qp_type type);
struct ibv_qp_attr attributes_of(struct ibv_qp *qp);
struct ibv_device_attr device_of(const struct rdma_cm_id *id);
struct ibv_port_attr port_of(const struct rdma_cm_id *id);

/* Connections. */

struct plan {
	enum rdma_port_space space;
	int family;
	bool synchronous;
	bool child_serves;		 /* only the child can be killed */
	struct sockaddr *listen_address; /* NULL: the device's address in `family` */
};
#define PLAN(...) ((struct plan){ .space = RDMA_PS_TCP, .family = AF_INET, __VA_ARGS__ })

#define PARAM(...)                                                                       \
	(&(struct rdma_conn_param){ .responder_resources = 1, .initiator_depth = 1,      \
				    .retry_count = 7, .rnr_retry_count = RNR_FOR_EVER, __VA_ARGS__ })
#define WITH_DATA(length) PARAM(.private_data = private_data(length), .private_data_len = (length))

struct side {
	struct plan plan;
	struct peer *peer;
	bool client, server;
	struct rdma_event_channel *channel;
	struct rdma_cm_id *listener, *id;
	in_port_t port; /* the listener's */
	struct rdma_cm_event request, established;
	struct ibv_qp *qp;
	uint8_t *buffer; /* starts as zeros */
	struct ibv_mr *mr;
};

struct role {
	const char *name;
	bool server;
};
extern const struct role roles[2];

/* Forks, and gives each side a channel but no id. */
struct side *fork_sides(struct plan plan);
/* Both sides: the client learns the port of the server's listener. */
void share_port(struct side *side);
/* Each of these three forks, and goes a step further: the server listens and the client has an id;
 * the client has a route and a QP; both have a QP and are connected. */
struct side *listening_sides(struct plan plan);
struct side *ready_sides(struct plan plan);
struct side *connected_sides(struct plan plan);

void resolve_server(struct side *side);
void give_buffer(struct side *side, struct ibv_pd *pd);
/* Creates the id's QP, and a buffer. */
void give_qp(struct side *side);
/* Server: waits for a request and makes its id the side's. */
void take_request(struct side *side);
/* Both sides: the client connects and the server takes the request. */
void send_request(struct side *side, struct rdma_conn_param *param);
/* Both sides: the server accepts, with a new QP unless it has one, and ESTABLISHED follows. */
void accept_request(struct side *side, struct rdma_conn_param *param);
/* Both sides: the two above, with ordinary values. */
void establish(struct side *side);
/* Destroys the id and its QP. */
void destroy_connection(struct side *side);

void expect_message(struct side *side, uint64_t id);
void send_message(struct side *side, uint64_t seed);
void check_message(struct site site, struct side *side, bool sending);
/* Both sides: a SEND arrives intact in each direction. */
#define EXPECT_MESSAGES(side) \
	(check_message(HERE, side, (side)->client), check_message(HERE, side, (side)->server))

/* Both sides: tells the other a value and returns the other's. */
#define SWAP(side, value)                                       \
	({                                                      \
		__typeof__(value) mine_ = (value), theirs_;     \
		tell((side)->peer, &mine_, sizeof(mine_));      \
		hear((side)->peer, &theirs_, sizeof(theirs_));  \
		theirs_;                                        \
	})
