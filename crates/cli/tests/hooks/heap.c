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

CASE(a_block_trimmed_later_is_replaced)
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
		key_writes(mr, OLD);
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
