/* Programs that read through libc but wait past it, as smol and Bun do. */
#include "epoll.h"
#include "unhooked.h"

#define PATIENTLY ((long)&(struct timespec){ .tv_sec = PATIENCE_MS / 1000 })

static long by_poll(int fd)
{
	return RAW(ppoll, (long)&(struct pollfd){ fd, POLLIN, 0 }, 1, PATIENTLY);
}

static long by_select(int fd)
{
	fd_set set;
	FD_ZERO(&set);
	FD_SET(fd, &set);
	return RAW(pselect6, fd + 1, (long)&set, 0, 0, PATIENTLY);
}

static long by_epoll(int epoll)
{
	return RAW(epoll_pwait, epoll, (long)&(struct epoll_event){ 0 }, 1, PATIENCE_MS);
}

static long by_libc_epoll(int epoll)
{
	return epoll_wait(epoll, &(struct epoll_event){ 0 }, 1, PATIENCE_MS);
}

static int itself(int fd)
{
	return fd;
}

static int added_inline(int fd)
{
	int epoll = RAW(epoll_create1, 0);
	struct epoll_event event = { .events = EPOLLIN };
	EXPECT_EQ(RAW(epoll_ctl, epoll, EPOLL_CTL_ADD, fd, (long)&event), 0);
	return epoll;
}

static int added_by_libc(int fd)
{
	return epoll_on(fd, EPOLLIN);
}

static const struct {
	const char *name;
	int (*watch)(int fd);
	long (*wait)(int watched);
} waits[] = {
	{ "poll", itself, by_poll },
	{ "select", itself, by_select },
	{ "epoll", added_inline, by_epoll },
	{ "epoll_wait_alone", added_by_libc, by_epoll },
	{ "epoll_ctl_alone", added_inline, by_libc_epoll },
};

CASES(unhooked, wait, waits)
{
	struct pair p = connected_pair();
	int watched = row->watch(p.server);

	set_nonblocking(p.server);
	for (int round = 0; round < ROUNDS; round++) {
		note("round %d", round);
		send_x(p.client);
		EXPECT_EQ(row->wait(watched), 1);
		EXPECT_TEXT(p.server, "x");
		send_x(p.server);
		EXPECT_TEXT(p.client, "x");
	}
}

static size_t backlog;

static void drain(int fd)
{
	EXPECT_STREAM(fd, 0, backlog);
}

CASE(unhooked, wait_for_room)
{
	struct pair p = busy_pair();
	struct pollfd watched = { p.client, POLLOUT, 0 };

	backlog = fill_window(p.client);
	pthread_t reader = later(drain, p.server);
	EXPECT_EQ(RAW(ppoll, (long)&watched, 1, PATIENTLY), 1);
	EXPECT_EQ(watched.revents, POLLOUT);
	join(reader);
	ping_pong(p, ROUNDS);
}

CASE(unhooked, registration_outlives_its_number_with_bytes_of_both_kinds)
{
	struct pair p = busy_pair();
	int epoll = epoll_on(p.server, EPOLLIN), copy = CHECKED(dup(p.server));
	EXPECT_NO_EVENT(epoll);
	send_text(p.client, "a");
	EXPECT_EQ(RAW(write, p.client, (long)"b", 1), 1);
	CHECKED(close(p.server));
	EXPECT_EVENT(epoll, p.server, EPOLLIN);
	EXPECT_TEXT(copy, "ab");
	send_x(p.client);
	EXPECT_EVENT(epoll, p.server, EPOLLIN);
}
