/* An optional feature works if the device advertises it, and gives EOPNOTSUPP if not. */
#include "end.h"

#include <fcntl.h>

static struct ibv_device_attr_ex capabilities(const struct end *end)
{
	struct ibv_device_attr_ex attributes;
	EXPECT_OK(ibv_query_device_ex(end->context, NULL, &attributes));
	return attributes;
}

#define EXPECT_ONLY_IF(advertised, call) EXPECT_REFUSED(call, (advertised) ? 0 : EOPNOTSUPP)

CASE(optional, xrc)
{
	struct end *end = open_end(SETUP(), NULL);
	struct ibv_xrcd_init_attr init = {
		.comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
		.fd = -1,
		.oflags = O_CREAT,
	};

	EXPECT_ONLY_IF(end->device.device_cap_flags & IBV_DEVICE_XRC,
		       ibv_open_xrcd(end->context, &init));
}

CASE(optional, device_memory)
{
	struct end *end = open_end(SETUP(), NULL);
	struct ibv_alloc_dm_attr init = { .length = SMALL };

	EXPECT_ONLY_IF(capabilities(end).max_dm_size, ibv_alloc_dm(end->context, &init));
}

CASE(optional, on_demand_paging)
{
	struct end *end = open_end(SETUP(), NULL);

	EXPECT_ONLY_IF(capabilities(end).odp_caps.general_caps & IBV_ODP_SUPPORT,
		       ibv_reg_mr(end->pd, end->buffer, PAGE, IBV_ACCESS_ON_DEMAND));
}

CASE(optional, work_queue)
{
	struct end *end = open_end(SETUP(), NULL);
	struct ibv_wq_init_attr init = {
		.wq_type = IBV_WQT_RQ, .max_wr = 1, .max_sge = 1, .pd = end->pd, .cq = end->send_cq
	};

	EXPECT_ONLY_IF(capabilities(end).max_wq_type_rq, ibv_create_wq(end->context, &init));
}

CASE(optional, tag_matching)
{
	struct end *end = open_end(SETUP(), NULL);
	struct ibv_srq_init_attr_ex init = {
		.attr = { .max_wr = 64, .max_sge = 1 },
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_CQ |
			     IBV_SRQ_INIT_ATTR_TM,
		.srq_type = IBV_SRQT_TM,
		.pd = end->pd,
		.cq = end->receive_cq,
		.tm_cap = { .max_num_tags = 1, .max_ops = 1 },
	};

	EXPECT_ONLY_IF(capabilities(end).tm_caps.max_num_tags,
		       ibv_create_srq_ex(end->context, &init));
}

CASE(optional, cq_moderation)
{
	struct end *end = open_end(SETUP(), NULL);
	struct ibv_modify_cq_attr change = { .attr_mask = IBV_CQ_ATTR_MODERATE,
					     .moderate = { 1, 1 } };

	EXPECT_ERRNO(ibv_modify_cq(end->send_cq, &change),
		     capabilities(end).cq_mod_caps.max_cq_count ? 0 : EOPNOTSUPP);
}

CASE(optional, segmentation_offload)
{
	struct end *end = open_end(SETUP(), NULL);
	struct ibv_qp_init_attr_ex init = {
		.send_cq = end->send_cq,
		.recv_cq = end->receive_cq,
		.cap = { 1, 1, 1, 1, 0 },
		.qp_type = IBV_QPT_UD,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = end->pd,
		.send_ops_flags = IBV_QP_EX_WITH_TSO,
	};

	EXPECT_ONLY_IF(ibv_is_qpt_supported(capabilities(end).tso_caps.supported_qpts, IBV_QPT_UD),
		       ibv_create_qp_ex(end->context, &init));
}

/* Drivers disagree on the errno for an SRQ that cannot be resized. */
CASE(optional, srq_resize)
{
	struct end *end = open_end(SETUP(.with_srq = true), NULL);
	struct ibv_srq_attr attributes = { .max_wr = 1000 };
	int error = ibv_modify_srq(end->srq, &attributes, IBV_SRQ_MAX_WR);

	if (!(end->device.device_cap_flags & IBV_DEVICE_SRQ_RESIZE)) {
		EXPECT_EITHER_ERRNO(error, EOPNOTSUPP, EINVAL);
		return;
	}
	EXPECT_OK(error);
	for (int i = 0; i < 1000; i++)
		post_receive(end);
}
