/*
 * Steers the generator clear of SDP's known limits, and of no other difference:
 *
 * 1. A look past the hooks that does not block may not yet see bytes. So such reads and polls wait.
 * 2. A write past the hooks behind unread hooked bytes cannot be put in order for a read past
 *    the hooks, or a hand-over, at the other end. A shutdown past the hooks is such a write.
 *    Programs that share a socket through exec or SCM_RIGHTS are past each other's hooks.
 * 3. A process that ends or execs with bytes unread may send FIN. Only the hooks make that a reset.
 * 4. An epoll entry does not outlive its descriptor if that is closed, or was copied, inline.
 * 5. TCP_INQ counts only up to an urgent mark.
 * 6. After a kill or an inline close, the daemon may have the socket for a moment longer.
 * 7. libc's epoll_wait and an inline one cannot share an instance. No step has an inline one.
 *
 * Besides, TCP does not say when bytes arrive. After a write or an ending that the hooks did not
 * see, the other end therefore waits for it before it makes a call that does not block.
 */
#include "model.h"

bool is_seen(const struct handle *handle)
{
	return handle->process->hooked && !handle->hidden;
}

static bool has_one_program(const struct end *end)
{
	const struct handle *last = NULL;
	EACH(handle, handles) {
		if (handle->end != end)
			continue;
		if (last && last->program != handle->program)
			return false;
		last = handle;
	}
	return true;
}

bool is_settled(const struct end *end)
{
	if (end->read < end->hooked_until && !has_one_program(end))
		return false;
	return end->read >= end->unseen_until && !end->unseen_ending && !end->unreadable;
}

bool may_look(const struct handle *handle)
{
	return is_seen(handle) && is_settled(handle->end);
}

/* Whether this end may be read past the hooks, or handed over. */
bool may_bypass(const struct end *end)
{
	return end->read >= end->tangled_until;
}

int new_program(void)
{
	static int count;
	return ++count;
}

static void tangle(struct end *reader)
{
	if (reader->read < reader->hooked_until && !has_one_program(reader))
		reader->unreadable = true;
	if (reader->hooked_until > reader->tangled_until)
		reader->tangled_until = reader->hooked_until;
}

void limit_after_write(struct end *end, size_t length, bool seen)
{
	struct end *reader = end->peer;
	if (!seen || !has_one_program(end))
		tangle(reader);
	if (seen)
		reader->hooked_until = reader->arrived + length;
	else
		reader->unseen_until = reader->arrived + length;
}

void limit_after_unseen_shutdown(struct end *end)
{
	tangle(end->peer);
}

/* The kernel does not know of unread bytes on SDP, and so sends FIN in place of RST. */
void limit_after_close(struct end *end, bool seen)
{
	if (end->read < end->hooked_until && (!seen || !may_bypass(end))) {
		end->peer->tangled_until = UINT64_MAX;
		end->peer->unreadable |= !has_one_program(end->peer);
	}
}

/* A hand-over puts the socket's own unread bytes on TCP, so that any write may follow them. */
void limit_after_hand_over(const struct handle *handle)
{
	struct end *reader = handle->end->peer;
	if (is_seen(handle) && may_bypass(reader))
		reader->hooked_until = 0;
}
