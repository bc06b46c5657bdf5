/* Opens a device as a program that waits for all its children. It must find only its own.
 * The argument is "subreaper", "late" (a worker opens it after a daemon would have left), or "plain". */

#include <assert.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile sig_atomic_t signals;

static void count(int number)
{
	if (number == SIGALRM)
		_exit(1);
	signals++;
}

static void open_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	assert(devices && ibv_open_device(devices[0]));
}

int main(int argc, char **argv)
{
	assert(argc == 2);
	signal(SIGCHLD, count);
	signal(SIGALRM, count);
	alarm(60);
	if (!strcmp(argv[1], "subreaper"))
		assert(!prctl(PR_SET_CHILD_SUBREAPER, 1));
	if (!strcmp(argv[1], "late")) {
		sleep(3);
		pid_t worker = fork();
		if (!worker) {
			open_device();
			_exit(0);
		}
		int status;
		assert(wait(&status) == worker && status == 0 && signals-- == 1);
	}
	open_device();
	assert(wait(NULL) == -1 && errno == ECHILD);
	assert(signals == 0);
	return 0;
}
