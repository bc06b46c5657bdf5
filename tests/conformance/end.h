/*
 * One end of a connection. Both processes run the same case and branch on `end->requester`;
 * a function marked "both ends" must be called by both.
 */
#pragma once

#include "harness.h"

#include <infiniband/verbs.h>

/* Overriding the defaults is the point of SETUP(), post() and their like. */
#pragma GCC diagnostic ignored "-Woverride-init"

enum {
	PORT = 1,
	QKEY = 0x11223344,
	GRH_SIZE = sizeof(struct ibv_grh),
	SMALL = 64, /* the length of a message whose length does not matter */
	RD_ATOMIC = 16,
	RNR_FOR_EVER = 7,
	REMOTE_ACCESS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
	FULL_ACCESS = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS | IBV_ACCESS_MW_BIND,
	PSN_MASK = 0xffffff,
	KEY_FLIP = 0x5a5a00, /* turns a key into one that nobody has */
};

struct setup {
	enum ibv_qp_type type;
	size_t buffer_size;
	uint32_t depth; /* of each queue, and of each CQ */
	uint32_t sges, inline_size;
	uint64_t send_ops; /* for the ibv_wr_* interface */
	bool signal_all, with_srq, with_channel;
	bool child_requests; /* only the child can be stopped or killed */
	enum ibv_mtu mtu;    /* 0: the port's */
	unsigned qp_access;
	uint8_t timeout, retry_cnt, rnr_retry, min_rnr_timer;
};

#define SETUP(...)                                                                              \
	((struct setup){ .type = IBV_QPT_RC, .buffer_size = 128 * KIB, .depth = 64, .sges = 1,  \
			 .qp_access = REMOTE_ACCESS, .timeout = 16, .retry_cnt = 7,             \
			 .rnr_retry = RNR_FOR_EVER, .min_rnr_timer = 12, __VA_ARGS__ })

/* Memory, as a work request names it. */
struct region {
	uint64_t address;
	uint32_t key;
};

/* What an end tells the other about itself. */
struct card {
	union ibv_gid gid;
	uint16_t lid;
	uint32_t qp_num, psn;
	struct region buffer;
};

struct end {
	struct setup setup;
	struct peer *peer;
	bool requester, responder;
	struct ibv_context *context;
	struct ibv_device_attr device;
	struct ibv_port_attr port;
	bool by_lid, by_gid;
	uint8_t gid_index;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel; /* of receive_cq, whose context is this end */
	struct ibv_cq *send_cq, *receive_cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	struct ibv_qp_cap cap;
	struct ibv_ah *ah;
	uint8_t *buffer; /* starts as zeros */
	struct ibv_mr *mr;
	struct card local, remote;
};

struct transport {
	const char *name;
	enum ibv_qp_type type;
};
extern const struct transport transports[3], connected_transports[2], unreliable_transports[2];

struct receive_queue {
	const char *name;
	bool with_srq;
};
extern const struct receive_queue receive_queues[2];

struct operation {
	const char *name;
	enum ibv_wr_opcode opcode;
};
extern const struct operation one_sided_operations[3];

/* Setting up (end.c). */

struct ibv_context *open_device(void);
/* Everything but the QP. */
struct end *open_end(struct setup setup, struct peer *peer);
/* An end with a QP in RESET that has itself as its remote end. */
struct end *open_lone_end(struct setup setup);
/* Each of these three forks, and goes a step further: no QP, QPs in RESET, QPs in RTS. */
struct end *fork_pair(struct setup setup);
struct end *introduce_pair(struct setup setup);
struct end *connect_pair(struct setup setup);
/* A copy that shares all objects, for making another QP. */
struct end *clone_end(const struct end *end);
/* Both ends: makes a new QP and takes it to RTS. */
struct end *connect_end(struct end *end);

struct ibv_cq *create_cq(const struct end *end, int entries);
struct ibv_qp_init_attr qp_init_attributes(const struct end *end);
void create_qp(struct end *end);
struct ibv_mr *register_memory(const struct end *end, void *bytes, size_t length, unsigned access);
struct ibv_ah_attr path_to(const struct end *end, const struct card *card);
bool is_ipv4_mapped(const union ibv_gid *gid);

struct region local_region(const struct ibv_mr *mr);
struct region remote_region(const struct ibv_mr *mr);
/* Both ends: makes the responder's region the one that the requester aims at. */
void offer_region(struct end *end, struct region region);

/* Sound values for every attribute, and the mask that a step from RESET towards RTS needs. */
struct ibv_qp_attr qp_attributes(const struct end *end, enum ibv_qp_state state);
int required_mask(enum ibv_qp_type type, enum ibv_qp_state state);
void advance_to(struct end *end, enum ibv_qp_state state);
int move_to(const struct end *end, enum ibv_qp_state state);
struct ibv_qp_attr query_qp(const struct end *end);
/* Both ends: takes the same QPs through RESET to RTS. */
void reconnect(struct end *end);

uint32_t mtu_bytes(const struct end *end);
/* The bytes that come before the payload in a receive buffer. */
uint32_t header_size(const struct end *end);

/* Posting (work.c). Offsets are into the ends' buffers unless a region is given. */

struct request {
	enum ibv_wr_opcode opcode;
	uint64_t id;
	uint32_t length;
	size_t offset, remote_offset;
	const struct region *local, *remote;
	struct ibv_sge *sges; /* instead of local, offset and length */
	int sge_count;
	unsigned flags;
	bool unsignalled;
	uint32_t immediate; /* or the key to invalidate */
	uint64_t compare_add, swap;
	uint32_t qkey;
};
#define REQUEST(...) ((struct request){ .length = SMALL, .qkey = QKEY, __VA_ARGS__ })

struct ibv_sge sge_at(const struct end *end, size_t offset, uint32_t length);
/* `sge` is storage for the result's list. */
struct ibv_send_wr build_send(const struct end *end, struct request request, struct ibv_sge *sge);
int try_send_request(const struct end *end, struct request request);
int try_receive_request(const struct end *end, struct request request);
void perform_request(struct site site, const struct end *end, struct request request);

#define try_post(end, ...) try_send_request(end, REQUEST(.opcode = __VA_ARGS__))
#define post(...) EXPECT_OK(try_post(__VA_ARGS__))
/* Posts, and expects the successful completion. */
#define perform(end, ...) perform_request(HERE, end, REQUEST(.opcode = __VA_ARGS__))
#define try_post_receive(end, ...) \
	try_receive_request(end, REQUEST(.length = GRH_SIZE + SMALL, __VA_ARGS__))
#define post_receive(...) EXPECT_OK(try_post_receive(__VA_ARGS__))

bool is_atomic(enum ibv_wr_opcode opcode);
bool is_send(enum ibv_wr_opcode opcode);
bool consumes_receive(enum ibv_wr_opcode opcode);

/* Outcomes (work.c). */

bool poll_one(struct ibv_cq *cq, struct ibv_wc *wc);
struct ibv_wc next_completion(struct site site, struct ibv_cq *cq);
void check_status(struct site site, const struct ibv_wc *wc, enum ibv_wc_status status);
struct ibv_wc check_completion(struct site site, struct ibv_cq *cq, uint64_t id,
			       enum ibv_wc_status status);
void check_no_completion(struct site site, struct ibv_cq *cq);
void check_state(struct site site, const struct end *end, enum ibv_qp_state state);
void check_event(struct site site, const struct end *end, enum ibv_event_type type, void *object);
void check_no_event(struct site site, const struct end *end);
void check_delivery(struct site site, struct end *end, bool sending);
void check_transfer(struct site site, struct end *end, struct request request);

#define NEXT_COMPLETION(cq) next_completion(HERE, cq)
#define EXPECT_STATUS(wc, status) check_status(HERE, &(wc), status)
#define EXPECT_COMPLETION(...) check_completion(HERE, __VA_ARGS__)
#define EXPECT_SENT(end, id) EXPECT_COMPLETION((end)->send_cq, id, IBV_WC_SUCCESS)
#define EXPECT_RECEIVED(end, id) EXPECT_COMPLETION((end)->receive_cq, id, IBV_WC_SUCCESS)
#define EXPECT_NO_COMPLETION(cq) check_no_completion(HERE, cq)
#define EXPECT_STATE(end, state) check_state(HERE, end, state)
#define EXPECT_EVENT(...) check_event(HERE, __VA_ARGS__)
#define EXPECT_NO_EVENT(end) check_no_event(HERE, end)
/* Both ends: a small SEND arrives intact, from the requester or from the responder. */
#define EXPECT_DELIVERY(end) check_delivery(HERE, end, (end)->requester)
#define EXPECT_REPLY(end) check_delivery(HERE, end, (end)->responder)
/* Both ends: a SEND, WRITE or READ moves exactly its bytes, and all its completions are right. */
#define EXPECT_TRANSFER(end, ...) check_transfer(HERE, end, REQUEST(.opcode = __VA_ARGS__))
