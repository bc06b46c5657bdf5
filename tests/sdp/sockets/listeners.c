/* Options of a listener that decide when a connection is accepted, and by whom. */
#include "sockets.h"

/* As Apache sets it. The kernel holds a connection back until bytes come on it. */
CASE(listen, deferred_accept)
{
	struct address address;
	int listener = listen_on("127.0.0.1", &address);

	set_option(listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, 30);
	int client = connect_to(&address);
	EXPECT(!becomes_readable(listener, QUIET));
	send_text(client, "request");
	await_event(listener, POLLIN);
	int server = CHECKED(accept(listener, NULL, NULL));
	EXPECT_TEXT(server, "request");
	ping_pong((struct pair){ client, server }, ROUNDS);
}

static int listen_beside_others(struct address *address)
{
	int fd = tcp_socket(AF_INET);
	set_option(fd, SOL_SOCKET, SO_REUSEPORT, 1);
	CHECKED(bind(fd, &address->any, address->length));
	CHECKED(getsockname(fd, &address->any, &address->length));
	CHECKED(listen(fd, 64));
	return fd;
}

static void serve_one_by_one(int listener)
{
	for (;;) {
		int fd = CHECKED(accept(listener, NULL, NULL));
		echo(fd, fd);
		close(fd);
	}
}

CASE(listen, siblings_on_one_port)
{
	struct address address = address_of("127.0.0.1", 0);
	struct peer *siblings[3];

	for (size_t i = 0; i < COUNT(siblings); i++) {
		int listener = listen_beside_others(&address);
		siblings[i] = fork_peer();
		if (siblings[i]->is_parent)
			serve_one_by_one(listener);
		close(listener);
	}
	/* One sibling fewer each time, so that the kernel's choice changes. */
	for (size_t i = 0; i < COUNT(siblings); i++) {
		for (int round = 0; round < 6; round++) {
			int client = connect_to(&address);
			EXPECT_ECHO(client);
			close(client);
		}
		kill_child(siblings[i]);
	}
}
