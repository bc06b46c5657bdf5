/* Gives calls to the actors, and writes the transcript. */
#include "model.h"

#include <stdarg.h>

void say(const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	vprintf(format, arguments);
	va_end(arguments);
	putchar('\n');
	fflush(stdout);
}

void give_up(void)
{
	EACH(process, processes) {
		if (process->alive && process->pid > 0)
			kill(process->pid, SIGKILL);
	}
	exit(1);
}

struct call with_fd(struct call call, int fd)
{
	call.fd = fd;
	return call;
}

struct job start(struct process *process, routine *run, struct call call, const char *format, ...)
{
	int thread = below(THREADS);
	if (process->busy[thread])
		thread = !thread;
	process->busy[thread] = true;

	struct job job = { .actor = { process->number, thread } };
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(job.title, sizeof(job.title), format, arguments);
	va_end(arguments);
	post(job.actor, run, call);
	return job;
}

struct call finish(struct job job)
{
	struct call call;
	bool answered = collect(job.actor, &call);
	const char *outcome = call.text[0] ? call.text : " ok";
	say("p%d.%d %s:%s", job.actor.process, job.actor.thread, job.title,
	    answered ? outcome : " HANGS");
	if (!answered || call.failed)
		give_up();
	processes[job.actor.process].busy[job.actor.thread] = false;
	return call;
}

void let_block(void)
{
	if (!one_in(3))
		usleep(some_size(8000));
}
