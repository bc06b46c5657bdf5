/* Many sockets of one epoll instance become ready together. */
#include "epoll.h"

/* More than a Unix datagram socket queues by default, which is 11. */
enum { SOCKETS = 30 };

static struct pair pairs[SOCKETS];

static int watch_idle_pairs(uint32_t events)
{
	int epoll = CHECKED(epoll_create1(0));
	for (int i = 0; i < SOCKETS; i++) {
		pairs[i] = busy_pair();
		CHECKED(control(epoll, EPOLL_CTL_ADD, pairs[i].server, events));
	}
	EXPECT_EQ(epoll_wait(epoll, &(struct epoll_event){ 0 }, 1, QUIET_MS), 0);
	return epoll;
}

static void shuffle_pairs(uint64_t seed)
{
	for (int i = 1; i < SOCKETS; i++) {
		int other = scramble(seed * SOCKETS + i) % (i + 1);
		struct pair held = pairs[i];
		pairs[i] = pairs[other];
		pairs[other] = held;
	}
}

static const struct {
	const char *name;
	uint32_t events;
} triggers[] = { { "level", EPOLLIN }, { "edge", EPOLLIN | EPOLLET } };

/* No standard promises this order, but Redis's own tests rely on it. */
CASES(epoll, order_of_arrival, triggers)
{
	int epoll = watch_idle_pairs(row->events);
	struct epoll_event got[SOCKETS];

	for (int round = 0; round < 4; round++) {
		shuffle_pairs(round);
		for (int i = 0; i < SOCKETS; i++) {
			send_x(pairs[i].client);
			AWAIT(unread(pairs[i].server) == 1);
		}
		note("round %d", round);
		EXPECT_EQ(epoll_wait(epoll, got, SOCKETS, PATIENCE_MS), SOCKETS);
		for (int i = 0; i < SOCKETS; i++) {
			EXPECT_EQ(got[i].data.u64, pairs[i].server);
			EXPECT_TEXT(pairs[i].server, "x");
		}
		EXPECT_NO_EVENT(epoll);
	}
}

/* The waiter is stopped in its sleep, so that all the wake-ups pile up. */
CASES(epoll, idle_sockets_wake_at_once, triggers)
{
	struct peer *peer = fork_peer();
	struct address address;
	int listener = -1, epoll = CHECKED(epoll_create1(0)), ends[SOCKETS];

	if (peer->is_parent) {
		listener = listen_on("127.0.0.1", &address);
		tell(peer, &address, sizeof(address));
	} else {
		hear(peer, &address, sizeof(address));
	}
	for (int i = 0; i < SOCKETS; i++) {
		ends[i] = peer->is_parent ? CHECKED(accept(listener, NULL, NULL)) : connect_to(&address);
		take_turns(peer, ends[i], ROUNDS);
		if (peer->is_parent)
			CHECKED(control(epoll, EPOLL_CTL_ADD, ends[i], row->events));
	}
	meet(peer);
	if (!peer->is_parent) {
		sleep_for(QUIET);
		stop_child(peer);
		for (int i = 0; i < SOCKETS; i++)
			send_x(ends[i]);
		return resume_child(peer);
	}
	for (int served = 0; served < SOCKETS; served++) {
		struct epoll_event event;
		int64_t start = now();
		EXPECT_EQ(TEMP_FAILURE_RETRY(epoll_wait(epoll, &event, 1, PATIENCE_MS)), 1);
		/* A missed wake-up finds its byte when the time is up. */
		EXPECT_LE(now() - start, PATIENCE - 1);
		EXPECT_TEXT(event.data.u64, "x");
	}
	EXPECT_NO_EVENT(epoll);
}
