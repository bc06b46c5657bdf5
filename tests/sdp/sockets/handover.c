/* A socket with unread bytes goes to a holder without the library, whatever its sender is doing. */
#include "unhooked.h"

enum { SENT = 50000, READ_BEFORE = 1000 };

/* Each way gives a stream from which to read what the new holder gets. */

static FILE *by_fdopen(int fd)
{
	return CREATED(fdopen(fd, "r"));
}

static FILE *by_exec(int fd)
{
	int ends[2];
	CHECKED(pipe2(ends, O_CLOEXEC));
	if (CHECKED(fork()) == 0) {
		CHECKED(dup2(fd, STDIN_FILENO));
		CHECKED(dup2(ends[1], STDOUT_FILENO));
		CHECKED(execve("/bin/cat", (char *[]){ "cat", NULL }, (char *[]){ NULL }));
	}
	close(ends[1]);
	close(fd);
	return by_fdopen(ends[0]);
}

static ssize_t read_inline(void *fd, char *bytes, size_t size)
{
	long got = RAW(read, (long)fd, (long)bytes, size);
	return got < 0 ? (errno = -got, -1) : got;
}

static int passed_to_self(int fd)
{
	int channel[2];
	CHECKED(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
	pass(channel[0], fd);
	close(fd);
	return pass(channel[1], -1);
}

static FILE *by_rights(int fd)
{
	cookie_io_functions_t functions = { .read = read_inline };
	return CREATED(fopencookie((void *)(long)passed_to_self(fd), "r", functions));
}

static void check_held(FILE *holder, size_t position, size_t end)
{
	char bytes[4096];
	for (size_t part; position < end; position += part) {
		part = end - position < sizeof(bytes) ? end - position : sizeof(bytes);
		note("at byte %zu of %zu", position, end);
		EXPECT_EQ(fread(bytes, 1, part, holder), part);
		EXPECT_BYTES(bytes, position, part);
	}
}

enum sender { BUSY, STOPPED, HALF_CLOSED, CLOSED, EXITED, EXITED_AT_ONCE };

#define WAYS(name, sender)                      \
	{ name ".fdopen", sender, by_fdopen },  \
	{ name ".exec", sender, by_exec },      \
	{ name ".rights", sender, by_rights }

static const struct {
	const char *name;
	enum sender sender;
	FILE *(*hand_over)(int fd);
} handovers[] = {
	WAYS("busy", BUSY),	WAYS("stopped", STOPPED), WAYS("half_closed", HALF_CLOSED),
	WAYS("closed", CLOSED), WAYS("exited", EXITED),	  WAYS("exited_at_once", EXITED_AT_ONCE),
};

static void act_as_sender(struct peer *reader, int fd, enum sender sender)
{
	send_stream(fd, 0, SENT);
	meet(reader);
	if (sender == EXITED)
		exit(0);
	if (sender == EXITED_AT_ONCE)
		_exit(0);
	if (sender == HALF_CLOSED)
		CHECKED(shutdown(fd, SHUT_WR));
	if (sender == CLOSED)
		CHECKED(close(fd));
	meet(reader);
	/* To the library, a wait past the hooks is the same as a long computation. */
	RAW(ppoll, (long)&(struct pollfd){ reader->socket, POLLIN, 0 }, 1);
	meet(reader);
	if (sender == BUSY || sender == STOPPED) {
		send_stream(fd, SENT, SENT);
		CHECKED(close(fd));
	}
}

CASES(handover, sender, handovers)
{
	int fd;
	struct peer *peer = fork_busy(&fd);
	if (peer->is_parent)
		return act_as_sender(peer, fd, row->sender);

	EXPECT_STREAM(fd, 0, READ_BEFORE);
	meet(peer);
	peer->gone = row->sender == EXITED || row->sender == EXITED_AT_ONCE;
	if (peer->gone)
		EXPECT_EXIT(peer->pid, 0);
	else
		meet(peer);
	if (row->sender == STOPPED)
		stop_child(peer);

	set_timeout(fd, SO_RCVTIMEO, PATIENCE);
	FILE *holder = row->hand_over(fd);
	check_held(holder, READ_BEFORE, SENT);
	if (row->sender == STOPPED)
		resume_child(peer);
	if (!peer->gone)
		meet(peer);
	if (row->sender == BUSY || row->sender == STOPPED)
		check_held(holder, SENT, 2 * SENT);
	EXPECT_EQ(fgetc(holder), EOF);
	EXPECT(!ferror(holder));
}

CASE(handover, full_window_of_a_stopped_sender)
{
	size_t total;
	int fd;
	struct peer *peer = fork_busy(&fd);

	if (peer->is_parent) {
		total = fill_window(fd);
		return tell(peer, &total, sizeof(total));
	}
	hear(peer, &total, sizeof(total));
	stop_child(peer);
	set_timeout(fd, SO_RCVTIMEO, PATIENCE);
	check_held(by_fdopen(fd), 0, total);
	resume_child(peer);
}

static void hand_over_after_lowering(int level, int name)
{
	struct pair p = busy_pair();
	size_t total = fill_window(p.client);
	set_option(p.client, level, name, 4096);
	close(p.client);
	FILE *holder = by_fdopen(p.server);
	check_held(holder, 0, total);
	EXPECT_EQ(fgetc(holder), EOF);
	EXPECT(!ferror(holder));
}

CASE(handover, after_the_send_buffer_has_shrunk)
{
	hand_over_after_lowering(SOL_SOCKET, SO_SNDBUF);
}

/* A sysctl can set this for every socket, unseen. */
CASE(handover, past_a_limit_on_unsent_bytes)
{
	hand_over_after_lowering(IPPROTO_TCP, TCP_NOTSENT_LOWAT);
}

/* As in a server's binary upgrade. */
CASE(handover, listener_outlives_its_first_program)
{
	const char *server = compiled("", "#include <sys/socket.h>\n#include <unistd.h>\n"
					  "int main(void) { return write(1, \"up\", 2) != 2 ||"
					  " write(accept(50, 0, 0), \"new\", 3) != 3; }");
	struct address address;
	int listener = listen_on("127.0.0.1", &address), ready[2];
	CHECKED(pipe2(ready, O_CLOEXEC));
	pid_t child = CHECKED(fork());
	if (child == 0) {
		CHECKED(dup2(ready[1], STDOUT_FILENO));
		CHECKED(dup2(listener, 50));
		CHECKED(execl(server, server, NULL));
	}
	EXPECT_EQ(read(ready[0], (char[2]){ 0 }, 2), 2);
	close(listener);
	EXPECT_TEXT(connect_to(&address), "new");
	EXPECT_EXIT(child, 0);
}

CASE(handover, both_ends_with_full_windows)
{
	struct pair p = busy_pair();
	size_t out = fill_window(p.client), back = fill_window(p.server);
	FILE *server = by_fdopen(p.server), *client = by_fdopen(p.client);
	check_held(server, 0, out);
	check_held(client, 0, back);
	ping_pong(p, ROUNDS);
}

CASE(handover, again_and_again)
{
	struct pair p = connected_pair();
	for (size_t round = 0; round < 8; round++) {
		ping_pong(p, ROUNDS);
		send_stream(p.client, round, 3000);
		p.server = passed_to_self(p.server);
		EXPECT_STREAM(p.server, round, 3000);
	}
}

/* Neither address is 127.0.0.1, so that a stand-in for the socket would show. */
CASE(handover, keeps_the_addresses_and_options)
{
	struct address to, from = address_of("127.0.0.9", 0);
	struct pair p = pair_from(listen_on("127.0.0.7", &to), &to, &from);

	set_option(p.server, IPPROTO_TCP, TCP_KEEPIDLE, 1234);
	ping_pong(p, ROUNDS);
	send_text(p.client, "unread");
	int passed = passed_to_self(p.server);
	EXPECT(same(NAME(getsockname, passed), to));
	EXPECT(same(NAME(getpeername, passed), from));
	EXPECT_EQ(get_option(passed, IPPROTO_TCP, TCP_KEEPIDLE), 1234);

	struct address seen = { .length = sizeof(seen.v6) };
	EXPECT_EQ(RAW(getpeername, passed, (long)&seen.any, (long)&seen.length), 0);
	EXPECT(same(seen, from));
	EXPECT_TEXT(passed, "unread");
}
