/* Seeded random traffic in both directions, across the move to SDP and back. */
#include "epoll.h"

enum { CONNECTIONS = 60 };

/* One direction of one end. */
struct flow {
	int fd, epoll;
	uint64_t seed;
	size_t length;
	bool disturbs;
};

static uint64_t draw(struct flow *flow, uint64_t below)
{
	return (flow->seed = scramble(flow->seed + 1)) % below;
}

static size_t draw_size(struct flow *flow, size_t most)
{
	size_t size = 1 + draw(flow, (size_t)1 << draw(flow, 18));
	return size < most ? size : most;
}

static void await_ready(struct flow *flow, short event)
{
	if (draw(flow, 2))
		return await_event(flow->fd, event);
	EXPECT_EQ(TEMP_FAILURE_RETRY(epoll_wait(flow->epoll, &(struct epoll_event){ 0 }, 1, PATIENCE_MS)), 1);
}

/* Each of these changes something under libsdp, and nothing for TCP. */
static void disturb(struct flow *flow)
{
	pid_t child;
	switch (flow->disturbs ? draw(flow, 120) : 3) {
	case 0:
		if ((child = CHECKED(fork())) == 0)
			_exit(0);
		return EXPECT_EXIT(child, 0);
	case 1:
		return set_option(flow->fd, SOL_SOCKET, SO_TIMESTAMP, 1);
	case 2:
		return close_fd(CHECKED(dup(flow->fd)));
	}
}

static void *write_flow(void *argument)
{
	struct flow *flow = argument;
	for (size_t done = 0; done < flow->length; disturb(flow)) {
		size_t size = draw_size(flow, flow->length - done);
		ssize_t sent = send(flow->fd, stream_at(done), size, draw(flow, 2) * MSG_DONTWAIT);
		if (sent < 0 && errno == EAGAIN)
			await_ready(flow, POLLOUT);
		else
			done += CHECKED(sent);
	}
	CHECKED(shutdown(flow->fd, SHUT_WR));
	return NULL;
}

static void read_flow(struct flow *flow)
{
	static const int choices[] = { 0, MSG_DONTWAIT, MSG_DONTWAIT, MSG_WAITALL, MSG_PEEK };
	static char bytes[128 * KIB];
	for (size_t done = 0;; disturb(flow)) {
		int flags = choices[draw(flow, COUNT(choices))];
		ssize_t got = recv(flow->fd, bytes, draw_size(flow, sizeof(bytes)), flags);
		if (got < 0 && errno == EAGAIN && flags == MSG_DONTWAIT) {
			await_ready(flow, POLLIN);
			continue;
		}
		if (CHECKED(got) == 0)
			return EXPECT_EQ(done, flow->length);
		EXPECT_BYTES(bytes, done, got);
		done += flags == MSG_PEEK ? 0 : got;
	}
}

/* SEED chooses other traffic. */
CASE(stress, duplex)
{
	struct address address;
	int listener = listen_on("127.0.0.1", &address);
	bool side = fork_peer()->is_parent;
	uint64_t first = atoi(getenv("SEED") ?: "0") * CONNECTIONS;
	for (uint64_t seed = first; seed < first + CONNECTIONS; seed++) {
		note("connection %llu", (unsigned long long)seed);
		int fd = side ? connect_to(&address) : CHECKED(accept(listener, NULL, NULL));
		struct flow flows[2];
		pthread_t writer;
		set_timeout(fd, SO_RCVTIMEO, PATIENCE);
		for (int writes = 0; writes < 2; writes++) {
			struct flow *flow = &flows[writes];
			uint32_t events = (writes ? EPOLLOUT : EPOLLIN) | (seed % 2 ? EPOLLET : 0);
			*flow = (struct flow){ fd, epoll_on(fd, events), seed * 2 + (side ^ writes),
					       .disturbs = seed % 3 };
			/* SDP wants to have seen a wait on each instance. This one takes no edge. */
			CHECKED(poll(&(struct pollfd){ flow->epoll, POLLIN, 0 }, 1, 0));
			size_t most = 8 * MIB >> draw(flow, 6);
			flow->length = draw(flow, most);
			flow->seed += writes;
		}
		EXPECT_OK(pthread_create(&writer, NULL, write_flow, &flows[1]));
		read_flow(&flows[0]);
		join(writer);
		close(flows[0].epoll);
		close(flows[1].epoll);
		close(fd);
	}
}
