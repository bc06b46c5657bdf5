/* Steps that copy, pass, shut down and close descriptors. */
#include "model.h"

enum copying { DUP, DUPFD_CLOEXEC, DUP2, DUP3_CLOEXEC, INLINE_DUP };
enum closing { CLOSE, CLOSE_RANGE, INLINE_CLOSE };

static void copy(struct call *call)
{
	long fd;
	if (call->how == DUP)
		fd = dup(call->fd);
	else if (call->how == DUPFD_CLOEXEC)
		fd = fcntl(call->fd, F_DUPFD_CLOEXEC, 3);
	else if (call->how == DUP2)
		fd = dup2(call->fd, call->value);
	else if (call->how == DUP3_CLOEXEC)
		fd = dup3(call->fd, call->value, O_CLOEXEC);
	else
		fd = inline_call(SYS_dup3, call->fd, call->value, 0, 0);
	call->result = require(call, "dup", fd);
}

static struct handle *handle_at(const struct process *process, int fd)
{
	EACH(handle, handles) {
		if (handle->end && handle->process == process && handle->fd == fd)
			return handle;
	}
	return NULL;
}

/* A number for dup2: standard input, another socket's, or an unused one. */
static int choose_target(const struct handle *handle, enum copying how, const char **name)
{
	static int unused = FIRST_CHOSEN_FD;
	struct handle *other = some_handle(NULL);
	bool replaces = how == DUP2 || how == DUP3_CLOEXEC;
	if (how == DUP2 && handle->fd != 0 && may_bypass(handle->end) && one_in(3)) {
		*name = "standard input";
		return 0;
	}
	if (replaces && other != handle && other->process == handle->process && other->fd != 0) {
		*name = other->end->name;
		return other->fd;
	}
	/* Never used before: no hook could tell an inline dup from the number's last socket. */
	*name = "a free number";
	return unused++;
}

void step_dup(struct handle *handle)
{
	static const char *const names[] = { "dup", "F_DUPFD_CLOEXEC", "dup2", "dup3",
					     "inline dup3" };
	enum copying how = below(COUNT(names));
	if (how == INLINE_DUP && is_watched(handle->end))
		how = DUP2;
	const char *name;
	int target = choose_target(handle, how, &name);
	struct call call = RUN_ON(handle, copy, CALL(.how = how, .value = target), "%s onto %s",
				  names[how], name);
	if (target == 0)
		limit_after_hand_over(handle);

	struct handle *replaced = handle_at(handle->process, call.result);
	if (replaced)
		drop_handle(replaced, true);
	struct handle twin = *handle;
	twin.fd = call.result;
	twin.close_on_exec = how == DUPFD_CLOEXEC || how == DUP3_CLOEXEC;
	twin.hidden |= how == INLINE_DUP;
	add_handle(twin);
	if (one_in(3))
		close_handle(handle);
}

/* Whatever gets the number next must not be taken for the socket. */
static void reuse_number(struct call *call)
{
	int pair[2];
	char byte = '-';
	REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair));
	for (int i = 0; i < 2; i++) {
		REQUIRE(write(pair[i], "u", 1));
		report(call, " %#x", wait_for(pair[!i], BY_POLL, POLLIN, 0));
		REQUIRE(read(pair[!i], &byte, 1));
		report(call, " %c", byte);
	}
	close(pair[0]);
	close(pair[1]);
}

static void close_fd(struct call *call)
{
	if (call->how == CLOSE)
		REQUIRE(close(call->fd));
	else if (call->how == CLOSE_RANGE)
		REQUIRE(close_range(call->fd, call->fd, 0));
	else
		REQUIRE(inline_call(SYS_close, call->fd, 0, 0, 0));
	/* Otherwise a later dup would be a hand-over that the model does not know of. */
	if (call->fd == 0)
		REQUIRE(open("/dev/null", O_RDONLY));
	if (call->value)
		reuse_number(call);
}

void close_handle(struct handle *handle)
{
	static const char *const names[] = { "close", "close_range", "inline close" };
	enum closing how = one_in(2) ? CLOSE : below(COUNT(names));
	if (how == INLINE_CLOSE && is_watched(handle->end) && count_handles(NULL, handle->end) > 1)
		how = CLOSE;
	bool reuse = one_in(3);
	RUN_ON(handle, close_fd, CALL(.how = how, .value = reuse), "%s%s", names[how],
	       reuse ? " and reuse" : "");
	drop_handle(handle, how != INLINE_CLOSE);
}

void step_close(struct handle *handle)
{
	struct end *end = handle->end;
	close_handle(handle);
	struct handle *other = some_handle(end->peer);
	if (other)
		step_look(other);
}

static void shut(struct call *call)
{
	report_result(call, "result", shutdown(call->fd, call->how));
}

void shut_down(struct handle *handle, int how)
{
	static const char *const names[] = { "SHUT_RD", "SHUT_WR", "SHUT_RDWR" };
	struct end *end = handle->end;
	RUN_ON(handle, shut, CALL(.how = how), "%s", names[how]);
	if (how != SHUT_RD) {
		note_finish(end, is_seen(handle));
		if (!is_seen(handle))
			limit_after_unseen_shutdown(end);
		end->shut_write = true;
	}
	if (how != SHUT_WR)
		end->shut_read = true;
}

void step_shutdown(struct handle *handle)
{
	if (may_look(handle))
		shut_down(handle, one_in(2) ? SHUT_WR : below(3));
	else if (is_flowing(handle->end))
		shut_down(handle, SHUT_WR);
}

/* Sends `fd` if `how` is set, and receives a descriptor otherwise. */
static void pass(struct call *call)
{
	union {
		struct cmsghdr header;
		char room[CMSG_SPACE(sizeof(int))];
	} control = { .header = { CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS } };
	struct iovec part = { &(char){ 0 }, 1 };
	struct msghdr message = { .msg_iov = &part, .msg_iovlen = 1, .msg_control = &control,
				  .msg_controllen = sizeof(control) };
	if (call->how) {
		memcpy(CMSG_DATA(&control.header), &call->fd, sizeof(int));
		REQUIRE(sendmsg(PASSING_OUT_FD, &message, 0));
	} else {
		REQUIRE(recvmsg(PASSING_IN_FD, &message, 0));
		memcpy(&call->result, CMSG_DATA(&control.header), sizeof(int));
	}
}

void step_pass(struct handle *handle)
{
	if (!may_bypass(handle->end))
		return;
	struct process *receiver = some_process();
	RUN_ON(handle, pass, CALL(.how = true), "send by SCM_RIGHTS");
	limit_after_hand_over(handle);
	struct handle *twin = add_handle((struct handle){ .end = handle->end, .process = receiver,
							  .fd = -1, .hidden = !is_seen(handle) });
	twin->program = new_program();
	if (one_in(2))
		close_handle(handle);
	twin->fd = RUN_ON(twin, pass, CALL(0), "receive by SCM_RIGHTS").result;
}

static void open_and_close_stream(struct call *call)
{
	FILE *file = fdopen(dup(call->fd), "r+");
	require(call, "fdopen", file ? fclose(file) : -1);
}

void open_stream(struct handle *handle)
{
	if (may_bypass(handle->end))
		RUN_ON(handle, open_and_close_stream, CALL(0), "fdopen");
}
