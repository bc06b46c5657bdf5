/* Binding, resolving, and rdma_getaddrinfo. */
#include "cm.h"

#include <netdb.h>

static struct rdma_cm_id *tcp_id(void)
{
	return create_id(open_channel(), RDMA_PS_TCP);
}

static struct rdma_cm_id *tcp_id_at(struct sockaddr *address)
{
	return bound_id(open_channel(), RDMA_PS_TCP, address);
}

static struct rdma_cm_id *tcp_id_with(int option, int value)
{
	struct rdma_cm_id *id = tcp_id();
	EXPECT_CM_OK(set_flag(id, option, value));
	return id;
}

static const char *loopback_host(int family)
{
	return family == AF_INET ? "127.0.0.1" : "::1";
}

CASE(cm_bind, port_zero)
{
	struct rdma_cm_id *id = tcp_id();

	EXPECT_EQ(rdma_get_src_port(id), 0);
	EXPECT_UNTOUCHED(rdma_get_local_addr(id), sizeof(struct sockaddr_in6));
	EXPECT_CM_OK(rdma_bind_addr(id, own_address(AF_INET, 0)));
	EXPECT_GE(ntohs(rdma_get_src_port(id)), 1024);
	EXPECT_NE(rdma_get_src_port(tcp_id_at(own_address(AF_INET, 0))), rdma_get_src_port(id));
	EXPECT_EQ(rdma_get_dst_port(id), 0);
	EXPECT_NO_CM_EVENT(id->channel);
}

CASE(cm_bind, leaves_the_peer_address_zero)
{
	struct rdma_cm_id *id = tcp_id_at(own_address(AF_INET, 0));
	EXPECT_UNTOUCHED(rdma_get_peer_addr(id), sizeof(struct sockaddr_in6));
}

CASES(cm_bind, only_a_specific_address_gives_a_device, families)
{
	struct rdma_cm_id *any = tcp_id_at(wildcard_address(row->family, 0));
	struct rdma_cm_id *own = tcp_id_at(own_address(row->family, 0));

	EXPECT(!any->verbs);
	EXPECT_NE(rdma_get_src_port(any), 0);
	EXPECT_ADDRESS(rdma_get_local_addr(any),
		       wildcard_address(row->family, rdma_get_src_port(any)));
	EXPECT_ADDRESS(rdma_get_local_addr(own), own_address(row->family, rdma_get_src_port(own)));
	if (strcmp(own_host(row->family), loopback_host(row->family)) == 0)
		resolve(own, own_address(row->family, rdma_get_src_port(own)));
	EXPECT(own->verbs && own->pd && own->pd->context == own->verbs);
	EXPECT_EQ(own->port_num, PORT);
}

/* If it had one, libfabric would give the loopback to its peers as its address. */
CASES(cm_bind, loopback_gives_no_device, families)
{
	struct rdma_cm_id *id = tcp_id_at(parse_address(loopback_host(row->family), 0));

	EXPECT(!id->verbs && !id->pd);
	EXPECT_NE(rdma_get_src_port(id), 0);
	EXPECT_CM_OK(rdma_listen(id, BACKLOG));
	EXPECT(!id->verbs);
	EXPECT_ADDRESS(rdma_get_local_addr(id),
		       parse_address(loopback_host(row->family), rdma_get_src_port(id)));
}

/* Otherwise a request that goes to the wrong host finds a listener there. */
CASE(cm_bind, ports_are_not_in_sequence)
{
	int previous = 0, neighbours = 0;

	for (int i = 0; i < 16; i++) {
		int port = ntohs(rdma_get_src_port(tcp_id_at(wildcard_address(AF_INET, 0))));
		neighbours += abs(port - previous) < 16;
		previous = port;
	}
	EXPECT_LE(neighbours, 7);
}

static const struct conflict {
	const char *name;
	struct sockaddr *(*first)(int, in_port_t), *(*second)(int, in_port_t);
	int error;
} conflicts[] = {
	{ "same_address", own_address, own_address, EADDRINUSE },
	{ "wildcard_first", wildcard_address, own_address, EADDRNOTAVAIL },
	{ "wildcard_second", own_address, wildcard_address, EADDRNOTAVAIL },
	{ "both_wildcards", wildcard_address, wildcard_address, EADDRNOTAVAIL },
};

CASES(cm_bind, conflict, conflicts)
{
	struct side *side = fork_sides(PLAN());

	if (side->server)
		side->listener = tcp_id_at(row->first(AF_INET, 0));
	share_port(side);
	struct rdma_cm_id *id = tcp_id();
	EXPECT_CM_ERRNO(rdma_bind_addr(id, row->second(AF_INET, side->port)), row->error);
	EXPECT_CM_OK(rdma_bind_addr(id, row->second(AF_INET, 0)));
}

CASE(cm_bind, reuseaddr_shares_a_port_but_not_with_a_listener)
{
	struct rdma_cm_id *first = tcp_id_with(RDMA_OPTION_ID_REUSEADDR, 1);
	struct rdma_cm_id *second = tcp_id_with(RDMA_OPTION_ID_REUSEADDR, 1);
	struct rdma_cm_id *late = tcp_id_with(RDMA_OPTION_ID_REUSEADDR, 1);

	EXPECT_CM_OK(rdma_bind_addr(first, own_address(AF_INET, 0)));
	struct sockaddr *address = own_address(AF_INET, rdma_get_src_port(first));
	EXPECT_CM_ERRNO(rdma_bind_addr(tcp_id(), address), EADDRINUSE);
	EXPECT_CM_OK(rdma_bind_addr(second, address));
	EXPECT_CM_ERRNO(rdma_listen(first, BACKLOG), EADDRINUSE);
	EXPECT_CM_OK(rdma_destroy_id(second));
	EXPECT_CM_OK(rdma_listen(first, BACKLOG));
	EXPECT_CM_ERRNO(rdma_bind_addr(late, address), EADDRINUSE);
}

CASE(cm_bind, afonly_leaves_the_port_to_ipv4)
{
	struct rdma_cm_id *ipv4 = tcp_id_at(wildcard_address(AF_INET, 0));
	struct sockaddr *address = wildcard_address(AF_INET6, rdma_get_src_port(ipv4));

	EXPECT_CM_ERRNO(rdma_bind_addr(tcp_id_with(RDMA_OPTION_ID_AFONLY, 0), address),
			EADDRNOTAVAIL);
	EXPECT_CM_OK(rdma_bind_addr(tcp_id_with(RDMA_OPTION_ID_AFONLY, 1), address));
}

CASE(cm_bind, foreign_address)
{
	struct rdma_cm_id *id = tcp_id();
	struct sockaddr_storage other_family = { .ss_family = AF_UNIX };

	EXPECT_CM_ERRNO(rdma_bind_addr(id, parse_address(NOBODYS_ADDRESS, 0)), EADDRNOTAVAIL);
	EXPECT_CM_ERRNO(rdma_bind_addr(id, (struct sockaddr *)&other_family), EINVAL);
	EXPECT(!id->verbs);
	EXPECT_CM_OK(rdma_bind_addr(id, own_address(AF_INET, 0)));
}

CASE(cm_bind, port_spaces_are_separate)
{
	struct rdma_cm_id *tcp = tcp_id_at(own_address(AF_INET, 0));
	struct sockaddr *address = own_address(AF_INET, rdma_get_src_port(tcp));

	EXPECT_ADDRESS(rdma_get_local_addr(bound_id(tcp->channel, RDMA_PS_UDP, address)), address);
	EXPECT_ADDRESS(rdma_get_local_addr(bound_id(tcp->channel, RDMA_PS_IB, address)), address);
}

CASE(cm_bind, port_is_free_after_destroy)
{
	struct side *side = listening_sides(PLAN());

	if (side->server)
		EXPECT_CM_OK(rdma_destroy_id(side->listener));
	meet(side->peer);
	if (side->client) {
		EXPECT_CM_OK(rdma_bind_addr(side->id, own_address(AF_INET, side->port)));
		EXPECT_CM_OK(rdma_listen(side->id, BACKLOG));
	}
}

CASE(cm_bind, port_is_free_after_sigkill)
{
	struct side *side = listening_sides(PLAN(.child_serves = true));

	if (side->server)
		return;
	EXPECT_CM_ERRNO(rdma_bind_addr(side->id, own_address(AF_INET, side->port)), EADDRINUSE);
	kill_child(side->peer);
	/* At once: a supervisor restarts a server as soon as it has reaped the old one. */
	EXPECT_CM_OK(rdma_bind_addr(side->id, own_address(AF_INET, side->port)));
	EXPECT_CM_OK(rdma_listen(side->id, BACKLOG));
}

CASE(cm_bind, listen_binds_an_unbound_id)
{
	struct rdma_cm_id *id = tcp_id();

	EXPECT_CM_OK(rdma_listen(id, 0));
	EXPECT_NE(rdma_get_src_port(id), 0);
	EXPECT_ADDRESS(rdma_get_local_addr(id), wildcard_address(AF_INET, rdma_get_src_port(id)));
}

static bool port_has_gid(const struct rdma_cm_id *id, const union ibv_gid *wanted)
{
	union ibv_gid gid;

	for (int i = 0, count = port_of(id).gid_tbl_len; i < count; i++)
		if (ibv_query_gid(id->verbs, id->port_num, i, &gid) == 0 &&
		    memcmp(&gid, wanted, sizeof(gid)) == 0)
			return true;
	return false;
}

CASES(cm_resolve, address_and_route, families)
{
	struct sockaddr *destination = rdma_get_local_addr(tcp_id_at(own_address(row->family, 0)));
	struct rdma_cm_id *id = tcp_id();
	const struct rdma_ib_addr *gids = &id->route.addr.addr.ibaddr;

	start_resolving(id, destination);
	EXPECT_CM_EVENT(id, ADDR_RESOLVED);
	EXPECT(id->verbs);
	EXPECT_EQ(id->port_num, PORT);
	EXPECT_NE(rdma_get_src_port(id), 0);
	EXPECT_ADDRESS(rdma_get_local_addr(id), own_address(row->family, rdma_get_src_port(id)));
	EXPECT_ADDRESS(rdma_get_peer_addr(id), destination);
	EXPECT(port_has_gid(id, &gids->sgid) && port_has_gid(id, &gids->dgid));
	EXPECT_EQ(id->route.num_paths, 0);

	EXPECT_CM_OK(rdma_resolve_route(id, RESOLVE_MS));
	EXPECT_CM_EVENT(id, ROUTE_RESOLVED);
	const struct ibv_sa_path_rec *path = id->route.path_rec;
	EXPECT_EQ(id->route.num_paths, 1);
	EXPECT(memcmp(&path->sgid, &gids->sgid, sizeof(path->sgid)) == 0);
	EXPECT(memcmp(&path->dgid, &gids->dgid, sizeof(path->dgid)) == 0);
	EXPECT_EQ(path->pkey, 0xffff);
	EXPECT_EQ(path->mtu, port_of(id).active_mtu);
	EXPECT(path->reversible);
	if (port_of(id).link_layer == IBV_LINK_LAYER_INFINIBAND) {
		EXPECT_EQ(ntohs(path->slid), port_of(id).lid);
		EXPECT_EQ(ntohs(path->dlid), port_of(id).lid);
	}
}

CASE(cm_resolve, keeps_the_source)
{
	struct rdma_cm_id *bound = tcp_id_at(own_address(AF_INET, 0)), *id = tcp_id();
	struct sockaddr *source = own_address(AF_INET, rdma_get_src_port(bound));
	struct sockaddr *destination = rdma_get_local_addr(tcp_id_at(own_address(AF_INET, 0)));

	resolve(bound, destination);
	EXPECT_ADDRESS(rdma_get_local_addr(bound), source);
	EXPECT_CM_ERRNO(rdma_resolve_addr(id, source, destination, RESOLVE_MS), EADDRINUSE);
	EXPECT_CM_OK(rdma_destroy_id(bound));
	EXPECT_CM_OK(rdma_resolve_addr(id, source, destination, RESOLVE_MS));
	EXPECT_CM_EVENT(id, ADDR_RESOLVED);
	EXPECT_ADDRESS(rdma_get_local_addr(id), source);
}

CASE(cm_resolve, bad_arguments)
{
	struct sockaddr_storage no_family = { 0 };
	struct sockaddr *destination = own_address(AF_INET, htons(7471));
	struct rdma_cm_id *id = tcp_id();

	EXPECT_CM_ERRNO(rdma_resolve_addr(id, (struct sockaddr *)&no_family, destination, RESOLVE_MS),
			EINVAL);
	start_resolving(id, destination);
	EXPECT_CM_EVENT(id, ADDR_RESOLVED);
	EXPECT_CM_ERRNO(rdma_resolve_route(id, 0), EINVAL);
	EXPECT_CM_OK(rdma_resolve_route(id, 1));
}

/* Which step finds it out depends on the link. */
CASE(cm_resolve, address_that_nobody_has)
{
	struct side side = { .id = tcp_id() };
	struct rdma_cm_id *id = side.id;

	EXPECT_CM_OK(rdma_resolve_addr(id, NULL, parse_address(NOBODYS_ADDRESS, htons(9)), 500));
	struct rdma_cm_event event = keep_event(TAKE_EVENT(id->channel));
	enum rdma_cm_event_type expected = RDMA_CM_EVENT_ADDR_ERROR;
	if (event.event == RDMA_CM_EVENT_ADDR_RESOLVED) {
		EXPECT_CM_OK(rdma_resolve_route(id, RESOLVE_MS));
		EXPECT_CM_EVENT(id, ROUTE_RESOLVED);
		give_qp(&side);
		EXPECT_CM_OK(rdma_connect(id, PARAM()));
		event = keep_event(TAKE_EVENT(id->channel));
		expected = RDMA_CM_EVENT_UNREACHABLE;
	}
	EXPECT_EQ(event.event, expected);
	EXPECT_LE(event.status, -1);
	destroy_connection(&side);
}

CASE(cm_resolve, ids_use_the_contexts_of_rdma_get_devices)
{
	int count = -1, found = 0;
	struct ibv_context **devices = CREATED(rdma_get_devices(&count));
	struct ibv_context **again = CREATED(rdma_get_devices(NULL));
	struct rdma_cm_id *id = id_on_device(open_channel(), RDMA_PS_TCP);
	struct ibv_context *context = id->verbs;

	EXPECT_GE(count, 1);
	EXPECT(!devices[count]);
	for (int i = 0; i < count; i++) {
		EXPECT(devices[i] == again[i]);
		found += devices[i] == context;
	}
	EXPECT_EQ(found, 1);
	rdma_free_devices(devices);
	rdma_free_devices(again);
	EXPECT_CM_OK(rdma_destroy_id(id));
	CREATED(ibv_alloc_pd(context));
	EXPECT(id_on_device(open_channel(), RDMA_PS_TCP)->verbs == context);
}

#define HINTS(...) (&(struct rdma_addrinfo){ __VA_ARGS__ })

static struct rdma_addrinfo *look_up(const char *node, const char *service,
				     const struct rdma_addrinfo *hints)
{
	struct rdma_addrinfo *info;
	EXPECT_EQ(rdma_getaddrinfo(node, service, hints, &info), 0);
	return info;
}

static socklen_t address_size(int family)
{
	return family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
}

CASES(cm_addrinfo, active, families)
{
	struct rdma_addrinfo *info =
		look_up(own_host(row->family), "7471",
			HINTS(.ai_flags = RAI_NUMERICHOST, .ai_port_space = RDMA_PS_TCP));

	EXPECT_EQ(info->ai_family, row->family);
	EXPECT_EQ(info->ai_port_space, RDMA_PS_TCP);
	EXPECT_EQ(info->ai_qp_type, IBV_QPT_RC);
	EXPECT_EQ(info->ai_flags & RAI_PASSIVE, 0);
	EXPECT_EQ(info->ai_dst_len, address_size(row->family));
	EXPECT_ADDRESS(info->ai_dst_addr, own_address(row->family, htons(7471)));
	EXPECT_EQ(info->ai_connect_len, 0);
	rdma_freeaddrinfo(info);
}

CASES(cm_addrinfo, passive, families)
{
	const struct rdma_addrinfo *hints = HINTS(.ai_flags = RAI_PASSIVE | RAI_FAMILY,
						  .ai_family = row->family,
						  .ai_port_space = RDMA_PS_TCP);
	struct rdma_addrinfo *info = look_up(NULL, "7471", hints);

	EXPECT(info->ai_flags & RAI_PASSIVE);
	EXPECT_EQ(info->ai_family, row->family);
	EXPECT_EQ(info->ai_src_len, address_size(row->family));
	EXPECT_ADDRESS(info->ai_src_addr, wildcard_address(row->family, htons(7471)));
	EXPECT_EQ(info->ai_dst_len, 0);
	EXPECT(!info->ai_dst_addr);
	rdma_freeaddrinfo(info);
	info = look_up(own_host(row->family), "0", hints);
	EXPECT_ADDRESS(info->ai_src_addr, own_address(row->family, 0));
}

CASE(cm_addrinfo, port_space_and_qp_type_imply_each_other)
{
	const struct {
		int space, type, expected_space, expected_type;
	} rows[] = {
		{ 0, 0, RDMA_PS_TCP, IBV_QPT_RC },
		{ RDMA_PS_UDP, 0, RDMA_PS_UDP, IBV_QPT_UD },
		{ 0, IBV_QPT_UD, RDMA_PS_UDP, IBV_QPT_UD },
		{ 0, IBV_QPT_RC, RDMA_PS_TCP, IBV_QPT_RC },
		{ RDMA_PS_IB, IBV_QPT_RC, RDMA_PS_IB, IBV_QPT_RC },
		{ RDMA_PS_IB, IBV_QPT_UD, RDMA_PS_IB, IBV_QPT_UD },
	};

	for (size_t i = 0; i < COUNT(rows); i++) {
		note("row %zu", i);
		struct rdma_addrinfo *info =
			look_up(options.ipv4, "7471",
				HINTS(.ai_port_space = rows[i].space, .ai_qp_type = rows[i].type));
		EXPECT_EQ(info->ai_port_space, rows[i].expected_space);
		EXPECT_EQ(info->ai_qp_type, rows[i].expected_type);
	}
	note("no hints");
	EXPECT_EQ(look_up(options.ipv4, "7471", NULL)->ai_port_space, RDMA_PS_TCP);
}

CASE(cm_addrinfo, addresses_from_the_hints)
{
	struct sockaddr *source = own_address(AF_INET, 0);
	struct sockaddr *destination = own_address(AF_INET, htons(7471));
	struct rdma_addrinfo *hints = HINTS(.ai_family = AF_INET, .ai_port_space = RDMA_PS_TCP,
					    .ai_src_addr = source,
					    .ai_src_len = address_size(AF_INET));
	struct rdma_addrinfo *info = look_up(options.ipv4, "7471", hints);

	EXPECT_ADDRESS(info->ai_src_addr, source);
	EXPECT_ADDRESS(info->ai_dst_addr, destination);
	hints->ai_dst_addr = destination;
	hints->ai_dst_len = address_size(AF_INET);
	info = look_up(NULL, NULL, hints);
	EXPECT_ADDRESS(info->ai_src_addr, source);
	EXPECT_ADDRESS(info->ai_dst_addr, destination);
	EXPECT(info->ai_src_addr != source && info->ai_dst_addr != destination);
	rdma_freeaddrinfo(info);
}

CASE(cm_addrinfo, refused)
{
	const struct rdma_addrinfo *numeric = HINTS(.ai_flags = RAI_NUMERICHOST);
	const struct rdma_addrinfo *ipv4_only =
		HINTS(.ai_flags = RAI_NUMERICHOST | RAI_FAMILY, .ai_family = AF_INET);
	const struct rdma_addrinfo *contradictory =
		HINTS(.ai_port_space = RDMA_PS_TCP, .ai_qp_type = IBV_QPT_UD);
	struct rdma_addrinfo *info;

	/* The man page calls it EAI_QPTYPE, which no header defines. */
	EXPECT_EQ(rdma_getaddrinfo(options.ipv4, "7471", contradictory, &info), EAI_SOCKTYPE);
	EXPECT_EQ(rdma_getaddrinfo("localhost", "7471", numeric, &info), EAI_NONAME);
	EXPECT_EQ(rdma_getaddrinfo(options.ipv4, "no-such-service", numeric, &info), EAI_SERVICE);
	EXPECT_EQ(rdma_getaddrinfo(options.ipv6, "7471", ipv4_only, &info), EAI_ADDRFAMILY);
	EXPECT_NE(rdma_getaddrinfo(NULL, NULL, NULL, &info), 0);
}
