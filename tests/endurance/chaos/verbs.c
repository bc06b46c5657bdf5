/* QPs that are connected by hand, with a Unix socket for the hellos. */
#include "traffic.h"

#include <sys/un.h>

static const struct sockaddr_un name = { AF_UNIX, "chaos-hellos" };
static int listener;

static void prepare(void)
{
	unlink(name.sun_path);
	CHECK((listener = socket(AF_UNIX, SOCK_SEQPACKET, 0)) >= 0);
	CHECK(bind(listener, (void *)&name, sizeof name) == 0 && listen(listener, GUESTS) == 0);
}

static struct guest *greet(struct ibv_pd *pd, int socket)
{
	struct ibv_qp_init_attr attributes = guest_attributes();
	struct hello hello;
	struct ibv_qp *qp;

	if (read(socket, &hello, sizeof hello) != sizeof hello)
		return NULL;
	CHECK((qp = ibv_create_qp(pd, &attributes)));
	connect_rc(qp, hello.qpn);
	struct guest *guest = admit(qp, &hello);
	CHECK(write(socket, &hello, sizeof hello) > 0 || errno == EPIPE || errno == ECONNRESET);
	return guest;
}

static void serve(void)
{
	struct ibv_pd *pd = open_pd();
	struct pollfd sockets[GUESTS + 2] = { { .fd = listener, .events = POLLIN } };
	struct guest *callers[GUESTS + 1];
	int count = 1;

	open_server(pd);
	announce_ready();
	for (;;) {
		serve_until(sockets, count);
		for (int index = count - 1; index > 0; index--) {
			struct guest *guest = callers[index];

			if (!sockets[index].revents ||
			    (!guest && (callers[index] = greet(pd, sockets[index].fd))))
				continue;
			if (guest) {
				struct ibv_qp *qp = guest->qp;
				dismiss(guest);
				CHECK(ibv_destroy_qp(qp) == 0);
			}
			close(sockets[index].fd);
			sockets[index] = sockets[--count];
			callers[index] = callers[count];
		}
		if (sockets[0].revents) {
			CHECK(count <= GUESTS);
			callers[count] = NULL;
			sockets[count] = (struct pollfd){ accept(listener, NULL, NULL), POLLIN, 0 };
			CHECK(sockets[count++].fd >= 0);
		}
	}
}

static bool visit_server(void)
{
	static struct ibv_pd *pd;
	struct visit visit = { .hangup = socket(AF_UNIX, SOCK_SEQPACKET, 0) };

	pd = pd ?: open_pd();
	struct ibv_qp_init_attr attributes = begin_visit(&visit, pd);
	CHECK((visit.qp = ibv_create_qp(pd, &attributes)));
	struct hello hello = { .seed = random_below(UINT64_MAX), .qpn = visit.qp->qp_num };
	CHECK(connect(visit.hangup, (void *)&name, sizeof name) == 0);
	bool is_whole = write(visit.hangup, &hello, sizeof hello) > 0 &&
			read(visit.hangup, &hello, sizeof hello) > 0;
	if (is_whole) {
		connect_rc(visit.qp, hello.qpn);
		is_whole = converse(&visit, &hello);
	}
	CHECK(ibv_destroy_qp(visit.qp) == 0);
	end_visit(&visit);
	close(visit.hangup);
	return is_whole;
}

const struct service by_verbs = { "verbs", prepare, serve, visit_server };
