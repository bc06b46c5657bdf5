/* What the epoll cases share. An event's data is the descriptor that was added. */
#pragma once

#include "sockets.h"

static inline int control(int epoll, int operation, int fd, uint32_t events)
{
	return epoll_ctl(epoll, operation, fd, &(struct epoll_event){ events, { .u64 = fd } });
}

static inline int epoll_on(int fd, uint32_t events)
{
	int epoll = CHECKED(epoll_create1(0));
	CHECKED(control(epoll, EPOLL_CTL_ADD, fd, events));
	return epoll;
}

static inline void check_event(struct site site, int epoll, int fd, uint32_t events)
{
	struct epoll_event got[4];
	COMPARE_AT(site, "the event count", epoll_wait(epoll, got, COUNT(got), PATIENCE_MS), ==, 1);
	COMPARE_AT(site, "the event's data", got->data.u64, ==, fd);
	COMPARE_AT(site, "the events", got->events, ==, events);
}

/* Waits for this event and no other. */
#define EXPECT_EVENT(...) check_event(HERE, __VA_ARGS__)
#define EXPECT_NO_EVENT(epoll) EXPECT_EQ(epoll_wait(epoll, &(struct epoll_event){ 0 }, 1, 0), 0)
