/*
 * An actor is a thread that makes the calls which the director posts to its mailbox. Mailboxes
 * are shared memory and futexes, which libsdp has no part in. Include this first.
 */
#pragma once

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define SELF "/proc/self/exe"

enum { MAX_PROCESSES = 32, THREADS = 2, MAX_WATCHES = 64 };

/* Descriptors that every process inherits, and the first of those that the steps choose. */
enum { MAILBOX_FD = 90, PASSING_IN_FD, PASSING_OUT_FD, FIRST_CHOSEN_FD = 100 };

/* The calls that move bytes. Those up to SPLICE always go through the hooks. */
enum way { PLAIN, VECTOR, FLAGS, ADDRESSED, MESSAGE, MESSAGES, DONTWAIT, SPECIAL, SPLICE, STDIO,
	   INLINE, WAYS };
/* The calls that wait for a socket. */
enum wait { BY_POLL, BY_PPOLL, BY_SELECT, BY_EPOLL, BY_RETRYING, BY_INLINE_POLL, WAITS };
extern const char *const read_names[WAYS], *const write_names[WAYS], *const wait_names[WAITS];

/* A piece of one direction's bytes, whose values depend on `stream` and on their position. */
struct flow {
	enum way way;
	enum wait wait;
	bool patient; /* waits after EAGAIN */
	unsigned stream;
	uint64_t position;
	size_t length;
	size_t slack; /* a read has room for this much more */
	size_t done;
};

struct address {
	union {
		struct sockaddr any;
		struct sockaddr_in v4;
		struct sockaddr_in6 v6;
	};
	socklen_t length;
};

/* A routine's arguments and results. Only `text` goes into the transcript. */
struct call {
	int fd, how, value;
	struct flow in, out;
	struct address local, peer;
	int result;
	uint32_t events[MAX_WATCHES];
	bool failed; /* wrong in itself, whatever the kernel's transcript says */
	char text[200];
};
typedef void routine(struct call *);

struct actor {
	int process, thread;
};

/* mailbox.c */
void create_mailboxes(void);
void map_mailboxes(void);
void post(struct actor actor, routine *run, struct call call);
/* False if the actor hangs. */
bool collect(struct actor actor, struct call *call);
const char *text_so_far(struct actor actor);
_Noreturn void serve(struct actor actor);
void answer(struct actor actor);

/* actor.c */
extern _Thread_local struct actor self;
extern _Thread_local volatile sig_atomic_t broken_pipes;
_Noreturn void become(int process);
int own_epoll(void);
void report(struct call *call, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Reports the result, or errno if that is negative. */
void report_result(struct call *call, const char *name, long result);
/* For calls that have no reason to fail. */
long require(struct call *call, const char *name, long result);
#define REQUIRE(expression) require(call, #expression, expression)
/* A system call that no hook sees. It sets errno. */
long inline_call(long number, long a, long b, long c, long d);
void set_option(struct call *call, int fd, int level, int name, int value);
void set_timeout(struct call *call, int name, int milliseconds);

/* transfer.c */
void check_bytes(struct call *call, const uint8_t *bytes, size_t length);
routine send_flow, receive_flow;

/* waiting.c */
/* Which of `events` hold, with POLLERR and POLLHUP where the call tells those apart. */
int wait_for(int fd, enum wait wait, short events, int milliseconds);
