/* A child that locks itself in, as sshd's does. Any call that the library adds would kill it. */
#include "sockets.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>

#define ALLOW(call)                                            \
	BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), \
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

static struct sock_filter rules[] = {
	BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
	ALLOW(read),
	ALLOW(write),
#ifdef SYS_poll
	ALLOW(poll),
#else
	ALLOW(ppoll),
#endif
	ALLOW(exit),
	ALLOW(exit_group),
	BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
};
static const struct sock_fprog filter = { COUNT(rules), rules };

static int by_prctl(void) { return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter); }
static int by_syscall(void) { return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter); }

static const struct {
	const char *name;
	int (*install)(void);
	bool parent_closes;
} jails[] = {
	{ "prctl.parent_closes", by_prctl, true },
	{ "prctl.parent_keeps_it", by_prctl, false },
	{ "syscall.parent_closes", by_syscall, true },
	{ "syscall.parent_keeps_it", by_syscall, false },
};

static _Noreturn void echo_in_jail(int fd)
{
	char bytes[4096];
	while (poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, PATIENCE_MS) == 1) {
		ssize_t got = read(fd, bytes, sizeof(bytes));
		if (got <= 0 || write(fd, bytes, got) != got)
			_exit(got != 0);
	}
	_exit(EXIT_FAILURE);
}

CASES(seccomp, child_goes_on, jails)
{
	struct pair p = connected_pair();

	set_timeout(p.client, SO_RCVTIMEO, PATIENCE);
	send_text(p.client, "early");
	pid_t child = CHECKED(fork());
	if (child == 0) {
		close(p.client);
		CHECKED(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
		CHECKED(row->install());
		echo_in_jail(p.server);
	}
	if (row->parent_closes)
		close(p.server);
	EXPECT_TEXT(p.client, "early");
	EXPECT_ECHO(p.client);
	CHECKED(shutdown(p.client, SHUT_WR));
	EXPECT_EXIT(child, 0);
}
