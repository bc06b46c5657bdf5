/* Signals and cancellation while a call waits. */
#include "sockets.h"

#include <setjmp.h>

static char bytes[64];

static void interrupt_often(int flags)
{
	handle(SIGALRM, count_signal, flags);
	alarm_every(5 * MS);
}

CASE(signals, read_is_interrupted)
{
	struct pair p = connected_pair();
	interrupt_often(0);
	EXPECT_FAILS(read(p.server, bytes, 1), EINTR);
	alarm_every(0);
	ping_pong(p, ROUNDS);
}

static void send_after_three_signals(int fd)
{
	while (signals_caught < 3)
		sleep_for(MS);
	send_x(fd);
}

CASE(signals, read_restarts)
{
	struct pair p = connected_pair();
	interrupt_often(SA_RESTART);
	start_thread(send_after_three_signals, p.client);
	EXPECT_TEXT(p.server, "x");
}

CASE(signals, handler_from_signal_restarts)
{
	struct pair p = connected_pair();
	signal(SIGALRM, count_signal);
	alarm_every(5 * MS);
	start_thread(send_after_three_signals, p.client);
	EXPECT_TEXT(p.server, "x");
}

CASE(signals, timeout_forbids_a_restart)
{
	struct pair p = connected_pair();
	set_timeout(p.server, SO_RCVTIMEO, PATIENCE);
	interrupt_often(SA_RESTART);
	EXPECT_FAILS(read(p.server, bytes, 1), EINTR);
}

CASE(signals, ignored_does_not_interrupt)
{
	struct pair p = connected_pair();
	handle(SIGALRM, SIG_IGN, 0);
	alarm_every(MS);
	later(send_x, p.client);
	EXPECT_TEXT(p.server, "x");
}

CASE(signals, waitall_returns_what_it_has)
{
	struct pair p = connected_pair();
	send_text(p.client, "abc");
	await_event(p.server, POLLIN);
	interrupt_often(SA_RESTART);
	EXPECT_EQ(recv(p.server, bytes, 10, MSG_WAITALL), 3);
}

CASE(signals, partial_write_does_not_restart)
{
	struct pair p = connected_pair();
	interrupt_often(SA_RESTART);
	ssize_t sent = send_flood(p.client);
	alarm_every(0);
	EXPECT(sent > 0 && (size_t)sent < FLOOD);
	EXPECT_STREAM(p.server, 0, sent);
	EXPECT_EMPTY(p.server);
}

CASE(signals, interrupted_write_sends_nothing)
{
	struct pair p = connected_pair();
	size_t total = 0;
	ssize_t sent;
	interrupt_often(0);
	while ((sent = write(p.client, stream_at(total), MIB)) > 0)
		EXPECT_LE(total += sent, FLOOD);
	EXPECT_FAILS(sent, EINTR);
	alarm_every(0);
	EXPECT_STREAM(p.server, 0, total);
	EXPECT_EMPTY(p.server);
}

static int handler_fd;

static void send_from_handler(__attribute__((unused)) int signal)
{
	int saved = errno;
	signals_caught += send(handler_fd, "h", 1, MSG_DONTWAIT) == 1;
	errno = saved;
}

/* The handler lands inside write, where a library may hold the socket's lock. */
CASE(signals, handler_writes_during_write)
{
	struct pair p = connected_pair();
	int own = 0, handlers = 0;
	handler_fd = p.client;
	handle(SIGALRM, send_from_handler, SA_RESTART);
	alarm_every(200);
	while (signals_caught < 200) {
		for (int i = 0; i < 20; i++)
			send_x(p.client);
		for (own -= 20; own < 0;)
			for (ssize_t got = CHECKED(read(p.server, bytes, sizeof(bytes))); got-- > 0;)
				++*(bytes[got] == 'x' ? &own : &handlers);
	}
	alarm_every(0);
	EXPECT_EQ(own, 0);
	for (; handlers < signals_caught; handlers++)
		EXPECT_TEXT(p.server, "h");
	EXPECT_EQ(handlers, signals_caught);
	EXPECT_EMPTY(p.server);
}

CASE(signals, handler_writes_during_read)
{
	int fd;
	if (fork_connected(&fd)->is_parent)
		return echo(fd, fd);
	handler_fd = fd;
	handle(SIGALRM, send_from_handler, SA_RESTART);
	alarm_every(MS);
	for (int round = 0; round < ROUNDS; round++)
		EXPECT_TEXT(fd, "h");
	alarm_every(0);
	CHECKED(shutdown(fd, SHUT_WR));
}

static sigjmp_buf escape;

static void jump_out(__attribute__((unused)) int signal)
{
	alarm_every(0);
	handle(SIGALRM, SIG_IGN, 0);
	siglongjmp(escape, 1);
}

static void abandon_a_read(int fd)
{
	if (sigsetjmp(escape, true))
		return;
	handle(SIGALRM, jump_out, 0);
	alarm_every(10 * MS);
	FAIL("expected a jump, got %zd from read", read(fd, bytes, 1));
}

CASE(signals, jump_out_of_read)
{
	struct pair p = connected_pair();
	for (int round = 0; round < 3; round++) {
		abandon_a_read(p.server);
		ping_pong(p, ROUNDS);
	}
	close(p.server);
	EXPECT_EOF(p.client);
}

static void count_with_info(int signal, siginfo_t *info, void *context)
{
	signals_caught += info->si_signo == signal && info->si_value.sival_int == 42 && context;
}

/* A library that wraps handlers must not let its wrapper show. */
CASE(signals, old_handler_is_returned)
{
	struct sigaction old, new = { .sa_sigaction = count_with_info,
				      .sa_flags = SA_SIGINFO | SA_RESETHAND };
	int shown = SA_SIGINFO | SA_RESETHAND | SA_RESTART | SA_NODEFER;
	connected_pair();
	signal(SIGUSR1, SIG_DFL);
	EXPECT(signal(SIGUSR1, count_signal) == SIG_DFL);
	EXPECT(signal(SIGUSR1, jump_out) == count_signal);
	sigaddset(&new.sa_mask, SIGUSR2);
	CHECKED(sigaction(SIGUSR1, &new, &old));
	EXPECT(old.sa_handler == jump_out);
	EXPECT_EQ(old.sa_flags & shown, SA_RESTART);
	CHECKED(sigaction(SIGUSR1, NULL, &old));
	EXPECT(old.sa_sigaction == count_with_info && sigismember(&old.sa_mask, SIGUSR2));
	EXPECT_EQ(old.sa_flags & shown, new.sa_flags & shown);
	EXPECT_OK(pthread_sigqueue(pthread_self(), SIGUSR1, (union sigval){ 42 }));
	EXPECT_EQ(signals_caught, 1);
	EXPECT(signal(SIGUSR1, SIG_IGN) == SIG_DFL);
	EXPECT_FAILS(sigaction(SIGKILL, &new, NULL), EINVAL);
}

static void wait_in_read(int fd)
{
	EXPECT_TEXT(fd, "never");
}

static void wait_in_poll(int fd)
{
	poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, -1);
}

static void wait_in_epoll(int fd)
{
	struct epoll_event event = { .events = EPOLLIN };
	int epoll = CHECKED(epoll_create1(0));
	CHECKED(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
	epoll_wait(epoll, &event, 1, -1);
}

static const struct {
	const char *name;
	void (*wait)(int);
} waits[] = { { "read", wait_in_read }, { "poll", wait_in_poll }, { "epoll", wait_in_epoll } };

CASES(signals, cancel, waits)
{
	struct pair p = connected_pair();
	pthread_t thread = start_thread(row->wait, p.server);
	void *result;
	sleep_for(QUIET);
	EXPECT_OK(pthread_cancel(thread));
	EXPECT_OK(pthread_join(thread, &result));
	EXPECT(result == PTHREAD_CANCELED);
	ping_pong(p, ROUNDS);
	close(p.server);
	EXPECT_EOF(p.client);
}
