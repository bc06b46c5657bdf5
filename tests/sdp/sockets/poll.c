/* select, poll and their variants. */
#include "sockets.h"

#include <sys/resource.h>
#include <sys/select.h>

/* Under names of their own, or the compiler would turn them back into the plain calls. */
int poll_chk(struct pollfd *, nfds_t, int, size_t) __asm__("__poll_chk");
int ppoll_chk(struct pollfd *, nfds_t, const struct timespec *, const sigset_t *, size_t)
	__asm__("__ppoll_chk");

#define TIMESPEC(ms) (&(struct timespec){ (ms) / 1000, (ms) % 1000 * 1000000L })
#define TIMEVAL(ms) (&(struct timeval){ (ms) / 1000, (ms) % 1000 * 1000L })

/* Each waits for either of two descriptors, and returns -1 or a bit for each readable one. */
#define POLLER(name, call)                                                           \
	static int by_##name(int one, int other, int ms)                             \
	{                                                                            \
		struct pollfd fds[] = { { one, POLLIN, -1 }, { other, POLLIN, -1 } }; \
		int count = call;                                                    \
		return bits_of(count, fds[0].revents, fds[1].revents);               \
	}
#define SELECTOR(name, call)                                                       \
	static int by_##name(int one, int other, int ms)                           \
	{                                                                          \
		fd_set set = set_of(one);                                          \
		FD_SET(other, &set);                                               \
		int count = call;                                                  \
		return bits_of(count, FD_ISSET(one, &set), FD_ISSET(other, &set)); \
	}

static int bits_of(int count, bool one, bool other)
{
	if (count < 0)
		return -1;
	EXPECT_EQ(count, one + other);
	return one | other << 1;
}

static fd_set set_of(int fd)
{
	fd_set set;
	FD_ZERO(&set);
	FD_SET(fd, &set);
	return set;
}

POLLER(poll, poll(fds, 2, ms))
POLLER(ppoll, ppoll(fds, 2, TIMESPEC(ms), NULL))
POLLER(poll_chk, poll_chk(fds, 2, ms, sizeof(fds)))
POLLER(ppoll_chk, ppoll_chk(fds, 2, TIMESPEC(ms), NULL, sizeof(fds)))
SELECTOR(select, select(FD_SETSIZE, &set, NULL, NULL, TIMEVAL(ms)))
SELECTOR(pselect, pselect(FD_SETSIZE, &set, NULL, NULL, TIMESPEC(ms), NULL))

static const struct {
	const char *name;
	int (*wait)(int one, int other, int ms);
} waiters[] = {
	{ "poll", by_poll },	       { "ppoll", by_ppoll },	{ "poll_chk", by_poll_chk },
	{ "ppoll_chk", by_ppoll_chk }, { "select", by_select }, { "pselect", by_pselect },
};

CASES(poll, with_a_pipe, waiters)
{
	struct pair p = connected_pair();
	int pipes[2];
	CHECKED(pipe(pipes));
	int64_t start = now();
	EXPECT_EQ(row->wait(p.server, pipes[0], QUIET_MS), 0);
	EXPECT_GE(now() - start, QUIET);
	later(send_x, p.client);
	EXPECT_EQ(row->wait(p.server, pipes[0], PATIENCE_MS), 1);
	EXPECT_TEXT(p.server, "x");
	later(send_x, pipes[1]);
	EXPECT_EQ(row->wait(p.server, pipes[0], PATIENCE_MS), 2);
	/* A ready socket must never hide a ready pipe. */
	for (int round = 0; round < ROUNDS; round++) {
		send_x(p.client);
		await_event(p.server, POLLIN);
		EXPECT_EQ(row->wait(p.server, pipes[0], 0), 3);
		EXPECT_TEXT(p.server, "x");
	}
	handle(SIGALRM, count_signal, SA_RESTART);
	alarm_every(5 * MS);
	EXPECT_FAILS(row->wait(p.server, p.client, PATIENCE_MS), EINTR);
}

CASE(poll, states_of_an_orderly_end)
{
	struct pair p = connected_pair();
	EXPECT_EQ(state_of(p.server), WRITABLE);
	send_x(p.client);
	await_event(p.server, POLLIN);
	EXPECT_EQ(state_of(p.server), READABLE | WRITABLE);
	CHECKED(shutdown(p.client, SHUT_WR));
	EXPECT_EQ(state_of(p.client), WRITABLE);
	await_event(p.server, POLLRDHUP);
	EXPECT_EQ(state_of(p.server), READABLE | WRITABLE | POLLRDHUP);
	EXPECT_TEXT(p.server, "x");
	EXPECT_EQ(state_of(p.server), READABLE | WRITABLE | POLLRDHUP);
	CHECKED(shutdown(p.server, SHUT_WR));
	EXPECT_EQ(state_of(p.server), READABLE | WRITABLE | POLLRDHUP | POLLHUP);
	await_event(p.client, POLLHUP);
	EXPECT_EQ(state_of(p.client), READABLE | WRITABLE | POLLRDHUP | POLLHUP);
}

CASE(poll, states_after_own_shutdown)
{
	struct pair p = connected_pair();
	CHECKED(shutdown(p.server, SHUT_RD));
	EXPECT_EQ(state_of(p.server), READABLE | WRITABLE | POLLRDHUP);
	EXPECT_EQ(state_of(p.client), WRITABLE);
	CHECKED(shutdown(p.server, SHUT_WR));
	EXPECT_EQ(state_of(p.server), READABLE | WRITABLE | POLLRDHUP | POLLHUP);
}

CASE(poll, states_after_a_reset)
{
	struct pair p = connected_pair();
	struct pollfd nothing = { p.server, 0, 0 };
	later(close_with_reset, p.client);
	EXPECT_EQ(poll(&nothing, 1, PATIENCE_MS), 1);
	await_event(p.server, POLLERR);
	EXPECT_EQ(poll(&nothing, 1, 0), 1);
	EXPECT_EQ(nothing.revents, POLLERR | POLLHUP);
	EXPECT_EQ(state_of(p.server), READABLE | WRITABLE | POLLRDHUP | POLLHUP | POLLERR);
	EXPECT_EQ(get_option(p.server, SOL_SOCKET, SO_ERROR), ECONNRESET);
	EXPECT_EQ(state_of(p.server), READABLE | WRITABLE | POLLRDHUP | POLLHUP);
}

CASE(poll, odd_entries)
{
	struct pair p = connected_pair();
	struct pollfd fds[] = { { p.server, POLLIN, -1 },  { -1, POLLIN, -1 },
				{ p.server, POLLOUT, -1 }, { HIGH_FD, POLLIN, -1 } };
	EXPECT_EQ(poll(fds, COUNT(fds), -1), 2);
	EXPECT_EQ(fds[0].revents, 0);
	EXPECT_EQ(fds[1].revents, 0);
	EXPECT_EQ(fds[2].revents, POLLOUT);
	EXPECT_EQ(fds[3].revents, POLLNVAL);
	EXPECT(fds[0].fd == p.server && fds[0].events == POLLIN);
}

static size_t filled;

static void drain(int fd)
{
	EXPECT_STREAM(fd, 0, filled);
}

CASE(poll, woken_by_room)
{
	struct pair p = connected_pair();
	filled = fill_window(p.client);
	pthread_t reader = later(drain, p.server);
	await_event(p.client, POLLOUT);
	join(reader);
}

CASE(poll, signal_masks)
{
	struct pair p = connected_pair();
	sigset_t open = make_pending(SIGUSR1);
	fd_set set = set_of(p.server);
	EXPECT_FAILS(ppoll(&((struct pollfd){ p.server, POLLIN, 0 }), 1, NULL, &open), EINTR);
	EXPECT_OK(raise(SIGUSR1));
	EXPECT_EQ(signals_caught, 1);
	EXPECT_FAILS(pselect(p.server + 1, &set, NULL, NULL, NULL, &open), EINTR);
	EXPECT_EQ(signals_caught, 2);
}

CASE(select, counts_each_set)
{
	struct pair p = connected_pair();
	fd_set in = set_of(p.server), out = in, urgent = in;
	EXPECT_EQ(select(p.server + 1, &in, &out, &urgent, NULL), 1);
	EXPECT(!FD_ISSET(p.server, &in) && !FD_ISSET(p.server, &urgent));
	EXPECT_EQ(send(p.client, "a!", 2, MSG_OOB), 2);
	await_event(p.server, POLLPRI);
	in = urgent = out;
	EXPECT_EQ(select(p.server + 1, &in, &out, &urgent, NULL), 3);
}

CASE(select, reset_is_no_exception)
{
	struct pair p = connected_pair();
	fd_set in = set_of(p.server), out = in, urgent = in;
	close_with_reset(p.client);
	await_event(p.server, POLLERR);
	EXPECT_EQ(select(p.server + 1, NULL, NULL, &urgent, TIMEVAL(QUIET_MS)), 0);
	EXPECT_EQ(select(p.server + 1, &in, &out, NULL, NULL), 2);
}

CASE(select, updates_its_timeout)
{
	struct pair p = connected_pair();
	fd_set in = set_of(p.server);
	struct timeval left = { 0, QUIET };
	EXPECT_EQ(select(p.server + 1, &in, NULL, NULL, &left), 0);
	EXPECT(left.tv_sec == 0 && left.tv_usec == 0);
	in = set_of(p.server);
	left.tv_sec = 50;
	later(send_x, p.client);
	EXPECT_EQ(select(p.server + 1, &in, NULL, NULL, &left), 1);
	EXPECT(left.tv_sec > 0 && left.tv_sec < 50);
}

CASE(select, bad_arguments)
{
	struct pair p = connected_pair();
	fd_set out = set_of(p.server);
	EXPECT_FAILS(select(p.server + 1, NULL, &out, NULL, TIMEVAL(-1000)), EINVAL);
	FD_SET(p.client, &out);
	close(p.client);
	EXPECT_FAILS(select(FD_SETSIZE, NULL, &out, NULL, NULL), EBADF);
}

static size_t filled;

static void read_filled(int fd)
{
	EXPECT_STREAM(fd, 0, filled);
}

/* As programs do that have a descriptor for each direction. */
CASE(poll, socket_listed_twice)
{
	struct pair p = connected_pair();
	filled = fill_window(p.server);
	struct pollfd fds[] = { { p.server, POLLOUT, 0 }, { p.server, POLLIN, 0 } };
	int64_t start = now();
	later(read_filled, p.client);
	EXPECT_EQ(poll(fds, 2, PATIENCE_MS), 1);
	EXPECT_EQ(fds[0].revents, POLLOUT);
	EXPECT_LE(now() - start, PATIENCE / 2);
}

CASE(poll, as_many_entries_as_the_limit)
{
	struct pair p = connected_pair();
	struct pollfd fds[1000] = { { p.server, POLLIN, 0 } };
	for (size_t i = 1; i < COUNT(fds); i++)
		fds[i].fd = -1;
	CHECKED(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ COUNT(fds), COUNT(fds) }));
	later(send_x, p.client);
	EXPECT_EQ(poll(fds, COUNT(fds), PATIENCE_MS), 1);
}

/* Programs stop reading at a hang-up with nothing to read. */
CASE(poll, hang_up_comes_after_the_bytes)
{
	struct address address;
	int listener = listen_on("127.0.0.1", &address);
	set_option(listener, SOL_SOCKET, SO_RCVBUF, 4096);
	struct pair p = { .client = connect_to(&address) };
	p.server = CHECKED(accept(listener, NULL, NULL));
	set_option(p.client, SOL_SOCKET, SO_SNDBUF, MIB);
	send_stream(p.client, 0, 100000);
	for (int round = 0; round < ROUNDS; round++) {
		send_x(p.server);
		EXPECT_TEXT(p.client, "x");
	}
	CHECKED(shutdown(p.client, SHUT_WR));
	if (state_of(p.server) & POLLRDHUP)
		EXPECT_EQ(unread(p.server), 100000);
	EXPECT_STREAM(p.server, 0, 100000);
	await_event(p.server, POLLRDHUP);
}
