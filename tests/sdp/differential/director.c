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

/* The cause is often that the job at the other end has failed. */
static void report_hang(struct call *call)
{
	report(call, " HANGS");
	EACH(process, processes) {
		for (int thread = 0; thread < THREADS; thread++) {
			const char *text = text_so_far((struct actor){ process->number, thread });
			if (process->busy[thread] && text[0])
				report(call, ", and p%d.%d has%s", process->number, thread, text);
		}
	}
}

struct call finish(struct job job)
{
	struct call call;
	bool answered = collect(job.actor, &call);
	if (!answered)
		report_hang(&call);
	say("p%d.%d %s:%s", job.actor.process, job.actor.thread, job.title,
	    call.text[0] ? call.text : " ok");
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
