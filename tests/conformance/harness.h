/* Cases, checks and processes. Nothing here knows about verbs. Include it first. */
#pragma once

#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define PAGE ((size_t)sysconf(_SC_PAGESIZE))

/* Defines the case "group.title". */
#define CASE(group, title)                                                       \
	static void group##_##title(const void *unused);                         \
	__attribute__((constructor)) static void register_##group##_##title(void) \
	{                                                                        \
		register_case(#group "." #title, NULL, HERE, group##_##title, NULL); \
	}                                                                        \
	static void group##_##title(__attribute__((unused)) const void *unused)

/* Defines a case "group.title.NAME" for each `row` of a table whose rows have a `name`. */
#define CASES(group, title, table)                                                  \
	static void group##_##title(const __typeof__((table)[0]) *row);             \
	static void run_##group##_##title(const void *row) { group##_##title(row); } \
	__attribute__((constructor)) static void register_##group##_##title(void)    \
	{                                                                           \
		for (size_t i = 0; i < COUNT(table); i++)                           \
			register_case(#group "." #title, (table)[i].name, HERE,     \
				      run_##group##_##title, &(table)[i]);          \
	}                                                                           \
	static void group##_##title(const __typeof__((table)[0]) *row)

struct site {
	const char *file;
	int line;
};
#define HERE ((struct site){ __FILE__, __LINE__ })

void register_case(const char *name, const char *row_name, struct site site,
		   void (*run)(const void *), const void *row);

extern struct options {
	const char *device; /* NULL: the first */
	int gid_index;	    /* negative: not given */
	bool lid;
	const char *ipv4, *ipv6; /* the device's addresses, for the cm_ cases */
} options;

/* Checks. The first that fails, in any process or thread, ends the case. */

_Noreturn void fail_at(struct site site, const char *format, ...)
	__attribute__((format(printf, 2, 3)));
/* Says which round of a loop a later failure in this thread belongs to. */
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
void check_errno(struct site site, const char *call, int actual, int expected, int alternative);

#define FAIL(...) fail_at(HERE, __VA_ARGS__)
#define EXPECT(condition) ((condition) ? (void)0 : FAIL("expected %s, got false", #condition))
#define COMPARE_AT(site, text, actual, relation, expected)                           \
	({                                                                           \
		long long actual_ = (actual), expected_ = (expected);                \
		if (!(actual_ relation expected_))                                   \
			fail_at(site, "expected %s " #relation " %lld, got %lld", text, \
				expected_, actual_);                                 \
	})
#define EXPECT_EQ(actual, expected) COMPARE_AT(HERE, #actual, actual, ==, expected)
#define EXPECT_NE(actual, expected) COMPARE_AT(HERE, #actual, actual, !=, expected)
#define EXPECT_GE(actual, expected) COMPARE_AT(HERE, #actual, actual, >=, expected)
#define EXPECT_LE(actual, expected) COMPARE_AT(HERE, #actual, actual, <=, expected)

/* For calls that return an errno. */
#define EXPECT_OK(call) check_errno(HERE, #call, call, 0, 0)
#define EXPECT_ERRNO(call, expected) check_errno(HERE, #call, call, expected, expected)
#define EXPECT_EITHER_ERRNO(call, one, other) check_errno(HERE, #call, call, one, other)

/* For calls that return NULL and set errno. A failure without an errno counts as -1. */
#define CREATION_ERRNO(call) (errno = 0, (call) ? 0 : errno ?: -1)
#define EXPECT_REFUSED(call, expected) \
	check_errno(HERE, #call, CREATION_ERRNO(call), expected, expected)
#define CREATED(call)                                                              \
	({                                                                         \
		__typeof__(call) created_;                                         \
		check_errno(HERE, #call, CREATION_ERRNO(created_ = (call)), 0, 0); \
		created_;                                                          \
	})

/* For calls that return -1 and set errno. */
#define SYSTEM_ERRNO(call) ((call) == -1 ? errno : 0)
#define EXPECT_SYSTEM_OK(call) check_errno(HERE, #call, SYSTEM_ERRNO(call), 0, 0)

/* Time, in microseconds. */

enum {
	MS = 1000,
	PATIENCE = 10000 * MS, /* for what must happen */
	QUIET = 30 * MS,       /* for what must not */
};

int64_t now(void);
void sleep_for(int64_t duration);
void yield_until(struct site site, int64_t deadline, const char *awaited);
bool becomes_readable(int descriptor, int64_t within);
void set_nonblocking(int descriptor);

#define AWAIT_AT(site, awaited, condition)                           \
	for (int64_t deadline_ = now() + PATIENCE; !(condition);) \
	yield_until(site, deadline_, awaited)
#define AWAIT(condition) AWAIT_AT(HERE, #condition, condition)

/* Payloads. A pattern depends on its seed and on position, and has no zero byte. */

void *map_private(size_t length);
void *map_shared(size_t length);
void fill_pattern(void *bytes, size_t length, uint64_t seed);
void check_pattern(struct site site, const void *bytes, size_t length, uint64_t seed);
void check_filled(struct site site, const void *bytes, size_t length, uint8_t value);
uint64_t scramble(uint64_t seed);

#define EXPECT_PATTERN(...) check_pattern(HERE, __VA_ARGS__)
#define EXPECT_FILLED(...) check_filled(HERE, __VA_ARGS__)
#define EXPECT_UNTOUCHED(bytes, length) check_filled(HERE, bytes, length, 0)

/* Processes. None exits until all have returned from the case. */

struct peer {
	pid_t pid;
	int socket;
	bool is_parent;
	bool gone;
};

/* Returns in both processes, to each with the other. */
struct peer *fork_peer(void);
/* Forks `count` children. Returns a child's index and its parent in peers[0], or -1 and all. */
int fork_peers(struct peer **peers, int count);
_Noreturn void finish_process(void);

void tell(struct peer *peer, const void *message, size_t length);
void hear_at(struct site site, struct peer *peer, void *message, size_t length);
void meet_at(struct site site, struct peer *peer);
#define hear(...) hear_at(HERE, __VA_ARGS__)
#define meet(peer) meet_at(HERE, peer)

void stop_child(struct peer *child);
void resume_child(struct peer *child);
void kill_child(struct peer *child);
/* Whether the child has stopped or been killed since the last call. */
bool child_was_struck(struct peer *child);
/* Has a timer send this process SIGSTOP or SIGKILL 1 to 256 us from now, as the seed decides. */
void strike_self_soon(int signal, uint64_t seed);
