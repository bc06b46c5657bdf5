/* Several threads on one socket. */
#include "sockets.h"

#include <sys/resource.h>

static void read_x(int fd)
{
	EXPECT_TEXT(fd, "x");
}

/* The reader went to sleep on TCP, and its byte comes after the move. */
CASE(threads, reader_blocked_from_the_start)
{
	struct pair p = connected_pair();
	pthread_t reader = start_thread(read_x, p.client);
	sleep_for(QUIET);
	for (size_t round = 0; round < ROUNDS; round++) {
		send_stream(p.client, round, 10000);
		EXPECT_STREAM(p.server, round, 10000);
	}
	send_x(p.server);
	join(reader);
}

static void send_much(int fd)
{
	send_stream(fd, 0, 16 * MIB);
	CHECKED(shutdown(fd, SHUT_WR));
}

CASE(threads, full_duplex)
{
	int fd;
	if (fork_connected(&fd)->is_parent)
		return echo(fd, fd);
	pthread_t writer = start_thread(send_much, fd);
	EXPECT_STREAM(fd, 0, 16 * MIB);
	join(writer);
}

/* Closing one number must not disturb a reader asleep on another. */
CASE(threads, close_beside_a_reader)
{
	struct pair p = connected_pair();
	int copy = CHECKED(dup(p.server));
	pthread_t reader = start_thread(read_x, copy);
	sleep_for(QUIET);
	close(p.server);
	send_x(p.client);
	join(reader);
	close(copy);
	EXPECT_EOF(p.client);
}

CASE(threads, each_reader_gets_a_byte)
{
	struct pair p = connected_pair();
	pthread_t readers[4];
	for (size_t i = 0; i < COUNT(readers); i++)
		readers[i] = start_thread(read_x, p.server);
	sleep_for(QUIET);
	send_text(p.client, "xxxx");
	for (size_t i = 0; i < COUNT(readers); i++)
		join(readers[i]);
}

enum { WRITERS = 4, RECORDS = 100, BATCHES = 10 };
static int shared_fd;

struct header {
	uint16_t writer, sequence, length;
};

static void write_records(int writer)
{
	for (int i = 0; i < RECORDS; i++) {
		struct header header = { writer, i, scramble(writer * RECORDS + i) % 100 };
		struct iovec parts[] = { { &header, sizeof(header) },
					 { (void *)stream_at(writer + i), header.length } };
		EXPECT_EQ(writev(shared_fd, parts, 2), sizeof(header) + header.length);
	}
}

static void read_records(int fd)
{
	int next[WRITERS] = { 0 };
	for (int i = 0; i < WRITERS * RECORDS; i++) {
		struct header header;
		EXPECT_EQ(recv(fd, &header, sizeof(header), MSG_WAITALL), sizeof(header));
		EXPECT_LE(header.writer, WRITERS - 1);
		EXPECT_EQ(header.sequence, next[header.writer]++);
		EXPECT_STREAM(fd, header.writer + header.sequence, header.length);
	}
}

/* A write is whole only if it never waits for room, hence the small batches. */
CASE(threads, records_stay_whole)
{
	struct pair p = connected_pair();
	pthread_t writers[WRITERS];
	shared_fd = p.client;
	for (int batch = 0; batch < BATCHES; batch++) {
		for (int i = 0; i < WRITERS; i++)
			writers[i] = start_thread(write_records, i);
		read_records(p.server);
		for (int i = 0; i < WRITERS; i++)
			join(writers[i]);
	}
}

CASE(fork, records_stay_whole)
{
	struct pair p = connected_pair();
	struct peer *peers[WRITERS];
	int index = fork_peers(peers, WRITERS);
	shared_fd = p.client;
	for (int batch = 0; batch < BATCHES; batch++) {
		for (int i = 0; i < (index < 0 ? WRITERS : 1); i++)
			meet(peers[i]);
		index < 0 ? read_records(p.server) : write_records(index);
	}
}

static atomic_int reader_id;

static void announce_and_read_x(int fd)
{
	reader_id = syscall(SYS_gettid);
	read_x(fd);
}

static bool is_reader_asleep(void)
{
	char path[64], state = 0;

	snprintf(path, sizeof(path), "/proc/self/task/%d/stat", reader_id);
	FILE *file = CREATED(fopen(path, "r"));
	EXPECT_EQ(fscanf(file, "%*d (%*[^)]) %c", &state), 1);
	fclose(file);
	return state == 'S';
}

/* A call holds the socket itself, whatever becomes of its number. */
CASE(threads, number_reused_under_a_reader)
{
	struct pair p = connected_pair();
	int copy = CHECKED(dup(p.server));
	struct pair other = connected_pair();
	pthread_t reader = start_thread(announce_and_read_x, p.server);
	AWAIT(reader_id && is_reader_asleep());
	sleep_for(QUIET);
	CHECKED(dup2(other.server, p.server));
	close(other.client);
	CHECKED(shutdown(p.client, SHUT_RD));
	sleep_for(QUIET);
	send_x(p.client);
	join(reader);
	close(copy);
}

static void echo_until_eof(int fd)
{
	echo(fd, fd);
}

CASE(threads, one_for_each_connection_near_the_limit)
{
	enum { LIMIT = 256, CONNECTIONS = 110 };
	struct rlimit limit;
	CHECKED(getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = LIMIT;
	CHECKED(setrlimit(RLIMIT_NOFILE, &limit));
	struct address address;
	int listener = listen_on("127.0.0.1", &address);
	for (int count = 0; count < CONNECTIONS; count++) {
		int client = connect_to(&address);
		start_thread(echo_until_eof, CHECKED(accept(listener, NULL, NULL)));
		for (int round = 0; round < ROUNDS; round++) {
			send_x(client);
			EXPECT_TEXT(client, "x");
		}
	}
	CHECKED(getrlimit(RLIMIT_NOFILE, &limit));
	EXPECT_EQ(limit.rlim_cur, LIMIT);
}
