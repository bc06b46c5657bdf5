/* A socket that outlives the program that made it. The new program echoes until EOF. */
#include "sockets.h"

#include <limits.h>
#include <spawn.h>

/* "SUITE --echo IN OUT" is that program. It runs before main, which belongs to the runner. */
__attribute__((constructor)) static void echo_if_asked(int argc, char **argv)
{
	char bytes[4096];
	ssize_t got;
	if (argc != 4 || strcmp(argv[1], "--echo") != 0)
		return;
	while ((got = read(atoi(argv[2]), bytes, sizeof(bytes))) > 0)
		if (write(atoi(argv[3]), bytes, got) != got)
			exit(EXIT_FAILURE);
	exit(got ? EXIT_FAILURE : EXIT_SUCCESS);
}

/* Each starter runs `argv` with `fd` as its descriptors `in` and `out`. */
struct launch {
	int fd, in, out;
	char **argv;
};

static pid_t fork_and_place(struct launch l)
{
	pid_t child = CHECKED(fork());
	if (child == 0) {
		CHECKED(dup2(l.fd, l.in));
		CHECKED(dup2(l.fd, l.out));
		close(l.fd);
	}
	return child;
}

static pid_t by_execv(struct launch l)
{
	return fork_and_place(l) ?: CHECKED(execv(l.argv[0], l.argv));
}

static pid_t by_execl(struct launch l)
{
	char **a = l.argv;
	return fork_and_place(l) ?: CHECKED(execl(a[0], a[0], a[1], a[2], a[3], NULL));
}

/* No LD_PRELOAD, so the new program has no library. */
static pid_t by_empty_environment(struct launch l)
{
	return fork_and_place(l) ?: CHECKED(execve(l.argv[0], l.argv, (char *[]){ NULL }));
}

/* As CPython's subprocess does: these calls run in the parent's memory. */
static pid_t by_vfork(struct launch l)
{
	pid_t child = vfork();
	if (child == 0) {
		dup2(l.fd, l.in);
		dup2(l.fd, l.out);
		close(l.fd);
		execv(l.argv[0], l.argv);
		_exit(127);
	}
	return CHECKED(child);
}

static pid_t by_vfork_without_environment(struct launch l)
{
	pid_t child = vfork();
	if (child == 0) {
		dup2(l.fd, l.in);
		dup2(l.fd, l.out);
		close_range(STDERR_FILENO + 1, HIGH_FD - 1, 0);
		close_range(HIGH_FD + 1, ~0u, 0);
		execve(l.argv[0], l.argv, (char *[]){ NULL });
		_exit(127);
	}
	return CHECKED(child);
}

static pid_t by_posix_spawn(struct launch l)
{
	posix_spawn_file_actions_t actions;
	pid_t child;
	EXPECT_OK(posix_spawn_file_actions_init(&actions));
	EXPECT_OK(posix_spawn_file_actions_adddup2(&actions, l.fd, l.in));
	EXPECT_OK(posix_spawn_file_actions_adddup2(&actions, l.fd, l.out));
	EXPECT_OK(posix_spawn(&child, l.argv[0], &actions, NULL, l.argv, environ));
	posix_spawn_file_actions_destroy(&actions);
	return child;
}

static char *command_of(struct launch l)
{
	char *command;
	CHECKED(asprintf(&command, "'%s' %s %s %s", l.argv[0], l.argv[1], l.argv[2], l.argv[3]));
	return command;
}

static pid_t by_system(struct launch l)
{
	pid_t child = fork_and_place(l);
	if (child == 0)
		_exit(system(command_of(l)) != 0);
	return child;
}

static pid_t by_popen(struct launch l)
{
	/* The pipe takes descriptor 1, so the echo goes back through 0. */
	l.argv[3] = l.argv[2];
	pid_t child = fork_and_place(l);
	if (child == 0)
		_exit(pclose(CREATED(popen(command_of(l), "r"))) != 0);
	return child;
}

#define VARIANTS(name)                                                     \
	{ #name ".stdio", by_##name, 0, 1, "" },                           \
	{ #name ".stdio_unread", by_##name, 0, 1, "early" },               \
	{ #name ".high", by_##name, HIGH_FD, HIGH_FD, "" },                \
	{ #name ".high_unread", by_##name, HIGH_FD, HIGH_FD, "early" }

static const struct {
	const char *name;
	pid_t (*start)(struct launch);
	int in, out;
	const char *unread;
} starters[] = {
	VARIANTS(execv),  VARIANTS(execl), VARIANTS(vfork),		VARIANTS(posix_spawn),
	VARIANTS(system), VARIANTS(popen), VARIANTS(empty_environment),
	VARIANTS(vfork_without_environment),
};

static void check_served_until_eof(int fd, pid_t child)
{
	EXPECT_ECHO(fd);
	CHECKED(shutdown(fd, SHUT_WR));
	EXPECT_EOF(fd);
	EXPECT_EXIT(child, 0);
}

CASES(exec, by, starters)
{
	struct pair p = connected_pair();
	char self[PATH_MAX], in[16], out[16];
	char *argv[] = { CREATED(realpath("/proc/self/exe", self)), "--echo", in, out, NULL };

	snprintf(in, sizeof(in), "%d", row->in);
	snprintf(out, sizeof(out), "%d", row->out);
	CHECKED(fcntl(p.client, F_SETFD, FD_CLOEXEC));
	CHECKED(fcntl(p.server, F_SETFD, FD_CLOEXEC));
	send_text(p.client, row->unread);
	pid_t child = row->start((struct launch){ p.server, row->in, row->out, argv });
	close(p.server);
	EXPECT_TEXT(p.client, row->unread);
	check_served_until_eof(p.client, child);
}

/* The only holder replaces itself, as under inetd, with a program that is not ours. */
CASE(exec, sole_holder_becomes_cat)
{
	int fd;
	struct peer *peer = fork_connected(&fd);
	if (peer->is_parent) {
		await_event(fd, POLLIN);
		send_text(fd, "hello ");
		CHECKED(dup2(fd, STDIN_FILENO));
		CHECKED(dup2(fd, STDOUT_FILENO));
		CHECKED(execlp("cat", "cat", NULL));
	}
	peer->gone = true;
	send_text(fd, "early");
	EXPECT_TEXT(fd, "hello early");
	check_served_until_eof(fd, peer->pid);
}

/* The child never touches the socket, so nothing may be read on its behalf. */
CASE(exec, inherited_by_accident)
{
	struct pair p = connected_pair();
	send_x(p.client);
	FILE *child = CREATED(popen("echo up; exec sleep 0.1", "r"));
	EXPECT_EQ(fgetc(child), 'u');
	EXPECT_TEXT(p.server, "x");
	ping_pong(p, ROUNDS);
	send_x(p.client);
	EXPECT_EQ(pclose(child), 0);
	EXPECT_EQ(system("env -i /bin/true"), 0);
	EXPECT_TEXT(p.server, "x");
	ping_pong(p, ROUNDS);
	close(p.server);
	EXPECT_EOF(p.client);
}

CASE(exec, close_on_exec_gives_eof)
{
	int fd;
	struct peer *peer = fork_connected(&fd);
	if (peer->is_parent) {
		CHECKED(fcntl(fd, F_SETFD, FD_CLOEXEC));
		send_x(fd);
		CHECKED(execlp("sleep", "sleep", "100", NULL));
	}
	EXPECT_TEXT(fd, "x");
	EXPECT_EOF(fd);
	kill_child(peer);
}

CASE(exec, failure_changes_nothing)
{
	struct pair p = connected_pair();
	send_x(p.client);
	EXPECT_FAILS(execl("/dev/null/none", "none", NULL), ENOTDIR);
	EXPECT_TEXT(p.server, "x");
	ping_pong(p, ROUNDS);
}

static volatile int fork_handlers, error_in_child;

static void count_fork_handler(void)
{
	fork_handlers++;
}

/* OpenBLAS's fork handler hangs while it is at work, so CPython's subprocess must not run it. */
CASE(exec, vfork_shares_memory_and_nothing_else)
{
	struct pair p = connected_pair();

	CHECKED(fcntl(p.client, F_SETFD, FD_CLOEXEC));
	CHECKED(fcntl(p.server, F_SETFD, FD_CLOEXEC));
	EXPECT_OK(pthread_atfork(count_fork_handler, NULL, NULL));
	handle(SIGUSR1, count_signal, 0);
	send_x(p.client);
	pid_t child = vfork();
	if (child == 0) {
		signal(SIGUSR1, _exit);
		dup2(STDERR_FILENO, p.client);
		close(p.server);
		execl("/dev/null/none", "none", NULL);
		error_in_child = errno;
		_exit(0);
	}
	EXPECT_EXIT(child, 0);
	EXPECT_EQ(fork_handlers, 0);
	EXPECT_EQ(error_in_child, ENOTDIR);
	raise(SIGUSR1);
	EXPECT_EQ(signals_caught, 1);
	EXPECT_TEXT(p.server, "x");
	ping_pong(p, ROUNDS);
}
