/* Runs its arguments without the calls that Docker's default profile keeps for CAP_SYS_PTRACE. */

#include <assert.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REFUSE(call)                                           \
	BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), \
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM)

static struct sock_filter rules[] = {
	BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
	REFUSE(pidfd_getfd),
	REFUSE(process_vm_readv),
	REFUSE(process_vm_writev),
	REFUSE(kcmp),
	BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
};

int main(int argc, char **argv)
{
	struct sock_fprog filter = { sizeof rules / sizeof *rules, rules };
	assert(argc > 1 && !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	assert(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
	assert(syscall(SYS_pidfd_getfd, -1, 0, 0) == -1 && errno == EPERM);
	execvp(argv[1], argv + 1);
	return 127;
}
