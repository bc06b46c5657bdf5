/* Chooses how to read and write, within the limits, and notes the outcome. */
#include "model.h"

static struct flow plan(const struct end *reader, uint64_t position, size_t length)
{
	struct flow flow = { .stream = reader->number, .position = position, .length = length };
	flow.way = below(SPLICE + 1);
	flow.wait = below(BY_INLINE_POLL);
	flow.patient = true;
	return flow;
}

static void maybe_bypass(struct flow *flow, bool stdio_fits)
{
	unsigned choice = below(24 * tameness);
	if (choice < 3)
		flow->way = INLINE;
	if (choice < 4)
		flow->wait = BY_INLINE_POLL;
	if (choice == 4 && stdio_fits)
		flow->way = STDIO;
}

struct flow plan_write(const struct handle *handle, size_t length, bool only_hooks)
{
	const struct end *end = handle->end;
	struct flow flow = plan(end->peer, end->peer->arrived, length);
	/* fwrite's count is not reliable after an error. */
	if (!only_hooks && (is_flowing(end) || may_bypass(end)))
		maybe_bypass(&flow, may_bypass(end) && is_flowing(end) && !end->nonblocking);
	return flow;
}

struct flow plan_read(const struct handle *handle, size_t length, bool only_hooks)
{
	const struct end *end = handle->end;
	struct flow flow = plan(end, end->read, length);
	if (!only_hooks && may_bypass(end))
		maybe_bypass(&flow, length > 0);
	/* The kernel's splice does not pass an urgent mark. */
	if (flow.way == SPLICE && has_urgent_mark(end))
		flow.way = PLAIN;
	/* recvmmsg would show whether a reset has arrived yet. */
	if (flow.way == MESSAGES && end->unseen_ending)
		flow.way = MESSAGE;
	bool fills_its_room = flow.way == SPECIAL || flow.way == STDIO;
	if (length == 0 || (length >= unread(end) && !fills_its_room && one_in(2)))
		flow.slack = some_size(WINDOW);
	return flow;
}

bool may_read(const struct handle *handle)
{
	return (is_seen(handle) && !handle->end->unreadable) || may_bypass(handle->end);
}

/* Whether a write that nobody reads has a certain outcome. */
bool may_write(const struct handle *handle, size_t length)
{
	const struct end *end = handle->end;
	if (!is_flowing(end) && (end->unseen_ending || (!is_seen(handle) && !may_bypass(end))))
		return false;
	return unread(end->peer) + length <= WINDOW;
}

void note_flow_out(const struct handle *handle, const struct flow *flow)
{
	if (flow->way == STDIO)
		limit_after_hand_over(handle);
	note_write(handle->end, flow->done, is_seen(handle) && flow->way < STDIO);
}

struct job start_write(struct handle *handle, struct flow flow)
{
	return START_ON(handle, send_flow, CALL(.out = flow), "%s %zu, waiting by %s",
			write_names[flow.way], flow.length, wait_names[flow.wait]);
}

struct job start_read(struct handle *handle, struct flow flow)
{
	return START_ON(handle, receive_flow, CALL(.in = flow), "%s %zu+%zu, waiting by %s",
			read_names[flow.way], flow.length, flow.slack,
			flow.patient ? wait_names[flow.wait] : "nothing");
}

void finish_write(struct handle *handle, struct job job)
{
	struct call call = finish(job);
	note_flow_out(handle, &call.out);
}

void finish_read(struct handle *handle, struct job job)
{
	struct call call = finish(job);
	note_read(handle->end, call.in.done);
	if (call.in.done < call.in.length) {
		say("BYTES ARE MISSING");
		give_up();
	}
}

void write_some(struct handle *handle, size_t length, bool only_hooks)
{
	if (may_write(handle, length))
		finish_write(handle, start_write(handle, plan_write(handle, length, only_hooks)));
}

bool drain(struct handle *handle)
{
	size_t length = unread(handle->end);
	if (length > 0 && may_read(handle))
		finish_read(handle, start_read(handle, plan_read(handle, length, false)));
	return unread(handle->end) == 0;
}

/* Reads the EOF or the error that follows the last byte. */
void read_ending(struct handle *handle)
{
	struct end *end = handle->end;
	/* After SHUT_RD a read does not wait for it. */
	if (!may_read(handle) || (end->shut_read && !may_look(handle)))
		return;
	finish_read(handle, start_read(handle, plan_read(handle, 0, false)));
	/* An earlier FIN would hide whether the close has arrived. */
	if (!end->peer->closed || !end->peer->shut_write)
		end->unseen_ending = false;
}
