/* The program closes and overwrites descriptors that it knows nothing of. */
#include "../support/loopback.h"

#include <spawn.h>
#include <sys/resource.h>

enum { NUMBERS = 1024 };

static bool is_open(int number)
{
	return fcntl(number, F_GETFD) >= 0;
}

/* Left open by a sweep, so softib's. */
static int survivor(void)
{
	closefrom(3);
	for (int number = 3; number < NUMBERS; number++)
		if (is_open(number))
			return number;
	CHECK(!"softib has a descriptor");
}

/* Registering needs the daemon, and so does a key whose pages were set aside. */
static void check_traffic(void)
{
	char *bytes = map(PAGE);
	struct ibv_mr *mr = pin(bytes, PAGE);
	CHECK(key_reads(mr, OLD));
	check_apart(mr, map_at(bytes, PAGE, MAP_FIXED), PAGE);
	CHECK(ibv_dereg_mr(mr) == 0);
}

static void check_sweep(void (*sweep)(void))
{
	check_traffic();
	int low = dup(2), high = fcntl(2, F_DUPFD, NUMBERS - 8);
	CHECK(low > 0 && high > 0);
	sweep();
	CHECK(!is_open(low) && !is_open(high) && is_open(2));
	check_traffic();
}

static void by_close(void)
{
	for (int number = 3; number < NUMBERS; number++)
		close(number);
}

static void by_close_range(void)
{
	CHECK(close_range(3, ~0u, 0) == 0);
}

static void by_closefrom(void)
{
	closefrom(3);
}

static void by_overwriting(void)
{
	for (int number = 3; number < NUMBERS; number++) {
		CHECK((number % 2 ? dup2(2, number) : dup3(2, number, O_CLOEXEC)) == number);
		CHECK(fcntl(number, F_GETFD) == (number % 2 ? 0 : FD_CLOEXEC));
		CHECK(close(number) == 0);
	}
}

static void (*const sweeps[])(void) = { by_close, by_close_range, by_closefrom, by_overwriting };
enum { SWEEPS = sizeof(sweeps) / sizeof(*sweeps) };

CASE(traffic_survives_every_sweep)
{
	for (int i = 0; i < SWEEPS; i++)
		check_sweep(sweeps[i]);
}

CASE(ours_look_closed)
{
	int ours = survivor();
	CHECK(close(ours) == -1 && errno == EBADF);
	CHECK(dup2(ours, 3) == -1 && errno == EBADF);
	CHECK(dup2(ours, ours) == -1 && errno == EBADF);
	CHECK(close_range(ours, ours, 0) == 0);
	CHECK(close_range(ours, ours, 1 << 20) == -1 && errno == EINVAL);
	CHECK(close_range(ours, ours - 1, 0) == -1 && errno == EINVAL);
	CHECK(dup2(3, ours) == -1 && errno == EBADF && !is_open(ours));
	check_traffic();
}

CASE(a_full_table_refuses_the_overwrite)
{
	int ours = survivor();
	CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ NUMBERS, NUMBERS }) == 0);
	while (dup(2) >= 0)
		;
	CHECK(dup2(2, ours) == -1 && errno == EMFILE);
	closefrom(3);
	check_traffic();
}

CASE(children_sweep_only_their_own)
{
	int ours = survivor();
	for (volatile int i = 0; i < SWEEPS; i++) {
		pid_t child = vfork();
		if (child == 0) {
			sweeps[i]();
			_exit(is_open(ours));
		}
		check_child(child);
		check_traffic();
	}

	pid_t child;
	posix_spawn_file_actions_t actions;
	CHECK(!posix_spawn_file_actions_init(&actions) &&
	      !posix_spawn_file_actions_adddup2(&actions, 2, ours) &&
	      !posix_spawn_file_actions_addclosefrom_np(&actions, 3));
	CHECK(!posix_spawnp(&child, "true", &actions, NULL, (char *[]){ "true", NULL }, environ));
	check_child(child);
	check_traffic();
}

static void *close_when_cancelled(void *number)
{
	pthread_cancel(pthread_self());
	close(*(int *)number);
	return NULL;
}

CASE(close_is_a_cancellation_point)
{
	int numbers[] = { survivor(), -1 };
	numbers[1] = dup(2);
	for (int i = 0; i < 2; i++) {
		pthread_t thread;
		void *result;
		CHECK(!pthread_create(&thread, NULL, close_when_cancelled, &numbers[i]));
		CHECK(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);
	}
}
