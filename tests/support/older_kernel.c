/* Runs its arguments on what looks like Linux 5.10 ("5.10"), or a kernel without holes ("gvisor"). */

#include <assert.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define ALLOW BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)
#define FAIL(error) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (error))
#define SKIP_UNLESS(test, value, count) BPF_JUMP(BPF_JMP | (test) | BPF_K, value, 0, count)
/* Fails a call if one of its arguments passes a test. */
#define REFUSE(call, index, test, value, error)                                  \
	LOAD(nr), SKIP_UNLESS(BPF_JEQ, SYS_##call, 3), LOAD(args[index]),        \
		SKIP_UNLESS(test, value, 1), FAIL(error)
#define REFUSE_OPTIONS_AFTER(call, level, last)                                  \
	LOAD(nr), SKIP_UNLESS(BPF_JEQ, SYS_##call, 5), LOAD(args[1]),            \
		SKIP_UNLESS(BPF_JEQ, level, 3), LOAD(args[2]),                   \
		SKIP_UNLESS(BPF_JGT, last, 1), FAIL(ENOPROTOOPT)

enum { LAST_CALL = 440, LAST_ADVICE = 21, LAST_SOCKET_OPTION = 68, LAST_PRCTL = 58 };
#define PROCMAP_QUERY_IOCTL _IOWR('f', 17, char[104])

static struct sock_filter linux_5_10[] = {
	LOAD(nr), SKIP_UNLESS(BPF_JGT, LAST_CALL, 1), FAIL(ENOSYS),
	REFUSE(madvise, 2, BPF_JGT, LAST_ADVICE, EINVAL),
	REFUSE(close_range, 2, BPF_JSET, ~2u, EINVAL),
	REFUSE(memfd_create, 1, BPF_JSET, ~7u, EINVAL),
	REFUSE(prctl, 0, BPF_JGT, LAST_PRCTL, EINVAL),
	REFUSE(ioctl, 1, BPF_JEQ, PROCMAP_QUERY_IOCTL, ENOTTY),
	REFUSE_OPTIONS_AFTER(getsockopt, SOL_SOCKET, LAST_SOCKET_OPTION),
	REFUSE_OPTIONS_AFTER(setsockopt, SOL_SOCKET, LAST_SOCKET_OPTION),
	ALLOW,
};

static struct sock_filter gvisor[] = {
	REFUSE(fallocate, 1, BPF_JGT, 0, EOPNOTSUPP),
	REFUSE(madvise, 2, BPF_JEQ, MADV_REMOVE, ENOSYS),
	ALLOW,
};

int main(int argc, char **argv)
{
	assert(argc > 2 && !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	struct sock_fprog filter = { sizeof linux_5_10 / sizeof *linux_5_10, linux_5_10 };
	if (!strcmp(argv[1], "gvisor"))
		filter = (struct sock_fprog){ sizeof gvisor / sizeof *gvisor, gvisor };
	assert(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
	execvp(argv[2], argv + 2);
	return 127;
}
