/* Message flags, urgent data, and the options that change how a call waits. */
#include "sockets.h"

static char bytes[MIB];

CASE(flags, peek)
{
	struct pair p = connected_pair();
	send_stream(p.client, 0, 100);
	AWAIT(unread(p.server) == 100);
	EXPECT_EQ(recv(p.server, bytes, 10, MSG_PEEK), 10);
	EXPECT_STREAM(p.server, 0, 5);
	EXPECT_EQ(recv(p.server, bytes, 200, MSG_PEEK), 95);
	EXPECT_BYTES(bytes, 5, 95);
	EXPECT_STREAM(p.server, 5, 95);
	close(p.client);
	EXPECT_EQ(recv(p.server, bytes, 1, MSG_PEEK), 0);
}

/* The oldest unread bytes came by TCP, the newest by SDP. */
CASE(flags, peek_across_the_move)
{
	struct pair p = connected_pair();
	for (size_t total = 10; total <= 20 * ROUNDS; total += 10) {
		send_stream(p.client, total - 10, 10);
		EXPECT_EQ(recv(p.server, bytes, total, MSG_PEEK | MSG_WAITALL), total);
		EXPECT_BYTES(bytes, 0, total);
		EXPECT_EQ(unread(p.server), total);
		send_x(p.server);
		EXPECT_TEXT(p.client, "x");
	}
	EXPECT_EQ(read(p.server, bytes, sizeof(bytes)), 20 * ROUNDS);
	EXPECT_BYTES(bytes, 0, 20 * ROUNDS);
}

CASE(flags, peek_waitall_waits)
{
	struct pair p = connected_pair();
	send_text(p.client, "a");
	later(send_x, p.client);
	EXPECT_EQ(recv(p.server, bytes, 2, MSG_PEEK | MSG_WAITALL), 2);
	EXPECT_TEXT(p.server, "ax");
}

static void send_in_pieces(int fd)
{
	for (size_t position = 0; position < MIB; position += 4 * KIB)
		send_stream(fd, position, 4 * KIB);
}

CASE(flags, waitall)
{
	struct pair p = connected_pair();
	start_thread(send_in_pieces, p.client);
	EXPECT_EQ(recv(p.server, bytes, MIB, MSG_WAITALL), MIB);
	EXPECT_BYTES(bytes, 0, MIB);
}

CASE(flags, waitall_cut_short)
{
	struct pair p = connected_pair();
	send_text(p.client, "abc");
	await_event(p.server, POLLIN);
	EXPECT_EQ(recv(p.server, bytes, 10, MSG_WAITALL | MSG_DONTWAIT), 3);
	send_text(p.client, "de");
	later(close_fd, p.client);
	EXPECT_EQ(recv(p.server, bytes, 10, MSG_WAITALL), 2);
}

CASE(flags, dontwait_is_for_one_call)
{
	struct pair p = connected_pair();
	EXPECT_EMPTY(p.server);
	later(send_x, p.client);
	EXPECT_TEXT(p.server, "x");
}

CASE(flags, trunc_discards)
{
	struct pair p = connected_pair();
	send_stream(p.client, 0, 100);
	EXPECT_EQ(recv(p.server, bytes, 30, MSG_TRUNC | MSG_WAITALL), 30);
	EXPECT_EQ(recv(p.server, bytes, 30, MSG_TRUNC | MSG_PEEK), 30);
	EXPECT_UNTOUCHED(bytes, 100);
	EXPECT_EQ(recv(p.server, NULL, 30, MSG_TRUNC), 30);
	EXPECT_STREAM(p.server, 60, 40);
}

CASE(flags, more)
{
	struct pair p = connected_pair();
	EXPECT_EQ(send(p.client, "ab", 2, MSG_MORE), 2);
	EXPECT_EQ(send(p.client, "c", 1, 0), 1);
	EXPECT_TEXT(p.server, "abc");
	EXPECT_EQ(send(p.client, "d", 1, MSG_MORE), 1);
	close(p.client);
	EXPECT_TEXT(p.server, "d");
}

CASE(flags, error_queue_is_not_the_stream)
{
	struct pair p = connected_pair();
	send_x(p.client);
	EXPECT_FAILS(recv(p.server, bytes, 1, MSG_ERRQUEUE), EAGAIN);
	EXPECT_TEXT(p.server, "x");
}

/* The last byte is the urgent one. */
static void send_urgent(struct pair p, const char *text)
{
	EXPECT_EQ(send(p.client, text, strlen(text), MSG_OOB), strlen(text));
	await_event(p.server, POLLPRI);
}

static int take_urgent(int fd, int flags)
{
	char byte;
	return recv(fd, &byte, 1, MSG_OOB | flags) == 1 ? byte : -1;
}

CASE(urgent, errnos)
{
	struct pair p = connected_pair();
	EXPECT_FAILS(take_urgent(p.server, 0), EINVAL);
	send_urgent(p, "!");
	EXPECT_EQ(take_urgent(p.server, MSG_PEEK), '!');
	EXPECT_EQ(take_urgent(p.server, 0), '!');
	EXPECT_FAILS(take_urgent(p.server, 0), EINVAL);
	EXPECT_EMPTY(p.server);
	ping_pong(p, ROUNDS);
}

CASE(urgent, reads_stop_at_the_mark)
{
	struct pair p = connected_pair();
	for (int round = 0; round < ROUNDS; round++) {
		note("round %d", round);
		send_urgent(p, "abc!");
		send_text(p.client, "de");
		EXPECT_EQ(sockatmark(p.server), 0);
		EXPECT_EQ(unread(p.server), 3);
		EXPECT_EQ(recv(p.server, bytes, 10, MSG_WAITALL), 3);
		EXPECT_EQ(sockatmark(p.server), 1);
		EXPECT_EQ(take_urgent(p.server, 0), '!');
		EXPECT_EQ(sockatmark(p.server), 1);
		EXPECT_TEXT(p.server, "de");
		EXPECT_EQ(sockatmark(p.server), 0);
	}
}

CASE(urgent, reading_past_the_mark_loses_it)
{
	struct pair p = connected_pair();
	send_urgent(p, "a!");
	send_text(p.client, "b");
	EXPECT_TEXT(p.server, "ab");
	EXPECT_FAILS(take_urgent(p.server, 0), EINVAL);
	EXPECT_EQ(state_of(p.server), WRITABLE);
}

CASE(urgent, in_line)
{
	struct pair p = connected_pair();
	set_option(p.server, SOL_SOCKET, SO_OOBINLINE, 1);
	send_urgent(p, "ab!");
	send_text(p.client, "c");
	AWAIT(unread(p.server) == 4);
	EXPECT_FAILS(take_urgent(p.server, 0), EINVAL);
	EXPECT_EQ(read(p.server, bytes, 10), 2);
	EXPECT_EQ(sockatmark(p.server), 1);
	EXPECT_TEXT(p.server, "!c");
}

CASE(urgent, alone_is_not_readable)
{
	struct pair p = connected_pair();
	struct msghdr message = { .msg_iov = &(struct iovec){ bytes, 10 }, .msg_iovlen = 1 };
	send_urgent(p, "!");
	EXPECT_EQ(state_of(p.server), POLLPRI | WRITABLE);
	EXPECT_EQ(recvmsg(p.server, &message, MSG_OOB), 1);
	EXPECT_EQ(message.msg_flags, MSG_OOB);
	EXPECT_EQ(state_of(p.server), WRITABLE);
}

CASE(urgent, sigurg)
{
	struct pair p = connected_pair();
	handle(SIGURG, count_signal, SA_RESTART);
	CHECKED(fcntl(p.server, F_SETOWN, getpid()));
	EXPECT_EQ(send(p.client, "!", 1, MSG_OOB), 1);
	AWAIT(signals_caught == 1);
	await_event(p.server, POLLPRI);
	EXPECT_EQ(take_urgent(p.server, 0), '!');
}

CASE(urgent, second_demotes_the_first)
{
	struct pair p = connected_pair();
	send_urgent(p, "a1");
	send_urgent(p, "b2");
	AWAIT(take_urgent(p.server, MSG_PEEK) == '2');
	EXPECT_TEXT(p.server, "a1b");
	EXPECT_EQ(take_urgent(p.server, 0), '2');
}

CASE(urgent, second_drops_a_first_at_the_head)
{
	struct pair p = connected_pair();
	send_urgent(p, "1");
	send_urgent(p, "b2");
	AWAIT(take_urgent(p.server, MSG_PEEK) == '2');
	EXPECT_TEXT(p.server, "b");
	EXPECT_EQ(sockatmark(p.server), 1);
}

CASE(options, fionread)
{
	struct pair p = connected_pair();
	EXPECT_EQ(unread(p.server), 0);
	send_stream(p.client, 0, 20000);
	AWAIT(unread(p.server) == 20000);
	EXPECT_STREAM(p.server, 0, 123);
	CHECKED(shutdown(p.client, SHUT_WR));
	await_event(p.server, POLLRDHUP);
	EXPECT_EQ(unread(p.server), 20000 - 123);
}

CASE(options, fionbio)
{
	struct pair p = connected_pair();
	CHECKED(ioctl(p.server, FIONBIO, &(int){ 1 }));
	EXPECT(fcntl(p.server, F_GETFL) & O_NONBLOCK);
	EXPECT_FAILS(read(p.server, bytes, 1), EAGAIN);
	CHECKED(ioctl(p.server, FIONBIO, &(int){ 0 }));
	later(send_x, p.client);
	EXPECT_TEXT(p.server, "x");
}

CASE(options, nonblock_shared_by_dup)
{
	struct pair p = connected_pair();
	int copy = CHECKED(dup(p.server));
	set_nonblocking(copy);
	EXPECT_FAILS(read(p.server, bytes, 1), EAGAIN);
	CHECKED(fcntl64(p.server, F_SETFL, 0));
	later(send_x, p.client);
	EXPECT_TEXT(copy, "x");
}

CASE(options, nonblock_shared_by_fork)
{
	struct pair p = connected_pair();
	struct peer *peer = fork_peer();
	if (peer->is_parent)
		set_nonblocking(p.server);
	meet(peer);
	EXPECT_FAILS(read(p.server, bytes, 1), EAGAIN);
}

CASE(options, receive_timeout)
{
	struct pair p = connected_pair();
	set_timeout(p.server, SO_RCVTIMEO, QUIET);
	int64_t start = now();
	EXPECT_FAILS(read(p.server, bytes, 1), EAGAIN);
	EXPECT_GE(now() - start, AT_LEAST_QUIET);
	send_x(p.client);
	await_event(p.server, POLLIN);
	EXPECT_EQ(recv(p.server, bytes, 2, MSG_WAITALL), 1);
}

CASE(options, timeout_inherited_from_the_listener)
{
	struct address address;
	int listener = listen_on("127.0.0.1", &address);
	set_timeout(listener, SO_RCVTIMEO, 100 * MS);
	int client = connect_to(&address);
	struct pair p = warmed((struct pair){ client, CHECKED(accept(listener, NULL, NULL)) });
	EXPECT_FAILS(read(p.server, bytes, 1), EAGAIN);
}

CASE(options, send_timeout)
{
	struct pair p = connected_pair();
	size_t total = 0;
	ssize_t sent;
	int64_t start;
	set_timeout(p.client, SO_SNDTIMEO, QUIET);
	while (start = now(), (sent = write(p.client, stream_at(total), MIB)) > 0)
		EXPECT_LE(total += sent, FLOOD);
	EXPECT_FAILS(sent, EAGAIN);
	EXPECT_GE(now() - start, AT_LEAST_QUIET);
	EXPECT_STREAM(p.server, 0, total);
	EXPECT_EMPTY(p.server);
}

CASE(options, low_water_mark)
{
	struct pair p = connected_pair();
	set_option(p.server, SOL_SOCKET, SO_RCVLOWAT, 4);
	send_text(p.client, "abc");
	EXPECT(!becomes_readable(p.server, QUIET));
	later(send_x, p.client);
	await_event(p.server, POLLIN);
	EXPECT_EQ(read(p.server, bytes, 10), 4);
	send_text(p.client, "ab");
	AWAIT(unread(p.server) == 2);
	EXPECT_EQ(recv(p.server, bytes, 10, MSG_DONTWAIT), 2);
}

CASE(options, low_water_mark_holds_a_read)
{
	struct pair p = connected_pair();
	set_option(p.server, SOL_SOCKET, SO_RCVLOWAT, 2);
	send_text(p.client, "a");
	/* Ended by EOF: the kernel would not wake a reader for fewer new bytes than the mark. */
	int64_t start = now();
	later(close_fd, p.client);
	EXPECT_EQ(read(p.server, bytes, 10), 1);
	EXPECT_GE(now() - start, QUIET);
}

CASE(options, error_is_reported_once)
{
	struct pair p = connected_pair();
	EXPECT_EQ(get_option(p.server, SOL_SOCKET, SO_ERROR), 0);
	close_with_reset(p.client);
	await_event(p.server, POLLERR);
	EXPECT_EQ(get_option(p.server, SOL_SOCKET, SO_ERROR), ECONNRESET);
	EXPECT_EQ(get_option(p.server, SOL_SOCKET, SO_ERROR), 0);
	EXPECT_EOF(p.server);
}
