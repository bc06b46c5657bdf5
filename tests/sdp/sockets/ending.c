/* Shutdown, close, reset and death. */
#include "sockets.h"

static char bytes[64];

CASE(shutdown, write)
{
	struct pair p = connected_pair();
	send_text(p.client, "last");
	CHECKED(shutdown(p.client, SHUT_WR));
	EXPECT_FAILS(send(p.client, "x", 1, MSG_NOSIGNAL), EPIPE);
	EXPECT_TEXT(p.server, "last");
	EXPECT_EOF(p.server);
	EXPECT_EOF(p.server);
}

/* Linux only stops waiting; it neither drops nor refuses data. */
CASE(shutdown, read)
{
	struct pair p = connected_pair();
	CHECKED(shutdown(p.server, SHUT_RD));
	EXPECT_EOF(p.server);
	send_x(p.client);
	AWAIT(unread(p.server) == 1);
	EXPECT_TEXT(p.server, "x");
	send_x(p.server);
	EXPECT_TEXT(p.client, "x");
}

CASE(shutdown, both)
{
	struct pair p = connected_pair();
	send_x(p.client);
	await_event(p.server, POLLIN);
	EXPECT_FAILS(shutdown(p.server, 7), EINVAL);
	CHECKED(shutdown(p.server, SHUT_RDWR));
	EXPECT_TEXT(p.server, "x");
	EXPECT_EOF(p.server);
	EXPECT_EOF(p.client);
	EXPECT_FAILS(send(p.server, "x", 1, MSG_NOSIGNAL), EPIPE);
}

static void answer_at_length(int fd)
{
	EXPECT_TEXT(fd, "request");
	EXPECT_EOF(fd);
	send_stream(fd, 0, 8 * MIB);
	close(fd);
}

CASE(shutdown, half_closed_traffic)
{
	struct pair p = connected_pair();
	start_thread(answer_at_length, p.server);
	send_text(p.client, "request");
	CHECKED(shutdown(p.client, SHUT_WR));
	EXPECT_STREAM(p.client, 0, 8 * MIB);
	EXPECT_EOF(p.client);
}

static void shut_both(int fd)
{
	CHECKED(shutdown(fd, SHUT_RDWR));
}

CASE(shutdown, wakes_own_reader)
{
	struct pair p = connected_pair();
	later(shut_both, p.server);
	EXPECT_EOF(p.server);
}

CASE(shutdown, wakes_own_writer)
{
	struct pair p = connected_pair();
	handle(SIGPIPE, SIG_IGN, 0);
	later(shut_both, p.server);
	EXPECT_LE(send_flood(p.server), FLOOD - 1);
	EXPECT_FAILS(write(p.server, "x", 1), EPIPE);
}

CASE(shutdown, behind_a_full_window)
{
	struct pair p = connected_pair();
	size_t total = fill_window(p.client);
	CHECKED(shutdown(CHECKED(dup(p.client)), SHUT_WR));
	EXPECT_FAILS(send(p.client, "x", 1, MSG_NOSIGNAL), EPIPE);
	EXPECT_STREAM(p.server, 0, total);
	EXPECT_EOF(p.server);
}

CASE(close, behind_a_full_window)
{
	struct pair p = connected_pair();
	size_t total = fill_window(p.client);
	close(p.client);
	EXPECT_STREAM(p.server, 0, total);
	EXPECT_EOF(p.server);
}

CASE(close, with_unread_data_resets)
{
	struct pair p = connected_pair();
	send_x(p.client);
	await_event(p.server, POLLIN);
	close(p.server);
	EXPECT_FAILS(read(p.client, bytes, 1), ECONNRESET);
	EXPECT_EOF(p.client);
	EXPECT_FAILS(send(p.client, "x", 1, MSG_NOSIGNAL), EPIPE);
}

CASE(close, linger_zero_keeps_delivered_data)
{
	struct pair p = connected_pair();
	send_x(p.client);
	await_event(p.server, POLLIN);
	close_with_reset(p.client);
	await_event(p.server, POLLERR);
	EXPECT_TEXT(p.server, "x");
	EXPECT_FAILS(read(p.server, bytes, 1), ECONNRESET);
	EXPECT_EOF(p.server);
}

CASE(close, write_after_reset)
{
	struct pair p = connected_pair();
	handle(SIGPIPE, count_signal, 0);
	close_with_reset(p.client);
	await_event(p.server, POLLERR);
	EXPECT_FAILS(write(p.server, "x", 1), ECONNRESET);
	EXPECT_EQ(signals_caught, 0);
	EXPECT_FAILS(write(p.server, "x", 1), EPIPE);
	EXPECT_EQ(signals_caught, 1);
}

/* A FIN does not say that the peer has stopped reading; its answer to the next byte does. */
CASE(close, second_write_is_epipe)
{
	struct pair p = connected_pair();
	handle(SIGPIPE, count_signal, 0);
	close(p.client);
	EXPECT_EOF(p.server);
	send_x(p.server);
	await_event(p.server, POLLHUP);
	EXPECT_FAILS(send(p.server, "x", 1, MSG_NOSIGNAL), EPIPE);
	EXPECT_EQ(signals_caught, 0);
	EXPECT_FAILS(write(p.server, "x", 1), EPIPE);
	EXPECT_EQ(signals_caught, 1);
}

CASE(close, sigpipe_kills_a_writer_that_never_reads)
{
	struct pair p = connected_pair();
	close(p.client);
	pid_t child = CHECKED(fork());
	if (child == 0) {
		handle(SIGPIPE, SIG_DFL, 0);
		for (int i = 0; i < 500 && write(p.server, "x", 1) == 1; i++)
			sleep_for(MS);
		_exit(0);
	}
	EXPECT_EXIT(child, SIGPIPE);
}

CASE(close, by_syscall)
{
	struct pair p = connected_pair();
	int pipes[2];
	CHECKED(pipe(pipes));
	CHECKED(syscall(SYS_close, p.client));
	EXPECT_FAILS(write(p.client, "x", 1), EBADF);
	EXPECT_EOF(p.server);
	EXPECT_EQ(fcntl(pipes[1], F_DUPFD, p.client), p.client);
	send_x(p.client);
	EXPECT_TEXT(pipes[0], "x");
}

static void kill_self(int signal)
{
	kill(getpid(), signal);
}

static const struct {
	const char *name;
	void (*end)(int);
	int code;
} endings[] = { { "exit", exit, 0 }, { "_exit", _exit, 0 }, { "sigkill", kill_self, SIGKILL } };

CASES(death, data_outlives, endings)
{
	int fd;
	struct peer *peer = fork_connected(&fd);
	if (peer->is_parent) {
		send_stream(fd, 0, 30000);
		row->end(row->code);
	}
	peer->gone = true;
	EXPECT_EXIT(peer->pid, row->code);
	EXPECT_STREAM(fd, 0, 30000);
	EXPECT_EOF(fd);
}

/* The peer reads nothing, and is killed QUIET after our first byte if `awaited`, or from now. */
static int doomed_connection(bool awaited)
{
	int fd;
	struct peer *peer = fork_connected(&fd);
	if (peer->is_parent) {
		if (awaited)
			await_event(fd, POLLIN);
		sleep_for(QUIET);
		kill_self(SIGKILL);
	}
	peer->gone = true;
	return fd;
}

CASE(death, during_read)
{
	EXPECT_EOF(doomed_connection(false));
}

CASE(death, with_unread_data_resets)
{
	int fd = doomed_connection(true);
	send_x(fd);
	EXPECT_FAILS(read(fd, bytes, 1), ECONNRESET);
}

CASE(death, during_write)
{
	int fd = doomed_connection(true);
	ssize_t sent = send_flood(fd);
	EXPECT(sent > 0 && (size_t)sent < FLOOD);
	EXPECT_EITHER_ERRNO(SYSTEM_ERRNO(send(fd, "x", 1, MSG_NOSIGNAL)), ECONNRESET, EPIPE);
}

CASE(death, during_poll)
{
	int fd = doomed_connection(false);
	await_event(fd, POLLIN);
	EXPECT_EQ(state_of(fd), READABLE | WRITABLE | POLLRDHUP);
}

CASE(death, during_epoll)
{
	int fd = doomed_connection(false), epoll = CHECKED(epoll_create1(0));
	struct epoll_event event = { .events = EPOLLIN | EPOLLRDHUP };
	CHECKED(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
	EXPECT_EQ(epoll_wait(epoll, &event, 1, PATIENCE_MS), 1);
	EXPECT_EQ(event.events, EPOLLIN | EPOLLRDHUP);
}

CASE(death, in_mid_write_leaves_a_true_prefix)
{
	int fd;
	struct peer *peer = fork_connected(&fd);
	if (peer->is_parent)
		send_stream(fd, 0, SIZE_MAX);
	size_t position = 4 * MIB;
	char rest[50000];
	EXPECT_STREAM(fd, 0, position);
	kill_child(peer);
	for (ssize_t got; (got = CHECKED(read(fd, rest, sizeof(rest)))) > 0; position += got)
		EXPECT_BYTES(rest, position, got);
}

/* Under libsdp the three parts go over TCP, SDP and TCP, and wait until all have come. */
static struct pair with_three_parts_unread(void)
{
	struct pair p = connected_pair();
	for (size_t round = 0; round < ROUNDS; round++) {
		send_stream(p.client, round * 10, 10);
		send_x(p.server);
		EXPECT_TEXT(p.client, "x");
	}
	CREATED(fdopen(p.client, "w"));
	send_stream(p.client, ROUNDS * 10, 10);
	return p;
}

CASE(close, reset_behind_a_backlog_keeps_the_order)
{
	struct pair p = with_three_parts_unread();
	close_with_reset(p.client);
	EXPECT_STREAM(p.server, 0, ROUNDS * 10 + 10);
}

CASE(urgent, behind_a_backlog_keeps_the_order)
{
	struct pair p = with_three_parts_unread();
	EXPECT_EQ(send(p.client, "!", 1, MSG_OOB), 1);
	send_text(p.client, "after the mark");
	EXPECT_STREAM(p.server, 0, ROUNDS * 10 + 10);
	EXPECT_TEXT(p.server, "after the mark");
}

/* Tiny writes make the writer act for the reader, and it may be stopped while it does. */
CASE(death, stopped_writer_blocks_nobody)
{
	static char bytes[MIB];
	size_t position = 0;
	int fd;
	struct peer *peer = fork_connected(&fd);
	for (; peer->is_parent; position += 20)
		send_stream(fd, position, 20);
	for (int round = 0; round < 60; round++) {
		sleep_for(100 + round);
		stop_child(peer);
		state_of(fd);
		ssize_t got = recv(fd, bytes, sizeof(bytes), MSG_DONTWAIT);
		if (got < 0)
			EXPECT_FAILS(got, EAGAIN), got = 0;
		EXPECT_BYTES(bytes, position, got);
		resume_child(peer);
		EXPECT_STREAM(fd, position + got, 20);
		position += got + 20;
	}
	kill_child(peer);
}
