/* Memory regions: what can be registered, how it is addressed, and that it stays pinned. */
#include "end.h"

#include <malloc.h>
#include <stdio.h>

enum { LENGTH = 20000, BEFORE = 1, WRITTEN, SENT, NEWCOMER };

/* Leaves in the requester's buffer what a READ finds in the offered region. */
static void read_back(struct end *end, uint32_t length)
{
	memset(end->buffer, 0, length);
	perform(end, IBV_WR_RDMA_READ, .length = length);
}

static void read_then_overwrite(struct end *end)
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

static void *map_at(void *address, size_t length, int protection, int flags, int file)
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

/* Each of these takes registered memory away, and returns what the program has there next. */

enum { BLOCK = 256 * KIB };

static void *map_again(void *address, int placement)
{
	return map_at(address, BLOCK, PROT_READ | PROT_WRITE,
		      MAP_PRIVATE | MAP_ANONYMOUS | placement, -1);
}

static void *unmap_only(void *bytes)
{
	EXPECT_SYSTEM_OK(munmap(bytes, BLOCK));
	return NULL;
}

static void *unmap_one_page(void *bytes)
{
	EXPECT_SYSTEM_OK(munmap((uint8_t *)bytes + PAGE, PAGE));
	return NULL;
}

static void *unmap_and_map(void *bytes)
{
	unmap_only(bytes);
	return map_again(bytes, MAP_FIXED_NOREPLACE);
}

static void *map_over(void *bytes)
{
	return map_again(bytes, MAP_FIXED);
}

static void *move_and_map(void *bytes)
{
	EXPECT_SYSTEM_OK((intptr_t)mremap(bytes, BLOCK, BLOCK, MREMAP_MAYMOVE | MREMAP_FIXED,
					  map_private(BLOCK)));
	return map_again(bytes, MAP_FIXED_NOREPLACE);
}

/* A block with a mapping of its own, which glibc gives back to the kernel when it is freed. */
static void *allocate_mapped(size_t length)
{
	mallopt(M_MMAP_THRESHOLD, length / 2);
	for (size_t mapped_blocks = mallinfo2().hblks;;) {
		void *bytes = CREATED(malloc(length));
		if (mallinfo2().hblks > mapped_blocks)
			return bytes;
	}
}

static void *free_and_allocate(void *bytes)
{
	free(bytes);
	return allocate_mapped(BLOCK);
}

static void *grow_and_allocate(void *bytes)
{
	/* If nothing follows the block, this keeps it from growing in place. */
	mmap((uint8_t *)bytes + malloc_usable_size(bytes), PAGE, PROT_NONE,
	     MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
	CREATED(realloc(bytes, 4 * BLOCK));
	return allocate_mapped(BLOCK);
}

static const struct {
	const char *name;
	void *(*allocate)(size_t);
	void *(*take_away)(void *);
} removals[] = {
	{ "munmap", map_private, unmap_only },
	{ "munmap_of_one_page", map_private, unmap_one_page },
	{ "munmap_and_mmap", map_private, unmap_and_map },
	{ "map_fixed", map_private, map_over },
	{ "mremap", map_private, move_and_map },
	{ "free", allocate_mapped, free_and_allocate },
	{ "realloc", allocate_mapped, grow_and_allocate },
};

static void use_old_pages(struct end *end)
{
	uint64_t *word = (uint64_t *)end->buffer;

	read_then_overwrite(end);
	read_back(end, LENGTH);
	EXPECT_PATTERN(end->buffer, LENGTH, WRITTEN);

	uint64_t before = *word;
	perform(end, IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 1);
	read_back(end, sizeof(*word));
	EXPECT_EQ(*word, before + 1);

	fill_pattern(end->buffer, SMALL, SENT);
	post_receive(end, .offset = SMALL);
	perform(end, IBV_WR_SEND);
	EXPECT_RECEIVED(end, 0);
	EXPECT_PATTERN(end->buffer + SMALL, SMALL, SENT);
}

CASES(mr, pinned_across, removals)
{
	struct end *end = connect_pair(SETUP());
	uint8_t *bytes = row->allocate(BLOCK);

	fill_pattern(bytes, BLOCK, BEFORE);
	struct ibv_mr *mr = register_memory(end, bytes, BLOCK, FULL_ACCESS);
	struct region local = local_region(mr);
	if (end->responder)
		post_receive(end, .local = &local);
	uint8_t *newcomer = row->take_away(bytes);
	if (newcomer)
		fill_pattern(newcomer, BLOCK, NEWCOMER);
	offer_region(end, remote_region(mr));

	if (end->requester) {
		use_old_pages(end);
	} else {
		EXPECT_RECEIVED(end, 0);
		perform(end, IBV_WR_SEND, .local = &local);
	}
	EXPECT_OK(ibv_dereg_mr(mr));
	if (newcomer)
		EXPECT_PATTERN(newcomer, BLOCK, NEWCOMER);
}
