/* One XRC connection reaches the SRQs of every process that has its domain open. */
#include "end.h"

#include <fcntl.h>
#include <stdio.h>

static struct ibv_xrcd *try_domain(const struct end *end, int file, int flags)
{
	struct ibv_xrcd_init_attr init = {
		.comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, .fd = file, .oflags = flags
	};

	return ibv_open_xrcd(end->context, &init);
}

static uint32_t create_srq(struct end *end, struct ibv_xrcd *domain)
{
	struct ibv_srq_init_attr_ex init = {
		.attr = { .max_wr = 4, .max_sge = 1 },
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_CQ |
			     IBV_SRQ_INIT_ATTR_XRCD,
		.srq_type = IBV_SRQT_XRC, .pd = end->pd, .cq = end->receive_cq, .xrcd = domain,
	};
	uint32_t number;

	end->srq = CREATED(ibv_create_srq_ex(end->context, &init));
	EXPECT_OK(ibv_get_srq_num(end->srq, &number));
	return number;
}

/* Gives the end an XRC_SEND QP, connected to a new target in `domain`, and returns that. */
static struct ibv_qp *connect_to_target(struct end *end, struct ibv_xrcd *domain)
{
	struct ibv_qp_init_attr_ex sending = {
		.qp_type = IBV_QPT_XRC_SEND, .send_cq = end->send_cq,
		.cap = { .max_send_wr = 4, .max_send_sge = 1 },
		.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = end->pd,
	}, receiving = { .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = domain };
	struct end *target = clone_end(end);

	end->qp = CREATED(ibv_create_qp_ex(end->context, &sending));
	target->qp = CREATED(ibv_create_qp_ex(end->context, &receiving));
	end->remote = target->remote = end->local;
	end->remote.qp_num = target->qp->qp_num;
	target->remote.qp_num = end->qp->qp_num;
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr ours = qp_attributes(end, state), its = qp_attributes(target, state);
		int mask = required_mask(IBV_QPT_RC, state);
		int responders = state == IBV_QPS_RTR ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0;

		EXPECT_OK(ibv_modify_qp(end->qp, &ours, mask & ~responders));
		if (state != IBV_QPS_RTS)
			EXPECT_OK(ibv_modify_qp(target->qp, &its, mask));
	}
	return target->qp;
}

static void post_through(struct end *end, uint32_t srq, struct request request, enum ibv_wc_status status)
{
	struct ibv_sge sge;
	struct ibv_send_wr wr = build_send(end, request, &sge), *bad;

	wr.qp_type.xrc.remote_srqn = srq;
	EXPECT_OK(ibv_post_send(end->qp, &wr, &bad));
	EXPECT_COMPLETION(end->send_cq, 0, status);
}

CASE(xrc, one_connection_reaches_two_processes)
{
	int file = memfd_create("domain", 0);
	struct end *end = fork_pair(SETUP());
	struct ibv_xrcd *domain = CREATED(try_domain(end, file, O_CREAT));
	struct door {
		uint32_t srq, target;
		struct region buffer;
	} own = { create_srq(end, domain), 0, remote_region(end->mr) }, other;

	post_receive(end);
	if (end->requester)
		own.target = connect_to_target(end, domain)->qp_num;
	tell(end->peer, &own, sizeof(own));
	hear(end->peer, &other, sizeof(other));
	if (end->requester) {
		fill_pattern(end->buffer + KIB, SMALL, 1);
		post_through(end, own.srq, REQUEST(.opcode = IBV_WR_SEND, .offset = KIB), IBV_WC_SUCCESS);
		post_through(end, other.srq, REQUEST(.opcode = IBV_WR_SEND, .offset = KIB), IBV_WC_SUCCESS);
		/* The SRQ's PD decides which keys are good. */
		post_through(end, other.srq, REQUEST(.opcode = IBV_WR_RDMA_WRITE, .offset = KIB,
			     .remote = &other.buffer, .remote_offset = KIB), IBV_WC_SUCCESS);
		post_through(end, own.srq, REQUEST(.opcode = IBV_WR_RDMA_WRITE, .remote = &other.buffer),
			     IBV_WC_REM_ACCESS_ERR);
	}
	meet(end->peer);
	EXPECT_EQ(EXPECT_RECEIVED(end, 0).qp_num, own.target | other.target);
	EXPECT_PATTERN(end->buffer, SMALL, 1);
	EXPECT_PATTERN(end->buffer + KIB, SMALL, 1);
}

CASE(xrc, an_empty_message_follows_a_send_to_another_srq)
{
	struct end *data = open_end(SETUP(), NULL), *signal = clone_end(data);
	struct ibv_xrcd *domain = CREATED(try_domain(data, -1, O_CREAT));

	signal->receive_cq = create_cq(data, 4);
	uint32_t srqs[] = { create_srq(data, domain), create_srq(signal, domain) };
	connect_to_target(data, domain);
	post_receive(data);
	post_receive(signal, .offset = 2 * KIB);
	fill_pattern(data->buffer + KIB, SMALL, 1);
	post_through(data, srqs[0], REQUEST(.opcode = IBV_WR_SEND, .offset = KIB), IBV_WC_SUCCESS);
	post_through(data, srqs[1], REQUEST(.opcode = IBV_WR_SEND, .length = 0), IBV_WC_SUCCESS);
	EXPECT_RECEIVED(signal, 0);
	EXPECT_PATTERN(data->buffer, SMALL, 1);
}

CASE(xrc, long_messages_reads_and_atomics_use_the_srqs_memory)
{
	enum { LONG = 20 * KIB + 3, FAR = 32 * KIB };
	struct end *end = open_end(SETUP(), NULL);
	struct ibv_xrcd *domain = CREATED(try_domain(end, -1, O_CREAT));
	uint32_t srq = create_srq(end, domain);
	struct region own = remote_region(end->mr);
	uint64_t *words = (uint64_t *)end->buffer;

	connect_to_target(end, domain);
	fill_pattern(end->buffer, LONG, 1);
	post_receive(end, .offset = FAR, .length = LONG);
	post_through(end, srq, REQUEST(.opcode = IBV_WR_SEND, .length = LONG), IBV_WC_SUCCESS);
	EXPECT_EQ(EXPECT_RECEIVED(end, 0).byte_len, LONG);
	post_through(end, srq, REQUEST(.opcode = IBV_WR_RDMA_READ, .length = LONG, .offset = 2 * FAR,
		     .remote = &own, .remote_offset = FAR), IBV_WC_SUCCESS);
	EXPECT_PATTERN(end->buffer + 2 * FAR, LONG, 1);

	words[1] = 40;
	post_through(end, srq, REQUEST(.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8,
		     .remote = &own, .remote_offset = 8, .compare_add = 2), IBV_WC_SUCCESS);
	EXPECT_EQ(words[0], 40);
	EXPECT_EQ(words[1], 42);
}

CASE(xrc, a_send_waits_for_a_receive_of_its_own_srq)
{
	struct end *end = open_end(SETUP(), NULL), *other = clone_end(end);
	struct ibv_xrcd *domain = CREATED(try_domain(end, -1, O_CREAT));
	struct ibv_sge sge;
	struct ibv_send_wr wr, *bad;

	create_srq(other, domain);
	post_receive(other, .id = 1);
	uint32_t srq = create_srq(end, domain);
	connect_to_target(end, domain);
	wr = build_send(end, REQUEST(.opcode = IBV_WR_SEND, .offset = KIB), &sge);
	wr.qp_type.xrc.remote_srqn = srq;
	EXPECT_OK(ibv_post_send(end->qp, &wr, &bad));
	EXPECT_NO_COMPLETION(end->receive_cq);
	post_receive(end, .id = 2);
	EXPECT_RECEIVED(end, 2);
	EXPECT_SENT(end, 0);
}

CASE(xrc, an_srq_of_another_domain_is_out_of_reach)
{
	struct end *end = open_end(SETUP(), NULL);

	connect_to_target(end, CREATED(try_domain(end, -1, O_CREAT)));
	uint32_t foreign = create_srq(end, CREATED(try_domain(end, -1, O_CREAT)));
	post_receive(end);
	post_through(end, foreign, REQUEST(.opcode = IBV_WR_SEND), IBV_WC_REM_INV_REQ_ERR);
	EXPECT_NO_COMPLETION(end->receive_cq);
}

CASE(xrc, a_target_lasts_until_its_last_handle_goes)
{
	struct end *end = open_end(SETUP(), NULL);
	struct ibv_xrcd *domain = CREATED(try_domain(end, -1, O_CREAT));
	struct ibv_qp *first = connect_to_target(end, domain);
	struct ibv_qp_open_attr name = {
		.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
		.qp_num = first->qp_num, .xrcd = domain, .qp_type = IBV_QPT_XRC_RECV,
	};
	struct ibv_qp *second = CREATED(ibv_open_qp(end->context, &name));
	uint32_t srq = create_srq(end, domain);

	EXPECT_OK(ibv_destroy_qp(first));
	post_receive(end);
	post_through(end, srq, REQUEST(.opcode = IBV_WR_SEND), IBV_WC_SUCCESS);
	EXPECT_RECEIVED(end, 0);
	EXPECT_ERRNO(ibv_close_xrcd(domain), EBUSY);
	EXPECT_OK(ibv_destroy_qp(second));
	EXPECT_REFUSED(ibv_open_qp(end->context, &name), EINVAL);
	EXPECT_OK(ibv_destroy_srq(end->srq));
	EXPECT_OK(ibv_close_xrcd(domain));
}

CASE(xrc, a_domain_opens_as_a_file_does)
{
	struct end *end = open_end(SETUP(), NULL);
	int file = memfd_create("domain", 0);

	EXPECT_REFUSED(try_domain(end, file, 0), EAGAIN);
	CREATED(try_domain(end, file, O_CREAT | O_EXCL));
	EXPECT_REFUSED(try_domain(end, file, O_CREAT | O_EXCL), EINVAL);
	CREATED(try_domain(end, file, 0));
}

CASE(xrc, a_new_file_is_not_the_domain_of_a_deleted_one)
{
	struct end *end = open_end(SETUP(), NULL);

	for (int round = 0; round < 4; round++) {
		FILE *file = CREATED(tmpfile());

		CREATED(try_domain(end, fileno(file), O_CREAT | O_EXCL));
		fclose(file);
	}
}

CASE(xrc, events_reach_the_handle_that_is_left)
{
	struct end *end = open_end(SETUP(), NULL);
	struct ibv_xrcd *domain = CREATED(try_domain(end, -1, O_CREAT));
	struct ibv_qp *first = connect_to_target(end, domain);
	struct ibv_qp_open_attr name = {
		.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
		.qp_num = first->qp_num, .xrcd = domain, .qp_type = IBV_QPT_XRC_RECV,
	};
	uint32_t srq = create_srq(end, domain);

	EXPECT_OK(ibv_destroy_qp(CREATED(ibv_open_qp(end->context, &name))));
	post_receive(end);
	post_through(end, srq, REQUEST(.opcode = IBV_WR_SEND), IBV_WC_SUCCESS);
	EXPECT_EVENT(end, IBV_EVENT_COMM_EST, first);
}

/* With the fault qp-fatal aimed at the third QP, which is the second connection's sender. */
CASE(xrc_faults, count_only_the_programs_own_qps)
{
	struct end *end = open_end(SETUP(), NULL), *doomed = clone_end(end);
	struct ibv_xrcd *domain = CREATED(try_domain(end, -1, O_CREAT));
	uint32_t srq = create_srq(end, domain);
	struct ibv_sge sge;
	struct ibv_send_wr wr = build_send(end, REQUEST(.opcode = IBV_WR_SEND), &sge), *bad;

	connect_to_target(end, domain);
	connect_to_target(doomed, domain);
	post_receive(end);
	post_receive(end);
	post_through(end, srq, REQUEST(.opcode = IBV_WR_SEND), IBV_WC_SUCCESS);
	wr.qp_type.xrc.remote_srqn = srq;
	EXPECT_OK(ibv_post_send(doomed->qp, &wr, &bad));
	AWAIT(query_qp(doomed).qp_state == IBV_QPS_ERR);
	EXPECT_STATE(end, IBV_QPS_RTS);
}
