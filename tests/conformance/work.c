/* Posting work requests, and checking what comes of them. */
#include "end.h"

bool is_atomic(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
}

bool is_send(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM ||
	       opcode == IBV_WR_SEND_WITH_INV;
}

bool consumes_receive(enum ibv_wr_opcode opcode)
{
	return is_send(opcode) || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

struct ibv_sge sge_at(const struct end *end, size_t offset, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)end->buffer + offset, length, end->mr->lkey };
}

static void resolve_sges(const struct end *end, struct request *request, struct ibv_sge *sge)
{
	if (request->sges)
		return;
	struct region local = request->local ? *request->local : local_region(end->mr);
	*sge = (struct ibv_sge){ local.address + request->offset, request->length, local.key };
	request->sges = sge;
	request->sge_count = request->length > 0; /* some adapters take length 0 for 2 GiB */
}

struct ibv_send_wr build_send(const struct end *end, struct request request, struct ibv_sge *sge)
{
	if (is_atomic(request.opcode))
		request.length = sizeof(uint64_t);
	resolve_sges(end, &request, sge);
	struct region remote = request.remote ? *request.remote : end->remote.buffer;
	struct ibv_send_wr wr = {
		.wr_id = request.id,
		.sg_list = request.sges,
		.num_sge = request.sge_count,
		.opcode = request.opcode,
		.send_flags = request.flags | (request.unsignalled ? 0 : IBV_SEND_SIGNALED),
		.imm_data = request.immediate,
	};

	if (end->setup.type == IBV_QPT_UD) {
		wr.wr.ud.ah = end->ah;
		wr.wr.ud.remote_qpn = end->remote.qp_num;
		wr.wr.ud.remote_qkey = request.qkey;
	} else if (is_atomic(request.opcode)) {
		wr.wr.atomic.remote_addr = remote.address + request.remote_offset;
		wr.wr.atomic.rkey = remote.key;
		wr.wr.atomic.compare_add = request.compare_add;
		wr.wr.atomic.swap = request.swap;
	} else {
		wr.wr.rdma.remote_addr = remote.address + request.remote_offset;
		wr.wr.rdma.rkey = remote.key;
	}
	return wr;
}

int try_send_request(const struct end *end, struct request request)
{
	struct ibv_sge sge;
	struct ibv_send_wr wr = build_send(end, request, &sge), *bad_wr = NULL;
	int error = ibv_post_send(end->qp, &wr, &bad_wr);

	if (error && bad_wr != &wr)
		FAIL("expected bad_wr with %s, got %p", strerrorname_np(error), (void *)bad_wr);
	return error;
}

int try_receive_request(const struct end *end, struct request request)
{
	struct ibv_sge sge;
	resolve_sges(end, &request, &sge);
	struct ibv_recv_wr wr = { request.id, NULL, request.sges, request.sge_count },
			   *bad_wr = NULL;
	int error = end->srq ? ibv_post_srq_recv(end->srq, &wr, &bad_wr) :
			       ibv_post_recv(end->qp, &wr, &bad_wr);

	if (error && bad_wr != &wr)
		FAIL("expected bad_wr with %s, got %p", strerrorname_np(error), (void *)bad_wr);
	return error;
}

void perform_request(struct site site, const struct end *end, struct request request)
{
	static const enum ibv_wc_opcode completion_opcodes[] = {
		[IBV_WR_RDMA_WRITE] = IBV_WC_RDMA_WRITE,
		[IBV_WR_RDMA_WRITE_WITH_IMM] = IBV_WC_RDMA_WRITE,
		[IBV_WR_SEND] = IBV_WC_SEND,
		[IBV_WR_SEND_WITH_IMM] = IBV_WC_SEND,
		[IBV_WR_SEND_WITH_INV] = IBV_WC_SEND,
		[IBV_WR_RDMA_READ] = IBV_WC_RDMA_READ,
		[IBV_WR_ATOMIC_CMP_AND_SWP] = IBV_WC_COMP_SWAP,
		[IBV_WR_ATOMIC_FETCH_AND_ADD] = IBV_WC_FETCH_ADD,
		[IBV_WR_LOCAL_INV] = IBV_WC_LOCAL_INV,
	};

	check_errno(site, "ibv_post_send", try_send_request(end, request), 0, 0);
	struct ibv_wc wc = check_completion(site, end->send_cq, request.id, IBV_WC_SUCCESS);
	COMPARE_AT(site, "opcode", wc.opcode, ==, completion_opcodes[request.opcode]);
	COMPARE_AT(site, "qp_num", wc.qp_num, ==, end->qp->qp_num);
	if (request.opcode == IBV_WR_RDMA_READ && !request.sges)
		COMPARE_AT(site, "byte_len", wc.byte_len, ==, request.length);
}

bool poll_one(struct ibv_cq *cq, struct ibv_wc *wc)
{
	int polled = ibv_poll_cq(cq, 1, wc);
	EXPECT_GE(polled, 0);
	return polled;
}

struct ibv_wc next_completion(struct site site, struct ibv_cq *cq)
{
	struct ibv_wc wc;
	AWAIT_AT(site, "a completion", poll_one(cq, &wc));
	return wc;
}

void check_status(struct site site, const struct ibv_wc *wc, enum ibv_wc_status status)
{
	if (wc->status != status)
		fail_at(site, "expected \"%s\", got \"%s\"", ibv_wc_status_str(status),
			ibv_wc_status_str(wc->status));
}

struct ibv_wc check_completion(struct site site, struct ibv_cq *cq, uint64_t id,
			       enum ibv_wc_status status)
{
	struct ibv_wc wc = next_completion(site, cq);
	check_status(site, &wc, status);
	COMPARE_AT(site, "wr_id", wc.wr_id, ==, id);
	return wc;
}

void check_no_completion(struct site site, struct ibv_cq *cq)
{
	struct ibv_wc wc;
	sleep_for(QUIET);
	if (poll_one(cq, &wc))
		fail_at(site, "expected no completion, got \"%s\" for wr_id %llu",
			ibv_wc_status_str(wc.status), (unsigned long long)wc.wr_id);
}

/* An adapter may report an error a moment before it changes the state. */
void check_state(struct site site, const struct end *end, enum ibv_qp_state state)
{
	static const char *const names[] = { "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR" };
	int64_t deadline = now() + PATIENCE;

	for (enum ibv_qp_state actual; (actual = query_qp(end).qp_state) != state; sleep_for(MS))
		if (now() > deadline)
			fail_at(site, "expected QP state %s, got %s", names[state],
				actual < COUNT(names) ? names[actual] : "an unknown one");
}

void check_event(struct site site, const struct end *end, enum ibv_event_type type, void *object)
{
	struct ibv_async_event event;

	if (!becomes_readable(end->context->async_fd, PATIENCE))
		fail_at(site, "expected event \"%s\", got none", ibv_event_type_str(type));
	EXPECT_SYSTEM_OK(ibv_get_async_event(end->context, &event));
	if (event.event_type != type)
		fail_at(site, "expected event \"%s\", got \"%s\"", ibv_event_type_str(type),
			ibv_event_type_str(event.event_type));
	if ((void *)event.element.qp != object)
		fail_at(site, "expected an event for %p, got one for %p", object,
			(void *)event.element.qp);
	ibv_ack_async_event(&event);
}

void check_no_event(struct site site, const struct end *end)
{
	struct ibv_async_event event;

	if (!becomes_readable(end->context->async_fd, QUIET))
		return;
	set_nonblocking(end->context->async_fd);
	fail_at(site, "expected no event, got \"%s\"",
		ibv_get_async_event(end->context, &event) ? "a readable descriptor" :
							    ibv_event_type_str(event.event_type));
}

static void check_receive_completion(struct site site, const struct end *end,
				     struct request request)
{
	bool send = is_send(request.opcode);
	bool immediate = request.opcode == IBV_WR_SEND_WITH_IMM || !send;
	struct ibv_wc wc = check_completion(site, end->receive_cq, ~request.id, IBV_WC_SUCCESS);

	COMPARE_AT(site, "opcode", wc.opcode, ==, send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
	COMPARE_AT(site, "byte_len", wc.byte_len, ==, header_size(end) + request.length);
	COMPARE_AT(site, "qp_num", wc.qp_num, ==, end->qp->qp_num);
	COMPARE_AT(site, "the immediate flag", !!(wc.wc_flags & IBV_WC_WITH_IMM), ==, immediate);
	if (immediate)
		COMPARE_AT(site, "imm_data", wc.imm_data, ==, request.immediate);
	if (end->setup.type == IBV_QPT_UD)
		COMPARE_AT(site, "src_qp", wc.src_qp, ==, end->remote.qp_num);
}

void check_transfer(struct site site, struct end *end, struct request request)
{
	enum { GUARD = 16 };
	bool is_source = end->requester != (request.opcode == IBV_WR_RDMA_READ);
	size_t offset = end->requester ? request.offset : request.remote_offset;
	uint8_t *payload = end->buffer + offset + (is_source ? 0 : header_size(end));
	size_t guard_before = offset < GUARD ? offset : GUARD;
	uint64_t seed = request.length + request.opcode;

	memset(end->buffer + offset - guard_before, 0,
	       guard_before + header_size(end) + request.length + GUARD);
	if (is_source)
		fill_pattern(payload, request.length + GUARD, seed);
	if (end->responder && consumes_receive(request.opcode))
		post_receive(end, .id = ~request.id, .offset = offset,
			     .length = is_send(request.opcode) ?
					       header_size(end) + request.length + GUARD : 0);
	meet_at(site, end->peer);

	if (end->requester)
		perform_request(site, end, request);
	else if (consumes_receive(request.opcode))
		check_receive_completion(site, end, request);
	meet_at(site, end->peer);

	if (end->responder && end->setup.type == IBV_QPT_UC && request.length > 0)
		AWAIT_AT(site, "the last byte", ((volatile uint8_t *)payload)[request.length - 1]);
	check_pattern(site, payload, request.length, seed);
	check_filled(site, end->buffer + offset - guard_before, guard_before, 0);
	if (!is_source)
		check_filled(site, payload + request.length, GUARD, 0);
}

void check_delivery(struct site site, struct end *end, bool sending)
{
	struct end side = *end;
	side.requester = sending;
	side.responder = !sending;
	check_transfer(site, &side, REQUEST(.opcode = IBV_WR_SEND, .id = 0xde11));
}
