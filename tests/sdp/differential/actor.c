/* An actor's process, and what all routines use. */
#include "actor.h"

#include <err.h>
#include <pthread.h>
#include <stdarg.h>

_Thread_local struct actor self;
_Thread_local volatile sig_atomic_t broken_pipes;
static int epoll = -1;

static void count_broken_pipe(__attribute__((unused)) int signal)
{
	broken_pipes++;
}

static void *second_thread(void *process)
{
	serve((struct actor){ (intptr_t)process, 1 });
}

void become(int process)
{
	if (epoll >= 0)
		close(epoll);
	epoll = -1;
	signal(SIGPIPE, count_broken_pipe);
	pthread_t thread;
	if (pthread_create(&thread, NULL, second_thread, (void *)(intptr_t)process) != 0)
		errx(1, "cannot start a thread");
	serve((struct actor){ process, 0 });
}

int own_epoll(void)
{
	if (epoll < 0)
		epoll = epoll_create1(EPOLL_CLOEXEC);
	return epoll;
}

void report(struct call *call, const char *format, ...)
{
	size_t used = strlen(call->text);
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(call->text + used, sizeof(call->text) - used, format, arguments);
	va_end(arguments);
}

void report_result(struct call *call, const char *name, long result)
{
	if (result < 0)
		report(call, " %s=%s", name, strerrorname_np(errno));
	else
		report(call, " %s=%ld", name, result);
}

long require(struct call *call, const char *name, long result)
{
	if (result < 0) {
		report_result(call, name, result);
		call->failed = true;
	}
	return result;
}

long inline_call(long number, long a, long b, long c, long d)
{
#if defined(__x86_64__)
	register long fourth __asm__("r10") = d;
	long result;
	__asm__ volatile("syscall"
			 : "=a"(result)
			 : "0"(number), "D"(a), "S"(b), "d"(c), "r"(fourth)
			 : "rcx", "r11", "memory");
#elif defined(__aarch64__)
	register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
	register long x2 __asm__("x2") = c, x3 __asm__("x3") = d;
	__asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3) : "memory");
	long result = x0;
#else
#error "no inline system call for this architecture"
#endif
	if (result >= 0)
		return result;
	errno = -result;
	return -1;
}

void set_option(struct call *call, int fd, int level, int name, int value)
{
	REQUIRE(setsockopt(fd, level, name, &value, sizeof(value)));
}

void set_timeout(struct call *call, int name, int milliseconds)
{
	struct timeval limit = { milliseconds / 1000, milliseconds % 1000 * 1000 };
	REQUIRE(setsockopt(call->fd, SOL_SOCKET, name, &limit, sizeof(limit)));
}
