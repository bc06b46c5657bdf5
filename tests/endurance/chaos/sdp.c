/* TCP sockets under libsdp. The server checks a stream, and answers with as much of another. */
#include "chaos.h"

#include <netinet/tcp.h>
#include <sys/epoll.h>

/* Each direction starts at a place in the noise that the client's port gives. */
struct connection {
	int socket;
	uint64_t read_at, write_at;
	size_t owed;
};

static struct connection begin(int socket, const struct sockaddr_in *client, bool is_server)
{
	uint64_t starts[] = { mix(client->sin_port) >> 1, mix(~client->sin_port) >> 1 };

	CHECK(setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)) == 0);
	return (struct connection){ socket, starts[is_server], starts[!is_server], 0 };
}

/* Gives 0 for a connection that has ended, and -1 if the call would block. */
static ssize_t outcome(ssize_t moved)
{
	if (moved >= 0 || errno == EAGAIN)
		return moved;
	CHECK(errno == ECONNRESET || errno == EPIPE);
	return 0;
}

static ssize_t take(struct connection *connection, size_t most)
{
	static char buffer[LONGEST];
	ssize_t length = outcome(read(connection->socket, buffer, most));

	if (length > 0) {
		CHECK(!memcmp(buffer, noise + connection->read_at % NOISE_PERIOD, length));
		connection->read_at += length;
	}
	return length;
}

static ssize_t give(struct connection *connection, size_t most)
{
	const char *bytes = noise + connection->write_at % NOISE_PERIOD;
	ssize_t length = outcome(write(connection->socket, bytes, most < LONGEST ? most : LONGEST));

	if (length > 0)
		connection->write_at += length;
	return length;
}

static void watch(int epoll, int operation, struct connection *connection)
{
	struct epoll_event event = { EPOLLIN | (connection->owed ? EPOLLOUT : 0), { connection } };
	CHECK(epoll_ctl(epoll, operation, connection->socket, &event) == 0);
}

static bool answer(int epoll, struct connection *connection)
{
	bool did_owe = connection->owed;
	ssize_t length = take(connection, random_below(4) ? LONGEST : 1 + random_below(LONGEST));

	if (length == 0)
		return false;
	connection->owed += length > 0 ? length : 0;
	if (connection->owed) {
		if ((length = give(connection, connection->owed)) == 0)
			return false;
		connection->owed -= length > 0 ? length : 0;
	}
	if (did_owe != !!connection->owed)
		watch(epoll, EPOLL_CTL_MOD, connection);
	return true;
}

static void serve(void)
{
	struct connection listener = { .socket = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0) };
	int epoll = epoll_create1(0);

	CHECK(setsockopt(listener.socket, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)) == 0);
	CHECK(bind(listener.socket, (void *)&address, sizeof address) == 0);
	CHECK(listen(listener.socket, 64) == 0);
	watch(epoll, EPOLL_CTL_ADD, &listener);
	announce_ready();
	for (;;) {
		struct epoll_event event;
		struct sockaddr_in client;

		/* A stop and a continuation interrupt it. */
		if (epoll_wait(epoll, &event, 1, -1) != 1) {
			CHECK(errno == EINTR);
			continue;
		}
		offer_strike();
		struct connection *connection = event.data.ptr;
		if (connection == &listener) {
			int socket = accept4(listener.socket, (void *)&client,
					     &(socklen_t){ sizeof client }, SOCK_NONBLOCK);
			CHECK(socket >= 0 && (connection = malloc(sizeof *connection)));
			*connection = begin(socket, &client, true);
			watch(epoll, EPOLL_CTL_ADD, connection);
		} else if (!answer(epoll, connection)) {
			close(connection->socket);
			free(connection);
		}
	}
}

static bool exchange(struct connection *connection)
{
	size_t length = length_of(random_below(UINT64_MAX));
	ssize_t moved = 1;

	for (size_t left = length; left > 0; left -= moved)
		if ((moved = give(connection, left)) <= 0)
			return false;
	if (random_below(2))
		CHECK(poll(&(struct pollfd){ connection->socket, POLLIN, 0 }, 1, -1) == 1);
	for (size_t left = length; left > 0; left -= moved)
		if ((moved = take(connection, left)) <= 0)
			return false;
	count_exchange(2 * length);
	return true;
}

static bool visit_server(void)
{
	int own = socket(AF_INET, SOCK_STREAM, 0);
	bool is_whole = connect(own, (void *)&address, sizeof address) == 0;
	struct sockaddr_in client;

	if (is_whole) {
		CHECK(getsockname(own, (void *)&client, &(socklen_t){ sizeof client }) == 0);
		struct connection connection = begin(own, &client, false);
		for (int left = random_below(200); is_whole && left > 0; left--) {
			offer_strike();
			is_whole = exchange(&connection);
		}
	}
	close(own);
	return is_whole;
}

const struct service by_sdp = { "sdp", NULL, serve, visit_server };
