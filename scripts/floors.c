/*
 * What two cores can do with no protocol at all, for scripts/benchmark.
 *
 *   floors CORE CORE line           microseconds one way, for a word in a polled cache line
 *   floors CORE CORE ring BYTES     messages a second, copied into a ring as large as a stage and out
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { RING_BYTES = 4 << 20, TRIPS = 500000 };

static struct {
	_Alignas(128) atomic_long count;
} done[2];
static _Alignas(4096) char ring[RING_BYTES], own[2][RING_BYTES];
static long cores[2], size, messages;

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

/* End 0 sends. Without a size it stays only one message ahead, which makes a ping-pong. */
static void *run(void *argument)
{
	long end = (long)argument, slots = size ? RING_BYTES / size : 1;
	cpu_set_t core;

	CPU_ZERO(&core);
	CPU_SET(cores[end], &core);
	if (sched_setaffinity(0, sizeof core, &core))
		exit(1);
	for (long number = 0; number < messages; number++) {
		char *slot = ring + (size ? number % slots * size : 0);

		while (done[!end].count <= (end ? number : number - slots))
			;
		if (size)
			memcpy(end ? own[end] : slot, end ? slot : own[end], size);
		atomic_store_explicit(&done[end].count, number + 1, memory_order_release);
	}
	return NULL;
}

int main(int count, char **words)
{
	pthread_t receiver;

	size = count == 5 && !strcmp(words[3], "ring") ? atol(words[4]) : 0;
	if (size < 0 || size > RING_BYTES || (!size && (count != 4 || strcmp(words[3], "line")))) {
		fputs("usage: floors CORE CORE line | ring BYTES\n", stderr);
		return 2;
	}
	cores[0] = atol(words[1]);
	cores[1] = atol(words[2]);
	messages = size ? (1l << 31) / size : TRIPS;
	memset(own[0], 1, sizeof own[0]);
	memset(ring, 0, sizeof ring);

	double start = now();
	if (pthread_create(&receiver, NULL, run, (void *)1))
		return 1;
	run((void *)0);
	pthread_join(receiver, NULL);
	double each = (now() - start) / messages;
	printf("%f\n", size ? 1 / each : each / 2 * 1e6);
	return memcmp(own[0], own[1], size) != 0;
}
