/* Each call that waits for one socket. */
#include "actor.h"

#include <sys/select.h>

const char *const wait_names[WAITS] = { "poll", "ppoll", "select", "epoll", "retrying",
					"inline poll" };

static int by_select(int fd, short events, const struct timespec *limit)
{
	static const short meanings[] = { POLLIN, POLLOUT, POLLPRI };
	fd_set sets[COUNT(meanings)];
	for (size_t i = 0; i < COUNT(sets); i++) {
		FD_ZERO(&sets[i]);
		if (events & meanings[i])
			FD_SET(fd, &sets[i]);
	}
	if (pselect(fd + 1, &sets[0], &sets[1], &sets[2], limit, NULL) < 0)
		return -1;
	int ready = 0;
	for (size_t i = 0; i < COUNT(sets); i++) {
		if (FD_ISSET(fd, &sets[i]))
			ready |= meanings[i];
	}
	return ready;
}

static int by_epoll(int fd, short events, int milliseconds)
{
	int epoll = epoll_create1(EPOLL_CLOEXEC);
	struct epoll_event wanted = { .events = events }, ready = { 0 };
	int count = epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &wanted);
	if (count == 0)
		count = epoll_wait(epoll, &ready, 1, milliseconds);
	close(epoll);
	return count < 0 ? -1 : (int)ready.events;
}

int wait_for(int fd, enum wait wait, short events, int milliseconds)
{
	struct timespec time = { milliseconds / 1000, milliseconds % 1000 * 1000000 };
	struct timespec *limit = milliseconds < 0 ? NULL : &time;
	struct pollfd entry = { .fd = fd, .events = events };
	long count;
	switch (wait) {
	case BY_POLL:
		count = poll(&entry, 1, milliseconds);
		break;
	case BY_PPOLL:
		count = ppoll(&entry, 1, limit, NULL);
		break;
	case BY_SELECT:
		return by_select(fd, events, limit);
	case BY_EPOLL:
		return by_epoll(fd, events, milliseconds);
	case BY_INLINE_POLL:
		count = inline_call(SYS_ppoll, (long)&entry, 1, (long)limit, 0);
		break;
	default:
		usleep(200);
		return events;
	}
	return count < 0 ? -1 : entry.revents;
}
