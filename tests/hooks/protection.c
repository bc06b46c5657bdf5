/* Registered pages lose their rights, and get them back. */
#include "maps.h"

#include <signal.h>
#include <sys/time.h>

enum { READ_WRITE = PROT_READ | PROT_WRITE };

static void protect(void *address, size_t length, int access)
{
	errno = EDOM;
	CHECK(mprotect(address, length, access) == 0 && errno == EDOM);
}

static char *map_shared(void *address, size_t length)
{
	int flags = MAP_SHARED | MAP_ANONYMOUS | (address ? MAP_FIXED : 0);
	char *bytes = mmap(address, length, READ_WRITE, flags, -1, 0);
	CHECK(bytes != MAP_FAILED);
	return bytes;
}

CASE(a_region_of_unlike_mappings)
{
	char *bytes = map(5 * PAGE);
	map_shared(bytes + PAGE, PAGE);
	map_shared(bytes + 3 * PAGE, 2 * PAGE);
	struct ibv_mr *mr = pin(bytes + 100, 5 * PAGE - 200);
	protect(bytes, 5 * PAGE, PROT_READ);
	key_writes(mr, REMOTE);
	CHECK(holds(mr->addr, mr->length, REMOTE) && holds(bytes, 100, 0));
	CHECK(holds(bytes + 5 * PAGE - 100, 100, 0));
}

CASE(protected_pages_are_unmapped)
{
	for (int is_shared = 0; is_shared < 2; is_shared++) {
		char *bytes = is_shared ? map_shared(NULL, 2 * PAGE) : map(2 * PAGE);
		struct ibv_mr *mr = pin(bytes, 2 * PAGE);
		protect(bytes, 2 * PAGE, PROT_NONE);
		CHECK(munmap(bytes, PAGE) == 0);
		check_apart(mr, map_at(bytes, PAGE, MAP_FIXED_NOREPLACE), PAGE);
		protect(bytes, 2 * PAGE, READ_WRITE);
		key_writes(mr, OLD);
		CHECK(holds(bytes, PAGE, NEW) && holds(bytes + PAGE, PAGE, OLD));
	}
}

CASE(flips_leave_no_mapping_behind)
{
	struct ibv_mr *mr = pin(map_shared(NULL, PAGE), PAGE);
	for (int round = 0; round < 100; round++) {
		protect(mr->addr, PAGE, PROT_NONE);
		key_writes(mr, round);
		protect(mr->addr, PAGE, READ_WRITE);
		CHECK(holds(mr->addr, PAGE, round) && mappings_of("/dev/zero") <= 2);
	}
	CHECK(ibv_dereg_mr(mr) == 0 && mappings_of("/dev/zero") == 1);
}

CASE(a_call_that_fails_halfway)
{
	char *bytes = map(3 * PAGE);
	struct ibv_mr *first = pin(bytes, PAGE), *last = pin(bytes + 2 * PAGE, PAGE);
	CHECK(munmap(bytes + PAGE, PAGE) == 0);
	/* Makes the hole the kernel's choice for the next mapping, which must not be the library's. */
	for (int filled = 0; map(PAGE) != bytes + PAGE; filled++)
		CHECK(filled < 50000);
	CHECK(munmap(bytes + PAGE, PAGE) == 0);
	CHECK(mprotect(bytes, 3 * PAGE, PROT_NONE) == -1 && errno == ENOMEM);
	key_writes(first, REMOTE);
	protect(last->addr, PAGE, PROT_NONE);
	CHECK(mprotect(bytes, 3 * PAGE, READ_WRITE) == -1 && errno == ENOMEM);
	key_writes(last, REMOTE);
}

/* Its bytes are copied by plain loads and stores, at both ends, if the region allows. */
static void send_within(const struct ibv_mr *mr)
{
	struct ibv_sge from = { (uintptr_t)mr->addr, 100, mr->lkey };
	struct ibv_sge to = { (uintptr_t)mr->addr + 100, 100, mr->lkey };
	struct ibv_recv_wr *bad_receive, receive = { .sg_list = &to, .num_sge = 1 };
	struct ibv_send_wr *bad_send, send = { .opcode = IBV_WR_SEND, .sg_list = &from, .num_sge = 1 };
	static struct ibv_qp *receiver, *sender;
	struct ibv_wc wc;

	if (!sender) {
		receiver = create_qp(), sender = create_qp();
		connect_qp(receiver, sender->qp_num);
		connect_qp(sender, receiver->qp_num);
	}
	CHECK(!ibv_post_recv(receiver, &receive, &bad_receive) && !ibv_post_send(sender, &send, &bad_send));
	for (int end = 0; end < 2; end++) {
		while (ibv_poll_cq(end ? receiver->recv_cq : sender->send_cq, 1, &wc) == 0)
			sched_yield();
		CHECK(wc.status == IBV_WC_SUCCESS);
	}
}

/* Without protection keys in the processor, pkey_mprotect still takes -1. */
CASE(protection_keys)
{
	int key = pkey_alloc(0, 0);
	for (int is_late = 0; is_late < 2; is_late++) {
		char *bytes = map(PAGE);
		CHECK(is_late || pkey_mprotect(bytes, PAGE, READ_WRITE, key) == 0);
		struct ibv_mr *mr = pin(bytes, PAGE);
		CHECK(!is_late || pkey_mprotect(bytes, PAGE, READ_WRITE, key) == 0);
		memset(bytes, NEW, 100);
		CHECK(key < 0 ? !pkey_mprotect(bytes, PAGE, PROT_NONE, key) : !pkey_set(key, PKEY_DISABLE_ACCESS));
		send_within(mr);
		CHECK(key < 0 ? !pkey_mprotect(bytes, PAGE, READ_WRITE, key) : !pkey_set(key, 0));
		CHECK(holds(bytes, 200, NEW));
	}
}

static char *tracked;
static volatile int faults;

static void note_write(int signal, siginfo_t *fault, void *unused)
{
	(void)signal, (void)unused;
	faults++;
	protect(fault->si_addr - (uintptr_t)fault->si_addr % PAGE, PAGE, READ_WRITE);
}

CASE(a_collector_sees_only_the_programs_writes)
{
	enum { PAGES = 16 };
	struct ibv_mr *mr = pin(tracked = map(PAGES * PAGE), PAGES * PAGE);
	struct sigaction action = { .sa_sigaction = note_write, .sa_flags = SA_SIGINFO };
	CHECK(sigaction(SIGSEGV, &action, NULL) == 0);
	for (int round = 1; round < 20; round++) {
		faults = 0;
		protect(tracked, mr->length, PROT_READ);
		for (int page = PAGES; page-- > 0;) {
			key_writes(mr, round);
			send_within(mr);
			CHECK(holds(tracked, mr->length, round));
			*(volatile char *)(tracked + page * PAGE) = NEW;
		}
		CHECK(faults == PAGES);
	}
}

static volatile int ticks;

static void flip(int signal)
{
	int saved = errno;
	(void)signal;
	protect(tracked, PAGE, ++ticks % 2 ? PROT_NONE : READ_WRITE);
	errno = saved;
}

CASE(a_signal_handler_interrupts_other_verbs)
{
	struct ibv_mr *mr = pin(tracked = map(PAGE), PAGE);
	CHECK(signal(SIGALRM, flip) != SIG_ERR);
	for (int round = 1; round <= 200; round++) {
		CHECK(setitimer(ITIMER_REAL, &(struct itimerval){ .it_value = { 0, 100 + round } }, NULL) == 0);
		while (ticks < round) {
			struct ibv_mr *other = pin(map(PAGE), PAGE);
			CHECK(munmap(other->addr, PAGE) == 0 && ibv_dereg_mr(other) == 0);
		}
		send_within(mr);
	}
}

/* The test stops the daemon at "ready". Nothing after that may need it. */
CASE(only_guarded_regions_need_the_daemon)
{
	char *bytes = map(4 * PAGE);
	struct ibv_mr *restored = pin(bytes, PAGE), *guarded = pin(bytes + PAGE, 2 * PAGE);
	struct ibv_mr *sealed = ibv_reg_mr(pd, memset(bytes + 3 * PAGE, NEW, PAGE), PAGE, IBV_ACCESS_REMOTE_READ);
	sigset_t go;
	int signal;

	send_within(restored);
	protect(bytes, 2 * PAGE, PROT_NONE);
	key_writes(restored, REMOTE);
	protect(bytes, PAGE, READ_WRITE);
	/* Until the daemon has given the queue back. */
	for (int round = 0; round < 100; round++)
		key_writes(restored, OLD);
	CHECK(!sigemptyset(&go) && !sigaddset(&go, SIGUSR1) && !sigprocmask(SIG_BLOCK, &go, NULL));
	CHECK(puts("ready") > 0 && !fflush(stdout) && !sigwait(&go, &signal));

	protect(sealed->addr, PAGE, PROT_READ);
	for (int round = 0; round < 10; round++)
		protect(guarded->addr + PAGE, PAGE, round % 2 ? READ_WRITE : PROT_NONE);
	key_writes(restored, REMOTE);
	send_within(restored);
	CHECK(key_reads(sealed, NEW) && puts("done") > 0 && !fflush(stdout));
}
