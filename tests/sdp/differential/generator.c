/* Makes a seed's program, step by step as it runs. limits.c says what it leaves out. */
#include "model.h"

#include <err.h>
#include <inttypes.h>
#include <sys/prctl.h>

enum { STEPS = 100, LONGEST_RUN_S = 300 };

/* Longer than unread bytes stay on SDP. */
static void step_pause(__attribute__((unused)) struct handle *handle)
{
	say("pause");
	usleep(600 * 1000);
}

static const struct {
	step *run;
	unsigned weight;
} steps[] = {
	{ step_write, 60 },	{ step_read, 50 },	 { step_burst, 40 },
	{ step_bulk, 8 },	{ step_fill, 2 },	 { step_wake, 16 },
	{ step_look, 36 },	{ step_await, 12 },	 { step_addresses, 6 },
	{ step_watch, 16 },	{ step_epoll_wait, 24 }, { step_epoll_wake, 12 },
	{ step_option, 14 },	{ step_timeout, 3 },	 { step_low_water, 3 },
	{ step_urgent, 3 },	{ step_dup, 12 },	 { step_close, 10 },
	{ step_pass, 6 },	{ open_stream, 4 },	 { step_shutdown, 6 },
	{ step_fork, 10 },	{ step_exec, 4 },	 { step_stop, 5 },
	{ step_exit, 4 },	{ step_pause, 1 },	 { step_write_to_the_dead, 4 },
};

/* Each seed leaves out some kinds of step, so that the others meet more often. */
static unsigned weights[COUNT(steps)], total_weight;

unsigned tameness;

static bool leaves_sdp(step *run)
{
	return run == step_low_water || run == step_urgent || run == step_pass ||
	       run == open_stream || run == step_exec;
}

static void choose_weights(void)
{
	tameness = one_in(2) ? 1 : 8;
	for (size_t i = 0; i < COUNT(steps); i++) {
		bool basic = steps[i].weight >= 40;
		weights[i] = basic || !one_in(3) ? steps[i].weight : 0;
		if (leaves_sdp(steps[i].run))
			weights[i] /= tameness;
		total_weight += weights[i];
	}
}

static step *some_step(void)
{
	size_t i = 0;
	for (unsigned left = below(total_weight); left >= weights[i]; i++)
		left -= weights[i];
	return steps[i].run;
}

static int open_connections(void)
{
	int count = 0;
	for (int i = 0; i < end_count; i += 2)
		count += is_flowing(&ends[i]) && is_flowing(&ends[i + 1]);
	return count;
}

/* Reads what is left, and closes each descriptor of the end. */
static void wind_up(struct end *end)
{
	for (struct handle *handle; (handle = some_handle(end));) {
		if (drain(handle) && is_finished(end->peer))
			read_ending(handle);
		close_handle(handle);
	}
}

static void tend_the_stopped(void)
{
	EACH(process, processes) {
		if (!process->alive || !process->stopped || !one_in(8))
			continue;
		if (one_in(4) && may_end(process))
			end_process(process);
		else
			resume(process);
	}
}

static void take_steps(void)
{
	int wanted = 1 + below(3);
	struct end *last = NULL;
	for (int i = 0; i < STEPS; i++) {
		tend_the_stopped();
		if (open_connections() < wanted && one_in(open_connections() ? 4 : 2))
			step_connect();
		/* Steps matter most when they follow each other on one connection. */
		struct handle *handle = NULL;
		if (last && !one_in(4))
			handle = some_handle(one_in(3) ? last : last->peer);
		if (!handle)
			handle = some_handle(NULL);
		if (!handle)
			continue;
		last = handle->end;
		if (last->peer->closed && one_in(4))
			wind_up(last);
		else
			some_step()(handle);
	}
}

static void prepare(void)
{
	int pair[2];
	create_mailboxes();
	if (socketpair(AF_UNIX, SOCK_DGRAM, 0, pair) < 0 || dup2(pair[0], PASSING_IN_FD) < 0 ||
	    dup2(pair[1], PASSING_OUT_FD) < 0 || prctl(PR_SET_CHILD_SUBREAPER, 1) < 0)
		err(1, "cannot prepare the run");
	close(pair[0]);
	close(pair[1]);
	/* For a hang in the director's own waitpid. */
	alarm(LONGEST_RUN_S);
}

void run_seed(uint64_t seed)
{
	prepare();
	seed_random(seed);
	choose_weights();
	take_steps();

	EACH(process, processes) {
		if (process->alive && process->stopped)
			resume(process);
	}
	for (int i = 0; i < end_count; i++)
		wind_up(&ends[i]);
	EACH(process, processes) {
		if (process->alive)
			end_process(process);
	}
	say("# %" PRIu64 " bytes", bytes_read);
}
