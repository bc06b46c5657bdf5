/* Resource limits that leave room for TCP, though perhaps for nothing more. */
#include "epoll.h"

#include <sys/resource.h>

static void set_limit(int resource, rlim_t value)
{
	CHECKED(setrlimit(resource, &(struct rlimit){ value, value }));
}

static void limit_address_space(size_t room)
{
	FILE *statm = CREATED(fopen("/proc/self/statm", "r"));
	size_t pages;
	EXPECT_EQ(fscanf(statm, "%zu", &pages), 1);
	fclose(statm);
	set_limit(RLIMIT_AS, pages * PAGE + room);
}

/* To size a memory file beyond this raises SIGXFSZ. */
static void limit_file_size(size_t room)
{
	set_limit(RLIMIT_FSIZE, room);
}

static void limit_descriptors(size_t room)
{
	int lowest_free = CHECKED(open("/dev/null", O_RDONLY));
	close(lowest_free);
	set_limit(RLIMIT_NOFILE, lowest_free + room);
}

static const struct {
	const char *name;
	void (*impose)(size_t room);
	size_t room;
} limits[] = {
	{ "address_space.ample", limit_address_space, 200 * MIB },
	{ "address_space.tight", limit_address_space, 512 * KIB },
	{ "file_size.none", limit_file_size, 0 },
	{ "file_size.small", limit_file_size, 64 * KIB },
	{ "descriptors.one", limit_descriptors, 1 },
	{ "descriptors.three", limit_descriptors, 3 },
};

static void converse(struct peer *peer, int fd)
{
	set_timeout(fd, SO_RCVTIMEO, PATIENCE);
	take_turns(peer, fd, 2 * ROUNDS);
	if (peer->is_parent)
		send_stream(fd, 0, 2 * MIB);
	EXPECT_STREAM(fd, 0, 2 * MIB);
	if (!peer->is_parent)
		send_stream(fd, 0, 2 * MIB);
}

CASES(limit, before_accept, limits)
{
	struct address address;
	int listener = listen_on("127.0.0.1", &address);
	struct peer *peer = fork_peer();

	if (peer->is_parent)
		row->impose(row->room);
	converse(peer, peer->is_parent ? CHECKED(accept(listener, NULL, NULL)) : connect_to(&address));
}

CASES(limit, at_both_ends, limits)
{
	int fd;
	struct peer *peer = fork_connected(&fd);
	row->impose(row->room);
	converse(peer, fd);
}

CASE(limit, no_descriptor_left_for_a_wait)
{
	int fd;
	struct peer *peer = fork_busy(&fd);
	int epoll = CHECKED(epoll_create1(0));

	limit_descriptors(0);
	for (int round = 0; round < 2; round++) {
		if (peer->is_parent) {
			sleep_for(QUIET);
			send_x(fd);
		} else if (round == 0) {
			await_event(fd, POLLIN);
		} else {
			CHECKED(control(epoll, EPOLL_CTL_ADD, fd, EPOLLIN));
			EXPECT_EVENT(epoll, fd, EPOLLIN);
		}
		if (!peer->is_parent)
			EXPECT_TEXT(fd, "x");
		meet(peer);
	}
}

CASE(limit, no_descriptor_left_for_a_handover)
{
	char line[16];
	int fd;
	struct peer *peer = fork_busy(&fd);

	limit_descriptors(0);
	if (peer->is_parent)
		send_text(fd, "unread\n");
	meet(peer);
	if (peer->is_parent)
		return;
	set_timeout(fd, SO_RCVTIMEO, PATIENCE);
	EXPECT(fgets(line, sizeof(line), CREATED(fdopen(fd, "r"))));
	EXPECT_EQ(strcmp(line, "unread\n"), 0);
}
