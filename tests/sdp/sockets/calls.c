/* Every name under which libc moves bytes. Each meets plain read or write at the other end. */
#include "sockets.h"

ssize_t __read_chk(int, void *, size_t, size_t);
ssize_t __recv_chk(int, void *, size_t, size_t, int);

/* Three parts, one of them empty. */
#define PARTS(b, n) ((struct iovec[]){ { b, n / 3 }, { NULL, 0 }, { b + n / 3, n - n / 3 } })
#define MESSAGE(b, n) ((struct msghdr){ .msg_iov = PARTS(b, n), .msg_iovlen = 3 })
#define ONE_OF_MANY(call, ...)                                        \
	({                                                            \
		struct mmsghdr one = { MESSAGE(b, n), 0 };            \
		call(fd, &one, 1, __VA_ARGS__) == 1 ? (ssize_t)one.msg_len : -1; \
	})

#define READERS(X)                                            \
	X(read, read(fd, b, n))                               \
	X(recv, recv(fd, b, n, 0))                            \
	X(readv, readv(fd, PARTS(b, n), 3))                   \
	X(preadv2, preadv2(fd, PARTS(b, n), 3, -1, 0))        \
	X(preadv64v2, preadv64v2(fd, PARTS(b, n), 3, -1, 0))  \
	X(recvfrom, recvfrom(fd, b, n, 0, NULL, NULL))        \
	X(recvmsg, recvmsg(fd, &MESSAGE(b, n), 0))            \
	X(recvmmsg, ONE_OF_MANY(recvmmsg, 0, NULL))           \
	X(read_chk, __read_chk(fd, b, n, n))                  \
	X(recv_chk, __recv_chk(fd, b, n, n, 0))               \
	X(recvfrom_chk, recvfrom_chk(fd, b, n, n, 0, NULL, NULL)) \
	X(sys_read, syscall(SYS_read, fd, b, n))              \
	X(sys_readv, syscall(SYS_readv, fd, PARTS(b, n), 3))  \
	X(sys_recvfrom, syscall(SYS_recvfrom, fd, b, n, 0, NULL, NULL)) \
	X(sys_recvmsg, syscall(SYS_recvmsg, fd, &MESSAGE(b, n), 0))
#define WRITERS(X)                                             \
	X(write, write(fd, b, n))                              \
	X(send, send(fd, b, n, 0))                             \
	X(writev, writev(fd, PARTS(b, n), 3))                  \
	X(pwritev2, pwritev2(fd, PARTS(b, n), 3, -1, 0))       \
	X(pwritev64v2, pwritev64v2(fd, PARTS(b, n), 3, -1, 0)) \
	X(sendto, sendto(fd, b, n, 0, NULL, 0))                \
	X(sendmsg, sendmsg(fd, &MESSAGE(b, n), 0))             \
	X(sendmmsg, ONE_OF_MANY(sendmmsg, 0))                  \
	X(sys_write, syscall(SYS_write, fd, b, n))             \
	X(sys_writev, syscall(SYS_writev, fd, PARTS(b, n), 3)) \
	X(sys_sendto, syscall(SYS_sendto, fd, b, n, 0, NULL, 0)) \
	X(sys_sendmsg, syscall(SYS_sendmsg, fd, &MESSAGE(b, n), 0))

/* Under a name of its own, or the compiler would turn it back into recvfrom. */
ssize_t recvfrom_chk(int, void *, size_t, size_t, int, void *, void *) __asm__("__recvfrom_chk");

#define DEFINE(name, call) static ssize_t by_##name(int fd, char *b, size_t n) { return call; }
#define ROW(name, call) { #name, by_##name },
READERS(DEFINE)
WRITERS(DEFINE)

static const struct {
	const char *name;
	ssize_t (*call)(int fd, char *bytes, size_t length);
} readers[] = { READERS(ROW) }, writers[] = { WRITERS(ROW) };

static char bytes[64 * KIB];

CASES(calls, in, readers)
{
	struct pair p = connected_pair();
	for (size_t round = 0, position = 0; round < ROUNDS; round++) {
		size_t end = position + 1 + round * round * 13;
		send_stream(p.client, position, end - position);
		for (ssize_t got; position < end; position += got) {
			EXPECT_GE(got = row->call(p.server, bytes, 9001), 1);
			EXPECT_BYTES(bytes, position, got);
		}
		ping_pong(p, 1);
	}
	set_nonblocking(p.server);
	EXPECT_FAILS(row->call(p.server, bytes, 10), EAGAIN);
	close(p.client);
	await_event(p.server, POLLIN);
	EXPECT_EQ(row->call(p.server, bytes, 10), 0);
}

CASES(calls, out, writers)
{
	struct pair p = connected_pair();
	for (size_t round = 0; round < ROUNDS; round++) {
		size_t length = 1 + round * round * 13;
		EXPECT_EQ(row->call(p.client, (char *)stream_at(round), length), length);
		EXPECT_STREAM(p.server, round, length);
		ping_pong(p, 1);
	}
	handle(SIGPIPE, count_signal, 0);
	CHECKED(shutdown(p.client, SHUT_WR));
	EXPECT_FAILS(row->call(p.client, bytes, 10), EPIPE);
	EXPECT_EQ(signals_caught, 1);
	EXPECT_EOF(p.server);
}

CASE(calls, zero_lengths)
{
	struct pair p = connected_pair();
	for (size_t i = 0; i < COUNT(writers); i++)
		EXPECT_EQ(writers[i].call(p.client, bytes, 0), 0);
	EXPECT_EQ(state_of(p.server), WRITABLE);
	EXPECT_EQ(read(p.server, bytes, 0), 0);
	EXPECT_EQ(readv(p.server, PARTS(bytes, 0), 3), 0);
	/* Unlike read, recv waits for data even when it wants none. */
	EXPECT_FAILS(recv(p.server, bytes, 0, MSG_DONTWAIT), EAGAIN);
	send_x(p.client);
	EXPECT_EQ(recv(p.server, bytes, 0, 0), 0);
	EXPECT_TEXT(p.server, "x");
}

CASE(calls, no_source_address_or_control)
{
	struct pair p = connected_pair();
	struct address from = { .length = sizeof(from.v6) };
	struct msghdr message = { &from, sizeof(from.v6), &(struct iovec){ bytes, 1 }, 1,
				  bytes + 64, 64, MSG_EOR };
	send_text(p.client, "ab");
	EXPECT_EQ(recvfrom(p.server, bytes, 1, 0, &from.any, &from.length), 1);
	EXPECT_EQ(from.length, 0);
	EXPECT_EQ(recvmsg(p.server, &message, 0), 1);
	EXPECT_EQ(message.msg_namelen, 0);
	EXPECT_EQ(message.msg_controllen, 0);
	EXPECT_EQ(message.msg_flags, 0);
}

CASE(calls, sendto_ignores_the_address)
{
	struct pair p = connected_pair();
	struct address own = { .length = sizeof(own.v6) };
	CHECKED(getsockname(p.client, &own.any, &own.length));
	EXPECT_EQ(sendto(p.client, "x", 1, 0, &own.any, own.length), 1);
	EXPECT_TEXT(p.server, "x");
}

CASE(calls, several_messages)
{
	struct pair p = connected_pair();
	struct iovec parts[4];
	struct mmsghdr messages[4];
	for (size_t i = 0; i < 4; i++) {
		parts[i] = (struct iovec){ (void *)stream_at(i * 10), 10 };
		messages[i] = (struct mmsghdr){ .msg_hdr = { .msg_iov = parts + i, .msg_iovlen = 1 } };
	}
	EXPECT_EQ(sendmmsg(p.client, messages, 3, 0), 3);
	AWAIT(unread(p.server) == 30);
	for (size_t i = 0; i < 4; i++)
		parts[i] = (struct iovec){ bytes + i * 12, 12 };
	EXPECT_EQ(recvmmsg(p.server, messages, 4, MSG_WAITFORONE, NULL), 3);
	EXPECT_EQ(messages[1].msg_len, 12);
	EXPECT_EQ(messages[2].msg_len, 6);
	EXPECT_BYTES(bytes, 0, 30);
}

CASE(calls, vector_limits_and_offsets)
{
	struct pair p = connected_pair();
	static struct iovec parts[UIO_MAXIOV + 1];
	for (size_t i = 0; i < COUNT(parts); i++)
		parts[i] = (struct iovec){ (void *)stream_at(i * 3), 3 };
	EXPECT_FAILS(writev(p.client, parts, COUNT(parts)), EINVAL);
	EXPECT_FAILS(sendmsg(p.client, &((struct msghdr){ .msg_iov = parts, .msg_iovlen = COUNT(parts) }), 0),
		     EMSGSIZE);
	EXPECT_FAILS(pwritev2(p.client, parts, 1, 0, 0), ESPIPE);
	EXPECT_FAILS(preadv2(p.server, PARTS(bytes, 9), 3, 0, 0), ESPIPE);
	EXPECT_FAILS(preadv2(p.server, PARTS(bytes, 9), 3, -1, RWF_NOWAIT), EAGAIN);
	EXPECT_EQ(writev(p.client, parts, UIO_MAXIOV), 3 * UIO_MAXIOV);
	EXPECT_STREAM(p.server, 0, 3 * UIO_MAXIOV);
}

CASE(calls, success_leaves_errno_alone)
{
	struct pair p = connected_pair();
	errno = EDOM;
	ping_pong(p, ROUNDS);
	EXPECT_EQ(*(volatile int *)&errno, EDOM);
}

CASE(proof, bulk)
{
	int fd;
	struct peer *peer = fork_connected(&fd);
	if (peer->is_parent)
		send_stream(fd, 0, 64 * MIB);
	EXPECT_STREAM(fd, peer->is_parent ? 7 : 0, 64 * MIB);
	if (!peer->is_parent)
		send_stream(fd, 7, 64 * MIB);
}
