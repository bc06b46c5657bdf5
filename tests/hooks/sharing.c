/* Under --share-memory, registered pages behave as the private ones that they were. */
#include "../support/loopback.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <ucontext.h>

/* A process never maps its own shares, so these cases have another as their peer. */
struct order {
	enum { WRITE, READ, WRITE_FOR_EVER } what;
	struct ibv_mr region;
	char value;
};

static int line;
static pid_t peer;

static void swap(void *sent, size_t sent_length, void *answer, size_t answer_length)
{
	CHECK(write(line, sent, sent_length) == (ssize_t)sent_length);
	CHECK(read(line, answer, answer_length) == (ssize_t)answer_length);
}

static struct ibv_qp *connect_across(void)
{
	struct ibv_qp *own = create_qp();
	uint32_t other;
	swap(&own->qp_num, sizeof(other), &other, sizeof(other));
	connect_qp(own, other);
	swap(&other, 1, &other, 1);
	return own;
}

static size_t shared_bytes_touched(void)
{
	FILE *status = fopen("/proc/self/status", "r");
	char text[256];
	size_t kib = 0;
	while (fgets(text, sizeof(text), status))
		sscanf(text, "RssShmem: %zu", &kib);
	fclose(status);
	return kib << 10;
}

static void serve(void)
{
	struct order order;
	connect_process();
	qp = connect_across();
	while (read(line, &order, sizeof(order)) > 0) {
		size_t touched = shared_bytes_touched();
		if (order.what == READ)
			CHECK(key_reads(&order.region, order.value));
		else
			key_writes(&order.region, order.value);
		touched = shared_bytes_touched() - touched;
		CHECK(write(line, &touched, sizeof(touched)) > 0);
		while (order.what == WRITE_FOR_EVER)
			transfer(IBV_WR_RDMA_WRITE, &order.region);
	}
	_exit(0);
}

static void start_peer(void)
{
	int ends[2];
	CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
	peer = fork();
	line = ends[peer == 0];
	close(ends[peer != 0]);
	if (peer == 0)
		serve();
	connect_across();
}

/* Gives how much shared memory the peer touched for the first time. */
static size_t ask(int what, const struct ibv_mr *mr, char value)
{
	size_t touched;
	swap(&(struct order){ what, *mr, value }, sizeof(struct order), &touched, sizeof(touched));
	return touched;
}

static bool is_shared(const void *address)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	char text[512], rights[5];
	const void *start, *end;
	bool found = false;
	while (fgets(text, sizeof(text), maps))
		if (sscanf(text, "%p-%p %4s", &start, &end, rights) == 3 && start <= address && address < end)
			found = rights[3] == 's' && strstr(text, "softib-pages");
	fclose(maps);
	return found;
}

/* A region that is shared, that the peer has mapped, and that holds OLD. */
static struct ibv_mr *share(char *bytes, size_t length)
{
	struct ibv_mr *mr = pin(bytes, length);
	CHECK(is_shared(bytes + length / 2) && holds(bytes, length, OLD));
	CHECK(ask(WRITE, mr, REMOTE) >= length / 2 && holds(bytes, length, REMOTE));
	ask(WRITE, mr, OLD);
	return mr;
}

static void check_reachable(const struct ibv_mr *mr, char *bytes)
{
	memset(bytes, NEW, mr->length);
	ask(READ, mr, NEW);
	ask(WRITE, mr, REMOTE);
	CHECK(holds(bytes, mr->length, REMOTE));
}

CASE(a_peer_maps_the_pages_until_they_are_deregistered)
{
	start_peer();
	char *bytes = map(MIB);
	for (int round = 0; round < 3; round++) {
		struct ibv_mr *mr = share(bytes, MIB), part = *mr;
		check_reachable(mr, bytes);
		for (part.length = 1; part.length < 20; part.length++) {
			part.addr = bytes + 64 * part.length + round;
			ask(WRITE, &part, OLD);
			CHECK(holds(part.addr, part.length, OLD) && ((char *)part.addr)[-1] == REMOTE &&
			      ((char *)part.addr)[part.length] == REMOTE);
		}
		ask(WRITE, mr, NEW);
		CHECK(ibv_dereg_mr(mr) == 0 && !is_shared(bytes) && holds(bytes, MIB, NEW));
	}
}

CASE(only_whole_pages_move)
{
	start_peer();
	char *bytes = memset(map(MIB), NEW, MIB);
	check_reachable(share(bytes + 100, MIB - 200), bytes + 100);
	CHECK(!is_shared(bytes) && !is_shared(bytes + MIB - 1));
	CHECK(holds(bytes, 100, NEW) && holds(bytes + MIB - 100, 100, NEW));
}

CASE(the_heap_can_be_shared_and_grown)
{
	start_peer();
	/* The first lies in the heap, and the second has a mapping of its own. */
	for (size_t length = 100 << 10; length < MIB; length *= 8) {
		char *bytes = malloc(length);
		struct ibv_mr *mr = share(bytes, length);
		CHECK((bytes = realloc(bytes, 8 * MIB)) && holds(bytes, length, OLD));
		memset(bytes, NEW, 8 * MIB);
		CHECK(ibv_dereg_mr(mr) == 0 && holds(bytes, 8 * MIB, NEW));
		free(bytes);
	}
}

static char *grow(char *bytes, size_t length, char value)
{
	bytes = mremap(bytes, length, 8 * length, MREMAP_MAYMOVE);
	CHECK(bytes != MAP_FAILED && holds(bytes, length, value) && holds(bytes + length, 7 * length, 0));
	return bytes;
}

CASE(a_growing_mremap)
{
	start_peer();
	/* New pages do not join a mapping of the second kind. */
	for (int kind = 0; kind < 2; kind++) {
		char *bytes = memset(map_at(NULL, MIB, kind * MAP_NORESERVE), OLD, MIB);
		struct ibv_mr *mr = share(bytes + MIB / 4, MIB / 2);
		check_reachable(mr, grow(bytes, MIB, OLD) + MIB / 4);
		CHECK(ibv_dereg_mr(mr) == 0);
	}
}

static struct ibv_mr *pool;

static void deregister_pool(void)
{
	CHECK(ibv_dereg_mr(pool) == 0);
}

CASE(a_coroutine_can_take_back_its_own_stack)
{
	start_peer();
	char *volatile shared = map(MIB);
	pool = share(shared, MIB);
	ucontext_t caller, coroutine;
	CHECK(getcontext(&coroutine) == 0);
	coroutine.uc_stack = (stack_t){ .ss_sp = shared + MIB / 2, .ss_size = MIB / 2 };
	coroutine.uc_link = &caller;
	makecontext(&coroutine, deregister_pool, 0);
	CHECK(swapcontext(&caller, &coroutine) == 0);
	CHECK(!is_shared(shared) && holds(shared, MIB / 2, OLD));
}

CASE(a_child_gets_a_copy)
{
	start_peer();
	char *bytes = map(MIB), word;
	struct ibv_mr *mr = share(bytes, MIB);
	int go[2];
	CHECK(pipe(go) == 0);
	pid_t child = fork();
	if (child == 0) {
		CHECK(read(go[0], &word, 1) == 1 && holds(bytes, MIB, OLD));
		memset(bytes, 0, MIB);
		_exit(0);
	}
	check_reachable(mr, bytes);
	CHECK(write(go[1], "", 1) == 1);
	check_child(child);
	CHECK(holds(bytes, MIB, REMOTE));
}

CASE(a_child_made_without_handlers_cannot_change_its_parent)
{
	start_peer();
	char *bytes = map(MIB);
	struct ibv_mr *mr = share(bytes, MIB);
	pid_t child = _Fork();
	if (child == 0) {
		map_at(bytes, MIB, MAP_FIXED_NOREPLACE)[0] = NEW;
		_exit(0);
	}
	check_child(child);
	CHECK(is_shared(bytes) && holds(bytes, MIB, OLD));
	check_reachable(mr, bytes);
}

CASE(discarded_pages_read_as_zeros)
{
	start_peer();
	char *bytes = map(MIB);
	struct ibv_mr *mr = share(bytes, MIB);
	CHECK(madvise(bytes, MIB, MADV_REMOVE) == -1 && errno == EINVAL && holds(bytes, MIB, OLD));
	CHECK(ibv_dereg_mr(mr) == 0);
	mr = share(bytes, MIB);
	CHECK(madvise(bytes, MIB, MADV_DONTNEED) == 0 && holds(bytes, MIB, 0));
	ask(READ, mr, OLD);
	ask(WRITE, mr, REMOTE);
	CHECK(holds(bytes, MIB, 0));
}

CASE(unmapped_pages_stay_with_their_key)
{
	start_peer();
	char *bytes = map(MIB);
	struct ibv_mr *mr = share(bytes, MIB);
	CHECK(munmap(bytes, MIB) == 0);
	struct ibv_mr *next = pin(map_at(bytes, MIB, MAP_FIXED_NOREPLACE), MIB);
	check_reachable(next, bytes);
	ask(READ, mr, OLD);
	ask(WRITE, mr, NEW);
	CHECK(holds(bytes, MIB, REMOTE));
}

CASE(pages_unmapped_unseen_do_not_serve_a_new_key)
{
	start_peer();
	char *bytes = map(MIB);
	share(bytes, MIB);
	int (*unhooked)(void *, size_t) = dlsym(dlopen("libc.so.6", RTLD_NOW), "munmap");
	CHECK(unhooked(bytes, MIB) == 0);
	check_reachable(pin(map_at(bytes, MIB, MAP_FIXED_NOREPLACE), MIB), bytes);
}

CASE(a_share_outlasts_a_protection)
{
	start_peer();
	char *bytes = map(MIB);
	struct ibv_mr *mr = share(bytes, MIB);
	CHECK(mprotect(bytes, MIB, PROT_READ) == 0);
	ask(WRITE, mr, REMOTE);
	CHECK(holds(bytes, MIB, REMOTE) && mprotect(bytes, MIB, PROT_READ | PROT_WRITE) == 0);
	CHECK(is_shared(bytes));
	check_reachable(mr, bytes);

	/* A fork takes the pages back while they are protected. */
	CHECK(mprotect(bytes, MIB, PROT_READ) == 0);
	pid_t child = fork();
	if (child == 0)
		_exit(!holds(bytes, MIB, REMOTE));
	check_child(child);
	ask(WRITE, mr, NEW);
	CHECK(!is_shared(bytes) && holds(bytes, MIB, NEW));
}

CASE(a_second_region_outlives_the_first)
{
	start_peer();
	char *bytes = map(MIB);
	struct ibv_mr *first = share(bytes, MIB), *second = pin(bytes + PAGE, PAGE);
	check_reachable(second, bytes + PAGE);
	CHECK(ibv_dereg_mr(first) == 0 && !is_shared(bytes + PAGE));
	check_reachable(second, bytes + PAGE);
}

static volatile long *counter;
static atomic_long counted;

static void count(int signal)
{
	(void)signal;
	++*counter;
	++counted;
}

CASE(no_store_of_a_signal_handler_is_lost)
{
	counter = (long *)map(4 * MIB);
	CHECK(signal(SIGALRM, count) != SIG_ERR);
	CHECK(setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 200 }, { 0, 200 } }, NULL) == 0);
	for (int round = 0; round < 20; round++) {
		struct ibv_mr *mr = ibv_reg_mr(pd, (void *)counter, 4 * MIB, ACCESS);
		CHECK(mr && is_shared((void *)counter) && ibv_dereg_mr(mr) == 0);
	}
	signal(SIGALRM, SIG_IGN);
	CHECK(counted > 0 && *counter == counted);
}

static atomic_bool stop;

static void *keep_counting(void *unused)
{
	while (!stop)
		count(0);
	return unused;
}

CASE(no_store_of_a_thread_is_lost)
{
	start_peer();
	char *whole = memset(map(2 * MIB), OLD, 2 * MIB), *bytes = whole + PAGE;
	struct ibv_mr *mr = share(bytes, MIB);
	long before = *(counter = (long *)bytes);
	pthread_t thread;
	CHECK(pthread_create(&thread, NULL, keep_counting, NULL) == 0);
	while (counted == 0)
		sched_yield();
	CHECK(ibv_dereg_mr(mr) == 0 && !is_shared(bytes));
	CHECK((mr = ibv_reg_mr(pd, bytes, MIB, ACCESS)) && !is_shared(bytes) && ibv_dereg_mr(mr) == 0);
	stop = true;
	CHECK(pthread_join(thread, NULL) == 0 && *counter == before + counted);

	/* What is left still acts as anonymous memory. */
	*counter = before;
	CHECK(madvise(bytes, PAGE, MADV_DONTNEED) == 0 && holds(bytes, PAGE, 0));
	memset(bytes, OLD, PAGE);
	grow(whole, 2 * MIB, OLD);
}

CASE(a_stopped_writer_does_not_write_after_deregistration)
{
	for (int round = 0; round < 10; round++) {
		start_peer();
		char *bytes = map(MIB);
		struct ibv_mr *owner = share(bytes, MIB), *revoked = pin(bytes, MIB);
		int status;
		/* Its last WRITE fails, as it should. */
		ask(WRITE_FOR_EVER, revoked, REMOTE);
		usleep(500 + 37 * round);
		CHECK(kill(peer, SIGSTOP) == 0 && waitpid(peer, &status, WUNTRACED) == peer);
		CHECK(ibv_dereg_mr(revoked) == 0 && is_shared(bytes));
		memset(bytes, NEW, MIB);
		CHECK(kill(peer, SIGCONT) == 0 && waitpid(peer, &status, 0) == peer && WIFEXITED(status));
		CHECK(holds(bytes, MIB, NEW) && ibv_dereg_mr(owner) == 0);
	}
}

static void check_left_alone(char *bytes)
{
	struct ibv_mr *mr = pin(bytes, 4 * PAGE);
	CHECK(!is_shared(bytes + 2 * PAGE));
	check_reachable(mr, bytes);
}

CASE(unusual_memory_is_left_alone)
{
	start_peer();
	char on_stack[4 * PAGE], first;
	check_left_alone(on_stack);

	int file = memfd_create("registered", 0), access = PROT_READ | PROT_WRITE;
	CHECK(ftruncate(file, MIB) == 0);
	check_left_alone(mmap(NULL, MIB, access, MAP_PRIVATE, file, 0));
	check_left_alone(mmap(NULL, MIB, access, MAP_SHARED, file, 0));
	CHECK(pread(file, &first, 1, 0) == 1 && first == REMOTE);
	check_left_alone(mmap(NULL, MIB, access, MAP_SHARED | MAP_ANONYMOUS, -1, 0));

	char *locked = map(4 * PAGE), *wiped = map(4 * PAGE);
	CHECK(mlock(locked, 4 * PAGE) == 0 && madvise(wiped, 4 * PAGE, MADV_WIPEONFORK) == 0);
	check_left_alone(locked);
	check_left_alone(wiped);

	pthread_t thread;
	counter = (long *)map(PAGE);
	CHECK(pthread_create(&thread, NULL, keep_counting, NULL) == 0);
	check_left_alone(map(MIB));
	check_left_alone(map(MIB));
}
