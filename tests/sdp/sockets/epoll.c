/* One epoll in one thread. The loops carry a registration across the move. */
#include "epoll.h"

static void check_level(int epoll, struct pair p)
{
	for (int round = 0; round < ROUNDS; round++) {
		note("round %d", round);
		EXPECT_NO_EVENT(epoll);
		send_text(p.client, "ab");
		EXPECT_EVENT(epoll, p.server, EPOLLIN);
		EXPECT_TEXT(p.server, "a");
		EXPECT_EVENT(epoll, p.server, EPOLLIN);
		EXPECT_TEXT(p.server, "b");
	}
}

CASE(epoll, level)
{
	struct pair p = connected_pair();
	check_level(epoll_on(p.server, EPOLLIN), p);
}

CASE(epoll, edge)
{
	struct pair p = connected_pair();
	int epoll = epoll_on(p.server, EPOLLIN | EPOLLET);
	for (int round = 0; round < ROUNDS; round++) {
		note("round %d", round);
		/* New data is an edge even while old data is unread. */
		for (int i = 0; i < 2; i++) {
			send_x(p.client);
			EXPECT_EVENT(epoll, p.server, EPOLLIN);
			EXPECT_NO_EVENT(epoll);
		}
		EXPECT_TEXT(p.server, "xx");
	}
}

CASE(epoll, edge_for_room)
{
	struct pair p = connected_pair();
	int epoll = epoll_on(p.client, EPOLLOUT | EPOLLET);
	EXPECT_EVENT(epoll, p.client, EPOLLOUT);
	EXPECT_NO_EVENT(epoll);
	size_t total = fill_window(p.client);
	EXPECT_NO_EVENT(epoll);
	EXPECT_STREAM(p.server, 0, total);
	EXPECT_EVENT(epoll, p.client, EPOLLOUT);
}

CASE(epoll, edge_reports_the_whole_state)
{
	struct pair p = connected_pair();
	int epoll = epoll_on(p.server, EPOLLIN | EPOLLOUT | EPOLLET);
	EXPECT_EVENT(epoll, p.server, EPOLLOUT);
	send_x(p.client);
	EXPECT_EVENT(epoll, p.server, EPOLLIN | EPOLLOUT);
	CHECKED(control(epoll, EPOLL_CTL_MOD, p.server, EPOLLIN | EPOLLET));
	EXPECT_EVENT(epoll, p.server, EPOLLIN);
	close(p.client);
	/* As packets, the unread byte is repeated ahead of the FIN, and each can be an edge. */
	await_event(p.server, POLLRDHUP);
	EXPECT_EVENT(epoll, p.server, EPOLLIN);
	EXPECT_NO_EVENT(epoll);
}

CASE(epoll, one_shot)
{
	struct pair p = connected_pair();
	int epoll = epoll_on(p.server, EPOLLIN | EPOLLONESHOT);
	for (int round = 0; round < ROUNDS; round++) {
		note("round %d", round);
		send_x(p.client);
		EXPECT_EVENT(epoll, p.server, EPOLLIN);
		send_x(p.client);
		EXPECT_NO_EVENT(epoll);
		EXPECT_TEXT(p.server, "xx");
		CHECKED(control(epoll, EPOLL_CTL_MOD, p.server, EPOLLIN | EPOLLONESHOT));
	}
}

CASE(epoll, spent_one_shot_stays_spent)
{
	struct pair p = connected_pair();
	int epoll = epoll_on(p.server, EPOLLOUT | EPOLLONESHOT);
	EXPECT_EVENT(epoll, p.server, EPOLLOUT);
	ping_pong(p, ROUNDS);
	close_with_reset(p.client);
	await_event(p.server, POLLERR);
	EXPECT_NO_EVENT(epoll);
	CHECKED(control(epoll, EPOLL_CTL_MOD, p.server, 0));
	EXPECT_EVENT(epoll, p.server, EPOLLERR | EPOLLHUP);
}

CASE(epoll, hang_ups)
{
	struct pair p = connected_pair();
	int epoll = epoll_on(p.server, EPOLLRDHUP);
	send_x(p.client);
	EXPECT_NO_EVENT(epoll);
	CHECKED(shutdown(p.client, SHUT_WR));
	EXPECT_EVENT(epoll, p.server, EPOLLRDHUP);
	CHECKED(shutdown(p.server, SHUT_WR));
	EXPECT_EVENT(epoll, p.server, EPOLLRDHUP | EPOLLHUP);
	EXPECT_TEXT(p.server, "x");
}

CASE(epoll, urgent)
{
	struct pair p = connected_pair();
	int epoll = epoll_on(p.server, EPOLLIN | EPOLLPRI);
	EXPECT_EQ(send(p.client, "!", 1, MSG_OOB), 1);
	EXPECT_EVENT(epoll, p.server, EPOLLPRI);
}

CASE(epoll, control_errnos)
{
	struct pair p = connected_pair();
	int epoll = epoll_on(p.server, EPOLLIN);
	EXPECT_FAILS(control(epoll, EPOLL_CTL_ADD, p.server, EPOLLOUT), EEXIST);
	EXPECT_FAILS(control(epoll, EPOLL_CTL_MOD, p.client, EPOLLOUT), ENOENT);
	EXPECT_FAILS(control(epoll, EPOLL_CTL_DEL, p.client, 0), ENOENT);
	EXPECT_FAILS(control(epoll, EPOLL_CTL_MOD, p.server, EPOLLOUT | EPOLLEXCLUSIVE), EINVAL);
	EXPECT_FAILS(control(epoll, 99, p.server, EPOLLOUT), EINVAL);
	EXPECT_FAILS(control(p.client, EPOLL_CTL_ADD, p.server, EPOLLOUT), EINVAL);
	EXPECT_FAILS(control(HIGH_FD, EPOLL_CTL_ADD, p.server, EPOLLOUT), EBADF);
	EXPECT_FAILS(epoll_ctl(epoll, EPOLL_CTL_ADD, p.client, NULL), EFAULT);
	EXPECT_FAILS(epoll_wait(epoll, &(struct epoll_event){ 0 }, 0, 0), EINVAL);
	check_level(epoll, p);
}

CASE(epoll, added_before_connect)
{
	struct address address;
	int listener = listen_on("127.0.0.1", &address), fd = tcp_socket(AF_INET);
	int epoll = epoll_on(fd, EPOLLIN);
	EXPECT_EVENT(epoll, fd, EPOLLHUP);
	CHECKED(connect(fd, &address.any, address.length));
	check_level(epoll, warmed((struct pair){ CHECKED(accept(listener, NULL, NULL)), fd }));
}

CASE(epoll, deleted_and_added_again)
{
	struct pair p = connected_pair();
	int epoll = epoll_on(p.server, EPOLLIN);
	for (int round = 0; round < ROUNDS; round++) {
		CHECKED(epoll_ctl(epoll, EPOLL_CTL_DEL, p.server, NULL));
		send_x(p.client);
		EXPECT_NO_EVENT(epoll);
		CHECKED(control(epoll, EPOLL_CTL_ADD, p.server, EPOLLIN | EPOLLET));
		EXPECT_EVENT(epoll, p.server, EPOLLIN);
		EXPECT_TEXT(p.server, "x");
	}
}

CASE(epoll, close_removes)
{
	struct pair p = connected_pair(), next = connected_pair();
	int epoll = epoll_on(p.server, EPOLLIN | EPOLLOUT);
	close(p.server);
	EXPECT_NO_EVENT(epoll);
	EXPECT_EOF(p.client);
	next.server = CHECKED(dup2(next.server, p.server));
	EXPECT_NO_EVENT(epoll);
	CHECKED(control(epoll, EPOLL_CTL_ADD, next.server, EPOLLIN));
	check_level(epoll, next);
}

/* A registration belongs to the open socket, and outlives the number that it was made with. */
CASE(epoll, duplicate_keeps_the_registration)
{
	struct pair p = connected_pair();
	int epoll = epoll_on(p.server, EPOLLIN), copy = CHECKED(dup(p.server));
	close(p.server);
	send_x(p.client);
	EXPECT_EVENT(epoll, p.server, EPOLLIN);
	EXPECT_FAILS(control(epoll, EPOLL_CTL_DEL, copy, 0), ENOENT);
	close(copy);
	EXPECT_NO_EVENT(epoll);
}

CASE(epoll, duplicates_register_separately)
{
	struct pair p = connected_pair();
	int epoll = epoll_on(p.server, EPOLLIN), copy = CHECKED(dup(p.server));
	CHECKED(control(epoll, EPOLL_CTL_ADD, copy, EPOLLOUT));
	EXPECT_EVENT(epoll, copy, EPOLLOUT);
	CHECKED(control(epoll, EPOLL_CTL_DEL, copy, 0));
	check_level(epoll, p);
}

CASE(epoll, descriptor_duplicated)
{
	struct pair p = connected_pair();
	int epoll = epoll_on(p.server, EPOLLIN), copy = CHECKED(dup(epoll));
	close(epoll);
	check_level(copy, p);
}

CASE(epoll, one_event_at_a_time_is_fair)
{
	int epoll = CHECKED(epoll_create1(0)), pipes[2], fds[4], turns[4] = { 0 };
	CHECKED(pipe(pipes));
	for (size_t i = 0; i < COUNT(fds); i++) {
		fds[i] = i ? connected_pair().server : pipes[1];
		CHECKED(control(epoll, EPOLL_CTL_ADD, fds[i], EPOLLOUT));
	}
	/* The kernel goes strictly in turn; only starvation counts as wrong here. */
	for (int round = 0; round < ROUNDS; round++) {
		struct epoll_event event;
		EXPECT_EQ(epoll_wait(epoll, &event, 1, -1), 1);
		for (size_t i = 0; i < COUNT(fds); i++)
			turns[i] += event.data.fd == fds[i];
	}
	for (size_t i = 0; i < COUNT(fds); i++)
		EXPECT_GE(turns[i], ROUNDS / 8);
}

CASE(epoll, with_a_pipe)
{
	struct pair p = connected_pair();
	struct epoll_event events[4];
	int epoll = epoll_on(p.server, EPOLLIN), pipes[2];
	CHECKED(pipe(pipes));
	CHECKED(control(epoll, EPOLL_CTL_ADD, pipes[0], EPOLLIN));
	later(send_x, pipes[1]);
	EXPECT_EVENT(epoll, pipes[0], EPOLLIN);
	send_x(p.client);
	await_event(p.server, POLLIN);
	EXPECT_EQ(epoll_wait(epoll, events, COUNT(events), 0), 2);
	EXPECT_TEXT(pipes[0], "x");
	EXPECT_EVENT(epoll, p.server, EPOLLIN);
}

CASE(epoll, data_is_opaque)
{
	struct pair p = connected_pair();
	int epoll = epoll_on(p.server, 0), pipes[2];
	CHECKED(pipe(pipes));
	CHECKED(control(epoll, EPOLL_CTL_ADD, pipes[1], 0));
	for (uint64_t i = 0; i < 8; i++) {
		uint64_t data = (uint64_t[]){ 0, UINT64_MAX, 1ULL << 63, scramble(i) }[i / 2];
		struct epoll_event event = { EPOLLOUT | EPOLLONESHOT, { .u64 = data } }, got;
		CHECKED(epoll_ctl(epoll, EPOLL_CTL_MOD, i % 2 ? p.server : pipes[1], &event));
		EXPECT_EQ(epoll_wait(epoll, &got, 1, PATIENCE_MS), 1);
		EXPECT_EQ(got.data.u64, data);
	}
}

CASE(epoll, timeouts_and_signals)
{
	struct pair p = connected_pair();
	struct epoll_event event;
	int epoll = epoll_on(p.server, EPOLLIN);
	int64_t start = now();
	EXPECT_EQ(epoll_wait(epoll, &event, 1, QUIET_MS), 0);
	EXPECT_EQ(epoll_pwait2(epoll, &event, 1, &((struct timespec){ 0, QUIET * 1000 }), NULL), 0);
	EXPECT_GE(now() - start, 2 * QUIET);
	handle(SIGALRM, count_signal, SA_RESTART);
	alarm_every(5 * MS);
	EXPECT_FAILS(epoll_wait(epoll, &event, 1, -1), EINTR);
}

CASE(epoll, signal_masks)
{
	struct pair p = connected_pair();
	struct epoll_event event;
	int epoll = epoll_on(p.server, EPOLLIN);
	sigset_t open = make_pending(SIGUSR1);
	EXPECT_FAILS(epoll_pwait(epoll, &event, 1, -1, &open), EINTR);
	EXPECT_OK(raise(SIGUSR1));
	EXPECT_EQ(signals_caught, 1);
	EXPECT_FAILS(epoll_pwait2(epoll, &event, 1, NULL, &open), EINTR);
	EXPECT_EQ(signals_caught, 2);
	later(send_x, p.client);
	EXPECT_EQ(epoll_pwait2(epoll, &event, 1, NULL, &open), 1);
	EXPECT_EQ(epoll_pwait(epoll, &event, 1, -1, &open), 1);
}

/* As PostgreSQL waits. On one core the sleeper runs before whoever woke it has finished. */
CASE(epoll, a_new_instance_for_each_wait)
{
	cpu_set_t one;
	char byte = 0;
	int fd;

	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	CHECKED(sched_setaffinity(0, sizeof(one), &one));
	struct peer *peer = fork_connected(&fd);
	for (int request = 0; request < 2000; request++) {
		struct epoll_event event = { .events = EPOLLIN };

		if (peer->is_parent) {
			EXPECT_EQ(read(fd, &byte, 1), 1);
			sleep_for(100);
			send_x(fd);
			continue;
		}
		int epoll = CHECKED(epoll_create1(0));
		int64_t start = now();
		send_x(fd);
		CHECKED(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
		EXPECT_EQ(epoll_wait(epoll, &event, 1, PATIENCE_MS), 1);
		/* A missed wake-up finds its byte when the time is up. */
		EXPECT_LE(now() - start, PATIENCE - 1);
		close(epoll);
		EXPECT_TEXT(fd, "x");
	}
}
