/* Other libraries' ways to see pages go. With WRAPPER the executable has a munmap of its own. */
#include "../support/loopback.h"

#include <dlfcn.h>
#include <malloc.h>
#include <sys/syscall.h>

static volatile int calls;

#ifdef WRAPPER
int munmap(void *address, size_t length)
{
	int (*next)(void *, size_t) = dlsym(RTLD_NEXT, "munmap");
	calls++;
	return next(address, length);
}
#endif

static void check_unmap_is_seen_by_both(void)
{
	struct ibv_mr *mr = pin(map(MIB), MIB);
	calls = 0;
	CHECK(munmap(mr->addr, MIB) == 0 && calls == 1);
	check_apart(mr, map_at(mr->addr, MIB, MAP_FIXED), MIB);
}

CASE(a_wrapper_leads_to_the_hook)
{
	check_unmap_is_seen_by_both();
}

CASE(dlsym_finds_libc)
{
	static const char *const names[] = { "mmap", "mmap64", "munmap", "mremap", "madvise",
					     "brk",  "sbrk",   "shmat",  "shmdt" };
	void *libc = dlopen("libc.so.6", RTLD_NOW);
	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++) {
		void *function = dlsym(libc, names[i]);
		CHECK(function && dlsym(RTLD_DEFAULT, names[i]) == function);
		CHECK(dlsym(RTLD_NEXT, names[i]) == function && !dlerror());
	}
}

static int counting_munmap(void *address, size_t length)
{
	calls++;
	return syscall(SYS_munmap, address, length);
}

static void write_jump(char *code, void *target)
{
#if defined(__x86_64__)
	/* jmp *0(%rip) */
	const unsigned char jump[] = { 0xff, 0x25, 0, 0, 0, 0 };
#elif defined(__aarch64__)
	/* ldr x16, .+8; br x16 */
	const uint32_t jump[] = { 0x58000050, 0xd61f0200 };
#else
#error "no jump is known for this machine"
#endif
	char *page = code - (uintptr_t)code % PAGE;
	CHECK(mprotect(page, 2 * PAGE, PROT_READ | PROT_WRITE | PROT_EXEC) == 0);
	memcpy(code, jump, sizeof(jump));
	memcpy(code + sizeof(jump), &target, sizeof(target));
	__builtin___clear_cache(page, page + 2 * PAGE);
}

static int to_peer[2], from_peer[2];

/* Stands still, as a process does that is stopped here, until the peer has had its turn. */
static int pausing_madvise(void *address, size_t length, int advice)
{
	char byte;
	if (calls++ == 0)
		CHECK(write(to_peer[1], "", 1) == 1 && read(from_peer[0], &byte, 1) == 1);
	return syscall(SYS_madvise, address, length, advice);
}

static void *write_during_pause(void *regions)
{
	char byte;
	connect_thread();
	CHECK(write(from_peer[1], "", 1) == 1 && read(to_peer[0], &byte, 1) == 1);
	for (struct ibv_mr **mr = regions; *mr; mr++)
		key_writes(*mr, REMOTE);
	CHECK(write(from_peer[1], "", 1) == 1);
	return NULL;
}

CASE(a_pause_in_malloc_trim_holds_up_no_live_region)
{
	enum { SIZE = 100 << 10 };
	char word[8], byte, *tiny = malloc(64), *low = malloc(SIZE), *between = malloc(SIZE);
	char *high = malloc(SIZE), *volatile above = malloc(SIZE);
	struct ibv_mr *freed[] = { pin(low + SIZE / 4, SIZE / 2), pin(high + SIZE / 4, SIZE / 2) };
	struct ibv_mr *live[] = { pin(tiny, 64), pin(between + SIZE / 4, SIZE / 2),
				  pin(map(MIB), MIB), pin(word, sizeof(word)), NULL };
	pthread_t peer;

	alarm(20);
	CHECK(above && pipe(to_peer) == 0 && pipe(from_peer) == 0);
	CHECK(!pthread_create(&peer, NULL, write_during_pause, live));
	CHECK(read(from_peer[0], &byte, 1) == 1);
	free(low);
	free(high);
	write_jump(dlsym(RTLD_DEFAULT, "madvise"), pausing_madvise);
	CHECK(malloc_trim(0) && calls > 0 && !pthread_join(peer, NULL));
	CHECK(key_reads(freed[0], OLD) && key_reads(freed[1], OLD));
}

CASE(a_patch_sees_what_free_unmaps)
{
	write_jump(dlsym(RTLD_DEFAULT, "munmap"), counting_munmap);
	CHECK(mallopt(M_MMAP_THRESHOLD, MIB / 8));
	struct ibv_mr *mr = pin(malloc(MIB), MIB);
	calls = 0;
	free(mr->addr);
	CHECK(calls == 1);
	check_apart(mr, malloc(MIB), MIB);
	check_unmap_is_seen_by_both();
}

static char *volatile heard_from, *volatile heard_to;

static int noting_munmap(void *address, size_t length)
{
	heard_from = address;
	heard_to = heard_from + length;
	return syscall(SYS_munmap, address, length);
}

/* As a cache whose patch on brk is bypassed by another library's patch on sbrk. */
CASE(a_patch_on_munmap_hears_of_a_lowered_break)
{
	write_jump(dlsym(RTLD_DEFAULT, "munmap"), noting_munmap);
	CHECK(mallopt(M_MMAP_THRESHOLD, 8 * MIB));
	char *block = malloc(4 * MIB), *volatile middle = block + 2 * MIB;
	struct ibv_mr *mr = pin(middle, MIB);
	free(block);
	CHECK((char *)sbrk(0) < middle && heard_from <= middle && heard_to >= middle + MIB);
	CHECK(key_reads(mr, OLD));

	middle = (char *)sbrk(4 * MIB) + 2 * MIB;
	heard_to = NULL;
	CHECK(sbrk(-4 * MIB) != (void *)-1 && heard_from <= middle && heard_to >= middle + MIB);
}
