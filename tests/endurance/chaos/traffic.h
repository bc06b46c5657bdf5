/* The traffic on an RC connection, however that was made. */
#pragma once

#include "chaos.h"

/* What each end tells the other. It fits into rdma_cm's private data. */
struct hello {
	uint64_t seed;
	uint32_t qpn;
	struct remote area, counter;
};

/* The server's end. All share one SRQ and one CQ, so that a victim can harm the others. */
struct guest {
	struct ibv_qp *qp;
	struct ibv_mr *area;
	uint64_t seed;
	uint32_t received;
};

enum { GUESTS = 32 };
extern struct guest guests[GUESTS];

void open_server(struct ibv_pd *pd);
struct ibv_qp_init_attr guest_attributes(void);
/* Turns the client's hello into the server's. */
struct guest *admit(struct ibv_qp *qp, struct hello *hello);
/* Afterwards its QP can be destroyed without losing a receive. */
void dismiss(struct guest *guest);
/* Answers messages until one of `others` is ready. The entry after those is for its own use. */
void serve_until(struct pollfd *others, int count);

/* The client's end. */
struct visit {
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *source, *area;
	/* Becomes readable when the server has gone. */
	int hangup;
};

struct ibv_qp_init_attr begin_visit(struct visit *visit, struct ibv_pd *pd);
bool converse(struct visit *visit, const struct hello *server);
/* The QP is destroyed already. */
void end_visit(struct visit *visit);
