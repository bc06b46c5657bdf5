/* The director's line to each actor. */
#include "actor.h"

#include <err.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stddef.h>
#include <sys/mman.h>
#include <time.h>

/* Only a hang takes this long. An actor that hears nothing for longer has lost its director. */
enum { PATIENCE_S = 15, ABANDONED_S = 120 };
enum { IDLE, POSTED };

static struct mailbox {
	atomic_int state;
	ptrdiff_t routine; /* from `serve`, since exec loads the program at another address */
	struct call call;
} (*mailboxes)[THREADS];

static const size_t SIZE = MAX_PROCESSES * sizeof(*mailboxes);

void create_mailboxes(void)
{
	int fd = memfd_create("mailboxes", 0);
	if (fd < 0 || ftruncate(fd, SIZE) < 0 || dup2(fd, MAILBOX_FD) < 0)
		err(1, "cannot create the mailboxes");
	close(fd);
	map_mailboxes();
}

void map_mailboxes(void)
{
	mailboxes = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, MAILBOX_FD, 0);
	if (mailboxes == MAP_FAILED)
		err(1, "cannot map the mailboxes");
}

static struct mailbox *mailbox_of(struct actor actor)
{
	return &mailboxes[actor.process][actor.thread];
}

static void set_state(struct mailbox *box, int state)
{
	box->state = state;
	inline_call(SYS_futex, (long)&box->state, FUTEX_WAKE, INT32_MAX, 0);
}

static bool leaves_state(struct mailbox *box, int state, int seconds)
{
	struct timespec limit = { .tv_sec = seconds };
	while (box->state == state) {
		long word = (long)&box->state;
		if (inline_call(SYS_futex, word, FUTEX_WAIT, state, (long)&limit) < 0 &&
		    errno == ETIMEDOUT)
			return false;
	}
	return true;
}

void post(struct actor actor, routine *run, struct call call)
{
	struct mailbox *box = mailbox_of(actor);
	box->routine = (intptr_t)run - (intptr_t)serve;
	box->call = call;
	set_state(box, POSTED);
}

bool collect(struct actor actor, struct call *call)
{
	struct mailbox *box = mailbox_of(actor);
	bool answered = leaves_state(box, POSTED, PATIENCE_S);
	*call = box->call;
	return answered;
}

const char *text_so_far(struct actor actor)
{
	return mailbox_of(actor)->call.text;
}

void answer(struct actor actor)
{
	set_state(mailbox_of(actor), IDLE);
}

void serve(struct actor actor)
{
	struct mailbox *box = mailbox_of(actor);
	self = actor;
	while (leaves_state(box, IDLE, ABANDONED_S)) {
		routine *run = (routine *)((intptr_t)serve + box->routine);
		run(&box->call);
		answer(actor);
	}
	_exit(1);
}
