/* Steps that move bytes. */
#include "model.h"

enum { BULK = 1 << 20, FLOOD = 256 << 20 };

void step_write(struct handle *handle)
{
	for (int count = 1 + below(3); count > 0; count--)
		write_some(handle, some_size(WINDOW / 2), false);
}

static void read_nothing(struct handle *handle)
{
	struct flow flow = plan_read(handle, 0, true);
	flow.patient = false;
	if (!handle->end->nonblocking)
		flow.way = DONTWAIT;
	finish_read(handle, start_read(handle, flow));
}

void step_read(struct handle *handle)
{
	struct end *end = handle->end;
	if (unread(end) > 0 && may_read(handle)) {
		size_t length = one_in(2) ? unread(end) : some_size(unread(end));
		struct flow flow = plan_read(handle, length, false);
		/* The bytes are there, so EAGAIN is an answer to compare. */
		flow.patient = !may_look(handle) || flow.way >= STDIO;
		finish_read(handle, start_read(handle, flow));
	} else if (unread(end) == 0 && is_finished(end->peer)) {
		read_ending(handle);
	} else if (unread(end) == 0 && may_look(handle)) {
		read_nothing(handle);
	}
}

/* `value` rounds, in which this side writes first if `how` is set. */
static void ping_pong(struct call *call)
{
	for (int turn = 0; turn < 2 * call->value && !call->text[0]; turn++) {
		bool writing = turn % 2 != call->how;
		struct flow *flow = writing ? &call->out : &call->in;
		flow->position += flow->done;
		flow->done = 0;
		(writing ? send_flow : receive_flow)(call);
	}
	if (call->text[0])
		call->failed = true;
}

static struct job start_ping_pong(struct handle *handle, struct call call)
{
	return START_ON(handle, ping_pong, call, "%d rounds of %s %zu and %s, waiting by %s",
			call.value, write_names[call.out.way], call.out.length,
			read_names[call.in.way], wait_names[call.in.wait]);
}

/* Enough calls to move the connection, or to bring the move near. */
void step_burst(struct handle *handle)
{
	struct end *end = handle->end;
	struct handle *sides[] = { handle, some_handle(end->peer) };
	if (!sides[1] || !is_flowing(end) || !is_flowing(end->peer))
		return;
	if (!drain(sides[0]) || !drain(sides[1]))
		return;

	int rounds = one_in(4) ? 1 + below(12) : 16 + below(64);
	size_t length = some_size(WINDOW);
	bool only_hooks = !one_in(6);
	struct job jobs[2];
	for (int i = 0; i < 2; i++) {
		struct call call = { .value = rounds, .how = i };
		call.out = plan_write(sides[i], length, only_hooks);
		call.in = plan_read(sides[i], length, only_hooks);
		jobs[i] = start_ping_pong(sides[i], call);
	}
	/* A hand-over that races with the traffic, and with the move. */
	struct handle *third = one_in(6) ? some_handle(end) : NULL;
	if (third && only_hooks && is_seen(sides[0]) && is_seen(sides[1])) {
		usleep(below(1000));
		open_stream(third);
	}
	for (int i = 0; i < 2; i++) {
		struct call call = finish(jobs[i]);
		call.out.done = rounds * length;
		note_flow_out(sides[i], &call.out);
	}
	note_read(end, rounds * length);
	note_read(end->peer, rounds * length);
}

/* A write that needs its reader. */
void step_bulk(struct handle *handle)
{
	struct handle *reader = some_handle(handle->end->peer);
	if (!reader || !is_flowing(handle->end) || !drain(reader))
		return;
	size_t length = WINDOW + below(handle->end->small_buffer ? BULK / 8 : BULK);
	struct job writing = start_write(handle, plan_write(handle, length, false));
	let_block();
	struct job reading = start_read(reader, plan_read(reader, length, false));
	finish_read(reader, reading);
	finish_write(handle, writing);
}

static void fill(struct call *call)
{
	set_timeout(call, SO_SNDTIMEO, 10);
	send_flow(call);
	set_timeout(call, SO_SNDTIMEO, 0);
}

/* Fills the buffers. Their size is not TCP's to say, so no count is printed or steers a choice. */
void step_fill(struct handle *handle)
{
	struct handle *reader = some_handle(handle->end->peer);
	if (!reader || !is_flowing(handle->end) || !drain(reader))
		return;
	struct flow out = plan_write(handle, FLOOD, true);
	struct flow in = plan_read(reader, FLOOD, false);
	out.patient = false;
	finish_write(handle, START_ON(handle, fill, CALL(.out = out), "%s until full",
				      write_names[out.way]));
	if (one_in(2))
		open_stream(one_in(2) ? handle : reader);
	in.length = unread(reader->end);
	finish_read(reader, START_ON(reader, receive_flow, CALL(.in = in), "%s all, waiting by %s",
				     read_names[in.way], wait_names[in.wait]));
}

/* A blocked reader gets bytes or an ending. */
void step_wake(struct handle *handle)
{
	struct end *end = handle->end;
	struct handle *reader = some_handle(end->peer);
	if (!reader || !is_flowing(end) || !drain(reader))
		return;

	size_t length = one_in(4) ? 0 : some_size(WINDOW);
	bool closing = length == 0 && count_handles(NULL, end) == 1 && one_in(2);
	/* An ending past the hooks might tangle the reader after it has started. */
	if (closing && unread(end) > 0 && !is_seen(reader))
		return;
	bool only_hooks = closing && unread(end) > 0;
	struct job reading = start_read(reader, plan_read(reader, length, only_hooks));
	let_block();
	struct process *process = handle->process;
	if (length > 0)
		write_some(handle, length, false);
	else if (!closing)
		shut_down(handle, SHUT_WR);
	else if (one_in(2) && process != reader->process && may_end(process))
		end_process(process);
	else
		close_handle(handle);
	finish_read(reader, reading);
}

static void write_until_refused(struct call *call)
{
	while (send(call->fd, "x", 1, MSG_NOSIGNAL) == 1)
		usleep(1000);
	/* Which of the two depends on whether the first write or the ending came first. */
	if (errno != EPIPE && errno != ECONNRESET)
		report_result(call, "send", -1);
}

void step_write_to_the_dead(struct handle *handle)
{
	if (handle->end->peer->closed)
		RUN_ON(handle, write_until_refused, CALL(0), "send until refused");
}
