/* Memory regions: what can be registered, and how it is addressed. */
#include "memory.h"

#include <stdio.h>

void read_back(struct end *end, uint32_t length)
{
	memset(end->buffer, 0, length);
	perform(end, IBV_WR_RDMA_READ, .length = length);
}

void read_then_overwrite(struct end *end)
{
	read_back(end, LENGTH);
	EXPECT_PATTERN(end->buffer, LENGTH, BEFORE);
	fill_pattern(end->buffer, LENGTH, WRITTEN);
	perform(end, IBV_WR_RDMA_WRITE, .length = LENGTH);
}

/* Both ends: the responder's `bytes` can be reached through both keys of `mr`, at `iova`. */
static void exercise(struct end *end, uint8_t *bytes, const struct ibv_mr *mr, uint64_t iova)
{
	struct region local = { iova, mr->lkey };

	if (end->responder) {
		fill_pattern(bytes, LENGTH, BEFORE);
		post_receive(end, .local = &local, .offset = 100);
	}
	offer_region(end, (struct region){ iova, mr->rkey });
	if (end->requester)
		read_then_overwrite(end);
	meet(end->peer);
	if (end->responder)
		EXPECT_PATTERN(bytes, LENGTH, WRITTEN);
	meet(end->peer);
	if (end->requester) {
		fill_pattern(end->buffer, SMALL, SENT);
		perform(end, IBV_WR_SEND);
		post_receive(end, .offset = SMALL);
		EXPECT_RECEIVED(end, 0);
		EXPECT_PATTERN(end->buffer + SMALL, SMALL, SENT);
	} else {
		EXPECT_RECEIVED(end, 0);
		EXPECT_PATTERN(bytes + 100, SMALL, SENT);
		perform(end, IBV_WR_SEND, .local = &local, .offset = 100);
	}
}

static void exercise_memory(struct end *end, void *bytes)
{
	struct ibv_mr *mr = register_memory(end, bytes, LENGTH, FULL_ACCESS);

	EXPECT(mr->addr == bytes && mr->pd == end->pd && mr->context == end->context);
	EXPECT_EQ(mr->length, LENGTH);
	exercise(end, bytes, mr, (uintptr_t)bytes);
	EXPECT_OK(ibv_dereg_mr(mr));
}

static int temporary_file(void)
{
	int file = fileno(CREATED(tmpfile()));
	EXPECT_SYSTEM_OK(ftruncate(file, LENGTH));
	return file;
}

void *map_at(void *address, size_t length, int protection, int flags, int file)
{
	void *bytes = mmap(address, length, protection, flags, file, 0);
	EXPECT_SYSTEM_OK((intptr_t)bytes);
	return bytes;
}

CASE(mr, heap)
{
	exercise_memory(connect_pair(SETUP()), (uint8_t *)CREATED(malloc(LENGTH + 3)) + 3);
}

CASE(mr, stack)
{
	uint8_t bytes[LENGTH];
	exercise_memory(connect_pair(SETUP()), bytes);
}

CASE(mr, static_data)
{
	static uint8_t bytes[LENGTH];
	exercise_memory(connect_pair(SETUP()), bytes);
}

CASE(mr, shared)
{
	uint8_t *bytes = map_shared(2 * LENGTH);
	struct end *end = connect_pair(SETUP());

	exercise_memory(end, bytes + (end->requester ? LENGTH : 0));
	if (end->requester)
		EXPECT_PATTERN(bytes + 100, SMALL, SENT);
}

static const struct {
	const char *name;
	int sharing;
} file_mappings[] = { { "shared", MAP_SHARED }, { "private", MAP_PRIVATE } };

CASES(mr, file, file_mappings)
{
	struct end *end = connect_pair(SETUP());
	int file = temporary_file();
	uint8_t stored[100];

	exercise_memory(end, map_at(NULL, LENGTH, PROT_READ | PROT_WRITE, row->sharing, file));
	EXPECT_EQ(pread(file, stored, sizeof(stored), 0), sizeof(stored));
	if (end->responder && row->sharing == MAP_SHARED)
		EXPECT_PATTERN(stored, sizeof(stored), WRITTEN);
	else
		EXPECT_UNTOUCHED(stored, sizeof(stored));
}

CASE(mr, spanning_mappings)
{
	struct end *end = connect_pair(SETUP());
	uint8_t *bytes = map_private(PAGE + LENGTH);

	map_at(bytes + PAGE, LENGTH, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
	       temporary_file());
	exercise_memory(end, bytes + PAGE - 128);
}

CASE(mr, overlapping_registrations_are_independent)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_mr *second = register_memory(end, end->buffer, LENGTH, FULL_ACCESS);

	EXPECT_NE(second->rkey, end->mr->rkey);
	EXPECT_OK(ibv_dereg_mr(second));
	EXPECT_TRANSFER(end, IBV_WR_RDMA_WRITE);
}

CASE(mr, read_only)
{
	struct end *end = connect_pair(SETUP());
	uint8_t *bytes = map_private(LENGTH);

	fill_pattern(bytes, LENGTH, BEFORE);
	EXPECT_SYSTEM_OK(mprotect(bytes, LENGTH, PROT_READ));
	EXPECT_REFUSED(ibv_reg_mr(end->pd, bytes, LENGTH, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	offer_region(end,
		     remote_region(register_memory(end, bytes, LENGTH, IBV_ACCESS_REMOTE_READ)));
	if (end->requester) {
		read_back(end, LENGTH);
		EXPECT_PATTERN(end->buffer, LENGTH, BEFORE);
	}
}

CASE(mr, unmapped)
{
	struct end *end = open_end(SETUP(), NULL);
	uint8_t *bytes = map_private(3 * PAGE);

	EXPECT_SYSTEM_OK(munmap(bytes + PAGE, PAGE));
	EXPECT_REFUSED(ibv_reg_mr(end->pd, bytes + PAGE, 1, 0), EFAULT);
	EXPECT_REFUSED(ibv_reg_mr(end->pd, bytes, PAGE + 1, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	EXPECT_REFUSED(ibv_reg_mr(end->pd, bytes, 3 * PAGE, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	EXPECT_REFUSED(ibv_reg_mr(end->pd, NULL, PAGE, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	register_memory(end, bytes, PAGE, IBV_ACCESS_LOCAL_WRITE);
}

CASE(mr, inaccessible)
{
	struct end *end = open_end(SETUP(), NULL);
	void *bytes = map_at(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1);

	EXPECT_REFUSED(ibv_reg_mr(end->pd, bytes, PAGE, IBV_ACCESS_LOCAL_WRITE), EFAULT);
}

CASE(mr, more_pages_than_can_be_pinned)
{
	struct end *end = open_end(SETUP(), NULL);

	EXPECT_REFUSED(ibv_reg_mr(end->pd, end->buffer, PAGE << 32, 0), EINVAL);
}

static const struct {
	const char *name;
	uint64_t iova;
} iovas[] = { { "zero", 0 }, { "high", 0xfedc000000000000 } };

CASES(mr, iova, iovas)
{
	struct end *end = connect_pair(SETUP());
	uint8_t *bytes = map_private(LENGTH);

	exercise(end, bytes,
		 CREATED(ibv_reg_mr_iova(end->pd, bytes, LENGTH, row->iova, FULL_ACCESS)),
		 row->iova);
}

CASE(mr, zero_based)
{
	struct end *end = connect_pair(SETUP());
	uint8_t *bytes = map_private(LENGTH);

	exercise(end, bytes,
		 register_memory(end, bytes, LENGTH, FULL_ACCESS | IBV_ACCESS_ZERO_BASED), 0);
}

CASE(mr, relaxed_ordering_is_accepted)
{
	struct end *end = connect_pair(SETUP());
	uint8_t *bytes = map_private(LENGTH);

	exercise(end, bytes,
		 register_memory(end, bytes, LENGTH, FULL_ACCESS | IBV_ACCESS_RELAXED_ORDERING),
		 (uintptr_t)bytes);
}

#define REREGISTER(...) EXPECT_OK(ibv_rereg_mr(__VA_ARGS__) ? errno : 0)

CASE(mr, rereg_translation)
{
	struct end *end = connect_pair(SETUP());
	uint8_t *old = map_private(PAGE), *bytes = map_private(LENGTH);
	struct ibv_mr *mr = register_memory(end, old, PAGE, FULL_ACCESS);

	REREGISTER(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, bytes, LENGTH, 0);
	exercise(end, bytes, mr, (uintptr_t)bytes);
	EXPECT_UNTOUCHED(old, PAGE);
}

CASE(mr, rereg_pd)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_pd *old = CREATED(ibv_alloc_pd(end->context));
	uint8_t *bytes = map_private(LENGTH);
	struct ibv_mr *mr = CREATED(ibv_reg_mr(old, bytes, LENGTH, FULL_ACCESS));

	REREGISTER(mr, IBV_REREG_MR_CHANGE_PD, end->pd, NULL, 0, 0);
	EXPECT_OK(ibv_dealloc_pd(old));
	exercise(end, bytes, mr, (uintptr_t)bytes);
}

CASE(mr, rereg_access)
{
	struct end *end = connect_pair(SETUP());
	uint8_t *bytes = map_private(LENGTH);
	struct ibv_mr *mr = register_memory(end, bytes, LENGTH, 0);

	REREGISTER(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, FULL_ACCESS);
	exercise(end, bytes, mr, (uintptr_t)bytes);
	REREGISTER(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_READ);
	offer_region(end, remote_region(mr));
	if (end->requester) {
		perform(end, IBV_WR_RDMA_READ);
		post(end, IBV_WR_RDMA_WRITE);
		EXPECT_COMPLETION(end->send_cq, 0, IBV_WC_REM_ACCESS_ERR);
	}
}

CASE(mr, rereg_access_keeps_the_pinned_pages)
{
	struct end *end = connect_pair(SETUP());
	uint8_t *bytes = map_private(LENGTH);

	fill_pattern(bytes, LENGTH, BEFORE);
	struct ibv_mr *mr = register_memory(end, bytes, LENGTH, IBV_ACCESS_LOCAL_WRITE);
	EXPECT_SYSTEM_OK(mprotect(bytes, LENGTH, PROT_NONE));
	REREGISTER(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, FULL_ACCESS);
	offer_region(end, remote_region(mr));
	if (end->requester)
		read_then_overwrite(end);
}
