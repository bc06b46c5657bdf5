/* Epolls that several threads, processes or other epolls look at, and a large one. */
#include "epoll.h"

#include <sys/resource.h>

CASE(epoll, socket_in_two)
{
	struct pair p = connected_pair();
	int one = epoll_on(p.server, EPOLLIN | EPOLLET), other = epoll_on(p.server, EPOLLIN | EPOLLET);
	for (int round = 0; round < ROUNDS; round++) {
		send_x(p.client);
		EXPECT_EVENT(one, p.server, EPOLLIN);
		EXPECT_EVENT(other, p.server, EPOLLIN);
		EXPECT_TEXT(p.server, "x");
	}
}

CASE(epoll, nested)
{
	struct pair p = connected_pair();
	int inner = epoll_on(p.server, EPOLLIN), outer = epoll_on(inner, EPOLLIN);
	for (int round = 0; round < ROUNDS; round++) {
		note("round %d", round);
		/* As docs/sdp.md says, news of a move can wake the outer one. By packet it comes late. */
		EXPECT_NO_EVENT(round == 0 && getenv("DISTANT") ? inner : outer);
		round % 20 ? send_x(p.client) : (void)later(send_x, p.client);
		EXPECT_EVENT(outer, inner, EPOLLIN);
		EXPECT_EVENT(inner, p.server, EPOLLIN);
		EXPECT_EVENT(outer, inner, EPOLLIN);
		EXPECT_TEXT(p.server, "x");
	}
}

CASE(epoll, polled)
{
	struct pair p = connected_pair();
	int epoll = epoll_on(p.server, EPOLLIN);
	for (int round = 0; round < ROUNDS; round++) {
		note("round %d", round);
		EXPECT_EQ(state_of(epoll), 0);
		round % 20 ? send_x(p.client) : (void)later(send_x, p.client);
		await_event(epoll, POLLIN);
		EXPECT_EVENT(epoll, p.server, EPOLLIN);
		EXPECT_EQ(state_of(epoll), READABLE);
		EXPECT_TEXT(p.server, "x");
	}
}

static int shared_epoll;

static void await_byte(int fd)
{
	EXPECT_EVENT(shared_epoll, fd, EPOLLIN);
}

CASE(epoll, level_wakes_every_thread)
{
	struct pair p = connected_pair();
	pthread_t threads[4];
	shared_epoll = epoll_on(p.server, EPOLLIN);
	for (size_t i = 0; i < COUNT(threads); i++)
		threads[i] = start_thread(await_byte, p.server);
	later(send_x, p.client);
	for (size_t i = 0; i < COUNT(threads); i++)
		join(threads[i]);
}

/* A second thread given the same event would find nothing to read. */
static void serve_in_turn(int fd)
{
	for (char byte = 0; byte != 'q';) {
		await_byte(fd);
		EXPECT_EQ(recv(fd, &byte, 1, MSG_DONTWAIT), 1);
		EXPECT_EQ(write(fd, &byte, 1), 1);
		CHECKED(control(shared_epoll, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLONESHOT));
	}
}

CASE(epoll, one_shot_wakes_one_thread)
{
	struct pair p = connected_pair();
	pthread_t threads[4];
	shared_epoll = epoll_on(p.server, EPOLLIN | EPOLLONESHOT);
	for (size_t i = 0; i < COUNT(threads); i++)
		threads[i] = start_thread(serve_in_turn, p.server);
	for (int round = 0; round < 500; round++) {
		send_x(p.client);
		EXPECT_TEXT(p.client, "x");
	}
	send_text(p.client, "qqqq");
	for (size_t i = 0; i < COUNT(threads); i++)
		join(threads[i]);
}

static void add_for_reading(int fd)
{
	CHECKED(control(shared_epoll, EPOLL_CTL_ADD, fd, EPOLLIN));
}

/* The wait began on an epoll that held no socket. */
CASE(epoll, added_during_a_wait)
{
	struct pair p = connected_pair();
	shared_epoll = CHECKED(epoll_create1(0));
	send_x(p.client);
	later(add_for_reading, p.server);
	await_byte(p.server);
}

CASE(epoll, socket_moves_during_a_wait)
{
	struct pair p = connected_pair();
	shared_epoll = epoll_on(p.server, EPOLLIN);
	pthread_t waiter = start_thread(await_byte, p.server);
	sleep_for(QUIET);
	for (int round = 0; round < 2 * ROUNDS; round++) {
		send_x(p.server);
		EXPECT_TEXT(p.client, "x");
	}
	send_x(p.client);
	join(waiter);
}

/* As a program does that turns itself into a daemon. */
CASE(epoll, outlives_its_creator)
{
	int fd;
	struct peer *peer = fork_connected(&fd);
	if (peer->is_parent) {
		int epoll = epoll_on(fd, EPOLLIN);
		if (CHECKED(fork()) != 0)
			exit(0);
		for (int round = 0; round < ROUNDS; round++) {
			EXPECT_EVENT(epoll, fd, EPOLLIN);
			EXPECT_TEXT(fd, "x");
			send_x(fd);
		}
		exit(0);
	}
	peer->gone = true;
	EXPECT_EXIT(peer->pid, 0);
	for (int round = 0; round < ROUNDS; round++) {
		send_x(fd);
		EXPECT_TEXT(fd, "x");
	}
	EXPECT_EOF(fd);
}

CASE(epoll, five_hundred_connections)
{
	struct pair pairs[500];
	struct epoll_event events[64];
	struct rlimit limit;
	int epoll = CHECKED(epoll_create1(0));

	CHECKED(getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = limit.rlim_max;
	CHECKED(setrlimit(RLIMIT_NOFILE, &limit));
	for (size_t i = 0; i < COUNT(pairs); i++) {
		pairs[i] = connected_pair();
		struct epoll_event event = { EPOLLIN, { .u64 = i } };
		CHECKED(epoll_ctl(epoll, EPOLL_CTL_ADD, pairs[i].server, &event));
	}
	for (size_t stride = 1; stride < 200; stride *= 3) {
		int owed = 0;
		for (size_t i = 0; i < COUNT(pairs); i += stride, owed++)
			send_stream(pairs[i].client, i, 8);
		for (int count; owed > 0; owed -= count) {
			EXPECT_GE(count = epoll_wait(epoll, events, COUNT(events), PATIENCE_MS), 1);
			for (int i = 0; i < count; i++) {
				size_t index = events[i].data.u64;
				EXPECT_EQ(index % stride, 0);
				EXPECT_STREAM(pairs[index].server, index, 8);
			}
		}
		EXPECT_NO_EVENT(epoll);
	}
}

/* The socket lives on under another number, and its first one goes to a pipe. */
CASE(epoll, number_of_a_deleted_entry_is_reused)
{
	struct pair p = connected_pair();
	int epoll = epoll_on(p.server, EPOLLIN), copy = CHECKED(dup(p.server)), ends[2];
	CHECKED(control(epoll, EPOLL_CTL_DEL, p.server, 0));
	CHECKED(pipe(ends));
	CHECKED(dup2(ends[0], p.server));
	CHECKED(control(epoll, EPOLL_CTL_ADD, p.server, EPOLLIN));
	CREATED(fdopen(copy, "r"));
	send_x(ends[1]);
	EXPECT_EVENT(epoll, p.server, EPOLLIN);
}
