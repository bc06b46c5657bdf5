/*
 * Steps on each process's lasting epoll instance. The kernel gives edges for which a program sees
 * no cause, so an edge is compared only where one is due.
 */
#include "model.h"

static void control(struct call *call)
{
	struct epoll_event event = { .events = call->events[0], .data.u32 = call->value };
	REQUIRE(epoll_ctl(own_epoll(), call->how, call->fd, &event));
}

static struct watch *watch_of(const struct handle *handle)
{
	EACH(watch, watches) {
		if (watch->end == handle->end && watch->process == handle->process &&
		    watch->fd == handle->fd)
			return watch;
	}
	return NULL;
}

void step_watch(struct handle *handle)
{
	static const uint32_t modes[] = { 0, EPOLLET, EPOLLET, EPOLLONESHOT };
	struct watch *watch = watch_of(handle);
	if (!is_seen(handle) || has_hidden_handle(handle->end) || (!watch && watch_count == MAX_WATCHES))
		return;
	int operation = !watch ? EPOLL_CTL_ADD : one_in(4) ? EPOLL_CTL_DEL : EPOLL_CTL_MOD;
	if (!watch)
		watch = &watches[watch_count++];
	uint32_t events = EPOLLIN | modes[below(COUNT(modes))];
	if (one_in(2))
		events |= EPOLLRDHUP | EPOLLPRI;
	if (one_in(3))
		events |= EPOLLOUT;
	*watch = (struct watch){ handle->end, handle->process, handle->fd, events, true };

	int number = watch - watches;
	RUN_ON(handle, control, CALL(.how = operation, .value = number, .events = { events }),
	       "epoll_ctl %d as w%d for %#x", operation, number, events);
	if (operation == EPOLL_CTL_DEL)
		watch->end = NULL;
}

/* Waits for up to `how` milliseconds. */
static void gather(struct call *call)
{
	struct epoll_event ready[MAX_WATCHES];
	int count = REQUIRE(epoll_wait(own_epoll(), ready, MAX_WATCHES, call->how));
	for (int i = 0; i < count; i++) {
		uint32_t number = ready[i].data.u32;
		if (number < MAX_WATCHES && !call->events[number]) {
			call->events[number] = ready[i].events;
		} else {
			report(call, " STRAY OR REPEATED w%u", number);
			call->failed = true;
		}
	}
}

static bool may_gather(const struct process *process)
{
	bool any = false;
	EACH(watch, watches) {
		if (!watch->end || watch->process != process)
			continue;
		bool depends_on_acks = watch->events & EPOLLOUT && watch->end->small_buffer;
		if (!is_settled(watch->end) || depends_on_acks)
			return false;
		any = true;
	}
	return any;
}

static void compare_events(struct process *process)
{
	struct call call = RUN(process, gather, CALL(0), "epoll_wait");
	for (int i = 0; i < watch_count; i++) {
		struct watch *watch = &watches[i];
		if (watch->process != process)
			continue;
		bool optional = watch->end && watch->events & EPOLLET && !watch->edge_due;
		if (call.events[i] && !optional)
			say("     w%d: %#x", i, call.events[i]);
		watch->edge_due = false;
	}
}

void step_epoll_wait(struct handle *handle)
{
	if (may_gather(handle->process))
		compare_events(handle->process);
}

static void await_watch(struct call *call)
{
	for (;;) {
		memset(call->events, 0, sizeof(call->events));
		gather(call);
		if (call->events[call->value] & EPOLLIN || call->failed)
			return;
		usleep(200); /* others are ready, and stay so */
	}
}

/* A write wakes a blocked epoll_wait. */
void step_epoll_wake(struct handle *handle)
{
	if (!watch_of(handle))
		step_watch(handle);
	struct watch *watch = watch_of(handle);
	struct handle *writer = some_handle(handle->end->peer);
	size_t length = some_size(WINDOW / 4);
	if (!watch || watch->events & EPOLLONESHOT || !may_gather(handle->process))
		return;
	if (!writer || !is_seen(writer) || !is_flowing(writer->end) || !may_write(writer, length))
		return;

	compare_events(handle->process);
	int number = watch - watches;
	struct job job = start(handle->process, await_watch, CALL(.how = -1, .value = number),
			       "epoll_wait for w%d", number);
	let_block();
	write_some(writer, length, true);
	finish(job);
	/* The wait may or may not have taken the write's other events. */
	RUN(handle->process, gather, CALL(0), "epoll_wait for the rest");
	EACH(other, watches) {
		if (other->process == handle->process)
			other->edge_due = false;
	}
}
