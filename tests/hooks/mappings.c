/* Registered pages are unmapped, replaced, moved and emptied. */
#include "maps.h"

#include <dlfcn.h>
#include <sys/shm.h>
#include <sys/syscall.h>

static char *map_hole(void *address, size_t length)
{
	return map_at(address, length, MAP_FIXED_NOREPLACE);
}

static char *map_file(void *address, size_t length, int placement, int *file)
{
	*file = memfd_create("registered", 0);
	CHECK(ftruncate(*file, length) == 0);
	char *bytes = mmap(address, length, PROT_READ | PROT_WRITE, MAP_SHARED | placement, *file, 0);
	CHECK(bytes != MAP_FAILED);
	return bytes;
}

static bool file_holds(int file, char value)
{
	char bytes[PAGE];
	return pread(file, bytes, PAGE, 0) == (ssize_t)PAGE && holds(bytes, PAGE, value);
}

CASE(partial_unmap)
{
	char *bytes = map(3 * PAGE);
	struct ibv_mr *mr = pin(bytes + 100, 3 * PAGE - 200);
	errno = EDOM;
	CHECK(munmap(bytes + PAGE, 1) == 0 && errno == EDOM);
	check_apart(mr, map_hole(bytes + PAGE, PAGE), PAGE);
	CHECK(holds(bytes + 100, PAGE - 100, REMOTE) && holds(bytes + 2 * PAGE, PAGE - 100, REMOTE));
}

CASE(unmap_twice)
{
	char *bytes = map(4 * PAGE);
	struct ibv_mr *first = pin(bytes, 4 * PAGE);
	CHECK(munmap(bytes, 2 * PAGE) == 0 && munmap(bytes, 4 * PAGE) == 0);
	CHECK(munmap(bytes, 4 * PAGE) == 0);
	struct ibv_mr *second = pin(map_hole(bytes, 4 * PAGE), 4 * PAGE);
	CHECK(munmap(bytes, 4 * PAGE) == 0);
	check_apart(first, map_hole(bytes, 4 * PAGE), 4 * PAGE);
	check_apart(second, bytes, 4 * PAGE);
}

CASE(unmap_of_many_regions)
{
	enum { REGIONS = 1500 }; /* more than one message to the daemon names */
	static struct ibv_mr *mrs[REGIONS];
	size_t length = 2 * PAGE * REGIONS;
	char *bytes = map(length);
	for (int i = 0; i < REGIONS; i++)
		mrs[i] = pin(bytes + 2 * PAGE * i, 64);
	CHECK(munmap(bytes, length) == 0);
	map_hole(bytes, length);
	for (int i = 0; i < REGIONS; i += 99)
		check_apart(mrs[i], mrs[i]->addr, 64);
}

CASE(a_region_of_unlike_mappings)
{
	int file;
	char *bytes = map(7 * PAGE);
	map_file(bytes + PAGE, 2 * PAGE, MAP_FIXED, &file);
	struct ibv_mr *mr = pin(bytes, 7 * PAGE);
	CHECK(mlock(bytes + 4 * PAGE, PAGE) == 0 && mprotect(bytes + 6 * PAGE, PAGE, PROT_NONE) == 0);
	CHECK(munmap(bytes, 7 * PAGE) == 0);
	check_apart(mr, map_hole(bytes, 7 * PAGE), 7 * PAGE);
	CHECK(file_holds(file, REMOTE));
}

CASE(pages_are_given_back_with_their_last_key)
{
	int file;
	char *bytes = map_file(NULL, PAGE, 0, &file);
	struct ibv_mr *one = pin(bytes, PAGE), *other = pin(bytes, PAGE);
	CHECK(munmap(bytes, PAGE) == 0 && ibv_dereg_mr(one) == 0);
	key_writes(other, REMOTE);
	CHECK(file_holds(file, REMOTE) && mappings_of("memfd:registered") == 1);
	CHECK(ibv_dereg_mr(other) == 0 && mappings_of("memfd:registered") == 0);
}

CASE(failed_calls_change_nothing)
{
	char *bytes = map(3 * PAGE);
	struct ibv_mr *mr = pin(bytes, 2 * PAGE);
	CHECK(munmap(bytes + 1, PAGE) == -1 && errno == EINVAL);
	CHECK(munmap(bytes, (size_t)1 << 62) == -1 && errno == EINVAL);
	CHECK(mmap(bytes, PAGE, PROT_READ, MAP_SHARED | MAP_FIXED, -1, 0) == MAP_FAILED &&
	      errno == EBADF);
	CHECK(mremap(bytes, 2 * PAGE, PAGE, 1 << 20) == MAP_FAILED && errno == EINVAL);
	CHECK(mremap(bytes, PAGE, 2 * PAGE, 0) == MAP_FAILED && errno == ENOMEM);
	CHECK(mlock(bytes, PAGE) == 0 && madvise(bytes, PAGE, MADV_DONTNEED) == -1 && errno == EINVAL);
	CHECK(holds(bytes, 2 * PAGE, OLD));
	key_writes(mr, REMOTE);
	CHECK(holds(bytes, 2 * PAGE, REMOTE));
}

CASE(mremap_shrinks)
{
	char *bytes = map(3 * PAGE);
	struct ibv_mr *mr = pin(bytes, 3 * PAGE);
	CHECK(mremap(bytes, 3 * PAGE, PAGE, 0) == bytes);
	check_apart(mr, map_hole(bytes + PAGE, 2 * PAGE), 2 * PAGE);
	CHECK(holds(bytes, PAGE, REMOTE));
}

CASE(a_key_follows_moved_pages)
{
	char *from = map(PAGE), *to = map(PAGE);
	struct ibv_mr *moved = pin(from, PAGE), *replaced = pin(to, PAGE);
	CHECK(mremap(from, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, to) == to);
	check_apart(moved, map_hole(from, PAGE), PAGE);
	CHECK(holds(to, PAGE, REMOTE));
	check_apart(replaced, to, PAGE);

	memset(to, OLD, PAGE);
	CHECK(munmap(to, PAGE) == 0);
	check_apart(moved, map_hole(to, PAGE), PAGE);
}

CASE(moved_pages_outlive_their_key)
{
	char *from = map(PAGE), *to = map(PAGE);
	struct ibv_mr *mr = pin(from, PAGE);
	CHECK(mremap(from, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, to) == to);
	CHECK(ibv_dereg_mr(mr) == 0 && holds(to, PAGE, OLD));
}

CASE(advice)
{
	int file;
	char *private = map(PAGE), *shared = map_file(NULL, PAGE, 0, &file);
	struct ibv_mr *private_mr = pin(private, PAGE), *shared_mr = pin(shared, PAGE);
	CHECK(madvise(private, PAGE, MADV_FREE) == 0 && madvise(private, PAGE, MADV_PAGEOUT) == 0);
	CHECK(key_reads(private_mr, OLD));
	CHECK(madvise(private, PAGE, MADV_DONTNEED) == 0 && holds(private, PAGE, 0));
	check_apart(private_mr, private, PAGE);

	CHECK(madvise(shared, PAGE, MADV_DONTNEED) == 0);
	key_writes(shared_mr, REMOTE);
	CHECK(holds(shared, PAGE, REMOTE));
}

CASE(detached_segment)
{
	int id = shmget(IPC_PRIVATE, 2 * PAGE, 0600);
	char *bytes = shmat(id, NULL, 0), *view = shmat(id, NULL, 0);
	CHECK(shmctl(id, IPC_RMID, NULL) == 0);
	struct ibv_mr *mr = pin(bytes, 2 * PAGE);
	CHECK(shmdt(bytes) == 0);
	check_apart(mr, map_hole(bytes, 2 * PAGE), 2 * PAGE);
	CHECK(holds(view, 2 * PAGE, REMOTE));
}

CASE(a_segment_attached_over_a_region)
{
	int id = shmget(IPC_PRIVATE, 2 * PAGE, 0600);
	struct ibv_mr *mr = pin(map(2 * PAGE), 2 * PAGE);
	char *bytes = shmat(id, mr->addr, SHM_REMAP);
	CHECK(shmctl(id, IPC_RMID, NULL) == 0 && bytes == mr->addr);
	check_apart(mr, bytes, 2 * PAGE);
}

CASE(calls_by_number)
{
	char *bytes = map(4 * PAGE);
	struct ibv_mr *mr = pin(bytes, 4 * PAGE);
	CHECK(syscall(SYS_mremap, bytes, 4 * PAGE, 3 * PAGE, 0) == (long)bytes);
	CHECK(syscall(SYS_madvise, bytes, PAGE, MADV_DONTNEED) == 0);
	CHECK(syscall(SYS_mmap, bytes + PAGE, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
		      -1, 0) == (long)(bytes + PAGE));
	CHECK(syscall(SYS_mprotect, bytes + 2 * PAGE, PAGE, PROT_NONE) == 0);
	check_apart(mr, bytes, PAGE);
	CHECK(syscall(SYS_munmap, bytes + 1, PAGE) == -1 && errno == EINVAL);
}

CASE(the_break_is_lowered)
{
	char *start = sbrk(3 * PAGE), *bytes = start + PAGE - (uintptr_t)start % PAGE;
	struct ibv_mr *mr = pin(bytes, PAGE);
	/* The kernel refuses this, and libc does not say so. */
	brk((void *)PAGE);
	key_writes(mr, NEW);
	CHECK(holds(bytes, PAGE, NEW));
	memset(bytes, OLD, PAGE);
	CHECK(sbrk(-3 * PAGE) == start + 3 * PAGE && sbrk(3 * PAGE) == start);
	check_apart(mr, bytes, PAGE);
}

CASE(a_library_is_unloaded)
{
	void *library = dlopen("./library.so", RTLD_NOW);
	CHECK(library);
	struct ibv_mr *mr = pin(dlsym(library, "data"), 4 * PAGE);
	CHECK(dlclose(library) == 0 && !dlopen("./library.so", RTLD_NOW | RTLD_NOLOAD));
	CHECK(key_reads(mr, NEW));
	key_writes(mr, REMOTE);
}

CASE(a_child_unmaps_only_its_own)
{
	char *bytes = map(PAGE);
	struct ibv_mr *mr = pin(bytes, PAGE);
	for (int with_handlers = 0; with_handlers < 2; with_handlers++) {
		pid_t child = with_handlers ? fork() : _Fork();
		if (child == 0) {
			CHECK(munmap(bytes, PAGE) == 0);
			if (with_handlers) {
				connect_process();
				partial_unmap();
			}
			_exit(0);
		}
		check_child(child);
	}
	key_writes(mr, REMOTE);
	CHECK(holds(bytes, PAGE, REMOTE));
}

static void *unmap_repeatedly(void *unused)
{
	connect_thread();
	for (int round = 0; round < 300; round++) {
		struct ibv_mr *mr = pin(map(2 * PAGE), 2 * PAGE);
		CHECK(munmap(mr->addr, 2 * PAGE) == 0);
		struct ibv_mr *next = pin(map(2 * PAGE), 2 * PAGE);
		check_apart(mr, next->addr, 2 * PAGE);
		CHECK(key_reads(next, NEW) && munmap(next->addr, 2 * PAGE) == 0);
		CHECK(ibv_dereg_mr(mr) == 0 && key_reads(next, NEW) && ibv_dereg_mr(next) == 0);
	}
	return unused;
}

CASE(threads)
{
	pthread_t threads[4];
	for (int i = 0; i < 4; i++)
		CHECK(!pthread_create(&threads[i], NULL, unmap_repeatedly, NULL));
	for (int i = 0; i < 4; i++)
		CHECK(!pthread_join(threads[i], NULL));
}

/* The library allocates while it deals with the call, and must not do so in the hole. */
CASE(a_hole_stays_free)
{
	/* Each part takes some bookkeeping, so the heap has to grow in some round. */
	for (size_t parts = 256; parts <= 4096; parts *= 2) {
		char *bytes = map(parts * PAGE);
		pin(bytes, parts * PAGE);
		for (size_t i = 0; i < parts; i += 2)
			CHECK(madvise(bytes + i * PAGE, PAGE, MADV_DONTDUMP) == 0);
		while (map(16 * PAGE) > bytes)
			continue; /* fills the gaps that the kernel would choose first */
		CHECK(munmap(bytes, parts * PAGE) == 0);
		map_hole(bytes, parts * PAGE);
	}
}

enum { THOUSANDS = 8000 };

CASE(a_region_of_thousands_of_mappings)
{
	char *bytes = map(THOUSANDS * PAGE);
	struct ibv_mr *mr = pin(bytes, THOUSANDS * PAGE);

	for (int i = 0; i < THOUSANDS; i += 2)
		CHECK(madvise(bytes + i * PAGE, PAGE, MADV_DONTDUMP) == 0);
	staging = pin(map(mr->length), mr->length);
	CHECK(munmap(bytes, mr->length) == 0);
	CHECK(key_reads(mr, OLD));
}

CASE(closing_a_device_with_thousands_of_unmapped_regions)
{
	struct ibv_context *other = ibv_open_device(context->device);
	struct ibv_pd *other_pd = ibv_alloc_pd(other);
	int file;
	char *bytes = map_file(NULL, 2 * THOUSANDS * PAGE, 0, &file);

	for (int i = 0; i < THOUSANDS; i++)
		CHECK(ibv_reg_mr(other_pd, bytes + 2 * i * PAGE, PAGE, ACCESS));
	CHECK(munmap(bytes, 2 * THOUSANDS * PAGE) == 0);
	CHECK(ibv_close_device(other) == 0);
	key_writes(pin(map(PAGE), PAGE), REMOTE);
	CHECK(mappings_of("memfd:registered") == 0);
}

CASE(shared_pages_outlast_dontneed)
{
	char *bytes = map(2 * PAGE), *shared = bytes + PAGE;
	CHECK(mmap(shared, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1,
		   0) == shared);
	struct ibv_mr *mr = pin(shared, PAGE), *private = pin(bytes, PAGE);
	CHECK(madvise(shared, PAGE, MADV_DONTNEED) == 0 && holds(shared, PAGE, OLD));
	CHECK(madvise(bytes, 2 * PAGE, MADV_DONTNEED) == 0 && holds(bytes, PAGE, 0));
	key_writes(mr, REMOTE);
	CHECK(holds(shared, PAGE, REMOTE));
	/* The checker would be right to report this. */
	if (!getenv("ONLY_SHARED"))
		check_apart(private, bytes, PAGE);
}
