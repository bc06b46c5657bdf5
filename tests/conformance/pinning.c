/* Registered pages are pinned: a key keeps them, whatever the program does to its mappings. */
#include "memory.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <sys/wait.h>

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

static void *unmap_by_number(void *bytes)
{
	EXPECT_SYSTEM_OK(syscall(SYS_munmap, bytes, BLOCK));
	return map_again(bytes, MAP_FIXED_NOREPLACE);
}

static void *discard(void *bytes)
{
	EXPECT_SYSTEM_OK(madvise(bytes, BLOCK, MADV_DONTNEED));
	return bytes;
}

static void *punch_out(void *bytes)
{
	EXPECT_SYSTEM_OK(madvise(bytes, BLOCK, MADV_REMOVE));
	return bytes;
}

static void *raise_break(size_t length)
{
	uint8_t *start = sbrk(PAGE + length);
	return start + -(uintptr_t)start % PAGE;
}

static void *lower_break(void *bytes)
{
	EXPECT_SYSTEM_OK(brk(bytes));
	return sbrk(BLOCK);
}

/* Neighbours in a heap. The registered bytes lie deep within the first, out of malloc's way. */
static void *volatile lower_block, *volatile upper_block;

static void *allocate_in_heap(size_t length)
{
	mallopt(M_MMAP_MAX, 0);
	lower_block = CREATED(malloc(3 * length));
	upper_block = CREATED(malloc(length));
	return (uint8_t *)lower_block + length;
}

static void *allocate_for_thread(void *length)
{
	return allocate_in_heap((size_t)length);
}

static void *allocate_in_arena(size_t length)
{
	pthread_t thread;
	void *bytes;

	EXPECT_OK(pthread_create(&thread, NULL, allocate_for_thread, (void *)length));
	EXPECT_OK(pthread_join(thread, &bytes));
	return bytes;
}

static void *free_both(__attribute__((unused)) void *bytes)
{
	free(lower_block);
	free(upper_block);
	return NULL;
}

static void *free_and_trim(__attribute__((unused)) void *bytes)
{
	free(lower_block);
	EXPECT(malloc_trim(0));
	return NULL;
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
	{ "syscall", map_private, unmap_by_number },
	{ "madv_dontneed", map_private, discard },
	{ "madv_remove", map_shared, punch_out },
	{ "brk", raise_break, lower_break },
	{ "free_of_a_neighbour", allocate_in_heap, free_both },
	{ "free_in_an_arena", allocate_in_arena, free_both },
	{ "malloc_trim", allocate_in_heap, free_and_trim },
	{ "malloc_trim_of_an_arena", allocate_in_arena, free_and_trim },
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

/* Both ends: every operation works on the responder's region, which holds BEFORE. */
static void use_region(struct end *end, const struct ibv_mr *mr)
{
	struct region local = local_region(mr);

	offer_region(end, remote_region(mr));
	if (end->requester) {
		use_old_pages(end);
	} else {
		EXPECT_RECEIVED(end, 0);
		perform(end, IBV_WR_SEND, .local = &local);
	}
}

/* Fills the memory with BEFORE and registers it. The responder posts a receive there. */
static struct ibv_mr *prepare_region(struct end *end, void *bytes)
{
	fill_pattern(bytes, BLOCK, BEFORE);
	struct ibv_mr *mr = register_memory(end, bytes, BLOCK, FULL_ACCESS);
	struct region local = local_region(mr);

	if (end->responder)
		post_receive(end, .local = &local);
	return mr;
}

CASES(mr, pinned_across, removals)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_mr *mr = prepare_region(end, row->allocate(BLOCK));
	uint8_t *newcomer = row->take_away(mr->addr);

	if (newcomer)
		fill_pattern(newcomer, BLOCK, NEWCOMER);
	use_region(end, mr);
	EXPECT_OK(ibv_dereg_mr(mr));
	if (newcomer)
		EXPECT_PATTERN(newcomer, BLOCK, NEWCOMER);
}

static const struct {
	const char *name;
	void *(*allocate)(size_t);
	int protection;
	bool with_srq;
} protections[] = {
	{ "private_read_only", map_private, PROT_READ, false },
	{ "private_inaccessible", map_private, PROT_NONE, false },
	{ "shared_read_only", map_shared, PROT_READ, false },
	{ "shared_inaccessible", map_shared, PROT_NONE, false },
	{ "with_an_srq", map_private, PROT_NONE, true },
};

static void protect(const struct ibv_mr *mr, int protection)
{
	EXPECT_SYSTEM_OK(mprotect(mr->addr, mr->length, protection));
}

CASES(mr, protected_target, protections)
{
	struct end *end = connect_pair(SETUP(.with_srq = row->with_srq));
	struct ibv_mr *mr = prepare_region(end, row->allocate(BLOCK));

	protect(mr, row->protection);
	use_region(end, mr);
	protect(mr, PROT_READ | PROT_WRITE);
	if (end->responder)
		EXPECT_PATTERN(mr->addr, SMALL, SENT);
}

CASES(mr, protected_own_buffer, protections)
{
	struct end *end = connect_pair(SETUP(.with_srq = row->with_srq));

	if (end->requester) {
		struct ibv_mr *mr = prepare_region(end, row->allocate(BLOCK));
		struct region local = local_region(mr);
		uint8_t *bytes = mr->addr;

		protect(mr, row->protection);
		perform(end, IBV_WR_RDMA_WRITE, .local = &local, .length = LENGTH);
		perform(end, IBV_WR_RDMA_READ, .local = &local, .offset = BLOCK / 2, .length = LENGTH);
		perform(end, IBV_WR_ATOMIC_FETCH_AND_ADD, .local = &local, .offset = BLOCK / 4,
			.length = 8, .compare_add = 1);
		protect(mr, PROT_READ);
		EXPECT_PATTERN(bytes + BLOCK / 2, LENGTH, BEFORE);
		EXPECT_PATTERN(bytes + BLOCK / 4, 8, BEFORE);
	}
}

CASES(mr, protected_before_the_poll, protections)
{
	struct end *end = connect_pair(SETUP(.with_srq = row->with_srq));
	struct ibv_mr *mr = prepare_region(end, row->allocate(BLOCK));

	if (end->requester) {
		fill_pattern(end->buffer, SMALL, SENT);
		perform(end, IBV_WR_SEND);
	}
	meet(end->peer);
	if (end->responder) {
		protect(mr, row->protection);
		EXPECT_RECEIVED(end, 0);
		protect(mr, PROT_READ);
		EXPECT_PATTERN(mr->addr, SMALL, SENT);
	}
}

/* Each of these leaves the contents of a pool's first page alone, and is done again and again. */

enum { POOL = 4 * MIB, ROUNDS = 200 };

static void unmap_far_page(uint8_t *pool, size_t round)
{
	if (round < POOL / PAGE - 1)
		EXPECT_SYSTEM_OK(munmap(pool + POOL - (round + 1) * PAGE, PAGE));
}

static void grow_in_place(uint8_t *pool, __attribute__((unused)) size_t round)
{
	/* The mapping starts out a page longer than the pool. */
	EXPECT_SYSTEM_OK((intptr_t)mremap(pool, POOL + PAGE, POOL, 0));
	EXPECT_SYSTEM_OK((intptr_t)mremap(pool, POOL, POOL + PAGE, 0));
}

static void start_child(__attribute__((unused)) uint8_t *pool, __attribute__((unused)) size_t round)
{
	pid_t child = fork();

	if (child == 0)
		_exit(0);
	EXPECT_EQ(waitpid(child, NULL, 0), child);
}

static void flip_protection(uint8_t *pool, size_t round)
{
	EXPECT_SYSTEM_OK(mprotect(pool, PAGE, round % 2 ? PROT_READ | PROT_WRITE : PROT_NONE));
}

static const struct disturbance {
	const char *name;
	void (*disturb)(uint8_t *pool, size_t round);
	enum ibv_qp_type type;
} disturbances[] = {
	{ "munmap", unmap_far_page, IBV_QPT_RC },     { "mremap", grow_in_place, IBV_QPT_RC },
	{ "mremap_on_uc", grow_in_place, IBV_QPT_UC }, { "mremap_on_ud", grow_in_place, IBV_QPT_UD },
	{ "fork", start_child, IBV_QPT_RC },	      { "mprotect", flip_protection, IBV_QPT_RC },
};

static uint8_t *pool;
static atomic_size_t disturbed;
static atomic_bool is_over;

static void *keep_disturbing(void *row)
{
	for (; !is_over; disturbed++) {
		((const struct disturbance *)row)->disturb(pool, disturbed);
		sleep_for(100);
	}
	return NULL;
}

/* The bytes go through the responder's pool and back, and on RC through the requester's too. */
static void relay(struct end *end, struct region *own, uint64_t seed)
{
	size_t header = header_size(end);

	post_receive(end, .local = end->responder ? own : NULL, .offset = PAGE / 2);
	meet(end->peer);
	if (end->responder) {
		EXPECT_RECEIVED(end, 0);
		perform(end, IBV_WR_SEND, .local = own, .offset = PAGE / 2 + header);
		return;
	}
	fill_pattern(end->buffer, SMALL, seed);
	if (end->setup.type == IBV_QPT_RC) {
		perform(end, IBV_WR_RDMA_WRITE);
		perform(end, IBV_WR_RDMA_READ, .local = own);
		perform(end, IBV_WR_ATOMIC_FETCH_AND_ADD, .local = own, .offset = SMALL, .length = 8);
	}
	perform(end, IBV_WR_SEND, .local = end->setup.type == IBV_QPT_RC ? own : NULL);
	EXPECT_RECEIVED(end, 0);
	EXPECT_PATTERN(end->buffer + PAGE / 2 + header, SMALL, seed);
}

CASES(mr, traffic_during, disturbances)
{
	struct end *end = connect_pair(SETUP(.type = row->type));
	pthread_t thread;

	pool = map_private(POOL + PAGE);
	struct ibv_mr *mr = register_memory(end, pool, POOL, FULL_ACCESS);
	struct region own = local_region(mr);
	offer_region(end, remote_region(mr));
	EXPECT_OK(pthread_create(&thread, NULL, keep_disturbing, (void *)row));
	for (uint64_t round = 1; round <= ROUNDS; round++)
		relay(end, &own, round);
	AWAIT(disturbed > 0);
	is_over = true;
	EXPECT_OK(pthread_join(thread, NULL));
}
