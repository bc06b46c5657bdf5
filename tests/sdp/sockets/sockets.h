/*
 * The socket suite: kernel TCP is the right answer, so every case passes without libsdp.so.
 * WARM decides where a connection moves to SDP: unset, no traffic precedes a case; "full",
 * enough to move it beforehand; a number, that many ping-pongs, to move it in mid-case.
 * DISTANT says that the bytes go as packets, so that news of the peer takes time.
 */
#pragma once

#include "../../conformance/harness.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

enum {
	ROUNDS = 40, /* exchanges that carry any connection across the move */
	PATIENCE_MS = PATIENCE / MS,
	QUIET_MS = QUIET / MS,
	AT_LEAST_QUIET = QUIET - 10 * MS, /* socket time-outs count in ticks */
	HIGH_FD = 700,
};

#define EXPECT_FAILS(call, error) check_errno(HERE, #call, SYSTEM_ERRNO(call), error, error)
#define CHECKED(call)                                                  \
	({                                                             \
		__typeof__(call) result_ = (call);                     \
		check_errno(HERE, #call, SYSTEM_ERRNO(result_), 0, 0); \
		result_;                                               \
	})

/* Connections. All have TCP_NODELAY, so that no case waits for a delayed ACK. */

struct address {
	union {
		struct sockaddr any;
		struct sockaddr_in v4;
		struct sockaddr_in6 v6;
	};
	socklen_t length;
};

struct pair {
	int client, server;
};

struct address address_of(const char *ip, in_port_t network_port);
int tcp_socket(int family);
int bind_to(const char *ip, struct address *bound);
int listen_on(const char *ip, struct address *bound);
int connect_to(const struct address *address);
void ping_pong(struct pair pair, int rounds);
/* The same between two processes, of which each calls this. */
void take_turns(const struct peer *peer, int end, int rounds);
struct pair warmed(struct pair pair);
struct pair connected_pair(void);
/* Returns in two processes, each with an end that the other never held. */
struct peer *fork_connected(int *end);
/* Binds the client to `from`, whose port is filled in if it was 0. */
struct pair pair_from(int listener, const struct address *to, struct address *from);
/* These two have had ROUNDS exchanges, whatever WARM says. */
struct pair busy_pair(void);
struct peer *fork_busy(int *end);

#define NAME(call, fd)                                                       \
	({                                                                   \
		struct address name = { .v6 = { 0 }, .length = sizeof(name.v6) }; \
		CHECKED(call(fd, &name.any, &name.length));                  \
		name;                                                        \
	})

bool same(struct address one, struct address other);
/* Sends `fd` over a Unix socket, or receives a descriptor if it is negative. */
int pass(int channel, int fd);

void set_option(int fd, int level, int name, int value);
int get_option(int fd, int level, int name);
void set_timeout(int fd, int name, int64_t duration);
void close_with_reset(int fd);
int unread(int fd);
/* What poll reports when asked for everything. */
int state_of(int fd);
enum { READABLE = POLLIN | POLLRDNORM, WRITABLE = POLLOUT | POLLWRNORM };
void await_event_at(struct site site, int fd, short event);
#define await_event(...) await_event_at(HERE, __VA_ARGS__)

/* Payloads. The stream's bytes depend on their position, so that loss and repeats show. */

/* The stream's next MIB bytes. */
const char *stream_at(size_t position);
void send_stream_at(struct site site, int fd, size_t position, size_t length);
void check_stream(struct site site, int fd, size_t position, size_t length);
void check_bytes(struct site site, const void *bytes, size_t position, size_t length);
void check_text(struct site site, int fd, const char *text);
#define send_stream(...) send_stream_at(HERE, __VA_ARGS__)
#define send_text(fd, text) EXPECT_EQ(write(fd, text, strlen(text)), strlen(text))
#define EXPECT_STREAM(...) check_stream(HERE, __VA_ARGS__)
#define EXPECT_BYTES(...) check_bytes(HERE, __VA_ARGS__)
#define EXPECT_TEXT(...) check_text(HERE, __VA_ARGS__)
#define EXPECT_EOF(fd) EXPECT_EQ(read(fd, &(char){ 0 }, 1), 0)
#define EXPECT_EMPTY(fd) EXPECT_FAILS(recv(fd, &(char){ 0 }, 1, MSG_DONTWAIT), EAGAIN)

/* Sends the stream from its start until the socket stays unwritable. Returns the count. */
size_t fill_window(int fd);
/* One blocking call that offers more of the stream than any buffer holds. */
ssize_t send_flood(int fd);
#define FLOOD (256 * MIB)
/* Plain echoing until EOF, and the other end's check of it. */
void echo(int in, int out);
void check_echo(struct site site, int fd);
#define EXPECT_ECHO(fd) check_echo(HERE, fd)

/* Threads. The "later" ones act after QUIET, when the caller has most likely blocked. */

pthread_t start_thread(void (*run)(int), int argument);
pthread_t later(void (*run)(int), int argument);
void join(pthread_t thread);
void send_x(int fd);
void close_fd(int fd);

/* Signals and children. */

extern atomic_int signals_caught;
void count_signal(int signal);
void handle(int signal, void (*handler)(int), int flags);
/* SIGALRM again and again, since a single one might come before the call blocks. */
void alarm_every(int64_t interval);
/* Blocks the signal, raises it, and returns a mask that lets it in. */
sigset_t make_pending(int signal);
void check_exit(struct site site, pid_t child, int wait_status);
#define EXPECT_EXIT(...) check_exit(HERE, __VA_ARGS__)
/* Runs cc, and gives a path to its output that is good in this process and its forks. */
const char *compiled(const char *flags, const char *source);
