/* Completion channels and the descriptor for asynchronous events. */
#include "end.h"

#include <pthread.h>
#include <sys/epoll.h>

static struct end *connect_with_channel(void)
{
	return connect_pair(SETUP(.with_channel = true));
}

/* Both ends. */
static void send_one(struct end *end, unsigned flags)
{
	if (end->responder)
		post_receive(end);
	meet(end->peer);
	if (end->requester)
		perform(end, IBV_WR_SEND, .flags = flags);
	meet(end->peer);
}

static int get_cq_event(struct end *end)
{
	struct ibv_cq *cq;
	void *cq_context;

	if (ibv_get_cq_event(end->channel, &cq, &cq_context) != 0)
		return errno;
	EXPECT(cq == end->receive_cq && cq_context == end);
	return 0;
}

/* Checks the responder only, which is the end that receives. */
static void check_cq_events(struct site site, struct end *end, int expected)
{
	int events = 0;

	if (end->requester)
		return;
	for (; becomes_readable(end->channel->fd, events < expected ? PATIENCE : QUIET); events++) {
		EXPECT_OK(get_cq_event(end));
		ibv_ack_cq_events(end->receive_cq, 1);
	}
	COMPARE_AT(site, "CQ events", events, ==, expected);
}
#define EXPECT_CQ_EVENTS(...) check_cq_events(HERE, __VA_ARGS__)

enum { ANY_COMPLETION, SOLICITED_ONLY };

static void arm(struct end *end, int condition)
{
	EXPECT_OK(ibv_req_notify_cq(end->receive_cq, condition));
}

CASE(channel, one_event_for_each_arming)
{
	struct end *end = connect_with_channel();

	for (int round = 0; round < 2; round++) {
		send_one(end, IBV_SEND_SOLICITED);
		EXPECT_CQ_EVENTS(end, 0);
		if (end->responder)
			EXPECT_RECEIVED(end, 0);
		arm(end, ANY_COMPLETION);
		arm(end, ANY_COMPLETION);
		EXPECT_CQ_EVENTS(end, 0);
		send_one(end, 0);
		send_one(end, 0);
		EXPECT_CQ_EVENTS(end, 1);
		for (int i = 0; end->responder && i < 2; i++)
			EXPECT_RECEIVED(end, 0);
	}
}

CASE(channel, solicited_only)
{
	struct end *end = connect_with_channel();

	arm(end, SOLICITED_ONLY);
	send_one(end, 0);
	EXPECT_CQ_EVENTS(end, 0);
	send_one(end, IBV_SEND_SOLICITED);
	EXPECT_CQ_EVENTS(end, 1);
}

CASE(channel, errors_count_as_solicited)
{
	struct end *end = connect_with_channel();

	arm(end, SOLICITED_ONLY);
	post_receive(end);
	EXPECT_OK(move_to(end, IBV_QPS_ERR));
	EXPECT_CQ_EVENTS(end, 1);
}

CASE(channel, the_wider_arming_wins)
{
	struct end *end = connect_with_channel();

	arm(end, SOLICITED_ONLY);
	arm(end, ANY_COMPLETION);
	arm(end, SOLICITED_ONLY);
	send_one(end, 0);
	EXPECT_CQ_EVENTS(end, 1);
}

CASE(channel, events_name_their_cqs)
{
	struct end *end = fork_pair(SETUP(.with_channel = true));
	struct ibv_cq *cq;
	void *cq_context;

	end->send_cq = CREATED(ibv_create_cq(end->context, 1, &end->send_cq, end->channel, 0));
	connect_end(end);
	arm(end, ANY_COMPLETION);
	EXPECT_OK(ibv_req_notify_cq(end->send_cq, ANY_COMPLETION));
	send_one(end, 0);
	/* The buffer is the adapter's until then. */
	if (end->responder)
		EXPECT_RECEIVED(end, 0);
	check_delivery(HERE, end, end->responder);
	for (int i = 0; end->requester && i < 2; i++) {
		EXPECT_SYSTEM_OK(ibv_get_cq_event(end->channel, &cq, &cq_context));
		EXPECT(cq == (i == 0 ? end->send_cq : end->receive_cq));
		EXPECT(cq_context == (i == 0 ? (void *)&end->send_cq : end));
	}
}

CASE(channel, works_with_epoll_and_without_blocking)
{
	struct end *end = connect_with_channel();
	struct epoll_event event = { .events = EPOLLIN | EPOLLET };
	int epoll = epoll_create1(0);

	EXPECT_SYSTEM_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, end->channel->fd, &event));
	set_nonblocking(end->channel->fd);
	for (int round = 0; round < 3; round++) {
		arm(end, ANY_COMPLETION);
		EXPECT_ERRNO(get_cq_event(end), EAGAIN);
		send_one(end, 0);
		if (end->requester)
			continue;
		EXPECT_EQ(epoll_wait(epoll, &event, 1, PATIENCE / MS), 1);
		EXPECT_OK(get_cq_event(end));
		EXPECT_RECEIVED(end, 0);
	}
}

/* Arm, poll, sleep: a completion that races with the arming must show in one of the last two. */
CASE(channel, no_wake_up_is_lost)
{
	struct end *end = connect_pair(SETUP(.with_channel = true, .inline_size = SMALL));
	struct ibv_wc wc;

	post_receive(end);
	meet(end->peer);
	for (int round = 0; round < 2000; round++) {
		note("round %d", round);
		if (end->requester)
			perform(end, IBV_WR_SEND, .flags = IBV_SEND_INLINE);
		for (arm(end, ANY_COMPLETION); !poll_one(end->receive_cq, &wc);
		     arm(end, ANY_COMPLETION)) {
			EXPECT(becomes_readable(end->channel->fd, PATIENCE));
			EXPECT_OK(get_cq_event(end));
		}
		EXPECT_STATUS(wc, IBV_WC_SUCCESS);
		post_receive(end);
		if (end->responder)
			perform(end, IBV_WR_SEND, .flags = IBV_SEND_INLINE);
	}
}

/* The two kinds of event follow the same rules. */

static void raise_cq_event(struct end *end)
{
	advance_to(end, IBV_QPS_RTS);
	arm(end, ANY_COMPLETION);
	post_receive(end);
	perform(end, IBV_WR_SEND);
}

static void acknowledge_cq_event(struct end *end)
{
	ibv_ack_cq_events(end->receive_cq, 1);
}

static int destroy_cq(struct end *end)
{
	return ibv_destroy_qp(end->qp) ?: ibv_destroy_cq(end->receive_cq);
}

static int channel_descriptor(struct end *end)
{
	return end->channel->fd;
}

static struct ibv_async_event last_async_event;

static void raise_async_event(struct end *end)
{
	advance_to(end, IBV_QPS_RTS);
	post_receive(end);
	EXPECT_OK(
		ibv_modify_srq(end->srq, &(struct ibv_srq_attr){ .srq_limit = 1 }, IBV_SRQ_LIMIT));
	perform(end, IBV_WR_SEND);
}

static int get_async_event(struct end *end)
{
	return SYSTEM_ERRNO(ibv_get_async_event(end->context, &last_async_event));
}

static void acknowledge_async_event(struct end *end)
{
	EXPECT(last_async_event.element.srq == end->srq);
	ibv_ack_async_event(&last_async_event);
}

static int destroy_srq(struct end *end)
{
	return ibv_destroy_qp(end->qp) ?: ibv_destroy_srq(end->srq);
}

static int async_descriptor(struct end *end)
{
	return end->context->async_fd;
}

static const struct event_kind {
	const char *name;
	int (*descriptor)(struct end *);
	void (*raise)(struct end *);
	int (*get)(struct end *);
	void (*acknowledge)(struct end *);
	int (*destroy_source)(struct end *);
} kinds[] = {
	{ "cq", channel_descriptor, raise_cq_event, get_cq_event, acknowledge_cq_event,
	  destroy_cq },
	{ "async", async_descriptor, raise_async_event, get_async_event, acknowledge_async_event,
	  destroy_srq },
};

static struct end *open_event_source(void)
{
	return open_lone_end(SETUP(.with_channel = true, .with_srq = true));
}

/* A call that blocks, in a thread of its own. */
struct blocked_call {
	int (*function)(struct end *);
	struct end *end;
	pthread_t thread;
	atomic_bool returned;
	int error;
};

static void *make_call(void *argument)
{
	struct blocked_call *call = argument;
	call->error = call->function(call->end);
	call->returned = true;
	return NULL;
}

static void start_blocked(struct blocked_call *call)
{
	EXPECT_OK(pthread_create(&call->thread, NULL, make_call, call));
	sleep_for(QUIET);
	EXPECT(!call->returned);
}

static int outcome(struct blocked_call *call)
{
	AWAIT(call->returned);
	return call->error;
}

static atomic_int signals_handled;

static void count_signal(int signal)
{
	signals_handled += signal == SIGUSR1;
}

static void interrupt(struct blocked_call *call, int flags)
{
	struct sigaction action = { .sa_handler = count_signal, .sa_flags = flags };

	EXPECT_SYSTEM_OK(sigaction(SIGUSR1, &action, NULL));
	pthread_kill(call->thread, SIGUSR1);
	sleep_for(MS);
}

CASES(event, nonblocking, kinds)
{
	struct end *end = open_event_source();

	set_nonblocking(row->descriptor(end));
	EXPECT_ERRNO(row->get(end), EAGAIN);
	row->raise(end);
	EXPECT(becomes_readable(row->descriptor(end), PATIENCE));
	EXPECT_OK(row->get(end));
	EXPECT(!becomes_readable(row->descriptor(end), 0));
	EXPECT_ERRNO(row->get(end), EAGAIN);
}

CASES(event, signal_interrupts, kinds)
{
	struct blocked_call call = { .function = row->get, .end = open_event_source() };

	start_blocked(&call);
	/* Repeated, because a signal that comes before the call starts interrupts nothing. */
	AWAIT((interrupt(&call, 0), call.returned));
	EXPECT_ERRNO(call.error, EINTR);
}

CASES(event, sa_restart_resumes, kinds)
{
	struct blocked_call call = { .function = row->get, .end = open_event_source() };

	start_blocked(&call);
	AWAIT((interrupt(&call, SA_RESTART), signals_handled >= 5 || call.returned));
	EXPECT(!call.returned);
	row->raise(call.end);
	EXPECT_OK(outcome(&call));
}

CASES(event, waiting_can_be_cancelled, kinds)
{
	struct blocked_call call = { .function = row->get, .end = open_event_source() };
	void *result;

	start_blocked(&call);
	EXPECT_OK(pthread_cancel(call.thread));
	AWAIT(pthread_tryjoin_np(call.thread, &result) == 0);
	EXPECT(result == PTHREAD_CANCELED);
	start_blocked(&call);
	row->raise(call.end);
	EXPECT_OK(outcome(&call));
}

CASES(event, vanishes_with_its_source, kinds)
{
	struct end *end = open_event_source();

	row->raise(end);
	EXPECT(becomes_readable(row->descriptor(end), PATIENCE));
	EXPECT_OK(row->destroy_source(end));
	EXPECT(!becomes_readable(row->descriptor(end), 0));
	set_nonblocking(row->descriptor(end));
	EXPECT_ERRNO(row->get(end), EAGAIN);
}

CASES(event, destruction_waits_for_the_acknowledgement, kinds)
{
	struct blocked_call call = { .function = row->destroy_source, .end = open_event_source() };

	row->raise(call.end);
	EXPECT_OK(row->get(call.end));
	start_blocked(&call);
	row->acknowledge(call.end);
	EXPECT_OK(outcome(&call));
}
