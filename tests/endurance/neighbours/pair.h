/* Two processes that stream to each other, and never block. */
#pragma once

#include "../common.h"

/* What one end shows its peer and its parent. */
struct end {
	/* Or its TCP port. */
	atomic_uint qpn;
	struct remote memory;
	atomic_bool is_connected, is_paused;
	atomic_ulong received;
	pid_t pid;
};

struct pair {
	struct end ends[2];
	atomic_bool should_pause, should_end;
	/* After garbage, wrong bytes and errors are to be expected. */
	atomic_bool is_damaged;
	bool over_sdp;
};

/* Only a hang takes this long. */
#define AWAIT(condition)                                         \
	for (double since = now(); !(condition); usleep(200)) \
		if (now() - since > 60)                          \
			FAIL("waited in vain for %s", #condition)

/* With `meddle`, the second end runs that in place of its loop. It returns when both run. */
struct pair *start_pair(bool over_sdp, void (*meddle)(struct pair *));
/* In an end: does what can be done without waiting. */
void step(void);
void pause_pair(struct pair *pair);
void expect_progress(struct pair *pair);
/* Both must take everything down and succeed, except for an end that has meddled. */
void end_pair(struct pair *pair);

void scribble(bool over_sdp, bool anywhere, uint64_t seed, int rounds);
