/* Sockets that enter an io_uring, which is driven through syscall() as libuv does it. */
#include "epoll.h"

#include <linux/io_uring.h>

struct ring {
	int fd;
	struct io_uring_params params;
	char *queues;
	struct io_uring_sqe *entries;
};

#define WORD(ring, offset) ((_Atomic uint32_t *)((ring)->queues + (ring)->params.offset))

static void *map_ring(int fd, size_t length, off_t offset)
{
	void *part = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
	EXPECT(part != MAP_FAILED);
	return part;
}

static struct ring new_ring(void)
{
	struct ring ring = { 0 };
	ring.fd = CHECKED(syscall(SYS_io_uring_setup, 4, &ring.params));
	EXPECT(ring.params.features & IORING_FEAT_SINGLE_MMAP);
	size_t length = ring.params.sq_off.array + ring.params.sq_entries * sizeof(uint32_t);
	ring.queues = map_ring(ring.fd, length, IORING_OFF_SQ_RING);
	length = ring.params.sq_entries * sizeof(*ring.entries);
	ring.entries = map_ring(ring.fd, length, IORING_OFF_SQES);
	return ring;
}

static void submit(struct ring *ring, struct io_uring_sqe entry)
{
	uint32_t index = *WORD(ring, sq_off.tail) % ring->params.sq_entries;
	ring->entries[index] = entry;
	WORD(ring, sq_off.array)[index] = index;
	++*WORD(ring, sq_off.tail);
	EXPECT_EQ(syscall(SYS_io_uring_enter, ring->fd, 1, 0, 0, NULL, 0L), 1);
}

static int result(struct ring *ring)
{
	struct io_uring_cqe *completions = (void *)(ring->queues + ring->params.cq_off.cqes);
	EXPECT(becomes_readable(ring->fd, PATIENCE));
	EXPECT_NE(*WORD(ring, cq_off.tail), *WORD(ring, cq_off.head));
	int value = completions[*WORD(ring, cq_off.head) % ring->params.cq_entries].res;
	++*WORD(ring, cq_off.head);
	return value;
}

static struct io_uring_sqe transfer(int opcode, int fd, const void *bytes, size_t length)
{
	return (struct io_uring_sqe){ .opcode = opcode, .fd = fd, .addr = (uintptr_t)bytes,
				      .len = length };
}

CASE(uring, receives_unread_bytes)
{
	struct ring ring = new_ring();
	struct pair p = busy_pair();
	char bytes[100];

	for (size_t round = 0; round < ROUNDS; round++) {
		send_stream(p.client, round, 102);
		EXPECT_STREAM(p.server, round, 1);
		submit(&ring, transfer(IORING_OP_RECV, p.server, bytes, sizeof(bytes)));
		EXPECT_EQ(result(&ring), sizeof(bytes));
		EXPECT_BYTES(bytes, round + 1, sizeof(bytes));
		EXPECT_STREAM(p.server, round + 101, 1);
	}
}

/* The other direction is busy meanwhile, which must not move the socket from under the request. */
CASE(uring, receive_waits)
{
	struct ring ring = new_ring();
	struct pair p = connected_pair();
	char byte;

	submit(&ring, transfer(IORING_OP_RECV, p.server, &byte, 1));
	for (int round = 0; round < ROUNDS; round++) {
		send_x(p.server);
		EXPECT_TEXT(p.client, "x");
	}
	send_x(p.client);
	EXPECT_EQ(result(&ring), 1);
	EXPECT_EQ(byte, 'x');
}

CASE(uring, sends_between_writes)
{
	struct pair p = busy_pair();
	struct ring ring = new_ring();

	for (int round = 0; round < ROUNDS; round++) {
		send_text(p.client, "a");
		submit(&ring, transfer(IORING_OP_SEND, p.client, "b", 1));
		EXPECT_EQ(result(&ring), 1);
		send_text(p.client, "c");
		EXPECT_TEXT(p.server, "abc");
	}
}

CASE(uring, polls_one_socket_of_two)
{
	struct pair p = busy_pair(), other = connected_pair();
	struct ring ring = new_ring();
	struct io_uring_sqe entry = { .opcode = IORING_OP_POLL_ADD, .fd = p.server,
				      .poll32_events = POLLIN };

	for (int round = 0; round < ROUNDS; round++) {
		submit(&ring, entry);
		ping_pong(other, 1);
		EXPECT(!becomes_readable(ring.fd, 0));
		send_x(p.client);
		EXPECT_EQ(result(&ring) & (POLLIN | POLLERR | POLLHUP), POLLIN);
		EXPECT_TEXT(p.server, "x");
	}
}

static void control_by_ring(struct ring *ring, int epoll, int operation, int fd, uint32_t events)
{
	struct epoll_event event = { events, { .u64 = fd } };
	submit(ring, (struct io_uring_sqe){ .opcode = IORING_OP_EPOLL_CTL, .fd = epoll, .off = fd,
					    .len = operation, .addr = (uintptr_t)&event });
	EXPECT_EQ(result(ring), 0);
}

/* libuv adds and modifies through the ring, but waits and deletes through libc. */
CASE(uring, controls_an_epoll)
{
	struct ring ring = new_ring();
	struct pair p = connected_pair();
	int epoll = CHECKED(epoll_create1(0));

	set_nonblocking(p.server);
	for (int life = 0; life < 2; life++) {
		control_by_ring(&ring, epoll, EPOLL_CTL_ADD, p.server, EPOLLIN);
		for (int round = 0; round < ROUNDS; round++) {
			EXPECT_NO_EVENT(epoll);
			send_x(p.client);
			EXPECT_EVENT(epoll, p.server, EPOLLIN);
			EXPECT_TEXT(p.server, "x");
			send_x(p.server);
			EXPECT_TEXT(p.client, "x");
		}
		control_by_ring(&ring, epoll, EPOLL_CTL_MOD, p.server, EPOLLOUT);
		send_x(p.client);
		await_event(p.server, POLLIN);
		EXPECT_EVENT(epoll, p.server, EPOLLOUT);
		CHECKED(control(epoll, EPOLL_CTL_DEL, p.server, 0));
		EXPECT_NO_EVENT(epoll);
		EXPECT_TEXT(p.server, "x");
	}
}
