/* A sound program that branches on every byte it receives, and an unsound one. */
#include "../support/loopback.h"

#include <arpa/inet.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <sys/epoll.h>

/* Memcheck cannot see what a peer writes, here as on an adapter, so the block starts defined. */
static struct ibv_mr *zeroed(size_t length)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, calloc(1, length), length, ACCESS);
	CHECK(mr);
	return mr;
}

static void release(struct ibv_mr *mr)
{
	void *bytes = mr->addr;
	CHECK(ibv_dereg_mr(mr) == 0);
	free(bytes);
}

static void send_to(const struct ibv_mr *mr)
{
	struct ibv_sge into = { (uintptr_t)mr->addr, mr->length, mr->lkey };
	struct ibv_sge from = { (uintptr_t)staging->addr, mr->length, staging->lkey };
	struct ibv_recv_wr *bad_receive, receive = { .sg_list = &into, .num_sge = 1 };
	struct ibv_send_wr *bad, send = { .opcode = IBV_WR_SEND, .sg_list = &from, .num_sge = 1 };
	CHECK(!ibv_post_recv(qp, &receive, &bad_receive) && !ibv_post_send(qp, &send, &bad));
	for (int seen = 0; seen < 2;) {
		struct ibv_wc wc;
		int found = ibv_poll_cq(qp->send_cq, 1, &wc);
		CHECK(found == 0 || (found == 1 && wc.status == IBV_WC_SUCCESS));
		seen += found;
	}
}

static void use_verbs(void)
{
	CHECK(ibv_resize_cq(qp->send_cq, 2) == 0);
	memset(staging->addr, REMOTE, MIB);
	for (size_t length = 8; length <= MIB / 4; length *= 32) {
		struct ibv_mr *written = zeroed(length), *received = zeroed(length);
		transfer(IBV_WR_RDMA_WRITE, written);
		send_to(received);
		CHECK(holds(written->addr, length, REMOTE) && holds(received->addr, length, REMOTE));
		CHECK(key_reads(written, REMOTE));
		release(written);
		release(received);
	}
}

static void use_rdma_cm(void)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) }, { 0 } };
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;
	CHECK(channel && !rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	CHECK(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 1000));
	CHECK(!rdma_get_cm_event(channel, &event) && event->event == RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!rdma_ack_cm_event(event) && !rdma_destroy_id(id));
	rdma_destroy_event_channel(channel);
}

static void unmap_a_region(void)
{
	struct ibv_mr *mr = pin(map(MIB), MIB);
	CHECK(munmap(mr->addr, MIB) == 0);
	check_apart(mr, map_at(mr->addr, MIB, MAP_FIXED), MIB);
}

enum { ROUNDS = 300, MESSAGE = 1000 };

static void take(int fd, char value)
{
	char *bytes = malloc(MESSAGE);
	CHECK(recv(fd, bytes, MESSAGE, MSG_WAITALL) == MESSAGE && holds(bytes, MESSAGE, value));
	free(bytes);
}

static void give(int fd, char value)
{
	char bytes[MESSAGE];
	CHECK(write(fd, memset(bytes, value, MESSAGE), MESSAGE) == MESSAGE);
}

static void *echo(void *listener)
{
	int fd = accept(*(int *)listener, NULL, NULL), epoll = epoll_create1(0);
	CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){ .events = EPOLLIN }));
	for (int round = 0; round < ROUNDS; round++) {
		struct epoll_event event;
		CHECK(epoll_wait(epoll, &event, 1, -1) == 1 && event.events == EPOLLIN);
		take(fd, round);
		give(fd, ~round);
	}
	CHECK(!close(fd) && !close(epoll));
	return NULL;
}

static void use_sockets(void)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) }, { 0 } };
	socklen_t length = sizeof(address);
	int listener = socket(AF_INET, SOCK_STREAM, 0), fd = socket(AF_INET, SOCK_STREAM, 0);
	pthread_t server;
	CHECK(!bind(listener, &address, length) && !listen(listener, 1));
	CHECK(!getsockname(listener, &address, &length));
	CHECK(!pthread_create(&server, NULL, echo, &listener) && !connect(fd, &address, length));
	for (int round = 0; round < ROUNDS; round++) {
		give(fd, round);
		CHECK(poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, -1) == 1);
		take(fd, ~round);
	}
	CHECK(!pthread_join(server, NULL) && !close(fd));
}

/* The only pointers to these blocks are in the library's objects. */
struct ibv_mr *kept[8];

CASE(sound)
{
	use_verbs();
	use_rdma_cm();
	unmap_a_region();
	use_sockets();
	for (int index = 0; index < 8; index++)
		kept[index] = zeroed(100);
	puts("done");
}

CASE(leaking)
{
	for (int index = 0; index < 8; index++)
		CHECK(ibv_dereg_mr(zeroed(100)) == 0);
}
