/* What the device says about itself, and whether it keeps to that. */
#include "end.h"

#include <arpa/inet.h>

CASE(device, list)
{
	int count = 0, listed = 0;
	struct ibv_device **devices = CREATED(ibv_get_device_list(&count));

	EXPECT_GE(count, 1);
	for (; devices[listed]; listed++) {
		EXPECT_NE(ibv_get_device_guid(devices[listed]), 0);
		EXPECT_GE(strlen(ibv_get_device_name(devices[listed])), 1);
	}
	EXPECT_EQ(listed, count);
	ibv_free_device_list(devices);
}

CASE(device, identity)
{
	struct end *end = open_end(SETUP(), NULL);
	struct ibv_device_attr_ex extended;

	EXPECT_EQ(end->context->device->node_type, IBV_NODE_CA);
	EXPECT_EQ(end->context->device->transport_type, IBV_TRANSPORT_IB);
	EXPECT_EQ(end->device.node_guid, ibv_get_device_guid(end->context->device));
	EXPECT_GE(end->context->num_comp_vectors, 1);
	EXPECT_OK(ibv_query_device_ex(end->context, NULL, &extended));
	EXPECT_EQ(extended.orig_attr.node_guid, end->device.node_guid);
	EXPECT_EQ(extended.orig_attr.max_qp_wr, end->device.max_qp_wr);
}

CASE(device, port)
{
	struct end *end = open_end(SETUP(), NULL);
	struct ibv_port_attr port;

	EXPECT_EQ(end->port.state, IBV_PORT_ACTIVE);
	EXPECT_EQ(end->port.max_mtu, IBV_MTU_4096);
	EXPECT_EQ(end->port.active_mtu, IBV_MTU_4096);
	if (end->port.link_layer == IBV_LINK_LAYER_ETHERNET) {
		EXPECT_EQ(end->port.lid, 0);
	} else {
		EXPECT_GE(end->port.lid, 1);
		EXPECT_LE(end->port.lid, 0xbfff);
	}
	EXPECT_ERRNO(ibv_query_port(end->context, 0, &port), EINVAL);
	EXPECT_ERRNO(ibv_query_port(end->context, end->device.phys_port_cnt + 1, &port), EINVAL);
}

CASE(device, gid_table)
{
	struct end *end = open_end(SETUP(), NULL);
	struct ibv_gid_entry entry, table[256];
	union ibv_gid gid;
	int found = 0;

	EXPECT_NE(end->local.gid.global.interface_id, 0);
	EXPECT_OK(ibv_query_gid_ex(end->context, PORT, end->gid_index, &entry, 0));
	EXPECT(memcmp(&entry.gid, &end->local.gid, sizeof(gid)) == 0);
	EXPECT_EQ(entry.gid_index, end->gid_index);
	EXPECT_EQ(entry.port_num, PORT);
	if (end->port.link_layer == IBV_LINK_LAYER_ETHERNET) {
		EXPECT_NE(entry.gid_type, IBV_GID_TYPE_IB);
		EXPECT_NE(entry.ndev_ifindex, 0);
	}
	for (ssize_t i = ibv_query_gid_table(end->context, table, COUNT(table), 0); i-- > 0;)
		found += memcmp(&table[i], &entry, sizeof(entry)) == 0;
	EXPECT_EQ(found, 1);

	EXPECT_EQ(ibv_query_gid(end->context, PORT, end->port.gid_tbl_len, &gid), -1);
	EXPECT_ERRNO(ibv_query_gid_ex(end->context, PORT, end->port.gid_tbl_len, &entry, 0),
		     EINVAL);
}

CASE(device, pkey_table)
{
	struct end *end = open_end(SETUP(), NULL);
	__be16 pkey;

	EXPECT_OK(ibv_query_pkey(end->context, PORT, 0, &pkey));
	EXPECT_EQ(ntohs(pkey), 0xffff);
	EXPECT_EQ(ibv_get_pkey_index(end->context, PORT, pkey), 0);
	EXPECT_EQ(ibv_query_pkey(end->context, PORT, end->port.pkey_tbl_len, &pkey), -1);
}

CASE(device, capabilities)
{
	const unsigned needed = IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_MEM_WINDOW |
				IBV_DEVICE_MEM_MGT_EXTENSIONS | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
	struct end *end = open_end(SETUP(), NULL);

	EXPECT_EQ(end->device.device_cap_flags & needed, needed);
	EXPECT_NE(end->device.atomic_cap, IBV_ATOMIC_NONE);
	EXPECT_GE(end->device.max_mcast_grp, 1);
}

CASE(device, closing_one_context_leaves_another_working)
{
	struct end *end = connect_pair(SETUP());
	struct end *other = open_lone_end(SETUP(.with_srq = true, .with_channel = true));

	EXPECT_OK(ibv_close_device(other->context));
	EXPECT_DELIVERY(end);
}

static int try_qp(struct end *end, struct ibv_qp_cap cap)
{
	struct ibv_qp_init_attr init = qp_init_attributes(end);
	init.cap = cap;
	return CREATION_ERRNO(ibv_create_qp(end->pd, &init));
}

static int try_srq(struct end *end, struct ibv_srq_attr attributes)
{
	struct ibv_srq_init_attr init = { .attr = attributes };
	return CREATION_ERRNO(ibv_create_srq(end->pd, &init));
}

static int try_send_depth(struct end *end, int depth)
{
	return try_qp(end, (struct ibv_qp_cap){ depth, 1, 1, 1, 0 });
}

static int try_receive_depth(struct end *end, int depth)
{
	return try_qp(end, (struct ibv_qp_cap){ 1, depth, 1, 1, 0 });
}

static int try_send_sges(struct end *end, int sges)
{
	return try_qp(end, (struct ibv_qp_cap){ 1, 1, sges, 1, 0 });
}

static int try_receive_sges(struct end *end, int sges)
{
	return try_qp(end, (struct ibv_qp_cap){ 1, 1, 1, sges, 0 });
}

static int try_srq_depth(struct end *end, int depth)
{
	return try_srq(end, (struct ibv_srq_attr){ .max_wr = depth, .max_sge = 1 });
}

static int try_srq_sges(struct end *end, int sges)
{
	return try_srq(end, (struct ibv_srq_attr){ .max_wr = 1, .max_sge = sges });
}

static int try_cq_size(struct end *end, int entries)
{
	return CREATION_ERRNO(ibv_create_cq(end->context, entries, NULL, NULL, 0));
}

static int try_reads(struct end *end, enum ibv_qp_state state, int reads)
{
	create_qp(end);
	end->remote = end->local;
	advance_to(end, state - 1);
	struct ibv_qp_attr attributes = qp_attributes(end, state);
	attributes.max_rd_atomic = attributes.max_dest_rd_atomic = reads;
	return ibv_modify_qp(end->qp, &attributes, required_mask(IBV_QPT_RC, state));
}

static int try_incoming_reads(struct end *end, int reads)
{
	return try_reads(end, IBV_QPS_RTR, reads);
}

static int try_outgoing_reads(struct end *end, int reads)
{
	return try_reads(end, IBV_QPS_RTS, reads);
}

#define ADVERTISED(field) offsetof(struct ibv_device_attr, field)

static int advertised(const struct end *end, size_t field)
{
	return *(const int *)((const char *)&end->device + field);
}

static const struct {
	const char *name;
	size_t field;
	int least;
	int (*try)(struct end *, int);
} sizes[] = {
	{ "send_depth", ADVERTISED(max_qp_wr), 32768, try_send_depth },
	{ "receive_depth", ADVERTISED(max_qp_wr), 32768, try_receive_depth },
	{ "send_sges", ADVERTISED(max_sge), 30, try_send_sges },
	{ "receive_sges", ADVERTISED(max_sge), 30, try_receive_sges },
	{ "srq_depth", ADVERTISED(max_srq_wr), 32768, try_srq_depth },
	{ "srq_sges", ADVERTISED(max_srq_sge), 30, try_srq_sges },
	{ "cq_size", ADVERTISED(max_cqe), 4 * MIB - 1, try_cq_size },
	{ "incoming_reads", ADVERTISED(max_qp_rd_atom), 16, try_incoming_reads },
	{ "outgoing_reads", ADVERTISED(max_qp_init_rd_atom), 16, try_outgoing_reads },
};

CASES(limit, at_least, sizes)
{
	struct end *end = open_end(SETUP(), NULL);
	EXPECT_GE(advertised(end, row->field), row->least);
	EXPECT_OK(row->try(end, row->least));
}

CASES(limit, one_past, sizes)
{
	struct end *end = open_end(SETUP(), NULL);
	EXPECT_ERRNO(row->try(end, advertised(end, row->field) + 1), EINVAL);
}

CASE(limit, message_size)
{
	EXPECT_GE(open_end(SETUP(), NULL)->port.max_msg_sz, 2 * GIB);
}

/* No attribute advertises this limit: programs find it by trying. */
CASE(limit, inline_size)
{
	struct end *end = open_lone_end(SETUP(.inline_size = 512));
	EXPECT_GE(end->cap.max_inline_data, 512);
	EXPECT_ERRNO(try_qp(end, (struct ibv_qp_cap){ 1, 1, 1, 1, MIB }), EINVAL);
}

static void *make_pd(struct end *end)
{
	return ibv_alloc_pd(end->context);
}

static void *make_mr(struct end *end)
{
	return ibv_reg_mr(end->pd, end->buffer, 1, 0);
}

static void *make_mw(struct end *end)
{
	return ibv_alloc_mw(end->pd, IBV_MW_TYPE_1);
}

static void *make_cq(struct end *end)
{
	return ibv_create_cq(end->context, 1, NULL, NULL, 0);
}

static void *make_qp(struct end *end)
{
	struct ibv_qp_init_attr init = qp_init_attributes(end);
	return ibv_create_qp(end->pd, &init);
}

static void *make_srq(struct end *end)
{
	return ibv_create_srq(end->pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1, 0 } });
}

static void *make_ah(struct end *end)
{
	struct ibv_ah_attr path = path_to(end, &end->local);
	return ibv_create_ah(end->pd, &path);
}

static const struct {
	const char *name;
	size_t field;
	void *(*make)(struct end *);
} populations[] = {
	{ "pd", ADVERTISED(max_pd), make_pd }, { "mr", ADVERTISED(max_mr), make_mr },
	{ "mw", ADVERTISED(max_mw), make_mw }, { "cq", ADVERTISED(max_cq), make_cq },
	{ "qp", ADVERTISED(max_qp), make_qp }, { "srq", ADVERTISED(max_srq), make_srq },
	{ "ah", ADVERTISED(max_ah), make_ah },
};

/* The limits are upper bounds for the whole device, so the refusal may come earlier. */
CASES(large, object_count, populations)
{
	struct end *end = fork_pair(SETUP(.depth = 1, .child_requests = true));
	int made = 0, error;

	meet(end->peer);
	if (end->requester) {
		while ((error = CREATION_ERRNO(row->make(end))) == 0)
			EXPECT_LE(++made, advertised(end, row->field));
		note("after %d of %d", made, advertised(end, row->field));
		EXPECT_ERRNO(error, ENOMEM);
		EXPECT_GE(made, 1024);
		raise(SIGKILL);
	}
	while (!child_was_struck(end->peer))
		sleep_for(MS);
	AWAIT(row->make(end)); /* the dead process's objects are free again */
}
