/* A port, a descriptor's number or a socket is used again, and keeps nothing of its past. */
#include "epoll.h"
#include "unhooked.h"

/* Each gives the lowest free number, open for writing, and another from which to read that back. */

static struct pair new_file(void)
{
	char path[] = "/tmp/softib-sockets-XXXXXX";
	int reader = CHECKED(mkstemp(path));
	int moved = CHECKED(fcntl(reader, F_DUPFD, HIGH_FD));
	close(reader);
	int writer = open(path, O_WRONLY);
	unlink(path);
	return (struct pair){ CHECKED(writer), moved };
}

static struct pair new_memory_file(void)
{
	char path[32];
	int writer = CHECKED(memfd_create("reuse", 0));
	snprintf(path, sizeof(path), "/proc/self/fd/%d", writer);
	return (struct pair){ writer, CHECKED(open(path, O_RDONLY)) };
}

static struct pair new_unix_pair(void)
{
	int ends[2];
	CHECKED(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	return (struct pair){ ends[0], ends[1] };
}

/* libc opens this one by itself. */
static struct pair new_stream(void)
{
	char path[32];
	int writer = fileno(CREATED(tmpfile()));
	snprintf(path, sizeof(path), "/proc/self/fd/%d", writer);
	return (struct pair){ writer, CHECKED(open(path, O_RDONLY)) };
}

static struct address waiting_address;
static int waiting_listener;

static struct pair new_connection(void)
{
	int client = connect_to(&waiting_address);
	return (struct pair){ client, CHECKED(accept(waiting_listener, NULL, NULL)) };
}

static const struct {
	const char *name;
	struct pair (*make)(void);
} successors[] = {
	{ "file", new_file },	 { "memfd", new_memory_file },	   { "unix", new_unix_pair },
	{ "stdio", new_stream }, { "connection", new_connection },
};

CASES(reuse, number_after_an_unseen_close, successors)
{
	waiting_listener = listen_on("127.0.0.1", &waiting_address);
	struct pair old = new_connection();

	ping_pong(old, ROUNDS);
	EXPECT_EQ(RAW(close, old.client), 0);
	struct pair new = row->make();
	EXPECT_EQ(new.client, old.client);
	set_timeout(old.server, SO_RCVTIMEO, PATIENCE);
	send_text(new.client, "for the successor");
	EXPECT_EOF(old.server);
	EXPECT_TEXT(new.server, "for the successor");
}

CASE(reuse, number_of_a_socket_with_unread_bytes)
{
	waiting_listener = listen_on("127.0.0.1", &waiting_address);
	struct pair old = new_connection();
	int epoll = epoll_on(old.client, EPOLLIN);

	ping_pong(old, ROUNDS);
	send_text(old.server, "stale");
	await_event(old.client, POLLIN);
	CHECKED(close(old.client));
	struct pair new = new_connection();
	EXPECT_EQ(new.client, old.client);
	EXPECT_EMPTY(new.client);
	ping_pong(new, ROUNDS);
	send_x(new.server);
	await_event(new.client, POLLIN);
	EXPECT_NO_EVENT(epoll);
	EXPECT_FAILS(read(old.server, &(char){ 0 }, 1), ECONNRESET);
}

/* Every dead server's end stays open, with the same four addresses as the live one. */
CASE(reuse, ports_of_busy_connections)
{
	struct address to, from = address_of("127.0.0.1", 0);
	int listener = listen_on("127.0.0.1", &to), dead[5];

	for (size_t i = 0; i < COUNT(dead); i++) {
		struct pair p = pair_from(listener, &to, &from);
		ping_pong(p, ROUNDS);
		send_stream(p.client, i * 100, 100);
		AWAIT(unread(p.server) == 100);
		close_with_reset(p.client);
		await_event(p.server, POLLHUP);
		dead[i] = p.server;
	}
	for (size_t i = 0; i < COUNT(dead); i++) {
		EXPECT_STREAM(dead[i], i * 100, 100);
		EXPECT_FAILS(read(dead[i], &(char){ 0 }, 1), ECONNRESET);
	}
}

/* AF_UNSPEC dissolves a connection. The socket keeps its cookie for the next one. */
CASE(reuse, socket_after_a_disconnect)
{
	struct pair old = busy_pair();
	struct address address;
	int listener = listen_on("127.0.0.1", &address);

	send_text(old.server, "stale");
	await_event(old.client, POLLIN);
	CHECKED(connect(old.client, &(struct sockaddr){ .sa_family = AF_UNSPEC }, sizeof(struct sockaddr)));
	CHECKED(connect(old.client, &address.any, address.length));
	struct pair new = { old.client, CHECKED(accept(listener, NULL, NULL)) };
	EXPECT_EMPTY(new.client);
	ping_pong(new, ROUNDS);
	EXPECT_FAILS(read(old.server, &(char){ 0 }, 1), ECONNRESET);
}
