/* Registered blocks are freed and resized. */
#include "../support/loopback.h"

#include <malloc.h>

static void map_big_blocks(void)
{
	CHECK(mallopt(M_MMAP_THRESHOLD, MIB / 8));
}

static void keep_big_blocks_in_heap(void)
{
	CHECK(mallopt(M_MMAP_MAX, 0));
}

static bool is_beyond_heap(const struct ibv_mr *mr)
{
	return (char *)sbrk(0) <= (char *)mr->addr;
}

CASE(a_small_block_stays_in_place)
{
	struct ibv_mr *mr = pin(malloc(200), 200);
	free(mr->addr);
	char *next = malloc(200);
	CHECK(next == mr->addr);
	key_writes(mr, REMOTE);
	CHECK(holds(next, 200, REMOTE));
}

CASE(a_mapped_block_is_kept)
{
	map_big_blocks();
	for (size_t alignment = 16; alignment <= MIB; alignment *= 16) {
		struct ibv_mr *mr = pin(aligned_alloc(alignment, MIB), MIB);
		size_t mapped = mallinfo2().hblks;
		errno = EDOM;
		free(mr->addr);
		CHECK(errno == EDOM && mallinfo2().hblks == mapped - 1);
		check_apart(mr, aligned_alloc(alignment, MIB), MIB);
	}
}

CASE(a_mapped_block_is_resized)
{
	map_big_blocks();
	char *block = malloc(MIB);
	struct ibv_mr *head = pin(block, MIB / 4), *tail = pin(block + MIB / 2, MIB / 2);
	CHECK((block = realloc(block, MIB / 4)));
	check_apart(tail, map_at(tail->addr - (uintptr_t)tail->addr % PAGE, MIB / 2, MAP_FIXED_NOREPLACE),
		    MIB / 2);

	CHECK((block = reallocarray(block, 8, MIB)) && block != head->addr);
	CHECK(holds(block, MIB / 4, OLD));
	key_writes(head, REMOTE);
	CHECK(holds(block, MIB / 4, REMOTE));

	memset(block, OLD, MIB / 4);
	CHECK(!realloc(block, 0));
	check_apart(head, malloc(8 * MIB), 8 * MIB);
}

CASE(a_trimmed_block_is_kept)
{
	keep_big_blocks_in_heap();
	char *block = malloc(2 * MIB);
	struct ibv_mr *mr = pin(block + MIB, MIB);
	free(block);
	CHECK(is_beyond_heap(mr));
	check_apart(mr, malloc(3 * MIB), 3 * MIB);
}

CASE(a_block_trimmed_later_is_kept)
{
	keep_big_blocks_in_heap();
	for (int explicitly = 0; explicitly < 2; explicitly++) {
		CHECK(mallopt(M_TRIM_THRESHOLD, explicitly ? -1 : (int)MIB));
		char *block = malloc(2 * MIB), *volatile above = malloc(MIB);
		struct ibv_mr *mr = pin(block + MIB, MIB);
		free(block);
		CHECK(!is_beyond_heap(mr));
		free(above);
		CHECK((!explicitly || malloc_trim(0)) && is_beyond_heap(mr));
		check_apart(mr, malloc(3 * MIB), 3 * MIB);
	}
}

/* As MPI libraries arrange, to use a registration again after free and malloc. */
CASE(an_untrimmed_block_stays_in_place)
{
	keep_big_blocks_in_heap();
	CHECK(mallopt(M_TRIM_THRESHOLD, -1));
	struct ibv_mr *mr = pin(malloc(MIB), MIB);
	for (char value = 1; value < 4; value++) {
		free(mr->addr);
		char *next = malloc(MIB);
		CHECK(next == mr->addr);
		key_writes(mr, value);
		CHECK(holds(next, MIB, value));
	}
}

static bool has_no_memory(const struct ibv_mr *mr)
{
	unsigned char state;
	char *middle = mr->addr + mr->length / 2, *page = middle - (uintptr_t)middle % PAGE;
	return mincore(page, PAGE, &state) != 0 || !(state & 1);
}

static void check_trimmed_and_kept(const struct ibv_mr *mr)
{
	CHECK(has_no_memory(mr));
	CHECK(key_reads(mr, OLD));
}

static void *in_thread(void *(*work)(void *))
{
	pthread_t thread;
	void *result;
	CHECK(!pthread_create(&thread, NULL, work, NULL) && !pthread_join(thread, &result));
	return result;
}

CASE(a_write_between_free_and_trim_is_kept)
{
	keep_big_blocks_in_heap();
	char *block = malloc(2 * MIB), *volatile above = malloc(MIB);
	struct ibv_mr *mr = pin(block + MIB, MIB / 2);
	free(block);
	key_writes(mr, REMOTE);
	free(above);
	CHECK(is_beyond_heap(mr) && key_reads(mr, REMOTE));
}

CASE(the_end_that_realloc_cuts_off_is_kept)
{
	keep_big_blocks_in_heap();
	char *block = malloc(2 * MIB);
	struct ibv_mr *mr = pin(block + MIB, MIB / 2);
	CHECK(realloc(block, 100));
	check_trimmed_and_kept(mr);
}

/* More than the thread's cache takes, in sizes with and without a fast bin. */
CASE(small_blocks_above_are_no_surprise)
{
	enum { BLOCKS = 4000 };
	static void *small[BLOCKS];
	keep_big_blocks_in_heap();
	for (size_t size = 64; size <= 512; size *= 8) {
		for (int small_first = 0; small_first < 2; small_first++) {
			for (int i = 0; i < BLOCKS / 2; i++)
				small[i] = malloc(size);
			char *block = malloc(2 * MIB);
			for (int i = BLOCKS / 2; i < BLOCKS; i++)
				small[i] = malloc(size);
			struct ibv_mr *mr = pin(block + MIB, MIB / 2);
			if (!small_first)
				free(block);
			for (int i = 0; i < BLOCKS; i++)
				free(small[i]);
			if (small_first)
				free(block);
			CHECK(key_reads(mr, OLD) && ibv_dereg_mr(mr) == 0);
		}
	}
}

CASE(a_block_kept_back_is_freed_with_the_region)
{
	keep_big_blocks_in_heap();
	char *block = malloc(2 * MIB), *volatile above = malloc(1000);
	struct ibv_mr *mr = pin(block + MIB, MIB / 2);
	CHECK(above > block);
	free(block);
	free(above);
	CHECK(key_reads(mr, OLD) && ibv_dereg_mr(mr) == 0 && malloc(1000) == above);
}

CASE(malloc_trim_leaves_a_block_that_is_used_again)
{
	keep_big_blocks_in_heap();
	char *block = malloc(MIB), *volatile above = malloc(MIB);
	struct ibv_mr *mr = pin(block, MIB);
	free(block);
	CHECK(above && malloc(MIB) == mr->addr);
	malloc_trim(0);
	key_writes(mr, REMOTE);
	CHECK(holds(mr->addr, MIB, REMOTE));
}

CASE(malloc_trim_leaves_a_tiny_region_its_bytes)
{
	keep_big_blocks_in_heap();
	char *blocks[64];
	for (int i = 0; i < 64; i++)
		blocks[i] = malloc(1000);
	char *volatile above = malloc(MIB);
	struct ibv_mr *mr = pin(blocks[40] + 100, 64);
	for (int i = 0; i < 64; i++)
		free(blocks[i]);
	CHECK(above && malloc_trim(0) && holds(mr->addr, 64, 0));
	CHECK(key_reads(mr, OLD));
}

static void *fill_and_empty_several_heaps(void *unused)
{
	enum { BLOCKS = 10 };
	char *blocks[BLOCKS];
	struct ibv_mr *mrs[BLOCKS];
	connect_thread();
	for (int upwards = 0; upwards < 2; upwards++) {
		for (int i = 0; i < BLOCKS; i++)
			mrs[i] = pin((blocks[i] = malloc(15 * MIB)) + MIB, MIB / 4);
		for (int i = 0; i < BLOCKS; i++)
			free(blocks[upwards ? i : BLOCKS - 1 - i]);
		for (int i = 0; i < BLOCKS; i++) {
			check_trimmed_and_kept(mrs[i]);
			CHECK(ibv_dereg_mr(mrs[i]) == 0);
		}
	}
	return unused;
}

CASE(whole_heaps_of_a_thread_go)
{
	keep_big_blocks_in_heap();
	CHECK(mallopt(M_MMAP_THRESHOLD, 16 * MIB));
	in_thread(fill_and_empty_several_heaps);
}

static void *free_in_any_order(void *unused)
{
	enum { BLOCKS = 300, MARGIN = 64 };
	static const size_t longest[] = { 100, 1000, 10000, 120000 };
	struct ibv_mr *mrs[BLOCKS];
	char *blocks[BLOCKS];

	connect_thread();
	for (unsigned round = 0, seed = 1; round < 20; round++) {
		int regions = 0;
		for (int i = 0; i < BLOCKS; i++) {
			size_t length = 1 + rand_r(&seed) % longest[rand_r(&seed) % 4];
			blocks[i] = malloc(length);
			/* glibc writes to both ends of a free block. */
			if (length > PAGE && rand_r(&seed) % 4 == 0)
				mrs[regions++] = pin(blocks[i] + MARGIN, length - 2 * MARGIN);
		}
		for (int left = BLOCKS; left > 0; left--) {
			int chosen = rand_r(&seed) % left;
			free(blocks[chosen]);
			blocks[chosen] = blocks[left - 1];
			if (round % 2 && left % 100 == 1)
				malloc_trim(0);
		}
		for (int i = 0; i < regions; i++)
			CHECK(key_reads(mrs[i], OLD));
		for (int i = 0; i < regions; i++)
			CHECK(ibv_dereg_mr(mrs[i]) == 0);
	}
	return unused;
}

CASE(blocks_are_freed_in_any_order)
{
	free_in_any_order(NULL);
	in_thread(free_in_any_order);
}

static void *leave_a_cached_block_above(void *unused)
{
	char *block = malloc(2 * MIB), *volatile above = malloc(500);
	struct ibv_mr *mr = pin(block + MIB, MIB / 2);
	free(above);
	free(block);
	CHECK(!unused && !has_no_memory(mr));
	return mr;
}

CASE(a_thread_empties_its_cache_as_it_ends)
{
	keep_big_blocks_in_heap();
	check_trimmed_and_kept(in_thread(leave_a_cached_block_above));
}

enum { MEDIUM = 100 << 10 };

CASE(a_distant_free_trims_after_mallopt)
{
	for (int option = 0; option < 2; option++) {
		char *volatile blocks[7];
		CHECK(mallopt(option ? M_TOP_PAD : M_TRIM_THRESHOLD, 64 * MIB));
		for (int i = 0; i < 7; i++)
			blocks[i] = malloc(MEDIUM);
		struct ibv_mr *mr = pin(blocks[6], MEDIUM);
		for (int i = 2; i < 7; i++)
			free(blocks[i]);
		CHECK(!has_no_memory(mr) && mallopt(option ? M_TOP_PAD : M_TRIM_THRESHOLD, MIB / 8));
		free(blocks[0]);
		CHECK(has_no_memory(mr));
		transfer(IBV_WR_RDMA_READ, mr);
		/* glibc writes to both ends of a free block. */
		CHECK(holds(staging->addr + 64, MEDIUM - 128, OLD));
	}
}

static pthread_barrier_t turn;
static char *volatile foreign;

static void *fill_fast_bins_above_a_block(void *unused)
{
	char *volatile small[26], *volatile below[4];
	for (int i = 0; i < 7; i++)
		small[i] = malloc(64);
	for (int i = 0; i < 4; i++)
		below[i] = malloc(MEDIUM);
	foreign = malloc(MEDIUM);
	for (int i = 7; i < 26; i++)
		small[i] = malloc(64);
	for (int i = 0; i < 4; i++)
		free(below[i]);
	for (int i = 0; i < 26; i++)
		free(small[i]);
	pthread_barrier_wait(&turn);
	pthread_barrier_wait(&turn);
	return unused;
}

CASE(another_arenas_fast_bins_are_no_surprise)
{
	pthread_t thread;
	CHECK(!pthread_barrier_init(&turn, NULL, 2));
	CHECK(!pthread_create(&thread, NULL, fill_fast_bins_above_a_block, NULL));
	pthread_barrier_wait(&turn);
	struct ibv_mr *mr = pin(foreign + MEDIUM / 4, MEDIUM / 2);
	free(foreign);
	check_trimmed_and_kept(mr);
}

static void *pin_deep_in_stack(void *unused)
{
	char bytes[MIB];
	return unused ?: pin(bytes + MIB / 4, MIB / 4);
}

CASE(the_stack_of_a_thread_that_ends_is_kept)
{
	check_trimmed_and_kept(in_thread(pin_deep_in_stack));
}
