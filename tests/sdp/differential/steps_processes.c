/* Steps that start, replace, stop and end processes. */
#include "model.h"

#include <spawn.h>

enum { MAX_ALIVE = 5 };
enum birth { FORK, SPAWN, SPAWN_UNHOOKED };
enum death { EXIT, QUICK_EXIT, KILL };

static char *no_environment[] = { NULL };

static void nothing(__attribute__((unused)) struct call *call)
{
}

static struct process *add_process(struct process *parent)
{
	int alive = 0;
	EACH(process, processes)
		alive += process->alive;
	if (process_count == MAX_PROCESSES || (parent && alive >= MAX_ALIVE))
		return NULL;
	struct process *process = &processes[process_count];
	*process = (struct process){ .number = process_count++, .parent = parent, .alive = true };
	process->hooked = !parent || parent->hooked;
	return process;
}

/* Starts process `value`. */
static void give_birth(struct call *call)
{
	int number = call->value;
	if (call->how == FORK) {
		pid_t pid = fork();
		if (pid == 0)
			become(number);
		call->result = require(call, "fork", pid);
		return;
	}
	char text[16];
	snprintf(text, sizeof(text), "%d", number);
	char *arguments[] = { "differential", "act", text, NULL };
	errno = posix_spawn(&call->result, SELF, NULL, NULL, arguments,
			    call->how == SPAWN ? environ : no_environment);
	require(call, "posix_spawn", errno ? -1 : 0);
}

struct process *new_process(void)
{
	struct process *process = add_process(NULL);
	if (!process)
		return NULL;
	struct call call = { .how = FORK, .value = process->number };
	give_birth(&call);
	process->pid = call.result;
	RUN(process, nothing, CALL(0), "starts");
	return process;
}

static bool may_hand_over_all(const struct process *process)
{
	EACH(handle, handles) {
		if (handle->end && handle->process == process && !handle->close_on_exec &&
		    !may_bypass(handle->end))
			return false;
	}
	return true;
}

static void note_exec(struct process *process, bool hooked)
{
	int program = new_program();
	EACH(handle, handles) {
		if (!handle->end || handle->process != process)
			continue;
		handle->program = program;
		if (handle->close_on_exec) {
			limit_after_close(handle->end, false);
			drop_handle(handle, true);
		} else {
			limit_after_hand_over(handle);
		}
	}
	drop_watches(process);
	process->hooked &= hooked;
}

/* Leaves each socket to the parent, to the child or to both. */
static void share_out(struct process *parent, struct process *child)
{
	EACH(handle, handles) {
		bool theirs = handle->process == parent || handle->process == child;
		if (handle->end && theirs && count_handles(NULL, handle->end) > 1 && one_in(3))
			close_handle(handle);
	}
}

void step_fork(struct handle *handle)
{
	static const char *const names[] = { "fork", "posix_spawn", "posix_spawn unhooked" };
	struct process *parent = handle->process;
	enum birth how = one_in(2) || !may_hand_over_all(parent) ? FORK : below(COUNT(names));
	if (count_handles(NULL, NULL) > MAX_HANDLES / 4)
		return;
	struct process *child = add_process(parent);
	if (!child)
		return;
	child->pid = RUN(parent, give_birth, CALL(.how = how, .value = child->number), "%s p%d",
			 names[how], child->number).result;
	RUN(child, nothing, CALL(0), "starts");
	EACH(held, handles) {
		if (held->end && held->process == parent)
			add_handle(*held)->process = child;
	}
	if (how != FORK)
		note_exec(child, how == SPAWN);
	if (one_in(5) && may_end(parent))
		end_process(parent);
	else
		share_out(parent, child);
}

/* The new program answers in this thread's place. */
static void replace_program(struct call *call)
{
	char process[16], thread[16];
	snprintf(process, sizeof(process), "%d", self.process);
	snprintf(thread, sizeof(thread), "%d", self.thread);
	char *arguments[] = { "differential", "act", process, thread, NULL };
	REQUIRE(execve(SELF, arguments, call->how ? environ : no_environment));
}

void step_exec(struct handle *handle)
{
	struct process *process = handle->process;
	if (!may_hand_over_all(process))
		return;
	bool hooked = !one_in(3);
	RUN(process, replace_program, CALL(.how = hooked), "exec%s", hooked ? "" : " unhooked");
	note_exec(process, hooked);
}

static void await_child(struct call *call)
{
	int status = 0;
	REQUIRE(waitpid(call->value, &status, call->how));
	report(call, " status %#x", status);
}

/* The director adopts orphans. */
static void await_change(struct process *process, int flags)
{
	struct call call = { .value = process->pid, .how = flags };
	if (process->parent && process->parent->alive) {
		RUN(process->parent, await_child, call, "waitpid p%d", process->number);
	} else {
		await_child(&call);
		say("waitpid p%d:%s", process->number, call.text);
	}
}

/* Whether someone is free to wait for it. */
bool may_end(const struct process *process)
{
	return !process->parent || !process->parent->alive || can_act(process->parent);
}

void resume(struct process *process)
{
	say("SIGCONT p%d", process->number);
	kill(process->pid, SIGCONT);
	process->stopped = false;
}

/* Leaves a stopped process with bytes for its peer to find. */
void step_stop(struct handle *handle)
{
	struct process *process = handle->process;
	if (!may_end(process))
		return;
	write_some(handle, some_size(WINDOW / 2), true);
	say("SIGSTOP p%d", process->number);
	kill(process->pid, SIGSTOP);
	await_change(process, WUNTRACED);
	process->stopped = true;
}

static void leave(struct call *call)
{
	struct call orders = *call;
	answer(self);
	if (orders.how == EXIT)
		exit(orders.value);
	_exit(orders.value);
}

void end_process(struct process *process)
{
	enum death how = process->stopped ? KILL : below(3);
	if (how == KILL) {
		say("SIGKILL p%d", process->number);
		kill(process->pid, SIGKILL);
	} else {
		RUN(process, leave, CALL(.how = how, .value = below(100)),
		    how == EXIT ? "exit" : "_exit");
	}
	await_change(process, 0);
	process->alive = false;
	drop_watches(process);
	EACH(handle, handles) {
		if (!handle->end || handle->process != process)
			continue;
		limit_after_close(handle->end, false);
		drop_handle(handle, how != KILL);
	}
}

void step_exit(struct handle *handle)
{
	if (!may_end(handle->process))
		return;
	if (one_in(2))
		step_write(handle);
	end_process(handle->process);
}
