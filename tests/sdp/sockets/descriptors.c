/* One socket under several numbers, in several processes, and behind stdio. */
#include "sockets.h"

static int by_dup2(int fd) { return dup2(fd, HIGH_FD); }
static int by_dup2_to_stdin(int fd) { return dup2(fd, STDIN_FILENO); }
static int by_dup3(int fd) { return dup3(fd, HIGH_FD, O_CLOEXEC); }
static int by_dupfd(int fd) { return fcntl(fd, F_DUPFD, HIGH_FD); }
static int by_dupfd_cloexec(int fd) { return fcntl64(fd, F_DUPFD_CLOEXEC, 0); }
static int by_syscall(int fd) { return syscall(SYS_dup, fd); }

static const struct {
	const char *name;
	int (*copy)(int);
	int flags;
} copiers[] = {
	{ "dup", dup, 0 },
	{ "dup2", by_dup2, 0 },
	{ "dup2_to_stdin", by_dup2_to_stdin, 0 },
	{ "dup3", by_dup3, FD_CLOEXEC },
	{ "dupfd", by_dupfd, 0 },
	{ "dupfd_cloexec", by_dupfd_cloexec, FD_CLOEXEC },
	{ "syscall", by_syscall, 0 },
};

CASES(dup, shares_the_stream, copiers)
{
	struct pair p = connected_pair();
	send_text(p.client, "abc");
	int copy = CHECKED(row->copy(p.server));
	EXPECT_EQ(fcntl(copy, F_GETFD), row->flags);
	EXPECT_TEXT(copy, "a");
	EXPECT_TEXT(p.server, "b");
	close(p.server);
	EXPECT_TEXT(copy, "c");
	ping_pong((struct pair){ p.client, copy }, ROUNDS);
	close(copy);
	EXPECT_EOF(p.client);
}

CASE(dup, over_a_socket_closes_it)
{
	struct pair p = connected_pair(), other = connected_pair();
	EXPECT_EQ(dup2(p.server, p.server), p.server);
	EXPECT_FAILS(dup2(HIGH_FD, p.server), EBADF);
	ping_pong(p, 1);
	other.server = CHECKED(dup2(other.server, p.server));
	EXPECT_EOF(p.client);
	ping_pong(other, ROUNDS);
}

/* Descriptors that a library keeps for itself must stay out of the program's way. */
CASE(dup, lowest_number_is_free)
{
	struct pair p = connected_pair();
	int lowest = CHECKED(dup(p.client));
	close(lowest);
	ping_pong(p, ROUNDS);
	EXPECT_EQ(dup(p.client), lowest);
}

CASE(close, one_by_range)
{
	struct pair p = connected_pair();
	CHECKED(close_range(p.server, p.server, CLOSE_RANGE_CLOEXEC));
	EXPECT_EQ(fcntl(p.server, F_GETFD), FD_CLOEXEC);
	ping_pong(p, 1);
	CHECKED(close_range(p.server, p.server, 0));
	EXPECT_FAILS(write(p.server, "x", 1), EBADF);
	EXPECT_EOF(p.client);
}

static void close_by_range(int first) { CHECKED(close_range(first, ~0U, 0)); }

static void close_one_by_one(int first)
{
	for (int fd = first, end = getdtablesize(); fd < end && fd < 65536; fd++)
		close(fd);
}

static const struct {
	const char *name;
	void (*close_from)(int);
} sweeps[] = { { "closefrom", closefrom }, { "range", close_by_range }, { "loop", close_one_by_one } };

/* The sweep also covers whatever descriptors a library keeps. */
CASES(close, all_but_one_connection, sweeps)
{
	struct pair kept = connected_pair(), cut = connected_pair();
	CHECKED(dup2(cut.server, HIGH_FD));
	close(cut.server);
	row->close_from((cut.client > kept.server ? cut.client : kept.server) + 1);
	EXPECT_FAILS(write(HIGH_FD, "x", 1), EBADF);
	EXPECT_EOF(cut.client);
	ping_pong(kept, ROUNDS);
	later(send_x, kept.client);
	await_event(kept.server, POLLIN);
	ping_pong(connected_pair(), ROUNDS);
}

CASE(fork, parent_closes_child_serves)
{
	struct pair p = connected_pair();
	send_text(p.client, "early");
	pid_t child = CHECKED(fork());
	if (child == 0) {
		close(p.client);
		echo(p.server, p.server);
		exit(0);
	}
	close(p.server);
	EXPECT_TEXT(p.client, "early");
	EXPECT_ECHO(p.client);
	close(p.client);
	EXPECT_EXIT(child, 0);
}

CASE(fork, both_use_it_in_turn)
{
	struct pair p = connected_pair();
	struct peer *peer = fork_peer();
	for (size_t round = 0; round < 2 * ROUNDS; round++) {
		if (round % 2 == peer->is_parent) {
			/* Each leaves half for the other to read. */
			send_stream(p.client, round * 100, 100);
			EXPECT_STREAM(p.server, round ? round * 100 - 50 : 0, round ? 100 : 50);
		}
		meet(peer);
	}
}

CASE(fork, eof_waits_for_the_last_holder)
{
	struct pair p = connected_pair();
	struct peer *peer = fork_peer();
	if (peer->is_parent)
		pause();
	close(p.server);
	EXPECT(!becomes_readable(p.client, QUIET));
	kill_child(peer);
	EXPECT_EOF(p.client);
}

/* Unread data resets a connection only at the last close. */
CASE(fork, child_closes_with_unread_data)
{
	struct pair p = connected_pair();
	send_x(p.client);
	pid_t child = CHECKED(fork());
	if (child == 0)
		exit(close(p.server));
	EXPECT_EXIT(child, 0);
	EXPECT_TEXT(p.server, "x");
	ping_pong(p, ROUNDS);
}

static const struct {
	const char *name, *text;
} backlogs[] = { { "drained", "" }, { "unread", "early" } };

/* The receiver is older than the connection, and for a while nobody holds the socket. */
CASES(rights, handed_over, backlogs)
{
	struct peer *peer = fork_peer();
	if (peer->is_parent) {
		sleep_for(QUIET);
		int fd = pass(peer->socket, -1);
		echo(fd, fd);
		return close_fd(fd);
	}
	struct pair p = connected_pair();
	send_text(p.client, row->text);
	pass(peer->socket, p.server);
	close(p.server);
	EXPECT_TEXT(p.client, row->text);
	EXPECT_ECHO(p.client);
	CHECKED(shutdown(p.client, SHUT_WR));
	EXPECT_EOF(p.client);
}

CASES(rights, sender_keeps_using_it, backlogs)
{
	struct pair p = connected_pair();
	int channel[2];
	CHECKED(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
	send_text(p.client, row->text);
	pass(channel[0], p.server);
	int copy = pass(channel[1], -1);
	EXPECT_TEXT(copy, row->text);
	for (int round = 0; round < ROUNDS; round++)
		ping_pong((struct pair){ p.client, round % 2 ? copy : p.server }, 1);
}

CASES(stdio, lines, backlogs)
{
	struct pair p = connected_pair();
	char line[64];
	send_text(p.client, row->text);
	FILE *in = CREATED(fdopen(p.server, "r")), *out = CREATED(fdopen(dup(p.server), "w"));
	EXPECT_EQ(fileno(in), p.server);
	for (int round = 0; round < ROUNDS; round++) {
		send_text(p.client, "line\n");
		EXPECT(fgets(line, sizeof(line), in));
		EXPECT_EQ(fprintf(out, "<%s>", line), strlen(line) + 2);
		CHECKED(fflush(out));
		EXPECT_TEXT(p.client, "<");
		EXPECT_TEXT(p.client, round ? "" : row->text);
		EXPECT_TEXT(p.client, "line\n>");
	}
	fputs("bye", out);
	CHECKED(fclose(in));
	CHECKED(fclose(out));
	EXPECT_FAILS(write(p.server, "x", 1), EBADF);
	EXPECT_TEXT(p.client, "bye");
	EXPECT_EOF(p.client);
}

int plain_dprintf(int, const char *, ...) __asm__("dprintf");

CASE(stdio, dprintf_between_writes)
{
	struct pair p = connected_pair();
	for (int round = 0; round < ROUNDS; round++) {
		send_x(p.client);
		EXPECT_EQ(dprintf(p.client, "%d", 12), 2);
		send_x(p.client);
		EXPECT_EQ(plain_dprintf(p.client, "%d", 34), 2);
		EXPECT_TEXT(p.server, "x12x34");
	}
}

/* stdout exists before the socket gets its number, and exit flushes it. */
CASE(stdio, stdout_is_the_socket)
{
	int fd;
	struct peer *peer = fork_connected(&fd);
	if (peer->is_parent) {
		send_x(fd);
		CHECKED(dup2(fd, STDOUT_FILENO));
		printf("%d", 12);
		exit(0);
	}
	peer->gone = true;
	EXPECT_TEXT(fd, "x12");
	EXPECT_EOF(fd);
	EXPECT_EXIT(peer->pid, 0);
}

/* libc closes the descriptor itself, and the number is then another file's. */
CASE(stdio, fclose_frees_the_number)
{
	struct pair p = connected_pair();
	FILE *file = CREATED(fopen("/dev/null", "w"));
	int number = fileno(file), ends[2];
	CHECKED(dup2(p.client, number));
	CHECKED(fclose(file));
	CHECKED(pipe(ends));
	EXPECT_EQ(ends[0], number);
	set_nonblocking(p.client);
	send_x(ends[1]);
	EXPECT_TEXT(ends[0], "x");
}
