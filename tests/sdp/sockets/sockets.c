#include "sockets.h"

#include <sys/time.h>

void set_option(int fd, int level, int name, int value)
{
	CHECKED(setsockopt(fd, level, name, &value, sizeof(value)));
}

int get_option(int fd, int level, int name)
{
	int value;
	CHECKED(getsockopt(fd, level, name, &value, &(socklen_t){ sizeof(value) }));
	return value;
}

static struct timeval timeval_of(int64_t duration)
{
	return (struct timeval){ duration / 1000000, duration % 1000000 };
}

void set_timeout(int fd, int name, int64_t duration)
{
	struct timeval timeout = timeval_of(duration);
	CHECKED(setsockopt(fd, SOL_SOCKET, name, &timeout, sizeof(timeout)));
}

void close_with_reset(int fd)
{
	struct linger linger = { .l_onoff = 1 };
	CHECKED(setsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger)));
	CHECKED(close(fd));
}

int unread(int fd)
{
	int count;
	CHECKED(ioctl(fd, FIONREAD, &count));
	return count;
}

int state_of(int fd)
{
	struct pollfd watched = { fd, READABLE | WRITABLE | POLLPRI | POLLRDHUP, 0 };
	CHECKED(poll(&watched, 1, 0));
	return watched.revents;
}

void await_event_at(struct site site, int fd, short event)
{
	struct pollfd watched = { fd, event, 0 };
	TEMP_FAILURE_RETRY(poll(&watched, 1, PATIENCE_MS));
	if (!(watched.revents & event))
		fail_at(site, "expected poll event %#x, got %#x", event, watched.revents);
}

/* A prime, so that no buffer size is a multiple of it. */
enum { STREAM_PERIOD = 1048573 };
static char stream[STREAM_PERIOD + MIB];

__attribute__((constructor(101))) static void make_stream(void)
{
	fill_pattern(stream, STREAM_PERIOD, 1);
	for (size_t i = STREAM_PERIOD; i < sizeof(stream); i++)
		stream[i] = stream[i - STREAM_PERIOD];
}

const char *stream_at(size_t position)
{
	return stream + position % STREAM_PERIOD;
}

void send_stream_at(struct site site, int fd, size_t position, size_t length)
{
	for (size_t end = position + length, part; position < end; position += part) {
		part = end - position < MIB ? end - position : MIB;
		COMPARE_AT(site, "a blocking write", write(fd, stream_at(position), part), ==, part);
	}
}

void check_bytes(struct site site, const void *bytes, size_t position, size_t length)
{
	const uint8_t *actual = bytes, *expected = (const uint8_t *)stream_at(position);
	if (memcmp(actual, expected, length) == 0)
		return;
	for (; *actual == *expected; actual++, expected++)
		position++;
	fail_at(site, "expected 0x%02x at stream byte %zu, got 0x%02x", *expected, position, *actual);
}

static size_t read_some(struct site site, int fd, void *bytes, size_t capacity, size_t owed)
{
	ssize_t got = read(fd, bytes, owed < capacity ? owed : capacity);
	if (got <= 0)
		fail_at(site, "expected %zu more bytes, got %s", owed,
			got ? strerrorname_np(errno) : "EOF");
	return got;
}

void check_stream(struct site site, int fd, size_t position, size_t length)
{
	char bytes[100000];
	for (size_t end = position + length, got; position < end; position += got) {
		got = read_some(site, fd, bytes, sizeof(bytes), end - position);
		check_bytes(site, bytes, position, got);
	}
}

void check_text(struct site site, int fd, const char *text)
{
	char bytes[128];
	for (size_t got; *text; text += got) {
		got = read_some(site, fd, bytes, sizeof(bytes), strlen(text));
		if (memcmp(bytes, text, got) != 0)
			fail_at(site, "expected \"%s\", got \"%.*s\"", text, (int)got, bytes);
	}
}

size_t fill_window(int fd)
{
	size_t total = 0;
	do {
		ssize_t sent;
		while ((sent = send(fd, stream_at(total), 100000, MSG_DONTWAIT)) > 0)
			EXPECT_LE(total += sent, FLOOD);
		EXPECT_FAILS(sent, EAGAIN);
		/* Longer than a delayed ACK, which may free more room. */
	} while (CHECKED(poll(&(struct pollfd){ fd, POLLOUT, 0 }, 1, 60)));
	return total;
}

ssize_t send_flood(int fd)
{
	struct iovec parts[FLOOD / MIB];
	for (size_t i = 0; i < COUNT(parts); i++)
		parts[i] = (struct iovec){ (void *)stream_at(i * MIB), MIB };
	return writev(fd, parts, COUNT(parts));
}

void echo(int in, int out)
{
	char bytes[16 * KIB];
	for (ssize_t got; (got = CHECKED(read(in, bytes, sizeof(bytes)))) > 0;)
		EXPECT_EQ(write(out, bytes, got), got);
}

void check_echo(struct site site, int fd)
{
	for (size_t round = 0; round < ROUNDS; round++) {
		send_stream_at(site, fd, round * 1000, 1 + round * 100);
		check_stream(site, fd, round * 1000, 1 + round * 100);
	}
}

struct job {
	void (*run)(int);
	int argument;
	int64_t delay;
};

static void *run_job(void *allocated)
{
	struct job job = *(struct job *)allocated;
	free(allocated);
	if (job.delay)
		sleep_for(job.delay);
	job.run(job.argument);
	return NULL;
}

static pthread_t start_job(struct job job)
{
	struct job *allocated = CREATED(malloc(sizeof(job)));
	sigset_t alarm, before;
	pthread_t thread;

	*allocated = job;
	/* SIGALRM is for the main thread. */
	sigemptyset(&alarm);
	sigaddset(&alarm, SIGALRM);
	EXPECT_OK(pthread_sigmask(SIG_BLOCK, &alarm, &before));
	EXPECT_OK(pthread_create(&thread, NULL, run_job, allocated));
	EXPECT_OK(pthread_sigmask(SIG_SETMASK, &before, NULL));
	return thread;
}

pthread_t start_thread(void (*run)(int), int argument)
{
	return start_job((struct job){ run, argument, 0 });
}

pthread_t later(void (*run)(int), int argument)
{
	return start_job((struct job){ run, argument, QUIET });
}

void join(pthread_t thread)
{
	EXPECT_OK(pthread_join(thread, NULL));
}

void send_x(int fd)
{
	send_text(fd, "x");
}

void close_fd(int fd)
{
	CHECKED(close(fd));
}

atomic_int signals_caught;

void count_signal(__attribute__((unused)) int signal)
{
	signals_caught++;
}

void handle(int signal, void (*handler)(int), int flags)
{
	CHECKED(sigaction(signal, &(struct sigaction){ .sa_handler = handler, .sa_flags = flags }, NULL));
}

void alarm_every(int64_t interval)
{
	struct itimerval timer = { timeval_of(interval), timeval_of(interval) };
	CHECKED(setitimer(ITIMER_REAL, &timer, NULL));
}

sigset_t make_pending(int signal)
{
	sigset_t only, before;
	sigemptyset(&only);
	sigaddset(&only, signal);
	handle(signal, count_signal, SA_RESTART);
	EXPECT_OK(pthread_sigmask(SIG_BLOCK, &only, &before));
	EXPECT_OK(raise(signal));
	return before;
}

void check_exit(struct site site, pid_t child, int wait_status)
{
	int actual = -1;
	TEMP_FAILURE_RETRY(waitpid(child, &actual, 0));
	COMPARE_AT(site, "the child's wait status", actual, ==, wait_status);
}
