/*
 * A registration cache, keyed by address, is not told of munmap. A new mapping at the same address
 * gets the old key, which still refers to the old pages: the send succeeds, with the wrong bytes.
 */
#include "common.h"

#include <sys/mman.h>

static struct ibv_mr *cached;

static void evict(void)
{
	if (cached)
		ibv_dereg_mr(cached);
	cached = NULL;
}

static struct ibv_mr *look_up(void *bytes)
{
	if (!cached || cached->addr != bytes) {
		evict();
		cached = register_memory(bytes, MESSAGE);
	}
	return cached;
}

static char *map_near(void *address)
{
	char *bytes = mmap(address, MESSAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
			   -1, 0);

	CHECK(bytes != MAP_FAILED);
	return bytes;
}

static void send_text(char *bytes, const char *text)
{
	strcpy(bytes, text);
	post_receive(b.qp, b.mr);
	post_send(a.qp, look_up(bytes));
	await_completion(a.cq);
	await_completion(b.cq);
	printf("sent \"%s\", received \"%s\"\n", text, b.buffer);
}

int main(void)
{
	set_up();
	/* Far from other mappings, so that the address is still free the second time. */
	char *first = map_near((void *)0x20000000);
	send_text(first, "first");
#ifdef FIXED
	evict();
#endif
	munmap(first, MESSAGE);

	char *second = map_near(first);
	send_text(second, "second");
	evict();
	munmap(second, MESSAGE);
	tear_down();
}
