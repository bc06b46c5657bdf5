/* Making connections, and their addresses in each family. */
#include "sockets.h"

#include <dlfcn.h>

static void start_connecting(int fd, const struct address *address)
{
	set_nonblocking(fd);
	EXPECT_FAILS(connect(fd, &address->any, address->length), EINPROGRESS);
	await_event(fd, POLLOUT);
}

CASE(connect, nonblocking)
{
	struct address address;
	int listener = listen_on("127.0.0.1", &address), client = tcp_socket(AF_INET);
	start_connecting(client, &address);
	EXPECT_EQ(get_option(client, SOL_SOCKET, SO_ERROR), 0);
	/* Linux reports the success to one more call. */
	CHECKED(connect(client, &address.any, address.length));
	EXPECT_FAILS(connect(client, &address.any, address.length), EISCONN);
	int server = CHECKED(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
	EXPECT_EQ(fcntl(server, F_GETFD), FD_CLOEXEC);
	for (int round = 0; round < 2 * ROUNDS; round++) {
		int from = round % 2 ? server : client, to = round % 2 ? client : server;
		EXPECT_FAILS(read(to, &(char){ 0 }, 1), EAGAIN);
		send_x(from);
		await_event(to, POLLIN);
		EXPECT_TEXT(to, "x");
	}
}

static int write_before_accept(int *listener)
{
	struct address address;
	*listener = listen_on("127.0.0.1", &address);
	int client = connect_to(&address);
	for (size_t round = 0; round < ROUNDS; round++)
		send_stream(client, round * 100, 100);
	return client;
}

CASE(connect, write_before_accept)
{
	int listener, client = write_before_accept(&listener);
	int server = CHECKED(accept(listener, NULL, NULL));
	EXPECT_STREAM(server, 0, ROUNDS * 100);
	ping_pong((struct pair){ client, server }, ROUNDS);
}

CASE(connect, close_before_accept)
{
	int listener;
	close(write_before_accept(&listener));
	int server = CHECKED(accept(listener, NULL, NULL));
	EXPECT_STREAM(server, 0, ROUNDS * 100);
	EXPECT_EOF(server);
}

CASE(connect, never_accepted)
{
	int listener, client = write_before_accept(&listener);
	close(listener);
	EXPECT_FAILS(read(client, &(char){ 0 }, 1), ECONNRESET);
}

static int bound_to(const struct address *address)
{
	int fd = tcp_socket(AF_INET);
	CHECKED(bind(fd, &address->any, address->length));
	return fd;
}

/* A server restarts with a connection in its backlog, and the next has the same two ports. */
static void reuse_ports(__typeof__(connect) *connect_again)
{
	struct address server, client;
	char ip[INET_ADDRSTRLEN];

	/* An address of its own, so that nobody takes the ports in between. */
	sprintf(ip, "127.77.%d.%d", getpid() >> 7 & 255, 1 + (getpid() & 127));
	int listener = listen_on(ip, &server), fd = bind_to(ip, &client);
	CHECKED(connect(fd, &server.any, server.length));
	send_text(fd, "old");
	close(listener);
	await_event(fd, POLLHUP);
	close(fd);

	listener = bound_to(&server);
	CHECKED(listen(listener, 1));
	fd = bound_to(&client);
	CHECKED(connect_again(fd, &server.any, server.length));
	send_text(fd, "new");
	EXPECT_TEXT(CHECKED(accept(listener, NULL, NULL)), "new");
}

CASE(connect, same_ports_after_a_restart)
{
	reuse_ports(connect);
}

CASE(connect, same_ports_after_a_restart_by_a_plain_client)
{
	reuse_ports(dlsym(dlopen("libc.so.6", RTLD_LAZY), "connect"));
}

/* The port is bound, so it is nobody else's, but not listening. */
CASE(connect, refused)
{
	struct address address;
	bind_to("127.0.0.1", &address);
	int fd = tcp_socket(AF_INET);
	EXPECT_FAILS(connect(fd, &address.any, address.length), ECONNREFUSED);
	EXPECT_FAILS(read(fd, &(char){ 0 }, 1), ENOTCONN);
	fd = tcp_socket(AF_INET);
	start_connecting(fd, &address);
	EXPECT_EQ(state_of(fd), READABLE | WRITABLE | POLLRDHUP | POLLHUP | POLLERR);
	EXPECT_EQ(get_option(fd, SOL_SOCKET, SO_ERROR), ECONNREFUSED);
}

/* A mapped address gives mixed families without listening beyond loopback. */
static const struct family {
	const char *name, *server, *client;
} families[] = {
	{ "ipv4", "127.0.0.1", "127.0.0.1" },
	{ "ipv6", "::1", "::1" },
	{ "ipv4_to_dual", "::ffff:127.0.0.1", "127.0.0.1" },
	{ "dual_to_ipv4", "127.0.0.1", "::ffff:127.0.0.1" },
};

static struct pair pair_in(const struct family *family, in_port_t *port)
{
	struct address address;
	int listener = listen_on(family->server, &address);
	address = address_of(family->client, *port = address.v4.sin_port);
	int client = connect_to(&address);
	return warmed((struct pair){ client, CHECKED(accept(listener, NULL, NULL)) });
}

CASES(family, names, families)
{
	in_port_t port;
	struct pair p = pair_in(row, &port);
	ping_pong(p, ROUNDS);
	struct address client = NAME(getsockname, p.client);
	EXPECT(same(client, address_of(row->client, client.v4.sin_port)));
	EXPECT(same(NAME(getpeername, p.server), address_of(row->server, client.v4.sin_port)));
	EXPECT(same(NAME(getsockname, p.server), address_of(row->server, port)));
	EXPECT(same(NAME(getpeername, p.client), address_of(row->client, port)));
	EXPECT_EQ(get_option(p.client, SOL_SOCKET, SO_DOMAIN), client.any.sa_family);
	EXPECT_EQ(get_option(p.client, SOL_SOCKET, SO_PROTOCOL), IPPROTO_TCP);
}

static void echo_and_close(int fd)
{
	echo(fd, fd);
	close(fd);
}

CASES(family, traffic, families)
{
	struct pair p = pair_in(row, &(in_port_t){ 0 });
	start_thread(echo_and_close, p.server);
	for (int round = 0; round < 10; round++)
		EXPECT_ECHO(p.client);
	CHECKED(shutdown(p.client, SHUT_WR));
	EXPECT_EOF(p.client);
}

/* Only the server's end of the first connection is busy enough to want SDP, and stays open. */
CASE(connect, addresses_of_a_reset_connection_are_used_again)
{
	struct address to, from = address_of("127.0.0.1", 0);
	int listener = listen_on("127.0.0.1", &to);
	struct pair old = pair_from(listener, &to, &from);

	send_stream(old.client, 0, ROUNDS);
	for (int i = 0; i < ROUNDS; i++)
		EXPECT_STREAM(old.server, i, 1);
	close_with_reset(old.client);

	struct pair new = pair_from(listener, &to, &from);
	for (int i = 0; i < ROUNDS; i++)
		send_stream(new.client, i, 1);
	EXPECT_STREAM(new.server, 0, ROUNDS);
	EXPECT_FAILS(read(old.server, &(char){ 0 }, 1), ECONNRESET);
}
