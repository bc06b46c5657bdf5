/* Full windows, and the calls that copy between descriptors. */
#include "sockets.h"

#include <sys/sendfile.h>

CASE(window, writable_again_after_draining)
{
	struct pair p = connected_pair();
	size_t total = fill_window(p.client);
	EXPECT_EQ(state_of(p.client), 0);
	EXPECT_STREAM(p.server, 0, total);
	await_event(p.client, POLLOUT);
	EXPECT_EMPTY(p.server);
	ping_pong(p, ROUNDS);
}

CASE(window, short_write)
{
	struct pair p = connected_pair();
	set_nonblocking(p.client);
	ssize_t sent = send_flood(p.client);
	EXPECT(sent > 0 && (size_t)sent < FLOOD);
	EXPECT_STREAM(p.server, 0, sent);
	EXPECT_EMPTY(p.server);
}

CASE(window, both_directions_full)
{
	struct pair p = connected_pair();
	size_t out = fill_window(p.client), back = fill_window(p.server);
	EXPECT_STREAM(p.server, 0, out);
	await_event(p.client, POLLOUT);
	send_x(p.client);
	EXPECT_TEXT(p.server, "x");
	EXPECT_STREAM(p.client, 0, back);
	ping_pong(p, ROUNDS);
}

CASE(window, many_tiny_writes_unread)
{
	struct pair p = connected_pair();
	set_option(p.client, IPPROTO_TCP, TCP_NODELAY, 0);
	set_timeout(p.client, SO_SNDTIMEO, PATIENCE);
	for (size_t i = 0; i < 100000; i++)
		send_stream(p.client, i, 1);
	EXPECT_STREAM(p.server, 0, 100000);
}

/* No standard promises this much room, but programs rely on Linux's defaults giving it. */
CASE(window, mebibyte_before_reading)
{
	struct pair p = connected_pair();
	set_timeout(p.client, SO_SNDTIMEO, PATIENCE);
	send_stream(p.client, 0, MIB);
	EXPECT_STREAM(p.server, 0, MIB);
}

#define FILE_SIZE (6 * MIB + 123)

static int stream_file(void)
{
	int file = CHECKED(memfd_create("stream", 0));
	send_stream(file, 0, FILE_SIZE);
	CHECKED(lseek(file, 0, SEEK_SET));
	return file;
}

static void receive_file(int fd)
{
	EXPECT_STREAM(fd, 0, FILE_SIZE);
}

CASE(sendfile, from_the_file_position)
{
	struct pair p = connected_pair();
	int file = stream_file();
	pthread_t reader = start_thread(receive_file, p.server);
	EXPECT_EQ(sendfile(p.client, file, NULL, 2 * FILE_SIZE), FILE_SIZE);
	EXPECT_EQ(lseek(file, 0, SEEK_CUR), FILE_SIZE);
	EXPECT_EQ(sendfile64(p.client, file, NULL, 1), 0);
	join(reader);
}

CASE(sendfile, from_an_offset_between_writes)
{
	struct pair p = connected_pair();
	int file = stream_file();
	for (off_t round = 0; round < ROUNDS; round++) {
		off_t offset = round * 77;
		send_text(p.client, "head");
		EXPECT_EQ((round % 2 ? sendfile : sendfile64)(p.client, file, &offset, 5000), 5000);
		EXPECT_EQ(offset, round * 77 + 5000);
		EXPECT_TEXT(p.server, "head");
		EXPECT_STREAM(p.server, round * 77, 5000);
	}
	EXPECT_EQ(lseek(file, 0, SEEK_CUR), 0);
	EXPECT_FAILS(sendfile(p.client, -1, NULL, 1), EBADF);
}

/* The file's position must advance by what was sent, not by what was read. */
CASE(sendfile, nonblocking)
{
	struct pair p = connected_pair();
	int file = stream_file();
	set_nonblocking(p.client);
	for (size_t total = 0, received = 0; total < FILE_SIZE; received = total) {
		ssize_t sent;
		await_event(p.client, POLLOUT);
		while ((sent = sendfile(p.client, file, NULL, FILE_SIZE)) > 0)
			total += sent;
		if (total < FILE_SIZE)
			EXPECT_FAILS(sent, EAGAIN);
		EXPECT_EQ(lseek(file, 0, SEEK_CUR), total);
		EXPECT_STREAM(p.server, received, total - received);
	}
}

CASE(splice, pipe_to_socket)
{
	struct pair p = connected_pair();
	int pipes[2];
	CHECKED(pipe(pipes));
	for (size_t round = 0; round < ROUNDS; round++) {
		send_stream(pipes[1], round, 4000);
		EXPECT_EQ(splice(pipes[0], NULL, p.client, NULL, 1000, 0), 1000);
		EXPECT_EQ(splice(pipes[0], NULL, p.client, NULL, MIB, 0), 3000);
		EXPECT_STREAM(p.server, round, 4000);
	}
	EXPECT_FAILS(splice(pipes[0], NULL, p.client, NULL, 1, SPLICE_F_NONBLOCK), EAGAIN);
	close(pipes[1]);
	EXPECT_EQ(splice(pipes[0], NULL, p.client, NULL, 1, 0), 0);
}

/* More is on offer than the pipe holds, and the rest must stay in the socket. */
CASE(splice, socket_to_pipe)
{
	struct pair p = connected_pair();
	int pipes[2];
	CHECKED(pipe(pipes));
	CHECKED(fcntl(pipes[1], F_SETPIPE_SZ, PAGE));
	for (size_t round = 0; round < ROUNDS; round++) {
		send_stream(p.client, 0, 20000);
		for (ssize_t position = 0, got; position < 20000; position += got) {
			EXPECT_GE(got = splice(p.server, NULL, pipes[1], NULL, MIB, 0), 1);
			EXPECT_STREAM(pipes[0], position, got);
		}
	}
	close(p.client);
	EXPECT_EQ(splice(p.server, NULL, pipes[1], NULL, 1, 0), 0);
}
