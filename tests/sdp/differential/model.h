/*
 * What the director knows of the program so far. It serves to choose calls whose outcome TCP
 * determines. The right outcome is not modelled: that is whatever the kernel gives.
 */
#pragma once

#include "actor.h"

enum { MAX_CONNECTIONS = 24, MAX_HANDLES = 128 };
/* So many unread bytes fit any window, so they arrive at once and their writer never blocks. */
enum { WINDOW = 24 << 10 };

struct process {
	int number;
	pid_t pid;
	struct process *parent; /* NULL: the director */
	bool alive, hooked, stopped;
	bool busy[THREADS];
};

/* A socket, and the bytes that come to it. */
struct end {
	int number;
	char name[16];
	struct end *peer;
	struct address address;
	uint64_t arrived, read;
	uint64_t urgent_until; /* a read up to here passes the urgent mark */
	bool closed, shut_read, shut_write;
	bool nonblocking, small_buffer, aborts;
	bool ports_free; /* reset, so that the same addresses can connect again */

	/* limits.c */
	uint64_t hooked_until, unseen_until, tangled_until;
	bool unseen_ending;
	bool outlasts; /* the daemon may close it last */
	bool unreadable; /* only one of its programs can put its bytes in order */
};

/* A descriptor. It is free if it has no end. */
struct handle {
	struct end *end;
	struct process *process;
	int fd;
	bool close_on_exec;
	bool hidden; /* made past the hooks */
	int program; /* the same for copies that dup and fork have made */
};

/* An entry in a process's epoll instance. It is gone if it has no end. */
struct watch {
	struct end *end;
	struct process *process;
	int fd;
	uint32_t events;
	bool edge_due;
};

extern struct process processes[MAX_PROCESSES];
extern struct end ends[2 * MAX_CONNECTIONS];
extern struct handle handles[MAX_HANDLES];
extern struct watch watches[MAX_WATCHES];
extern int process_count, end_count, watch_count;
extern uint64_t bytes_read;
/* Steps that take a connection back to TCP are this many times rarer. */
extern unsigned tameness;

#define EACH(item, array) \
	for (__typeof__(&(array)[0]) item = array; item < array + COUNT(array); item++)

/* random.c */
void seed_random(uint64_t seed);
unsigned below(unsigned bound);
bool one_in(unsigned n);
/* From 1 to `most`, with each order of magnitude as likely as another. */
size_t some_size(size_t most);

/* model.c */
size_t unread(const struct end *end);
bool has_urgent_mark(const struct end *end);
bool is_finished(const struct end *end);
/* Whether bytes can flow from this end to its peer, with a reader that waits for them. */
bool is_flowing(const struct end *end);
bool is_watched(const struct end *end);
bool has_hidden_handle(const struct end *end);
bool can_act(const struct process *process);
int count_handles(const struct process *process, const struct end *end);
/* One that an actor can use now, of this end or of any. NULL if there is none. */
struct handle *some_handle(const struct end *end);
struct process *some_process(void);
struct handle *add_handle(struct handle handle);
void drop_handle(struct handle *handle, bool seen);
void drop_watches(const struct process *process);
void note_write(struct end *end, size_t length, bool seen);
void note_read(struct end *end, size_t length);
void note_finish(struct end *end, bool seen);

/* limits.c */
bool is_seen(const struct handle *handle);
int new_program(void);
bool is_settled(const struct end *end);
bool may_look(const struct handle *handle);
bool may_bypass(const struct end *end);
void limit_after_write(struct end *end, size_t length, bool seen);
void limit_after_unseen_shutdown(struct end *end);
void limit_after_close(struct end *end, bool seen);
void limit_after_hand_over(const struct handle *handle);

/* director.c */
struct job {
	struct actor actor;
	char title[120];
};
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void give_up(void);
struct job start(struct process *process, routine *run, struct call call, const char *format, ...)
	__attribute__((format(printf, 4, 5)));
/* Waits for the job, and writes its line of the transcript. */
struct call finish(struct job job);
#define RUN(...) finish(start(__VA_ARGS__))
/* The same for a call on a handle. `format` is a literal. */
#define START_ON(handle, run, call, format, ...)                                              \
	start((handle)->process, run, with_fd(call, (handle)->fd), "%s%s " format,            \
	      (handle)->end->name, is_seen(handle) ? "" : " (past the hooks)", ##__VA_ARGS__)
#define RUN_ON(...) finish(START_ON(__VA_ARGS__))
#define CALL(...) ((struct call){ __VA_ARGS__ })
struct call with_fd(struct call call, int fd);
/* Gives a job that has just started a random chance to block. */
void let_block(void);

/* flows.c */
struct flow plan_write(const struct handle *handle, size_t length, bool only_hooks);
struct flow plan_read(const struct handle *handle, size_t length, bool only_hooks);
bool may_read(const struct handle *handle);
bool may_write(const struct handle *handle, size_t length);
void note_flow_out(const struct handle *handle, const struct flow *flow);
struct job start_write(struct handle *handle, struct flow flow);
struct job start_read(struct handle *handle, struct flow flow);
void finish_write(struct handle *handle, struct job job);
void finish_read(struct handle *handle, struct job job);
void write_some(struct handle *handle, size_t length, bool only_hooks);
/* Reads all that has arrived, if the limits allow. Returns whether nothing is left. */
bool drain(struct handle *handle);
void read_ending(struct handle *handle);

/* Parts of steps that others use too. */
void peek_at(struct handle *handle);
void look(struct handle *handle);
void open_stream(struct handle *handle);
void close_handle(struct handle *handle);
void shut_down(struct handle *handle, int how);
struct process *new_process(void);
void resume(struct process *process);
void end_process(struct process *process);
bool may_end(const struct process *process);

/* The steps. Each gets a usable handle, and does nothing where it does not fit. */
typedef void step(struct handle *);
void step_connect(void);
step step_write, step_read, step_burst, step_bulk, step_fill, step_wake, step_write_to_the_dead;
step step_look, step_watch, step_epoll_wait, step_epoll_wake, step_await;
step step_option, step_timeout, step_low_water, step_urgent;
step step_dup, step_close, step_pass, step_shutdown, step_addresses;
step step_fork, step_exec, step_stop, step_exit;

/* generator.c and compare.c */
void run_seed(uint64_t seed);
int compare(int count, char **arguments);
