/* Calls that must be refused with Linux's errno and change nothing. */
#include "end.h"

/* One object of each kind, none of which depends on another except through the PD. */
struct objects {
	struct end *end;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct ibv_mw *mw;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	struct ibv_ah *ah;
	struct ibv_ah_attr path;
	struct ibv_qp_init_attr qp_init;
	struct ibv_srq_init_attr srq_init;
};

static struct objects create_objects(void)
{
	struct end *end = open_lone_end(SETUP(.type = IBV_QPT_UD));
	struct objects all = {
		.end = end,
		.qp = end->qp,
		.path = path_to(end, &end->local),
		.qp_init = qp_init_attributes(end),
		.srq_init = { .attr = { .max_wr = 8, .max_sge = 1 } },
	};

	advance_to(end, IBV_QPS_RTS);
	all.pd = CREATED(ibv_alloc_pd(end->context));
	all.mr = register_memory(end, end->buffer, PAGE, FULL_ACCESS);
	all.mw = CREATED(ibv_alloc_mw(end->pd, IBV_MW_TYPE_1));
	all.cq = create_cq(end, 8);
	all.srq = CREATED(ibv_create_srq(end->pd, &all.srq_init));
	all.ah = end->ah;
	return all;
}

/* Destruction fails if an object has gone, or if a refused call left a reference behind. */
static void expect_unchanged(struct objects *all)
{
	struct region region = local_region(all->mr);

	post_receive(all->end, .local = &region);
	perform(all->end, IBV_WR_SEND);
	EXPECT_RECEIVED(all->end, 0);
	EXPECT_OK(ibv_destroy_qp(all->qp));
	EXPECT_OK(ibv_destroy_ah(all->ah));
	EXPECT_OK(ibv_destroy_srq(all->srq));
	EXPECT_OK(ibv_destroy_cq(all->cq));
	EXPECT_OK(ibv_dealloc_mw(all->mw));
	EXPECT_OK(ibv_dereg_mr(all->mr));
	EXPECT_OK(ibv_dealloc_pd(all->pd));
	EXPECT_OK(ibv_destroy_cq(all->end->send_cq));
	EXPECT_OK(ibv_destroy_cq(all->end->receive_cq));
	EXPECT_OK(ibv_dereg_mr(all->end->mr));
	EXPECT_OK(ibv_dealloc_pd(all->end->pd));
	EXPECT_OK(ibv_close_device(all->end->context));
}

/* These define cases in which `call`, an expression over `all`, returns the errno. */
#define BAD_HANDLE(title, object, call)                 \
	CASE(bad_handle, title)                         \
	{                                               \
		struct objects all = create_objects();  \
		uint32_t live = all.object->handle;     \
		all.object->handle = 0xdeadbeef;        \
		EXPECT_ERRNO(call, ENOENT);             \
		all.object->handle = live;              \
		expect_unchanged(&all);                 \
	}
#define BAD_ARGUMENT(title, expected, call)             \
	CASE(bad_argument, title)                       \
	{                                               \
		struct objects all = create_objects();  \
		EXPECT_ERRNO(call, expected);           \
		expect_unchanged(&all);                 \
	}

static int try_mr(struct objects *all, size_t length, unsigned access)
{
	return CREATION_ERRNO(ibv_reg_mr(all->pd, all->end->buffer, length, access));
}

static int try_cq(struct objects *all, int entries, int vector)
{
	return CREATION_ERRNO(ibv_create_cq(all->end->context, entries, NULL, NULL, vector));
}

static int try_qp(struct objects *all)
{
	return CREATION_ERRNO(ibv_create_qp(all->pd, &all->qp_init));
}

static int try_srq(struct objects *all)
{
	return CREATION_ERRNO(ibv_create_srq(all->pd, &all->srq_init));
}

static int try_ah(struct objects *all)
{
	return CREATION_ERRNO(ibv_create_ah(all->pd, &all->path));
}

static const union ibv_gid group = { .raw = { 0xff, 0x12, [15] = 1 } };

BAD_HANDLE(dealloc_pd, pd, ibv_dealloc_pd(all.pd))
BAD_HANDLE(dereg_mr, mr, ibv_dereg_mr(all.mr))
BAD_HANDLE(dealloc_mw, mw, ibv_dealloc_mw(all.mw))
BAD_HANDLE(destroy_cq, cq, ibv_destroy_cq(all.cq))
BAD_HANDLE(destroy_srq, srq, ibv_destroy_srq(all.srq))
BAD_HANDLE(destroy_qp, qp, ibv_destroy_qp(all.qp))
BAD_HANDLE(destroy_ah, ah, ibv_destroy_ah(all.ah))
BAD_HANDLE(reg_mr, pd, try_mr(&all, PAGE, 0))
BAD_HANDLE(alloc_mw, pd, CREATION_ERRNO(ibv_alloc_mw(all.pd, IBV_MW_TYPE_1)))
BAD_HANDLE(create_ah, pd, try_ah(&all))
BAD_HANDLE(create_srq, pd, try_srq(&all))
BAD_HANDLE(create_qp_on_pd, pd, try_qp(&all))
BAD_HANDLE(create_qp_on_send_cq, cq, (all.qp_init.send_cq = all.cq, try_qp(&all)))
BAD_HANDLE(create_qp_on_receive_cq, cq, (all.qp_init.recv_cq = all.cq, try_qp(&all)))
BAD_HANDLE(create_qp_on_srq, srq, (all.qp_init.srq = all.srq, try_qp(&all)))
BAD_HANDLE(resize_cq, cq, ibv_resize_cq(all.cq, 100))
BAD_HANDLE(modify_srq, srq, ibv_modify_srq(all.srq, &all.srq_init.attr, IBV_SRQ_LIMIT))
BAD_HANDLE(query_srq, srq, ibv_query_srq(all.srq, &all.srq_init.attr))
BAD_HANDLE(modify_qp, qp, move_to(all.end, IBV_QPS_ERR))
BAD_HANDLE(query_qp, qp,
	   ibv_query_qp(all.qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_STATE, &all.qp_init))
BAD_HANDLE(attach_mcast, qp, ibv_attach_mcast(all.qp, &group, 0xc001))

BAD_ARGUMENT(remote_write_without_local_write, EINVAL, try_mr(&all, PAGE, IBV_ACCESS_REMOTE_WRITE))
BAD_ARGUMENT(atomic_without_local_write, EINVAL, try_mr(&all, PAGE, IBV_ACCESS_REMOTE_ATOMIC))
BAD_ARGUMENT(unknown_access_flag, EINVAL, try_mr(&all, PAGE, 1 << 15))
BAD_ARGUMENT(region_that_wraps, EINVAL, try_mr(&all, SIZE_MAX, 0))
BAD_ARGUMENT(iova_at_another_page_offset, EINVAL,
	     CREATION_ERRNO(ibv_reg_mr_iova(all.pd, all.end->buffer, PAGE, 1, 0)))
BAD_ARGUMENT(window_type, EINVAL, CREATION_ERRNO(ibv_alloc_mw(all.pd, 3)))
BAD_ARGUMENT(cq_size_0, EINVAL, try_cq(&all, 0, 0))
BAD_ARGUMENT(cq_size_negative, EINVAL, try_cq(&all, -1, 0))
BAD_ARGUMENT(cq_vector, EINVAL, try_cq(&all, 1, all.end->context->num_comp_vectors))
BAD_ARGUMENT(cq_vector_negative, EINVAL, try_cq(&all, 1, -1))
BAD_ARGUMENT(resize_cq_to_0, EINVAL, ibv_resize_cq(all.cq, 0))
BAD_ARGUMENT(resize_cq_past_the_limit, EINVAL, ibv_resize_cq(all.cq, all.end->device.max_cqe + 1))
BAD_ARGUMENT(srq_size_0, EINVAL, (all.srq_init.attr.max_wr = 0, try_srq(&all)))
BAD_ARGUMENT(qp_type, EINVAL, (all.qp_init.qp_type = 77, try_qp(&all)))
BAD_ARGUMENT(ah_port_0, EINVAL, (all.path.port_num = 0, try_ah(&all)))
BAD_ARGUMENT(ah_port_200, EINVAL, (all.path.port_num = 200, try_ah(&all)))

CASE(bad_argument, ah_without_grh_on_ethernet)
{
	struct objects all = create_objects();

	all.path = (struct ibv_ah_attr){ .dlid = all.end->port.lid, .port_num = PORT };
	EXPECT_ERRNO(try_ah(&all),
		     all.end->port.link_layer == IBV_LINK_LAYER_ETHERNET ? EINVAL : 0);
}

/* Linux gives one errno for an index past the table, and another for an empty entry. */
CASE(bad_argument, ah_source_gid)
{
	struct objects all = create_objects();

	all.end->by_gid = true;
	all.path = path_to(all.end, &all.end->local);
	all.path.grh.sgid_index = UINT8_MAX;
	EXPECT_EITHER_ERRNO(try_ah(&all), EINVAL, ENODATA);
	expect_unchanged(&all);
}

/* Defines a case in which a new object, made by `create`, keeps `destroy` from working. */
#define IN_USE(title, destroy, create, release)                    \
	CASE(in_use, title)                                        \
	{                                                          \
		struct objects all = create_objects();             \
		__auto_type user = CREATED(create);                \
		EXPECT_ERRNO(destroy, EBUSY);                      \
		EXPECT_OK(release(user));                          \
		expect_unchanged(&all);                            \
	}

IN_USE(pd_by_mr, ibv_dealloc_pd(all.pd), ibv_reg_mr(all.pd, all.end->buffer, 1, 0), ibv_dereg_mr)
IN_USE(pd_by_mw, ibv_dealloc_pd(all.pd), ibv_alloc_mw(all.pd, IBV_MW_TYPE_1), ibv_dealloc_mw)
IN_USE(pd_by_ah, ibv_dealloc_pd(all.pd), ibv_create_ah(all.pd, &all.path), ibv_destroy_ah)
IN_USE(pd_by_srq, ibv_dealloc_pd(all.pd), ibv_create_srq(all.pd, &all.srq_init), ibv_destroy_srq)
IN_USE(pd_by_qp, ibv_dealloc_pd(all.pd), ibv_create_qp(all.pd, &all.qp_init), ibv_destroy_qp)
IN_USE(send_cq_by_qp, ibv_destroy_cq(all.cq),
       (all.qp_init.send_cq = all.cq, ibv_create_qp(all.pd, &all.qp_init)), ibv_destroy_qp)
IN_USE(receive_cq_by_qp, ibv_destroy_cq(all.cq),
       (all.qp_init.recv_cq = all.cq, ibv_create_qp(all.pd, &all.qp_init)), ibv_destroy_qp)
IN_USE(srq_by_qp, ibv_destroy_srq(all.srq),
       (all.qp_init.srq = all.srq, ibv_create_qp(all.pd, &all.qp_init)), ibv_destroy_qp)

CASE(in_use, channel_by_cq)
{
	struct end *end = open_end(SETUP(.with_channel = true), NULL);

	EXPECT_ERRNO(ibv_destroy_comp_channel(end->channel), EBUSY);
	EXPECT_OK(ibv_destroy_cq(end->receive_cq));
	EXPECT_OK(ibv_destroy_comp_channel(end->channel));
}
