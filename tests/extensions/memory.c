/* Device memory, on-demand paging, parent domains and atomic write. */
#include "end.h"

enum { ON_DEMAND = IBV_ACCESS_ON_DEMAND | IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS };

static struct ibv_dm *allocate_dm(const struct end *end, size_t length)
{
	return CREATED(ibv_alloc_dm(end->context, &(struct ibv_alloc_dm_attr){ .length = length }));
}

CASE(dm, peers_reach_it_by_offset)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_dm *dm = allocate_dm(end, 4 * KIB);
	struct ibv_mr *mr = CREATED(ibv_reg_dm_mr(
		end->pd, dm, KIB, KIB, IBV_ACCESS_ZERO_BASED | IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS));
	uint8_t bytes[SMALL];

	fill_pattern(bytes, SMALL, 1);
	EXPECT_OK(ibv_memcpy_to_dm(dm, KIB, bytes, SMALL));
	offer_region(end, (struct region){ 0, mr->rkey });
	if (end->requester) {
		perform(end, IBV_WR_RDMA_READ);
		EXPECT_PATTERN(end->buffer, SMALL, 1);
		fill_pattern(end->buffer, SMALL, 2);
		perform(end, IBV_WR_RDMA_WRITE, .remote_offset = 512);
		post(end, IBV_WR_RDMA_WRITE, .remote_offset = KIB - 1);
		EXPECT_COMPLETION(end->send_cq, 0, IBV_WC_REM_ACCESS_ERR);
	}
	meet(end->peer);
	if (end->responder) {
		EXPECT_OK(ibv_memcpy_from_dm(bytes, dm, KIB + 512, SMALL));
		EXPECT_PATTERN(bytes, SMALL, 2);
	}
}

CASE(dm, has_bounds_and_outlasts_its_regions)
{
	struct end *end = open_end(SETUP(), NULL);
	struct ibv_dm *dm = allocate_dm(end, KIB);
	struct ibv_device_attr_ex device;

	EXPECT_OK(ibv_query_device_ex(end->context, NULL, &device));
	struct ibv_alloc_dm_attr too_much = { .length = device.max_dm_size + 1 };
	EXPECT_REFUSED(ibv_alloc_dm(end->context, &too_much), ENOMEM);
	EXPECT_ERRNO(ibv_memcpy_to_dm(dm, KIB - 4, end->buffer, 8), EFAULT);
	EXPECT_REFUSED(ibv_reg_dm_mr(end->pd, dm, 4, KIB, IBV_ACCESS_ZERO_BASED), EINVAL);
	struct ibv_mr *mr = CREATED(ibv_reg_dm_mr(end->pd, dm, 0, KIB, IBV_ACCESS_ZERO_BASED));
	EXPECT_ERRNO(ibv_free_dm(dm), EBUSY);
	EXPECT_OK(ibv_dereg_mr(mr));
	EXPECT_OK(ibv_free_dm(dm));
}

static void map_anew(void *where, size_t length)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;

	EXPECT(mmap(where, length, PROT_READ | PROT_WRITE, flags, -1, 0) == where);
}

/* A pinned region would keep the pages that it was registered with. */
CASE(odp, follows_the_mapping)
{
	struct end *end = connect_pair(SETUP());
	uint8_t *bytes = map_private(4 * PAGE);
	struct ibv_mr *mr = register_memory(end, bytes, 4 * PAGE, ON_DEMAND);

	map_anew(bytes, 4 * PAGE);
	offer_region(end, remote_region(mr));
	if (end->requester) {
		fill_pattern(end->buffer, PAGE, 1);
		perform(end, IBV_WR_RDMA_WRITE, .length = PAGE, .remote_offset = 100);
	}
	meet(end->peer);
	if (end->responder)
		EXPECT_PATTERN(bytes + 100, PAGE, 1);
}

CASE(odp, a_hole_fails_the_request_alone)
{
	struct end *end = connect_pair(SETUP());
	uint8_t *bytes = map_private(3 * PAGE);

	EXPECT_SYSTEM_OK(munmap(bytes + PAGE, PAGE));
	struct ibv_mr *mr = register_memory(end, bytes, 3 * PAGE, ON_DEMAND);
	struct ibv_sge hole = { (uintptr_t)bytes + PAGE, SMALL, mr->lkey };

	EXPECT_ERRNO(ibv_advise_mr(end->pd, IBV_ADVISE_MR_ADVICE_PREFETCH, IBV_ADVISE_MR_FLAG_FLUSH,
				   &hole, 1), EFAULT);
	offer_region(end, remote_region(mr));
	if (end->requester) {
		perform(end, IBV_WR_RDMA_WRITE);
		post(end, IBV_WR_RDMA_WRITE, .remote_offset = PAGE);
		EXPECT_NE(NEXT_COMPLETION(end->send_cq).status, IBV_WC_SUCCESS);
	}
	meet(end->peer);
}

CASE(odp, implicit)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_mr *mr = register_memory(end, NULL, SIZE_MAX, ON_DEMAND);
	uint8_t *later = map_private(64 * KIB);
	struct region local = { (uintptr_t)later, mr->lkey };

	offer_region(end, (struct region){ (uintptr_t)later, mr->rkey });
	if (end->requester) {
		fill_pattern(later, 64 * KIB, 1);
		meet(end->peer);
		perform(end, IBV_WR_SEND, .local = &local);
		perform(end, IBV_WR_RDMA_WRITE, .local = &local, .length = 32 * KIB, .remote_offset = KIB);
	} else {
		post_receive(end, .local = &local);
		meet(end->peer);
		EXPECT_RECEIVED(end, 0);
	}
	meet(end->peer);
	EXPECT_PATTERN(later, SMALL, 1);
	if (end->responder)
		EXPECT_PATTERN(later + KIB, 32 * KIB, 1);
}

CASE(odp, prefetching_brings_pages_in)
{
	struct end *end = open_end(SETUP(), NULL);
	uint8_t *bytes = map_private(PAGE), resident;
	struct ibv_sge sge = { (uintptr_t)bytes, PAGE, register_memory(end, bytes, PAGE, ON_DEMAND)->lkey };

	EXPECT_SYSTEM_OK(mincore(bytes, PAGE, &resident));
	EXPECT_EQ(resident & 1, 0);
	EXPECT_OK(ibv_advise_mr(end->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH,
				&sge, 1));
	EXPECT_SYSTEM_OK(mincore(bytes, PAGE, &resident));
	EXPECT_EQ(resident & 1, 1);
}

CASE(parent_domain, shares_the_keys_of_its_pd)
{
	struct end *end = fork_pair(SETUP());
	struct ibv_td *td = CREATED(ibv_alloc_td(end->context, &(struct ibv_td_init_attr){ 0 }));
	struct ibv_parent_domain_init_attr init = { .pd = end->pd, .td = td };

	end->pd = CREATED(ibv_alloc_parent_domain(end->context, &init));
	connect_end(end);
	EXPECT_TRANSFER(end, IBV_WR_RDMA_WRITE);
	EXPECT_DELIVERY(end);
	EXPECT_ERRNO(ibv_dealloc_td(td), EBUSY);
	EXPECT_ERRNO(ibv_dealloc_pd(end->pd), EBUSY);
	meet(end->peer);
	EXPECT_OK(ibv_destroy_qp(end->qp));
	EXPECT_OK(ibv_dealloc_pd(end->pd));
	EXPECT_OK(ibv_dealloc_td(td));
}

static void write_atomically(struct end *end, size_t offset, uint64_t value, enum ibv_wc_status status)
{
	struct ibv_qp_ex *qp = CREATED(ibv_qp_to_qp_ex(end->qp));

	ibv_wr_start(qp);
	qp->wr_id = 0;
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_atomic_write(qp, end->remote.buffer.key, end->remote.buffer.address + offset, &value);
	EXPECT_OK(ibv_wr_complete(qp));
	struct ibv_wc wc = EXPECT_COMPLETION(end->send_cq, 0, status);
	EXPECT(status != IBV_WC_SUCCESS || wc.opcode == IBV_WC_ATOMIC_WRITE);
}

CASE(atomic_write, stores_one_aligned_word)
{
	struct end *end = connect_pair(SETUP(.send_ops = IBV_QP_EX_WITH_ATOMIC_WRITE));
	uint64_t *words = (uint64_t *)end->buffer;

	if (end->requester) {
		write_atomically(end, 8, 0x0102030405060708, IBV_WC_SUCCESS);
		write_atomically(end, 17, UINT64_MAX, IBV_WC_REM_INV_REQ_ERR);
	}
	meet(end->peer);
	if (end->responder) {
		EXPECT_EQ(words[1], 0x0102030405060708);
		EXPECT_EQ(words[0] | words[2] | words[3], 0);
	}
}
