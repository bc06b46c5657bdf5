/* Event channels, and moving ids between them. */
#include "cm.h"

#include <fcntl.h>
#include <pthread.h>

enum { MANY_EVENTS = 1100, ANY_PORT = 0x3930 /* resolved, but never connected to */ };

/* A call that blocks, in a thread of its own. */
struct waiter {
	int (*call)(void *);
	void *argument;
	pthread_t thread;
	atomic_bool returned;
	int error;
};

static void *run_waiter(void *argument)
{
	struct waiter *waiter = argument;
	waiter->error = CM_ERRNO(waiter->call(waiter->argument));
	waiter->returned = true;
	return NULL;
}

/* Expects the call not to return yet. */
static struct waiter *start_waiter(int (*call)(void *), void *argument)
{
	struct waiter *waiter = CREATED(calloc(1, sizeof(*waiter)));

	waiter->call = call;
	waiter->argument = argument;
	EXPECT_OK(pthread_create(&waiter->thread, NULL, run_waiter, waiter));
	sleep_for(QUIET);
	EXPECT(!waiter->returned);
	return waiter;
}

static int waiter_errno(struct waiter *waiter)
{
	AWAIT(waiter->returned);
	return waiter->error;
}

/* A new id, whose ADDR_RESOLVED is on its way. */
static struct rdma_cm_id *raise_event(struct rdma_event_channel *channel)
{
	struct rdma_cm_id *id = create_id(channel, RDMA_PS_TCP);
	start_resolving(id, own_address(AF_INET, ANY_PORT));
	return id;
}

static struct rdma_cm_id *id_with_unread_event(struct rdma_event_channel *channel)
{
	struct rdma_cm_id *id = raise_event(channel);
	EXPECT(becomes_readable(channel->fd, PATIENCE));
	return id;
}

static int read_event(void *channel)
{
	struct rdma_cm_event *event;
	return rdma_get_cm_event(channel, &event) ?: rdma_ack_cm_event(event);
}

static int destroy_id(void *id)
{
	return rdma_destroy_id(id);
}

CASE(cm_channel, readable_while_an_event_waits)
{
	struct rdma_event_channel *channel = open_channel();
	struct rdma_cm_id *id;

	EXPECT_CM_OK(rdma_create_id(channel, &id, &id, RDMA_PS_TCP));
	EXPECT(id->channel == channel && id->context == &id && !id->verbs && !id->qp);
	EXPECT_EQ(id->ps, RDMA_PS_TCP);
	EXPECT_EQ(id->qp_type, IBV_QPT_RC);
	EXPECT_NO_CM_EVENT(channel);
	start_resolving(id, own_address(AF_INET, ANY_PORT));
	EXPECT(becomes_readable(channel->fd, PATIENCE));
	EXPECT(becomes_readable(channel->fd, 0));
	struct rdma_cm_event *event = TAKE_EVENT(channel);
	EXPECT_KIND(event, ADDR_RESOLVED, 0);
	EXPECT(event->id == id && !event->listen_id && !id->event);
	EXPECT_NO_CM_EVENT(channel); /* even before the acknowledgement */
	EXPECT_CM_OK(rdma_ack_cm_event(event));
	EXPECT_CM_OK(rdma_destroy_id(id));

	int descriptor = channel->fd;
	EXPECT(fcntl(descriptor, F_GETFD) & FD_CLOEXEC);
	rdma_destroy_event_channel(channel);
	EXPECT_ERRNO(SYSTEM_ERRNO(fcntl(descriptor, F_GETFD)), EBADF);
}

CASE(cm_channel, blocks_unless_nonblocking)
{
	struct rdma_event_channel *channel = CREATED(rdma_create_event_channel());
	struct waiter *reader = start_waiter(read_event, channel);

	raise_event(channel);
	EXPECT_OK(waiter_errno(reader));
	set_nonblocking(channel->fd);
	EXPECT_CM_ERRNO(read_event(channel), EAGAIN);
	id_with_unread_event(channel);
	EXPECT_CM_OK(read_event(channel));
	EXPECT_CM_ERRNO(read_event(channel), EAGAIN);
}

CASE(cm_channel, unread_events_vanish_with_their_id)
{
	struct rdma_event_channel *channel = open_channel();

	EXPECT_CM_OK(rdma_destroy_id(id_with_unread_event(channel)));
	EXPECT_NO_CM_EVENT(channel);
	EXPECT_CM_ERRNO(read_event(channel), EAGAIN);

	struct rdma_cm_id *doomed = id_with_unread_event(channel), *other = raise_event(channel);
	EXPECT_CM_OK(rdma_destroy_id(doomed));
	EXPECT_CM_EVENT(other, ADDR_RESOLVED);
	EXPECT_NO_CM_EVENT(channel);
}

static atomic_int signals_handled;

static void count_signal(__attribute__((unused)) int signal)
{
	signals_handled++;
}

static void interrupt(struct waiter *waiter, int flags)
{
	struct sigaction action = { .sa_handler = count_signal, .sa_flags = flags };

	EXPECT_SYSTEM_OK(sigaction(SIGUSR1, &action, NULL));
	pthread_kill(waiter->thread, SIGUSR1);
	sleep_for(MS);
}

CASE(cm_channel, signal_gives_eintr)
{
	struct waiter *reader = start_waiter(read_event, CREATED(rdma_create_event_channel()));

	/* Repeated, because a signal that comes before the call starts interrupts nothing. */
	AWAIT((interrupt(reader, 0), reader->returned));
	EXPECT_ERRNO(reader->error, EINTR);
}

CASE(cm_channel, sa_restart_resumes)
{
	struct rdma_event_channel *channel = CREATED(rdma_create_event_channel());
	struct waiter *reader = start_waiter(read_event, channel);

	AWAIT((interrupt(reader, SA_RESTART), signals_handled >= 5 || reader->returned));
	EXPECT(!reader->returned);
	raise_event(channel);
	EXPECT_OK(waiter_errno(reader));
}

CASE(cm_channel, waiting_can_be_cancelled)
{
	struct rdma_event_channel *channel = CREATED(rdma_create_event_channel());
	struct waiter *reader = start_waiter(read_event, channel);
	void *result;

	EXPECT_OK(pthread_cancel(reader->thread));
	AWAIT(pthread_tryjoin_np(reader->thread, &result) == 0);
	EXPECT(result == PTHREAD_CANCELED);
	struct rdma_cm_id *id = raise_event(channel);
	EXPECT_CM_EVENT(id, ADDR_RESOLVED);
}

CASE(cm_channel, destroy_waits_for_the_acknowledgement)
{
	struct rdma_event_channel *channel = open_channel();
	struct rdma_cm_id *id = raise_event(channel);
	struct rdma_cm_event *event = TAKE_EVENT(channel);
	struct waiter *destroyer = start_waiter(destroy_id, id);

	EXPECT_CM_OK(rdma_ack_cm_event(event));
	EXPECT_OK(waiter_errno(destroyer));
}

CASE(cm_channel, holder_of_an_event_frees_the_qp_of_an_id_being_destroyed)
{
	struct rdma_event_channel *channel = open_channel();
	struct rdma_cm_id *id = raise_event(channel);
	struct rdma_cm_event *event = TAKE_EVENT(channel);
	struct ibv_pd *pd = CREATED(ibv_alloc_pd(id->verbs));
	struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC);

	EXPECT_CM_OK(rdma_create_qp(id, pd, &init));
	struct waiter *destroyer = start_waiter(destroy_id, id);
	rdma_destroy_qp(id);
	EXPECT_OK(ibv_dealloc_pd(pd));
	EXPECT_CM_OK(rdma_ack_cm_event(event));
	EXPECT_OK(waiter_errno(destroyer));
}

CASE(cm_channel, request_holds_the_listener_and_not_the_new_id)
{
	struct side *side = ready_sides(PLAN());

	if (side->client) {
		EXPECT_CM_OK(rdma_connect(side->id, PARAM()));
		EXPECT_CM_FAILURE(side->id, REJECTED, REJ_CONSUMER);
		return;
	}
	struct rdma_cm_event *request = TAKE_EVENT(side->channel);
	EXPECT_CM_OK(rdma_destroy_id(request->id));
	struct waiter *destroyer = start_waiter(destroy_id, side->listener);
	EXPECT_CM_OK(rdma_ack_cm_event(request));
	EXPECT_OK(waiter_errno(destroyer));
}

CASE(cm_channel, many_unread_events_stay_in_order)
{
	struct rdma_event_channel *channel = open_channel();
	struct rdma_cm_id *ids[MANY_EVENTS];

	for (int i = 0; i < MANY_EVENTS; i++)
		ids[i] = raise_event(channel);
	for (int i = 0; i < MANY_EVENTS; i++) {
		note("event %d", i);
		EXPECT_CM_EVENT(ids[i], ADDR_RESOLVED);
	}
	EXPECT_NO_CM_EVENT(channel);
}

static atomic_int events_read;

static int count_events(void *channel)
{
	for (struct rdma_cm_event *event;; events_read++) {
		EXPECT_CM_OK(rdma_get_cm_event(channel, &event));
		EXPECT_KIND(event, ADDR_RESOLVED, 0);
		EXPECT(!__atomic_exchange_n(&event->id->context, channel, __ATOMIC_SEQ_CST));
		EXPECT_CM_OK(rdma_ack_cm_event(event));
	}
	return 0;
}

CASE(cm_channel, two_readers_get_each_event_once)
{
	struct rdma_event_channel *channel = CREATED(rdma_create_event_channel());
	struct waiter *first = start_waiter(read_event, channel);
	struct waiter *second = start_waiter(read_event, channel);

	raise_event(channel);
	AWAIT(first->returned || second->returned);
	sleep_for(QUIET);
	EXPECT(first->returned != second->returned);
	raise_event(channel);
	EXPECT_OK(waiter_errno(first));
	EXPECT_OK(waiter_errno(second));

	start_waiter(count_events, channel);
	start_waiter(count_events, channel);
	for (int i = 0; i < 200; i++)
		raise_event(channel);
	AWAIT(events_read == 200);
	EXPECT_NO_CM_EVENT(channel);
}

CASE(cm_channel, event_names)
{
#define EXPECT_NAME(type) EXPECT(strcmp(rdma_event_str(type), #type) == 0)
	EXPECT_NAME(RDMA_CM_EVENT_ADDR_RESOLVED);
	EXPECT_NAME(RDMA_CM_EVENT_CONNECT_REQUEST);
	EXPECT_NAME(RDMA_CM_EVENT_ESTABLISHED);
	EXPECT_NAME(RDMA_CM_EVENT_MULTICAST_JOIN);
	EXPECT_NAME(RDMA_CM_EVENT_TIMEWAIT_EXIT);
	EXPECT(strcmp(rdma_event_str(RDMA_CM_EVENT_TIMEWAIT_EXIT + 100), "UNKNOWN EVENT") == 0);
}

CASE(cm_migrate, pending_events_move)
{
	struct rdma_event_channel *from = open_channel(), *to = open_channel();
	struct rdma_cm_id *moved = id_with_unread_event(from), *left = raise_event(from);

	EXPECT_CM_OK(rdma_migrate_id(moved, to));
	EXPECT(moved->channel == to);
	EXPECT_CM_EVENT(moved, ADDR_RESOLVED);
	EXPECT_CM_EVENT(left, ADDR_RESOLVED);
	EXPECT_CM_OK(rdma_resolve_route(moved, RESOLVE_MS));
	EXPECT(becomes_readable(to->fd, PATIENCE));
	EXPECT_NO_CM_EVENT(from);
	EXPECT_CM_OK(rdma_migrate_id(moved, from));
	EXPECT_NO_CM_EVENT(to);
	EXPECT_CM_EVENT(moved, ROUTE_RESOLVED);
}

static int migrate_to_a_new_channel(void *id)
{
	return rdma_migrate_id(id, open_channel());
}

CASE(cm_migrate, waits_for_the_acknowledgement)
{
	struct rdma_event_channel *channel = open_channel();
	struct rdma_cm_id *id = raise_event(channel);
	struct rdma_cm_event *event = TAKE_EVENT(channel);
	struct waiter *mover = start_waiter(migrate_to_a_new_channel, id);

	EXPECT_CM_OK(rdma_ack_cm_event(event));
	EXPECT_OK(waiter_errno(mover));
}

CASE(cm_migrate, to_and_from_synchronous)
{
	struct rdma_event_channel *channel = open_channel();
	struct rdma_cm_id *id = create_id(channel, RDMA_PS_TCP);

	EXPECT_CM_OK(rdma_migrate_id(id, NULL));
	EXPECT_CM_ERRNO(rdma_migrate_id(id, NULL), EINVAL);
	start_resolving(id, own_address(AF_INET, ANY_PORT));
	EXPECT_KIND(id->event, ADDR_RESOLVED, 0);
	EXPECT_NO_CM_EVENT(channel);
	EXPECT_CM_OK(rdma_migrate_id(id, channel));
	EXPECT(id->channel == channel && !id->event);
	EXPECT_CM_OK(rdma_resolve_route(id, RESOLVE_MS));
	EXPECT_CM_EVENT(id, ROUTE_RESOLVED);
	EXPECT_CM_OK(rdma_destroy_id(id));
}

CASE(cm_migrate, new_id_leaves_its_listeners_channel)
{
	struct side *side = ready_sides(PLAN());

	send_request(side, PARAM());
	EXPECT_CM_OK(side->server ? migrate_to_a_new_channel(side->id) : 0);
	accept_request(side, PARAM());
	EXPECT_NO_CM_EVENT(side->channel);
	EXPECT_MESSAGES(side);
}

CASE(cm_migrate, listener)
{
	struct side *side = ready_sides(PLAN());

	EXPECT_CM_OK(side->server ? migrate_to_a_new_channel(side->listener) : 0);
	meet(side->peer);
	establish(side);
	EXPECT(side->client || side->id->channel == side->listener->channel);
	EXPECT_NO_CM_EVENT(side->channel);
}

CASE(cm_migrate, listener_with_a_pending_request)
{
	struct side *side = ready_sides(PLAN());

	if (side->server) {
		EXPECT(becomes_readable(side->channel->fd, PATIENCE));
		EXPECT_CM_OK(migrate_to_a_new_channel(side->listener));
		EXPECT_NO_CM_EVENT(side->channel);
	}
	establish(side);
	EXPECT_MESSAGES(side);
}
