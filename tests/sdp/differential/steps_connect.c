/* The step that makes a connection. */
#include "model.h"

static int bound_socket(struct call *call)
{
	int fd = REQUIRE(socket(call->local.any.sa_family, SOCK_STREAM | call->how, 0));
	/* Nagle's algorithm would tie arrivals to the timer of delayed ACKs. */
	set_option(call, fd, IPPROTO_TCP, TCP_NODELAY, 1);
	/* Only these addresses are the run's own. On ::1 the option could share another's port. */
	if (call->local.any.sa_family == AF_INET)
		set_option(call, fd, SOL_SOCKET, SO_REUSEADDR, 1);
	REQUIRE(bind(fd, &call->local.any, call->local.length));
	REQUIRE(getsockname(fd, &call->local.any, &call->local.length));
	return fd;
}

static void start_listening(struct call *call)
{
	call->result = bound_socket(call);
	REQUIRE(listen(call->result, 4));
}

static void connect_to_peer(struct call *call)
{
	call->result = bound_socket(call);
	int result = connect(call->result, &call->peer.any, call->peer.length);
	bool nonblocking = call->how & SOCK_NONBLOCK;
	if (!nonblocking || errno != EINPROGRESS)
		require(call, "connect", result);
	if (nonblocking)
		report(call, " %#x", wait_for(call->result, call->value, POLLOUT, -1));
}

static void accept_one(struct call *call)
{
	struct address from = { .v6 = { 0 }, .length = sizeof(from.v6) };
	call->result = REQUIRE(accept4(call->fd, &from.any, &from.length, call->how));
	if (memcmp(&from, &call->peer, sizeof(from)) != 0)
		report(call, " from ANOTHER ADDRESS");
	close(call->fd);
}

/* For IPv4, one that no other run has, so that a port stays free until this one wants it again. */
static struct address loopback(bool v6)
{
	struct address address = { .v6 = { 0 } };
	if (v6) {
		address.v6.sin6_family = AF_INET6;
		address.v6.sin6_addr = in6addr_loopback;
		address.length = sizeof(address.v6);
	} else {
		address.v4.sin_family = AF_INET;
		address.v4.sin_addr.s_addr = htonl(0x7f400000 | getpid());
		address.length = sizeof(address.v4);
	}
	return address;
}

/* Returns whether the addresses are those of an earlier connection. */
static bool choose_addresses(struct end *client, struct end *server)
{
	EACH(old, ends) {
		if (old->ports_free && old->address.any.sa_family == AF_INET) {
			old->ports_free = false;
			client->address = ends[old->number & ~1].address;
			server->address = ends[old->number | 1].address;
			return true;
		}
	}
	client->address = server->address = loopback(one_in(6));
	return false;
}

static struct end *new_end(char role)
{
	struct end *end = &ends[end_count];
	end->number = end_count++;
	end->peer = &ends[end->number ^ 1];
	end->nonblocking = one_in(3);
	snprintf(end->name, sizeof(end->name), "%c%d", role, end->number / 2);
	return end;
}

static int some_flags(const struct end *end)
{
	return (end->nonblocking ? SOCK_NONBLOCK : 0) | (one_in(3) ? SOCK_CLOEXEC : 0);
}

static struct handle *hold(struct end *end, struct process *process, const struct call *call)
{
	return add_handle((struct handle){ .end = end, .process = process, .fd = call->result,
					   .close_on_exec = call->how & SOCK_CLOEXEC });
}

/* Mode sdp refuses a peer without libsdp. */
static struct process *hooked_process(void)
{
	struct process *process = some_process();
	if (process && process->hooked && (process_count > 2 || one_in(2)))
		return process;
	return new_process();
}

void step_connect(void)
{
	if (end_count == COUNT(ends))
		return;
	struct process *connecting = hooked_process();
	struct process *accepting = hooked_process();
	if (!connecting || !accepting)
		return;
	struct end *client = new_end('c');
	struct end *server = new_end('s');
	bool again = choose_addresses(client, server);

	struct call listening = RUN(accepting, start_listening, CALL(.local = server->address),
				    "listen%s", again ? " on old addresses" : "");
	server->address = listening.local;
	struct call call = { .local = client->address, .peer = server->address };
	call.how = some_flags(client);
	call.value = below(BY_RETRYING);
	call = RUN(connecting, connect_to_peer, call, "%s connect with %#x", client->name,
		   call.how);
	client->address = call.local;
	struct handle *handle = hold(client, connecting, &call);
	if (one_in(5))
		write_some(handle, some_size(WINDOW), false);

	call = CALL(.fd = listening.result, .how = some_flags(server), .peer = client->address);
	call = RUN(accepting, accept_one, call, "%s accept with %#x", server->name, call.how);
	hold(server, accepting, &call);
	if (!one_in(3))
		step_burst(handle);
}
