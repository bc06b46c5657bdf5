/* Servers and clients that check every byte, and what their supervisor knows of them. */
#pragma once

#include "../common.h"

#include <netinet/in.h>

enum { LONGEST = 192 * KIB, NOISE_PERIOD = 262139, NOISE_BYTES = NOISE_PERIOD + LONGEST };

/* Every payload is a piece of this. */
extern char *noise;

/* Shared between one place in a service and its supervisor. */
struct worker {
	/* The process that has the place now, the last that got ready, and the last to be killed. */
	atomic_uint incarnation, ready, doomed;
	atomic_ulong exchanges, bytes;
	/* A signal that it should arrange for itself. */
	atomic_int strike;
	/* Set to have it count what it holds between two sessions. */
	atomic_bool census;
	long descriptors, heap_kib;
	pid_t pid;
};

struct service {
	const char *name;
	/* Optional. What it opens, every server inherits. */
	void (*prepare)(void);
	void (*serve)(void);
	/* One session of a client. False if it was cut short. */
	bool (*visit)(void);
};

extern const struct service by_verbs, by_cm, by_sdp;
/* The service's, on the loopback. */
extern struct sockaddr_in address;

uint64_t random_below(uint64_t bound);
/* Mostly short. */
uint32_t length_of(uint64_t seed);
void announce_ready(void);
/* Comes before each piece of work, so that a strike lands in it. */
void offer_strike(void);
void count_bytes(size_t checked);
/* Only what the server has answered counts as progress. */
void count_exchange(size_t bytes);
