/* Steps with options and urgent data. */
#include "model.h"

#include <time.h>

static void set_socket_option(struct call *call)
{
	set_option(call, call->fd, SOL_SOCKET, call->how, call->value);
}

static void set_inq(struct call *call)
{
	set_option(call, call->fd, IPPROTO_TCP, TCP_INQ, call->value);
}

static void set_nonblocking(struct call *call)
{
	if (call->how)
		REQUIRE(ioctl(call->fd, FIONBIO, &call->value));
	else
		REQUIRE(fcntl(call->fd, F_SETFL, call->value ? O_NONBLOCK : 0));
}

static void set_abort(struct call *call)
{
	struct linger linger = { .l_onoff = 1 };
	REQUIRE(setsockopt(call->fd, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger)));
}

static void set_long_timeouts(struct call *call)
{
	set_timeout(call, SO_RCVTIMEO, 100000);
	set_timeout(call, SO_SNDTIMEO, 100000);
}

void step_option(struct handle *handle)
{
	struct end *end = handle->end;
	unsigned choice = below(10);
	if (choice < 4) {
		end->nonblocking = !end->nonblocking;
		RUN_ON(handle, set_nonblocking, CALL(.how = one_in(2), .value = end->nonblocking),
		       "O_NONBLOCK %d", end->nonblocking);
	} else if (choice < 6) {
		end->aborts = true;
		RUN_ON(handle, set_abort, CALL(0), "SO_LINGER 0");
		if (one_in(2))
			close_handle(handle);
	} else if (choice < 7) {
		end->small_buffer = true;
		int size = 32768 + below(65536);
		RUN_ON(handle, set_socket_option, CALL(.how = SO_SNDBUF, .value = size),
		       "SO_SNDBUF %d", size);
	} else if (choice < 8) {
		RUN_ON(handle, set_long_timeouts, CALL(0), "long time-outs");
	} else if (is_seen(handle)) {
		int on = !one_in(4);
		RUN_ON(handle, set_inq, CALL(.value = on), "TCP_INQ %d", on);
		struct handle *writer = some_handle(end->peer);
		if (writer)
			write_some(writer, some_size(WINDOW / 2), true);
		if (may_look(handle))
			peek_at(handle);
	}
}

static int64_t now_ms(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void read_until_timeout(struct call *call)
{
	enum { TIMEOUT_MS = 30, TICK_MS = 10 };
	set_timeout(call, SO_RCVTIMEO, TIMEOUT_MS);
	int64_t start = now_ms();
	receive_flow(call);
	if (now_ms() - start < TIMEOUT_MS - TICK_MS)
		report(call, " EARLY");
	set_timeout(call, SO_RCVTIMEO, 0);
}

void step_timeout(struct handle *handle)
{
	struct end *end = handle->end;
	if (!is_flowing(end->peer) || !is_flowing(end) || end->nonblocking || !drain(handle))
		return;
	struct flow flow = plan_read(handle, 0, true);
	flow.patient = false;
	if (flow.way != DONTWAIT)
		RUN_ON(handle, read_until_timeout, CALL(.in = flow), "%s until SO_RCVTIMEO",
		       read_names[flow.way]);
}

static void set_low_water(struct handle *handle, int mark)
{
	RUN_ON(handle, set_socket_option, CALL(.how = SO_RCVLOWAT, .value = mark), "SO_RCVLOWAT %d",
	       mark);
}

/* The mark is lowered again, since other steps count on one byte waking a reader. */
void step_low_water(struct handle *handle)
{
	struct handle *writer = some_handle(handle->end->peer);
	if (!writer || !is_flowing(writer->end) || !may_look(handle) || !may_bypass(handle->end))
		return;
	size_t length = some_size(1000);
	set_low_water(handle, unread(handle->end) + length + 1);
	for (int i = 0; i < 2; i++) {
		write_some(writer, length, true);
		step_look(handle);
	}
	set_low_water(handle, 1);
}

static void send_urgent(struct call *call)
{
	REQUIRE(send(call->fd, "!", 1, MSG_OOB));
	send_flow(call); /* of nothing, which waits for the sending */
}

static void receive_urgent(struct call *call)
{
	char byte = '-';
	report_result(call, "mark", sockatmark(call->fd));
	report_result(call, "count", recv(call->fd, &byte, 1, MSG_OOB));
	report(call, " %c", byte);
}

/* The urgent byte has no position in the stream: reads skip it. */
void step_urgent(struct handle *handle)
{
	struct end *peer = handle->end->peer;
	struct handle *reader = some_handle(peer);
	/* A second urgent byte would put the first one into the stream. */
	if (!is_flowing(handle->end) || has_urgent_mark(peer) || !is_seen(handle))
		return;
	if (!reader || !may_look(reader) || !may_write(handle, 1))
		return;
	RUN_ON(handle, send_urgent, CALL(0), "send MSG_OOB");
	peer->urgent_until = peer->arrived + 1;
	look(reader);
	if (!one_in(4))
		RUN_ON(reader, receive_urgent, CALL(0), "recv MSG_OOB");
	write_some(handle, 1, true);
}
