/* Reads, writes and closes that go past the hooks, on a socket that otherwise goes through them. */
#include "unhooked.h"

#include <dlfcn.h>

struct calls {
	ssize_t (*read)(int, void *, size_t);
	ssize_t (*write)(int, const void *, size_t);
	int (*close)(int);
	int (*dup)(int);
};

static ssize_t raw_read(int fd, void *to, size_t size) { return RAW(read, fd, (long)to, size); }
static ssize_t raw_write(int fd, const void *from, size_t size) { return RAW(write, fd, (long)from, size); }
static int raw_close(int fd) { return RAW(close, fd); }
static int raw_dup(int fd) { return RAW(dup, fd); }

static struct calls inline_calls(void)
{
	return (struct calls){ raw_read, raw_write, raw_close, raw_dup };
}

/* As Python's ctypes finds them. */
static struct calls calls_of_libc(void)
{
	void *libc = CREATED(dlopen("libc.so.6", RTLD_LAZY));
	return (struct calls){ dlsym(libc, "read"), dlsym(libc, "write"), dlsym(libc, "close"),
			       dlsym(libc, "dup") };
}

static const struct {
	const char *name;
	struct calls (*find)(void);
} routes[] = { { "inline", inline_calls }, { "dlsym", calls_of_libc } };

static void check_reads(struct calls calls)
{
	struct pair p = busy_pair();
	char byte;

	send_text(p.client, "abc");
	EXPECT_TEXT(p.server, "a");
	EXPECT_EQ(calls.read(p.server, &byte, 1), 1);
	EXPECT_EQ(byte, 'b');
	EXPECT_TEXT(p.server, "c");
	EXPECT_EMPTY(p.server);
	ping_pong(p, ROUNDS);
}

static void check_writes(struct calls calls)
{
	struct pair p = busy_pair();

	for (int round = 0; round < ROUNDS; round++) {
		send_text(p.client, "a");
		EXPECT_EQ(calls.write(p.client, "b", 1), 1);
		send_text(p.client, "c");
		EXPECT_TEXT(p.server, "abc");
	}
	ping_pong(p, ROUNDS);
}

CASES(unhooked, read_between_reads, routes)
{
	check_reads(row->find());
}

CASES(unhooked, write_between_writes, routes)
{
	check_writes(row->find());
}

/* As PHP loads its extensions. */
CASE(unhooked, deeply_bound_plugin)
{
	const char *source = "#include <unistd.h>\nvoid *calls[] = { read, write, close, dup };";
	void *plugin = CREATED(dlopen(compiled("-shared -fPIC", source), RTLD_NOW | RTLD_DEEPBIND));
	struct calls *calls = CREATED(dlsym(plugin, "calls"));
	check_reads(*calls);
	check_writes(*calls);
}

/* The sender makes no further call, so it cannot be the one to notice. */
CASE(unhooked, read_is_blocked_before_the_bytes_come)
{
	char byte;
	int fd;
	struct peer *peer = fork_busy(&fd);

	if (peer->is_parent) {
		sleep_for(QUIET);
		return send_x(fd);
	}
	EXPECT_EQ(raw_read(fd, &byte, 1), 1);
	EXPECT_EQ(byte, 'x');
}

static void send_x_inline(int fd)
{
	EXPECT_EQ(raw_write(fd, "x", 1), 1);
}

CASE(unhooked, write_wakes_a_reader)
{
	struct pair p = busy_pair();
	later(send_x_inline, p.client);
	EXPECT_TEXT(p.server, "x");
	ping_pong(p, ROUNDS);
}

CASE(unhooked, write_before_the_move)
{
	struct pair p = connected_pair();
	send_x_inline(p.client);
	for (size_t i = 0; i < ROUNDS; i++) {
		send_stream(p.client, i, 1);
		send_stream(p.server, i, 1);
	}
	EXPECT_TEXT(p.server, "x");
	EXPECT_STREAM(p.server, 0, ROUNDS);
	EXPECT_STREAM(p.client, 0, ROUNDS);
	ping_pong(p, ROUNDS);
}

CASES(unhooked, close_comes_after_the_bytes, routes)
{
	struct pair p = busy_pair();
	send_text(p.client, "last");
	EXPECT_EQ(row->find().close(p.client), 0);
	EXPECT_TEXT(p.server, "last");
	EXPECT_EOF(p.server);
}

CASE(unhooked, shutdown_comes_after_the_bytes)
{
	struct pair p = busy_pair();
	send_text(p.client, "last");
	EXPECT_EQ(RAW(shutdown, p.client, SHUT_WR), 0);
	EXPECT_TEXT(p.server, "last");
	EXPECT_EOF(p.server);
	send_x(p.server);
	EXPECT_TEXT(p.client, "x");
}

CASES(unhooked, copy_outlives_the_original, routes)
{
	struct pair p = busy_pair();
	send_text(p.client, "early");
	int copy = row->find().dup(p.server);
	EXPECT_GE(copy, 0);
	CHECKED(close(p.server));
	EXPECT_TEXT(copy, "early");
	ping_pong((struct pair){ p.client, copy }, ROUNDS);
	CHECKED(close(copy));
	EXPECT_EOF(p.client);
}

CASES(unhooked, bytes_come_before_an_unseen_close, routes)
{
	struct pair p = busy_pair();
	struct calls calls = row->find();
	char text[8];
	send_text(p.client, "last");
	EXPECT_EQ(calls.close(p.client), 0);
	EXPECT_EQ(calls.read(p.server, text, sizeof(text)), 4);
	EXPECT_EQ(memcmp(text, "last", 4), 0);
	EXPECT_EQ(calls.read(p.server, text, sizeof(text)), 0);
}

/* Gives a socket whose peer has sent MIB / 16 bytes of the stream, and has then been killed. */
static int orphan_with_bytes_unread(void)
{
	int fd;
	struct peer *peer = fork_busy(&fd);
	if (peer->is_parent)
		send_stream(fd, 0, MIB / 16);
	meet(peer);
	if (peer->is_parent)
		pause();
	kill_child(peer);
	return fd;
}

CASE(unhooked, bytes_of_a_killed_sender)
{
	static char bytes[MIB];
	int fd = orphan_with_bytes_unread();
	EXPECT_EQ(RAW(recvfrom, fd, (long)bytes, sizeof(bytes), MSG_WAITALL), MIB / 16);
	EXPECT_BYTES(bytes, 0, MIB / 16);
}

CASE(unhooked, stdio_gets_the_bytes_of_a_killed_sender)
{
	static char bytes[MIB];
	FILE *stream = CREATED(fdopen(orphan_with_bytes_unread(), "r"));
	EXPECT_EQ(fread(bytes, 1, sizeof(bytes), stream), MIB / 16);
	EXPECT_BYTES(bytes, 0, MIB / 16);
	EXPECT_EQ(ferror(stream), 0);
}

/* Whoever closes that socket last would wait for a reader that never comes. */
CASE(unhooked, killed_sender_that_lingers_holds_up_nobody)
{
	int fd;
	struct peer *peer = fork_busy(&fd);
	if (peer->is_parent) {
		struct linger linger = { .l_onoff = 1, .l_linger = 600 };
		CHECKED(setsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger)));
		fill_window(fd);
	}
	meet(peer);
	if (peer->is_parent)
		pause();
	kill_child(peer);
	sleep_for(QUIET);
	check_reads(inline_calls());
}

CASES(unhooked, closed_copy_does_not_delay_the_last_close, routes)
{
	struct pair p = busy_pair();
	int copy = CHECKED(dup(p.client));
	EXPECT_EQ(row->find().close(p.client), 0);
	ping_pong((struct pair){ copy, p.server }, 1);
	close_with_reset(copy);
	EXPECT_FAILS(recv(p.server, &(char){ 0 }, 1, MSG_DONTWAIT), ECONNRESET);
}

CASE(unhooked, killed_sender_with_bytes_unread_resets)
{
	char byte;
	int fd;
	struct peer *peer = fork_busy(&fd);
	if (!peer->is_parent)
		send_text(fd, "never read");
	meet(peer);
	if (peer->is_parent)
		send_x(fd);
	meet(peer);
	if (peer->is_parent)
		pause();
	kill_child(peer);
	EXPECT_EQ(raw_read(fd, &byte, 1), 1);
	EXPECT_FAILS(read(fd, &byte, 1), ECONNRESET);
}
