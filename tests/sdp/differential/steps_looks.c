/* Steps that ask about a socket, and take no bytes. */
#include "model.h"

static void poll_once(struct call *call)
{
	int ready = REQUIRE(wait_for(call->fd, call->how, call->value, 0));
	report(call, " %#x", ready);
}

static void count_unread(struct call *call)
{
	int count = -1;
	REQUIRE(ioctl(call->fd, FIONREAD, &count));
	report(call, " %d", count);
}

static void peek(struct call *call)
{
	uint8_t bytes[WINDOW];
	union {
		struct cmsghdr header;
		char room[CMSG_SPACE(sizeof(int))];
	} control;
	struct iovec part = { bytes, call->in.length };
	struct msghdr message = { .msg_iov = &part, .msg_iovlen = 1, .msg_control = &control,
				  .msg_controllen = sizeof(control) };
	ssize_t count = recvmsg(call->fd, &message, MSG_PEEK | MSG_DONTWAIT);
	report_result(call, "count", count);
	if (count <= 0)
		return;
	check_bytes(call, bytes, count);
	if (CMSG_FIRSTHDR(&message) && !call->how) {
		int queued;
		memcpy(&queued, CMSG_DATA(&control.header), sizeof(queued));
		/* A FIN counts as one more, from whenever it has come. */
		bool counts_fin = call->value > 0 && queued == call->value + 1;
		report(call, " TCP_INQ=%d", queued - counts_fin);
	}
}

void peek_at(struct handle *handle)
{
	struct flow flow = plan_read(handle, some_size(WINDOW), true);
	struct call call = { .in = flow, .value = unread(handle->end) };
	call.how = has_urgent_mark(handle->end);
	RUN_ON(handle, peek, call, "peek %zu", flow.length);
}

static void take_error(struct call *call)
{
	int error = 0;
	REQUIRE(getsockopt(call->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){ sizeof(error) }));
	report(call, " %s", error ? strerrorname_np(error) : "none");
}

void look(struct handle *handle)
{
	if (!may_look(handle))
		return;
	unsigned choice = below(10);
	if (choice < 5) {
		int events = POLLIN | POLLPRI | POLLRDHUP;
		/* With a small buffer, POLLOUT depends on when the ACKs come. */
		if (!handle->end->small_buffer)
			events |= POLLOUT;
		enum wait wait = below(BY_RETRYING);
		RUN_ON(handle, poll_once, CALL(.how = wait, .value = events), "%s",
		       wait_names[wait]);
	} else if (choice < 7) {
		RUN_ON(handle, count_unread, CALL(0), "FIONREAD");
	} else if (choice < 9) {
		peek_at(handle);
	} else {
		RUN_ON(handle, take_error, CALL(0), "SO_ERROR");
	}
}

void step_look(struct handle *handle)
{
	look(handle);
	look(handle);
}

static void await_input(struct call *call)
{
	int ready = REQUIRE(wait_for(call->fd, call->how, POLLIN, -1));
	report(call, " %#x", ready & POLLIN);
}

/* A wait, also past the hooks, for bytes that are there or that come meanwhile. */
void step_await(struct handle *handle)
{
	struct end *end = handle->end;
	struct handle *writer = some_handle(end->peer);
	bool ready = unread(end) > 0 || is_finished(end->peer);
	if (!may_read(handle) || (!ready && !(writer && is_flowing(end->peer))))
		return;
	enum wait wait = may_bypass(end) && one_in(3) ? BY_INLINE_POLL : below(BY_RETRYING);
	struct job job = START_ON(handle, await_input, CALL(.how = wait), "wait by %s",
				  wait_names[wait]);
	if (!ready) {
		let_block();
		write_some(writer, some_size(WINDOW), false);
	}
	finish(job);
}

static void report_address(struct call *call, const char *name, int result,
			   const struct address *found, const struct address *expected)
{
	if (result < 0)
		report_result(call, name, result);
	else
		report(call, " %s=%s", name,
		       memcmp(found, expected, sizeof(*found)) ? "OTHER" : "same");
}

static void check_addresses(struct call *call)
{
	struct address local = { .v6 = { 0 }, .length = sizeof(local.v6) }, peer = local;
	int result = getsockname(call->fd, &local.any, &local.length);
	report_address(call, "local", result, &local, &call->local);
	result = getpeername(call->fd, &peer.any, &peer.length);
	report_address(call, "peer", result, &peer, &call->peer);
}

void step_addresses(struct handle *handle)
{
	struct end *end = handle->end;
	bool open = !is_finished(end->peer) && !end->shut_read && !end->peer->shut_read;
	if (open || may_look(handle))
		RUN_ON(handle, check_addresses,
		       CALL(.local = end->address, .peer = end->peer->address), "addresses");
}
