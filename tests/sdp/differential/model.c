/* Keeps the model up to date, and picks from it. */
#include "model.h"

struct process processes[MAX_PROCESSES];
struct end ends[2 * MAX_CONNECTIONS];
struct handle handles[MAX_HANDLES];
struct watch watches[MAX_WATCHES];
int process_count, end_count, watch_count;
uint64_t bytes_read;

size_t unread(const struct end *end)
{
	return end->arrived - end->read;
}

bool has_urgent_mark(const struct end *end)
{
	return end->read < end->urgent_until;
}

bool is_finished(const struct end *end)
{
	return end->closed || end->shut_write;
}

bool is_flowing(const struct end *end)
{
	/* Bytes for an end that is shut both ways reset the connection. */
	return !is_finished(end) && !end->peer->closed && !end->peer->shut_read;
}

bool is_watched(const struct end *end)
{
	EACH(watch, watches) {
		if (watch->end == end)
			return true;
	}
	return false;
}

bool has_hidden_handle(const struct end *end)
{
	EACH(handle, handles) {
		if (handle->end == end && handle->hidden)
			return true;
	}
	return false;
}

bool can_act(const struct process *process)
{
	return process->alive && !process->stopped && !(process->busy[0] && process->busy[1]);
}

int count_handles(const struct process *process, const struct end *end)
{
	int count = 0;
	EACH(handle, handles) {
		if (handle->end && (!end || handle->end == end) &&
		    (!process || handle->process == process))
			count++;
	}
	return count;
}

struct handle *some_handle(const struct end *end)
{
	struct handle *chosen = NULL;
	int seen = 0;
	EACH(handle, handles) {
		if (handle->end && (!end || handle->end == end) && can_act(handle->process) &&
		    one_in(++seen))
			chosen = handle;
	}
	return chosen;
}

struct process *some_process(void)
{
	struct process *chosen = NULL;
	int seen = 0;
	EACH(process, processes) {
		if (can_act(process) && one_in(++seen))
			chosen = process;
	}
	return chosen;
}

struct handle *add_handle(struct handle handle)
{
	EACH(place, handles) {
		if (!place->end) {
			*place = handle;
			return place;
		}
	}
	say("too many descriptors");
	give_up();
}

static void set_edges(const struct end *end, bool due)
{
	EACH(watch, watches) {
		if (watch->end == end)
			watch->edge_due = due;
	}
}

void note_finish(struct end *end, bool seen)
{
	if (!is_finished(end))
		set_edges(end->peer, true);
	if (!seen)
		end->peer->unseen_ending = true;
}

void drop_handle(struct handle *handle, bool seen)
{
	struct end *end = handle->end;
	bool sender = is_seen(handle);
	handle->end = NULL;
	end->outlasts |= !sender || !seen;
	if (count_handles(NULL, end) > 0)
		return;

	note_finish(end, !end->outlasts);
	limit_after_close(end, sender && seen);
	end->ports_free =
		end->aborts && !end->outlasts && !is_finished(end) && !is_finished(end->peer);
	end->closed = true;
	EACH(watch, watches) {
		if (watch->end == end)
			watch->end = NULL;
	}
}

void drop_watches(const struct process *process)
{
	EACH(watch, watches) {
		if (watch->process == process)
			watch->end = NULL;
	}
}

void note_write(struct end *end, size_t length, bool seen)
{
	struct end *peer = end->peer;
	if (length == 0 || peer->closed || (peer->shut_read && peer->shut_write))
		return;
	limit_after_write(end, length, seen);
	peer->arrived += length;
	/* A reader that ran alongside may have been noted first. */
	set_edges(peer, unread(peer) > 0);
}

void note_read(struct end *end, size_t length)
{
	end->read += length;
	bytes_read += length;
	if (length > 0 && unread(end) == 0 && !is_finished(end->peer))
		set_edges(end, false);
}
