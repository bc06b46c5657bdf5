/* What a child does with its copy of a socket must not harm the parent, who goes on using it. */
#include "epoll.h"

#include <sched.h>

static void exec_without_the_library(__attribute__((unused)) int fd)
{
	execve("/bin/true", (char *[]){ "true", NULL }, (char *[]){ NULL });
}

static void exec_through_env(__attribute__((unused)) int fd)
{
	execlp("env", "env", "-i", "/bin/true", NULL);
}

/* These two do nothing without the privilege. */
static void change_user(__attribute__((unused)) int fd)
{
	_exit(setuid(65534) != 0 && errno != EPERM && errno != EINVAL);
}

static void change_network(__attribute__((unused)) int fd)
{
	unshare(CLONE_NEWNET);
	_exit(0);
}

static void make_it_stdout(int fd)
{
	CHECKED(dup2(fd, STDOUT_FILENO));
	execlp("true", "true", NULL);
}

static const struct {
	const char *name;
	void (*run)(int fd);
} bystanders[] = {
	{ "exec", exec_without_the_library }, { "env", exec_through_env }, { "setuid", change_user },
	{ "unshare", change_network },	      { "stdout", make_it_stdout },
};

static void run_in_child(void (*run)(int), int fd)
{
	pid_t child = CHECKED(fork());
	if (child == 0) {
		run(fd);
		_exit(127);
	}
	EXPECT_EXIT(child, 0);
}

CASES(sharing, unread_bytes_stay, bystanders)
{
	struct pair p = connected_pair();
	set_timeout(p.server, SO_RCVTIMEO, PATIENCE);
	send_text(p.client, "early");
	run_in_child(row->run, p.server);
	EXPECT_TEXT(p.server, "early");
	ping_pong(p, ROUNDS);
}

static void read_a_line(int fd)
{
	char line[16];
	CHECKED(dup2(fd, STDIN_FILENO));
	_exit(!fgets(line, sizeof(line), stdin) || strcmp(line, "banner\n") != 0);
}

/* As a shell's `head -1 <&3` does. */
CASE(sharing, parent_goes_on_after_a_reader)
{
	int fd;
	struct peer *peer = fork_connected(&fd);
	if (peer->is_parent) {
		send_text(fd, "banner\n");
		return echo(fd, fd);
	}
	set_timeout(fd, SO_RCVTIMEO, PATIENCE);
	await_event(fd, POLLIN);
	run_in_child(read_a_line, fd);
	EXPECT_ECHO(fd);
	sleep_for(QUIET);
	EXPECT_ECHO(fd);
	close(fd);
}

/* The FIN has gone already, so only the reset that a write draws tells of the close. */
CASE(sharing, last_close_after_a_shutdown_breaks_the_pipe)
{
	struct pair p = busy_pair();
	run_in_child(_exit, 0);
	ping_pong(p, ROUNDS);
	CHECKED(shutdown(p.client, SHUT_WR));
	EXPECT_EOF(p.server);
	close(p.client);
	if (getenv("DISTANT"))
		sleep_for(QUIET);
	send_x(p.server);
	EXPECT_FAILS(send(p.server, "x", 1, MSG_NOSIGNAL), EPIPE);
}

/* The child shares the kernel's epoll instance too. */
CASE(sharing, deleted_entry_stays_deleted)
{
	struct pair p = connected_pair();
	int epoll = epoll_on(p.server, EPOLLIN);
	struct peer *peer = fork_peer();
	if (!peer->is_parent) {
		CHECKED(control(epoll, EPOLL_CTL_DEL, p.server, 0));
		close(p.server);
	}
	meet(peer);
	if (peer->is_parent)
		CREATED(fdopen(p.server, "r"));
	meet(peer);
	if (!peer->is_parent) {
		send_x(p.client);
		EXPECT_NO_EVENT(epoll);
	}
}

CASE(sharing, child_takes_the_epoll_over)
{
	struct pair p = connected_pair();
	int epoll = epoll_on(p.server, EPOLLIN);
	CHECKED(control(epoll, EPOLL_CTL_ADD, p.client, EPOLLIN));
	if (!fork_peer()->is_parent)
		return;
	CREATED(fdopen(p.server, "r"));
	CREATED(fdopen(p.client, "r"));
	CHECKED(control(epoll, EPOLL_CTL_DEL, p.client, 0));
	send_x(p.server);
	send_x(p.client);
	EXPECT_EVENT(epoll, p.server, EPOLLIN);
}

/* The parent lets go, so the socket is the new program's although the child never touched it. */
CASE(sharing, handed_over_by_number)
{
	struct pair p = connected_pair();
	char *command;
	CHECKED(asprintf(&command, "head -c 5 <&%d >&%d", p.server, p.server));
	send_text(p.client, "early");
	pid_t child = CHECKED(fork());
	if (child == 0) {
		close(p.client);
		CHECKED(execve("/bin/sh", (char *[]){ "sh", "-c", command, NULL }, (char *[]){ NULL }));
	}
	close(p.server);
	EXPECT_TEXT(p.client, "early");
	EXPECT_EOF(p.client);
	EXPECT_EXIT(child, 0);
}
