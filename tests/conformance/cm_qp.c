/* Synchronous ids, endpoints, and who makes and moves the QP. */
#include "cm.h"

CASE(cm_sync, each_call_leaves_its_event_in_the_id)
{
	struct side *side = ready_sides(PLAN(.synchronous = true));

	if (side->client)
		EXPECT_KIND(side->id->event, ROUTE_RESOLVED, 0);
	send_request(side, WITH_DATA(10));
	if (side->server) {
		EXPECT(side->id->event->id == side->id && !side->id->qp);
		EXPECT(side->id->event->listen_id == side->listener);
		EXPECT_PRIVATE_DATA(side->id->event, 10, REQ_ROOM);
	}
	accept_request(side, WITH_DATA(20));
	EXPECT_KIND(side->id->event, ESTABLISHED, 0);
	if (side->client)
		EXPECT_PRIVATE_DATA(side->id->event, 20, REP_ROOM);
	EXPECT_MESSAGES(side);
	EXPECT_CM_OK(rdma_disconnect(side->id));
	EXPECT_KIND(side->id->event, DISCONNECTED, 0);
	destroy_connection(side);
	if (side->server)
		EXPECT_CM_OK(rdma_destroy_id(side->listener));
}

CASE(cm_sync, rejection_is_econnrefused)
{
	struct side *side = ready_sides(PLAN(.synchronous = true));

	if (side->server) {
		take_request(side);
		EXPECT_CM_OK(rdma_reject(side->id, private_data(10), 10));
	} else {
		EXPECT_CM_ERRNO(rdma_connect(side->id, PARAM()), ECONNREFUSED);
		EXPECT_KIND(side->id->event, REJECTED, REJ_CONSUMER);
		EXPECT_PRIVATE_DATA(side->id->event, 10, REJ_ROOM);
	}
	destroy_connection(side);
}

CASE(cm_sync, id_has_a_channel_of_its_own)
{
	struct side *side = connected_sides(PLAN(.synchronous = true));

	EXPECT(side->id->channel);
	if (side->client) {
		EXPECT_CM_OK(rdma_disconnect(side->id));
		return;
	}
	EXPECT(side->id->channel != side->listener->channel);
	EXPECT_CM_EVENT(side->id, DISCONNECTED);
	destroy_connection(side);
}

static struct rdma_cm_id *create_endpoint(struct side *side, struct ibv_pd *pd,
					  struct ibv_qp_init_attr *init)
{
	struct rdma_addrinfo *info, hints = { .ai_flags = side->server ? RAI_PASSIVE : 0,
					      .ai_port_space = side->plan.space };
	struct rdma_cm_id *id;

	EXPECT_EQ(rdma_getaddrinfo(own_host(side->plan.family), service_of(side->port), &hints, &info),
		  0);
	EXPECT_CM_OK(rdma_create_ep(&id, info, pd, init));
	rdma_freeaddrinfo(info);
	return id;
}

/* Both sides: each ends up with an id and a QP, the server's from a request. */
static void open_endpoints(struct side *side, struct ibv_pd *pd)
{
	struct ibv_qp_init_attr init = small_qp(0); /* the type comes from the address */

	if (side->server) {
		side->listener = create_endpoint(side, pd, &init);
		EXPECT(!side->listener->qp);
		EXPECT_CM_OK(rdma_listen(side->listener, BACKLOG));
	}
	share_port(side);
	if (side->client)
		side->id = create_endpoint(side, pd, &init);
	send_request(side, NULL);
	side->qp = side->id->qp;
	EXPECT(side->qp);
	accept_request(side, NULL);
}

static void expect_from_helper(int (*get)(struct rdma_cm_id *, struct ibv_wc *),
			       struct rdma_cm_id *id, void *context)
{
	struct ibv_wc wc;

	EXPECT_EQ(get(id, &wc), 1);
	EXPECT_STATUS(wc, IBV_WC_SUCCESS);
	EXPECT_EQ(wc.wr_id, (uintptr_t)context);
}

CASES(cm_ep, messages_through_the_helpers, families)
{
	struct side *side = fork_sides(PLAN(.synchronous = true, .family = row->family));
	uint8_t *in = map_private(2 * SMALL), *out = in + SMALL;

	open_endpoints(side, NULL);
	struct rdma_cm_id *id = side->id;
	struct ibv_mr *mr = CREATED(rdma_reg_msgs(id, in, 2 * SMALL));
	EXPECT_CM_OK(rdma_post_recv(id, in, in, SMALL, mr));
	meet(side->peer);
	fill_pattern(out, SMALL, side->server);
	if (side->server)
		sleep_for(QUIET); /* so that the client sleeps on its completion channel */
	EXPECT_CM_OK(rdma_post_send(id, out, out, SMALL, mr, 0));
	expect_from_helper(rdma_get_send_comp, id, out);
	expect_from_helper(rdma_get_recv_comp, id, in);
	EXPECT_PATTERN(in, SMALL, side->client);
	meet(side->peer);
	EXPECT_CM_OK(rdma_disconnect(id));
	EXPECT_CM_OK(rdma_dereg_mr(mr));
	rdma_destroy_ep(id);
	if (side->server)
		rdma_destroy_ep(side->listener);
}

static struct rdma_cm_id *id_on_the_device(void)
{
	return id_on_device(open_channel(), RDMA_PS_TCP);
}

CASE(cm_ep, uses_the_given_pd)
{
	struct side *side = fork_sides(PLAN(.synchronous = true));
	struct ibv_pd *pd = CREATED(ibv_alloc_pd(id_on_the_device()->verbs));

	open_endpoints(side, pd);
	EXPECT(side->qp->pd == pd && side->id->pd == pd);
	rdma_destroy_ep(side->id);
	if (side->server)
		rdma_destroy_ep(side->listener);
	EXPECT_OK(ibv_dealloc_pd(pd));
}

CASE(cm_qp, library_makes_the_pd_and_cqs)
{
	struct rdma_cm_id *id = id_on_the_device();
	struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC);

	EXPECT_CM_OK(rdma_create_qp(id, NULL, &init));
	EXPECT(id->qp->pd == id->pd && id->pd == id_on_the_device()->pd);
	EXPECT(id->send_cq && id->recv_cq && id->send_cq != id->recv_cq);
	EXPECT(id->qp->send_cq == id->send_cq && id->qp->recv_cq == id->recv_cq);
	EXPECT(id->send_cq_channel && id->send_cq->channel == id->send_cq_channel);
	EXPECT(id->recv_cq_channel && id->recv_cq->channel == id->recv_cq_channel);
	EXPECT(id->send_cq->cq_context == id && id->recv_cq->cq_context == id);
	EXPECT_GE(id->send_cq->cqe, QUEUE_DEPTH);
	EXPECT_GE(init.cap.max_recv_wr, QUEUE_DEPTH);
	EXPECT_EQ(attributes_of(id->qp).qp_state, IBV_QPS_INIT);
	rdma_destroy_qp(id);
	EXPECT(!id->qp && !id->send_cq && !id->recv_cq);
	EXPECT(!id->send_cq_channel && !id->recv_cq_channel);
}

CASE(cm_qp, callers_pd_and_cq_stay_the_callers)
{
	struct rdma_cm_id *id = id_on_the_device();
	struct ibv_pd *pd = CREATED(ibv_alloc_pd(id->verbs));
	struct ibv_cq *cq = CREATED(ibv_create_cq(id->verbs, QUEUE_DEPTH, NULL, NULL, 0));
	struct ibv_qp_init_attr_ex init = {
		.qp_context = &init, .send_cq = cq, .recv_cq = cq, .cap = small_qp(0).cap,
		.qp_type = IBV_QPT_RC, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd,
	};

	EXPECT_CM_OK(rdma_create_qp_ex(id, &init));
	EXPECT(id->qp->pd == pd && id->qp->send_cq == cq && id->qp->qp_context == &init);
	EXPECT(!id->send_cq && !id->recv_cq && !id->send_cq_channel && !id->recv_cq_channel);
	rdma_destroy_qp(id);
	EXPECT_CM_OK(rdma_destroy_id(id));
	EXPECT_OK(ibv_destroy_cq(cq));
	EXPECT_OK(ibv_dealloc_pd(pd));
}

CASE(cm_qp, pd_of_another_context_is_refused)
{
	struct rdma_cm_id *id = id_on_the_device();
	struct ibv_pd *pd = CREATED(ibv_alloc_pd(CREATED(ibv_open_device(id->verbs->device))));
	struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC);

	EXPECT_CM_ERRNO(rdma_create_qp(id, pd, &init), EINVAL);
}

CASE(cm_qp, one_that_cannot_be_initialised_is_not_left_behind)
{
	struct rdma_cm_id *id = id_on_the_device();
	struct ibv_pd *pd = CREATED(ibv_alloc_pd(id->verbs));
	struct ibv_qp_init_attr init = small_qp(IBV_QPT_UD);

	EXPECT_CM_ERRNO(rdma_create_qp(id, pd, &init), EINVAL);
	EXPECT(!id->qp);
	EXPECT_OK(ibv_dealloc_pd(pd));
}

CASE(cm_qp, extended_srq_needs_a_type)
{
	struct ibv_srq_init_attr_ex init = { .attr = { .max_wr = QUEUE_DEPTH, .max_sge = 1 } };
	struct rdma_cm_id *id = id_on_the_device();

	EXPECT_CM_ERRNO(rdma_create_srq_ex(id, &init), EINVAL);
	init.comp_mask = IBV_SRQ_INIT_ATTR_TYPE;
	EXPECT_CM_OK(rdma_create_srq_ex(id, &init));
}

CASE(cm_qp, uses_the_ids_srq)
{
	struct side *side = listening_sides(PLAN());
	struct ibv_srq_init_attr init = { .attr = { .max_wr = QUEUE_DEPTH, .max_sge = 1 } };

	if (side->client)
		resolve_server(side);
	else
		take_request(side);
	struct rdma_cm_id *id = side->id;
	EXPECT_CM_OK(rdma_create_srq(id, NULL, &init));
	EXPECT(id->srq && id->srq->pd == id->pd);
	give_qp(side);
	EXPECT(id->qp->srq == id->srq);
	if (side->client)
		EXPECT_CM_OK(rdma_connect(id, PARAM()));
	accept_request(side, PARAM());
	EXPECT_EQ((side->server ? side->request : side->established).param.conn.srq, 1);
	EXPECT_MESSAGES(side);
	rdma_destroy_qp(id);
	rdma_destroy_srq(id);
	EXPECT(!id->srq);
	EXPECT_CM_OK(rdma_destroy_id(id));
}

static void move_external_qp(struct side *side, enum ibv_qp_state state)
{
	struct ibv_qp_attr attributes = { .qp_state = state };
	int mask;

	EXPECT_CM_OK(rdma_init_qp_attr(side->id, &attributes, &mask));
	EXPECT_EQ(attributes.qp_state, state);
	EXPECT_EQ(mask, required_mask(IBV_QPT_RC, state));
	EXPECT_OK(ibv_modify_qp(side->qp, &attributes, mask));
}

static void create_external_qp(struct side *side)
{
	struct ibv_pd *pd = CREATED(ibv_alloc_pd(side->id->verbs));
	struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC);

	init.send_cq = CREATED(ibv_create_cq(pd->context, QUEUE_DEPTH, NULL, NULL, 0));
	init.recv_cq = CREATED(ibv_create_cq(pd->context, QUEUE_DEPTH, NULL, NULL, 0));
	side->qp = CREATED(ibv_create_qp(pd, &init));
	give_buffer(side, pd);
	move_external_qp(side, IBV_QPS_INIT);
}

static void start_external_qp(struct side *side)
{
	move_external_qp(side, IBV_QPS_INIT); /* again: only now are the access flags known */
	move_external_qp(side, IBV_QPS_RTR);
	move_external_qp(side, IBV_QPS_RTS);
}

/* Both QPs are in RTS, and the client has CONNECT_RESPONSE but has not answered it. */
static struct side *external_sides(void)
{
	struct side *side = listening_sides(PLAN());

	if (side->client) {
		resolve_server(side);
		create_external_qp(side);
		EXPECT_CM_OK(rdma_connect(side->id, PARAM(.qp_num = side->qp->qp_num, .srq = 1)));
		side->established = EXPECT_CM_EVENT(side->id, CONNECT_RESPONSE);
		start_external_qp(side);
	} else {
		take_request(side);
		create_external_qp(side);
		start_external_qp(side);
		EXPECT_CM_OK(rdma_accept(side->id, PARAM(.qp_num = side->qp->qp_num,
							 .private_data = private_data(10),
							 .private_data_len = 10)));
	}
	meet(side->peer);
	return side;
}

CASE(cm_external, establish_completes_the_connection)
{
	struct side *side = external_sides();
	struct rdma_cm_event *heard = side->server ? &side->request : &side->established;

	EXPECT_EQ(heard->param.conn.qp_num, SWAP(side, side->qp->qp_num));
	EXPECT_EQ(heard->param.conn.srq, side->server);
	EXPECT_EQ(attributes_of(side->qp).qp_access_flags & REMOTE_ACCESS, REMOTE_ACCESS);
	EXPECT_NO_CM_EVENT(side->channel);
	meet(side->peer);
	if (side->client) {
		EXPECT_PRIVATE_DATA(heard, 10, REP_ROOM);
		EXPECT_CM_OK(rdma_establish(side->id));
	} else {
		EXPECT_CM_EVENT(side->id, ESTABLISHED);
	}
	EXPECT_NO_CM_EVENT(side->channel); /* the client gets no ESTABLISHED */
	EXPECT_MESSAGES(side);
	EXPECT_CM_OK(rdma_disconnect(side->id));
	EXPECT_CM_EVENT(side->id, DISCONNECTED);
	EXPECT_EQ(attributes_of(side->qp).qp_state, IBV_QPS_RTS);
}

CASE(cm_external, notify_stands_in_for_the_clients_answer)
{
	struct side *side = external_sides();

	check_message(HERE, side, side->client);
	if (side->server) {
		EXPECT_CM_OK(rdma_notify(side->id, IBV_EVENT_COMM_EST));
		EXPECT_CM_EVENT(side->id, ESTABLISHED);
	}
	meet(side->peer);
	if (side->client)
		EXPECT_CM_OK(rdma_establish(side->id));
	meet(side->peer);
	EXPECT_NO_CM_EVENT(side->channel);
}

CASE(cm_external, client_rejects_the_reply)
{
	struct side *side = external_sides();

	if (side->client) {
		EXPECT_CM_OK(rdma_reject(side->id, private_data(10), 10));
	} else {
		struct rdma_cm_event event = EXPECT_CM_FAILURE(side->id, REJECTED, REJ_CONSUMER);
		EXPECT_PRIVATE_DATA(&event, 10, REJ_ROOM);
	}
}

CASE(cm_external, ece_reaches_the_other_side)
{
	struct side *side = listening_sides(PLAN());
	struct ibv_ece mine = { .vendor_id = 0x15b3, .options = side->server ? 0x12345678 : 0xabcd };
	struct ibv_ece expected = SWAP(side, mine), theirs;

	if (side->client) {
		resolve_server(side);
		create_external_qp(side);
		EXPECT_CM_ERRNO(rdma_set_local_ece(side->id, &(struct ibv_ece){ 0 }), EINVAL);
		EXPECT_CM_OK(rdma_set_local_ece(side->id, &mine));
		EXPECT_CM_OK(rdma_connect(side->id, PARAM(.qp_num = side->qp->qp_num)));
		EXPECT_CM_EVENT(side->id, CONNECT_RESPONSE);
	} else {
		take_request(side);
		create_external_qp(side);
		EXPECT_CM_OK(rdma_set_local_ece(side->id, &mine));
		EXPECT_CM_OK(rdma_accept(side->id, PARAM(.qp_num = side->qp->qp_num)));
	}
	EXPECT_CM_OK(rdma_get_remote_ece(side->id, &theirs));
	EXPECT_EQ(theirs.vendor_id, expected.vendor_id);
	EXPECT_EQ(theirs.options, expected.options);
}

CASE(cm_external, ece_is_not_for_the_ids_own_qp)
{
	struct side *side = ready_sides(PLAN());
	struct ibv_ece ece = { .vendor_id = 0x15b3 };

	send_request(side, PARAM());
	if (side->client) {
		EXPECT_CM_ERRNO(rdma_set_local_ece(side->id, &ece), EINVAL);
		EXPECT_CM_ERRNO(rdma_get_remote_ece(side->id, &ece), EINVAL);
		EXPECT_CM_FAILURE(side->id, REJECTED, REJ_VENDOR_OPTION);
	} else {
		EXPECT_CM_OK(rdma_get_remote_ece(side->id, &ece));
		EXPECT_EQ(ece.vendor_id, 0);
		EXPECT_CM_OK(rdma_reject_ece(side->id, NULL, 0));
	}
}
