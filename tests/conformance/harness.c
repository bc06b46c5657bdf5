#include "harness.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>

static const char *errno_name(int error)
{
	return error == 0 ? "success" : strerrorname_np(error) ?: "a failure that is no errno";
}

void check_errno(struct site site, const char *call, int actual, int expected, int alternative)
{
	if (actual == expected || actual == alternative)
		return;
	bool either = alternative != expected;
	fail_at(site, "expected %s%s%s from %s, got %s", errno_name(expected), either ? " or " : "",
		either ? errno_name(alternative) : "", call, errno_name(actual));
}

int64_t now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000LL + time.tv_nsec / 1000;
}

void sleep_for(int64_t duration)
{
	struct timespec left = { duration / 1000000, duration % 1000000 * 1000 };
	while (nanosleep(&left, &left) != 0 && errno == EINTR)
		continue;
}

void yield_until(struct site site, int64_t deadline, const char *awaited)
{
	if (now() > deadline)
		fail_at(site, "expected %s, got a time-out", awaited);
	sched_yield();
}

bool becomes_readable(int descriptor, int64_t within)
{
	struct pollfd watched = { .fd = descriptor, .events = POLLIN };
	return TEMP_FAILURE_RETRY(poll(&watched, 1, within / MS)) == 1 && watched.revents & POLLIN;
}

void set_nonblocking(int descriptor)
{
	EXPECT_SYSTEM_OK(fcntl(descriptor, F_SETFL, fcntl(descriptor, F_GETFL) | O_NONBLOCK));
}

static void *map_anonymous(size_t length, int sharing)
{
	void *bytes = mmap(NULL, length, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
	if (bytes == MAP_FAILED) {
		perror("conformance: mmap"); /* not FAIL: the runner calls this too */
		exit(EXIT_FAILURE);
	}
	return bytes;
}

void *map_private(size_t length)
{
	return map_anonymous(length, MAP_PRIVATE);
}

void *map_shared(size_t length)
{
	return map_anonymous(length, MAP_SHARED);
}

uint64_t scramble(uint64_t seed)
{
	const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
	seed = (seed + 1) * golden_ratio;
	seed = (seed ^ seed >> 32) * golden_ratio;
	return seed ^ seed >> 29;
}

static uint64_t pattern_word(uint64_t seed, size_t offset)
{
	return scramble((seed << 32) + offset) | 0x0101010101010101;
}

void fill_pattern(void *bytes, size_t length, uint64_t seed)
{
	for (size_t offset = 0; offset < length; offset += 8) {
		uint64_t word = pattern_word(seed, offset);
		if (length - offset >= 8)
			memcpy((uint8_t *)bytes + offset, &word, 8);
		else
			memcpy((uint8_t *)bytes + offset, &word, length - offset);
	}
}

static void check_byte(struct site site, const uint8_t *bytes, size_t offset, size_t length,
		       uint8_t expected)
{
	uint8_t actual = bytes[offset];
	if (actual != expected)
		fail_at(site, "expected 0x%02x at byte %zu of %zu, got 0x%02x", expected, offset,
			length, actual);
}

void check_pattern(struct site site, const void *bytes, size_t length, uint64_t seed)
{
	for (size_t offset = 0; offset < length; offset += 8) {
		uint64_t expected = pattern_word(seed, offset), actual = 0;
		if (length - offset >= 8)
			memcpy(&actual, (const uint8_t *)bytes + offset, 8);
		for (size_t i = 0; actual != expected && i < 8 && offset + i < length; i++)
			check_byte(site, bytes, offset + i, length, ((uint8_t *)&expected)[i]);
	}
}

/* From the end, where a copy that is still under way has yet to arrive. */
void check_filled(struct site site, const void *bytes, size_t length, uint8_t value)
{
	for (size_t offset = length; offset-- > 0;)
		check_byte(site, bytes, offset, length, value);
}

enum { MAX_PEERS = 32 };
static struct peer peers_of_process[MAX_PEERS];
static int peer_count;

struct peer *fork_peer(void)
{
	int sockets[2];
	pid_t parent = getpid();

	EXPECT(peer_count < MAX_PEERS);
	EXPECT_SYSTEM_OK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets));
	pid_t child = fork();
	EXPECT_SYSTEM_OK(child);
	bool in_child = child == 0;
	if (in_child) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		while (peer_count > 0)
			close(peers_of_process[--peer_count].socket);
	}
	close(sockets[!in_child]);
	peers_of_process[peer_count] = (struct peer){
		.pid = in_child ? parent : child,
		.socket = sockets[in_child],
		.is_parent = in_child,
	};
	return &peers_of_process[peer_count++];
}

int fork_peers(struct peer **peers, int count)
{
	for (int i = 0; i < count; i++) {
		peers[i] = fork_peer();
		if (peers[i]->is_parent) {
			peers[0] = peers[i];
			return i;
		}
	}
	return -1;
}

void finish_process(void)
{
	for (int round = 0; round < 2; round++) {
		/* The first round shows that all are done; the second lets them go. */
		for (int i = 0; i < peer_count; i++)
			if (!peers_of_process[i].gone)
				meet(&peers_of_process[i]);
	}
	for (struct peer *peer = peers_of_process; peer < peers_of_process + peer_count; peer++) {
		int wait_status;
		if (peer->gone || peer->is_parent)
			continue;
		EXPECT_SYSTEM_OK(TEMP_FAILURE_RETRY(waitpid(peer->pid, &wait_status, 0)));
		EXPECT_EQ(wait_status, 0);
	}
	exit(EXIT_SUCCESS);
}

/* A dead peer is reported by the next hear(), which knows the case's line. */
void tell(struct peer *peer, const void *message, size_t length)
{
	TEMP_FAILURE_RETRY(send(peer->socket, message, length, MSG_NOSIGNAL));
}

void hear_at(struct site site, struct peer *peer, void *message, size_t length)
{
	int wait_status;
	ssize_t heard = TEMP_FAILURE_RETRY(recv(peer->socket, message, length, MSG_TRUNC));

	if (heard <= 0 && peer->is_parent)
		_exit(EXIT_FAILURE); /* the runner reports how the parent ended */
	if (heard <= 0 && waitpid(peer->pid, &wait_status, 0) > 0)
		fail_at(site, "expected a message from the other process, got its end by %s",
			WIFSIGNALED(wait_status) ? strsignal(WTERMSIG(wait_status)) : "exit");
	COMPARE_AT(site, "the other process's message length", heard, ==, length);
}

void meet_at(struct site site, struct peer *peer)
{
	char token = 0;
	tell(peer, &token, sizeof(token));
	hear_at(site, peer, &token, sizeof(token));
}

bool child_was_struck(struct peer *child)
{
	int wait_status;
	if (waitpid(child->pid, &wait_status, WNOHANG | WUNTRACED) != child->pid)
		return false;
	child->gone = !WIFSTOPPED(wait_status);
	if (child->gone)
		EXPECT_EQ(wait_status, W_EXITCODE(0, SIGKILL));
	return true;
}

static void strike_child(struct peer *child, int signal)
{
	EXPECT_SYSTEM_OK(kill(child->pid, signal));
	AWAIT(child_was_struck(child));
}

void stop_child(struct peer *child)
{
	strike_child(child, SIGSTOP);
}

void kill_child(struct peer *child)
{
	strike_child(child, SIGKILL);
}

void resume_child(struct peer *child)
{
	EXPECT_SYSTEM_OK(kill(child->pid, SIGCONT));
}

/* A signal from another process would mostly find this one idle, having just yielded to it. */
void strike_self_soon(int signal, uint64_t seed)
{
	struct sigevent event = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = signal };
	uint64_t random = scramble(seed), octave_ns = 1000 << random % 8;
	struct itimerspec delay = { .it_value.tv_nsec = octave_ns + (random >> 8) % octave_ns };
	timer_t timer;

	EXPECT_SYSTEM_OK(timer_create(CLOCK_MONOTONIC, &event, &timer));
	EXPECT_SYSTEM_OK(timer_settime(timer, 0, &delay, NULL));
}
