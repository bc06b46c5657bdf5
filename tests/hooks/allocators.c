/* What must hold under any allocator. With OWN_ALLOCATOR the executable brings one. */
#include "../support/loopback.h"

#ifdef OWN_ALLOCATOR
/* A mapping for each block, unmapped under a lock that malloc also needs. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static size_t *header(void *block)
{
	return (size_t *)((uintptr_t)block - PAGE);
}

void *calloc(size_t count, size_t size)
{
	pthread_mutex_lock(&lock);
	char *block = map(PAGE + count * size) + PAGE;
	*header(block) = count * size;
	pthread_mutex_unlock(&lock);
	return block;
}

void *malloc(size_t size)
{
	return calloc(1, size);
}

void free(void *block)
{
	pthread_mutex_lock(&lock);
	CHECK(!block || munmap(header(block), PAGE + *header(block)) == 0);
	pthread_mutex_unlock(&lock);
}

void *realloc(void *old, size_t size)
{
	void *block = malloc(size);
	if (old)
		memcpy(block, old, size < *header(old) ? size : *header(old));
	free(old);
	return block;
}
#endif

CASE(blocks_and_mappings)
{
	for (size_t size = 16; size <= MIB; size *= 4) {
		char *block = realloc(malloc(size / 2), size);
		struct ibv_mr *mr = pin(block, size);
		key_writes(mr, REMOTE);
		CHECK(holds(block, size, REMOTE) && ibv_dereg_mr(mr) == 0);
		free(block);
	}

	struct ibv_mr *mr = pin(map(MIB), MIB);
	CHECK(munmap(mr->addr, MIB) == 0);
	check_apart(mr, map_at(mr->addr, MIB, MAP_FIXED), MIB);
}

CASE(a_freed_block_is_kept)
{
	struct ibv_mr *mr = pin(malloc(MIB), MIB);
	free(mr->addr);
	check_apart(mr, malloc(MIB), MIB);
}

CASE(use_after_free)
{
	volatile char *volatile block = malloc(16);
	free((void *)block);
	block[0] = 1;
}
