/* Options and counters that speak of the bytes, whichever way those go. */
#include "sockets.h"

#include <linux/sockios.h>

static int unacknowledged(int fd)
{
	int count;
	CHECKED(ioctl(fd, SIOCOUTQ, &count));
	return count;
}

/* The fields of the kernel's tcp_info that matter here. Older glibcs' ends before the counts. */
struct info {
	char before_times[44];
	uint32_t last_data_sent, last_ack_sent, last_data_recv;
	char before_counts[64];
	uint64_t bytes_acked, bytes_received;
};

static struct info info_of(int fd)
{
	struct info info;
	socklen_t length = sizeof(info);
	CHECKED(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &length));
	EXPECT_EQ(length, sizeof(info));
	return info;
}

CASE(counters, output_queue_of_a_full_window)
{
	struct pair p = busy_pair();
	size_t total = fill_window(p.client);

	EXPECT_GE(unacknowledged(p.client), 1);
	AWAIT((size_t)(unacknowledged(p.client) + unread(p.server)) == total);
	EXPECT_STREAM(p.server, 0, total);
	AWAIT(unacknowledged(p.client) == 0);
}

/* Programs wait for this before they close, and the peer need not read for it to come. */
CASE(counters, output_queue_empties_without_a_read)
{
	struct pair p = busy_pair();
	send_text(p.client, "unread");
	while (unacknowledged(p.client) > 0)
		sleep_for(MS);
	EXPECT_EQ(unread(p.server), strlen("unread"));
}

CASE(counters, bytes_in_tcp_info)
{
	struct address to, from = address_of("127.0.0.1", 0);
	struct pair p = pair_from(listen_on("127.0.0.1", &to), &to, &from);

	ping_pong(p, ROUNDS);
	send_stream(p.client, 0, 30000);
	EXPECT_STREAM(p.server, 0, 30000);
	EXPECT_EQ(info_of(p.server).bytes_received, ROUNDS + 30000);
	EXPECT_EQ(info_of(p.client).bytes_received, ROUNDS);
	/* The SYN counts as one. */
	AWAIT(info_of(p.client).bytes_acked == 1 + ROUNDS + 30000);

	/* A hand-over must not make these count twice. */
	send_stream(p.client, 0, 500);
	CREATED(fdopen(p.server, "r"));
	EXPECT_STREAM(p.server, 0, 500);
	EXPECT_EQ(info_of(p.server).bytes_received, ROUNDS + 30500);
	AWAIT(info_of(p.client).bytes_acked == 1 + ROUNDS + 30500);
}

CASE(counters, activity_in_tcp_info)
{
	enum { IDLE_MS = 150, TICK_MS = 20 };
	struct pair p = busy_pair();

	sleep_for(IDLE_MS * MS);
	EXPECT_GE(info_of(p.server).last_data_recv, IDLE_MS - TICK_MS);
	EXPECT_GE(info_of(p.client).last_data_sent, IDLE_MS - TICK_MS);
	int64_t start = now();
	ping_pong(p, 1);
	struct info server = info_of(p.server), client = info_of(p.client);
	int64_t taken_ms = (now() - start) / MS;
	EXPECT_LE(server.last_data_recv, taken_ms + TICK_MS);
	EXPECT_LE(client.last_data_sent, taken_ms + TICK_MS);
}

/* gRPC asks with each read how much is left. */
static int read_and_ask(int fd, size_t position, size_t length)
{
	char bytes[100];
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(sizeof(int))];
	} control;
	struct msghdr message = { .msg_iov = &(struct iovec){ bytes, length }, .msg_iovlen = 1,
				  .msg_control = &control, .msg_controllen = sizeof(control) };
	int left;

	EXPECT_EQ(recvmsg(fd, &message, 0), length);
	EXPECT_BYTES(bytes, position, length);
	EXPECT_EQ(message.msg_controllen, sizeof(control));
	EXPECT_EQ(control.header.cmsg_level, IPPROTO_TCP);
	EXPECT_EQ(control.header.cmsg_type, TCP_CM_INQ);
	memcpy(&left, CMSG_DATA(&control.header), sizeof(left));
	return left;
}

CASE(counters, input_queue_with_each_read)
{
	struct pair p = connected_pair();

	set_option(p.server, IPPROTO_TCP, TCP_INQ, 1);
	for (size_t round = 0; round < ROUNDS; round++) {
		send_stream(p.client, round, 100);
		EXPECT_EQ(read_and_ask(p.server, round, 30), 70);
		EXPECT_EQ(read_and_ask(p.server, round + 30, 70), 0);
	}
	/* The end of the stream counts as one, so that the program reads again. */
	send_stream(p.client, 0, 10);
	CHECKED(shutdown(p.client, SHUT_WR));
	await_event(p.server, POLLRDHUP);
	EXPECT_EQ(read_and_ask(p.server, 0, 10), 1);
}

CASE(options, user_timeout_ends_a_blocked_write)
{
	struct pair p = connected_pair();

	set_option(p.client, IPPROTO_TCP, TCP_USER_TIMEOUT, 200);
	set_timeout(p.client, SO_SNDTIMEO, PATIENCE);
	ping_pong(p, ROUNDS);
	EXPECT_LE(CHECKED(send_flood(p.client)), FLOOD - 1);
	EXPECT_FAILS(send(p.client, "x", 1, MSG_NOSIGNAL), ETIMEDOUT);
}

/* Bytes that wait in the peer's buffer have been acknowledged. */
CASE(options, user_timeout_spares_a_slow_reader)
{
	struct pair p = busy_pair();

	set_option(p.client, IPPROTO_TCP, TCP_USER_TIMEOUT, 100);
	send_text(p.client, "unread");
	EXPECT(!becomes_readable(p.client, 200 * MS));
	EXPECT_TEXT(p.server, "unread");
	ping_pong(p, ROUNDS);
}

static const struct {
	const char *name;
	int rounds_before;
} moments[] = { { "set_first", 0 }, { "set_later", ROUNDS } };

CASES(options, buffer_sizes_bound_the_window, moments)
{
	/* The kernel doubles each size, and may pass it by one segment. */
	enum { SIZE = 64 * KIB, SEGMENT = 64 * KIB };
	struct address to, from = address_of("127.0.0.1", 0);
	struct pair p = pair_from(listen_on("127.0.0.1", &to), &to, &from);

	ping_pong(p, row->rounds_before);
	set_option(p.client, SOL_SOCKET, SO_SNDBUF, SIZE);
	set_option(p.server, SOL_SOCKET, SO_RCVBUF, SIZE);
	ping_pong(p, ROUNDS);
	EXPECT_EQ(get_option(p.client, SOL_SOCKET, SO_SNDBUF), 2 * SIZE);
	EXPECT_EQ(get_option(p.server, SOL_SOCKET, SO_RCVBUF), 2 * SIZE);
	size_t total = fill_window(p.client);
	EXPECT_GE(total, SIZE);
	EXPECT_LE(total, 2 * (2 * SIZE + SEGMENT));
	EXPECT_STREAM(p.server, 0, total);
}
