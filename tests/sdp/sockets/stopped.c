/* A peer that is stopped, at whatever instruction, blocks no call. One that blocks ends the case. */
#include "epoll.h"

#include <linux/sockios.h>

static void ask_counters(int fd)
{
	struct tcp_info info;
	unread(fd);
	CHECKED(ioctl(fd, SIOCOUTQ, &(int){ 0 }));
	CHECKED(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){ sizeof(info) }));
}

static void set_options(int fd)
{
	set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 2);
	set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 1);
	set_option(fd, SOL_SOCKET, SO_SNDBUF, 64 * KIB);
}

static void watch(int fd)
{
	int epoll = epoll_on(fd, EPOLLIN);
	CHECKED(epoll_wait(epoll, &(struct epoll_event){ 0 }, 1, 0));
	close(epoll);
}

static void half_close(int fd)
{
	CHECKED(shutdown(fd, SHUT_WR));
}

static void open_a_stream(int fd)
{
	CHECKED(fclose(CREATED(fdopen(CHECKED(dup(fd)), "r"))));
}

static void pass_on(int fd)
{
	int channel[2];
	CHECKED(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
	pass(channel[0], fd);
	close(pass(channel[1], -1));
	close(channel[0]);
	close(channel[1]);
}

static const struct {
	const char *name;
	void (*call)(int fd);
	int stops; /* few where only the first call on a connection has work to do */
} calls[] = {
	{ "counters", ask_counters, 100 }, { "epoll", watch, 30 },	   { "write", send_x, 30 },
	{ "options", set_options, 2 },	   { "shutdown", half_close, 2 }, { "fdopen", open_a_stream, 2 },
	{ "rights", pass_on, 2 },
};

CASES(stopped, writer_does_not_block, calls)
{
	enum { LINE = 20 };
	size_t position = 0;
	int fd;
	struct peer *peer = fork_busy(&fd);

	for (int stop = 0; stop < row->stops; stop++) {
		if (peer->is_parent) {
			strike_self_soon(SIGSTOP, stop);
			for (int line = 0; line < 200; line++, position += LINE)
				send_stream(fd, position, LINE);
		} else {
			AWAIT(child_was_struck(peer));
			row->call(fd);
			resume_child(peer);
			EXPECT_STREAM(fd, position, 200 * LINE);
			position += 200 * LINE;
		}
		meet(peer);
	}
}

CASE(stopped, reader_does_not_block_writes_or_close)
{
	int fd;
	struct peer *peer = fork_connected(&fd);

	if (peer->is_parent) {
		EXPECT_STREAM(fd, 0, 100 * ROUNDS);
		EXPECT_EOF(fd);
		return;
	}
	stop_child(peer);
	for (size_t i = 0; i < ROUNDS; i++)
		send_stream(fd, 100 * i, 100);
	CHECKED(close(fd));
	resume_child(peer);
}

CASE(stopped, listener_does_not_block_a_client)
{
	struct address address;
	int listener = listen_on("127.0.0.1", &address);
	struct peer *peer = fork_peer();

	if (peer->is_parent) {
		int fd = CHECKED(accept(listener, NULL, NULL));
		return echo(fd, fd);
	}
	close(listener);
	stop_child(peer);
	int fd = connect_to(&address);
	send_text(fd, "request");
	EXPECT_EMPTY(fd);
	resume_child(peer);
	EXPECT_TEXT(fd, "request");
	EXPECT_ECHO(fd);
	close(fd);
}
