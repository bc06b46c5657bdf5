/* libibumad, between the two adapters z0 and a1 of one node. */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/umad.h>
#include <infiniband/umad_types.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { CLASS = 0x33, MAD = 256, HEADERS = 40, LONG = 1 << 20, FOR_EVER = -1, IS_SM = 2 };

static uint8_t oui[3] = { 2, 3, 4 };
static long gets[16 / sizeof(long)] = { 1 << UMAD_METHOD_GET };
static int client, server, asker, answerer, server_lid;
static struct ib_user_mad *out, *in;

static struct umad_vendor_packet *packet(void *umad)
{
	return umad_get_mad(umad);
}

static int ask(int lid, int tid, int length, int timeout)
{
	*packet(out) = (struct umad_vendor_packet){
		.mad_hdr = { 1, CLASS, 1, UMAD_METHOD_GET, .tid = htobe64(tid) },
		.rmpp_hdr.rmpp_rtime_flags = length > MAD ? UMAD_RMPP_FLAG_ACTIVE : 0,
		.oui = { 2, 3, 4 },
	};
	for (int index = HEADERS; index < length; index++)
		out->data[index] = index % 251;
	umad_set_addr(out, lid, 1, 0, UMAD_QKEY);
	return umad_send(client, asker, out, length, timeout, 1);
}

static int receive(int port, int room, int *length)
{
	*length = room;
	return umad_recv(port, in, length, FOR_EVER);
}

static void devices(void)
{
	char names[UMAD_MAX_DEVICES][UMAD_CA_NAME_LEN];
	umad_ca_t adapter;
	umad_port_t port;
	__be64 guids[2];

	assert(umad_get_cas_names(names, 1) == 1 && umad_get_cas_names(names, 32) == 2);
	assert(!umad_get_ca("a1", &adapter) && !umad_get_port("a1", 0, &port));
	assert(adapter.numports == 1 && !adapter.ports[0] && adapter.ports[1]->pkeys[0] == 0xffff);
	assert(umad_get_ca_portguids("a1", guids, 2) == 2 && guids[1] == port.port_guid);
	assert(port.state == 4 && port.sm_lid == 1 && be64toh(port.gid_prefix) >> 48 == 0xfe80);
	server_lid = port.base_lid;
	assert(!umad_release_ca(&adapter) && !umad_release_port(&port));
	assert(umad_open_port("none", 0) == -ENODEV && umad_open_port("a1", 2) == -EINVAL);

	struct umad_device_node *list = umad_get_ca_device_list();
	assert(!strcmp(list->ca_name, "z0") && !umad_sort_ca_device_list(&list, 0));
	assert(!strcmp(list->ca_name, "a1") && !strcmp(list->next->ca_name, "z0") && !list->next->next);
	umad_free_ca_device_list(list);
}

static void agents(void)
{
	struct umad_reg_attr attributes = { .mgmt_class = 9, .mgmt_class_version = 1, .flags = 6 };
	uint32_t agent;
	int other = umad_open_port("a1", 1);

	assert((client = umad_open_port(NULL, 0)) >= 0 && (server = umad_open_port("a1", 0)) >= 0);
	assert((asker = umad_register_oui(client, CLASS, 1, oui, NULL)) == 0);
	/* A method has one server, until that closes its port. */
	assert(umad_register_oui(other, CLASS, 1, oui, gets) == 0);
	assert(umad_register_oui(server, CLASS, 1, oui, gets) == -EPERM && !umad_close_port(other));
	assert(umad_register2(server, &attributes, &agent) == EINVAL);
	assert(attributes.flags == UMAD_USER_RMPP && !umad_register2(server, &attributes, &agent));
	assert((answerer = umad_register_oui(server, CLASS, 1, oui, gets)) == 1);
	assert(!umad_unregister(server, agent) && umad_unregister(server, agent) == -EINVAL);
	assert(umad_send(server, agent, out, MAD, 0, 0) == -EINVAL && umad_poll(999, 0) == -EINVAL);
}

static void transaction(int size)
{
	int length = MAD;
	assert(umad_recv(server, in, &length, 0) == -EWOULDBLOCK && umad_poll(server, 1) == -ETIMEDOUT);
	assert(!ask(server_lid, size, size, 60000));
	assert(poll(&(struct pollfd){ umad_get_fd(server), POLLIN, 0 }, 1, FOR_EVER) == 1);
	if (size > MAD)
		assert(receive(server, MAD, &length) == -ENOSPC && length == size);
	assert(receive(server, size, &length) == answerer && length == size && !umad_status(in));
	assert(!memcmp(in->data + HEADERS, out->data + HEADERS, size - HEADERS));

	packet(in)->mad_hdr.method = UMAD_METHOD_GET_RESP;
	umad_set_addr_net(in, in->addr.lid, in->addr.qpn, 0, htobe32(UMAD_QKEY));
	assert(!umad_send(server, answerer, in, size, 0, 3));
	memset(in, 0, umad_size() + size);
	assert(receive(client, LONG, &length) == asker && length == size && !umad_status(in));
	assert(be16toh(in->addr.lid) == server_lid && (int)be64toh(packet(in)->mad_hdr.tid) == size);
	assert(!memcmp(in->data + HEADERS, out->data + HEADERS, size - HEADERS));
}

static void silence(void)
{
	int length;
	assert(!ask(server_lid, 5, MAD, 10));
	assert(receive(client, MAD, &length) == asker && umad_status(in) == ETIMEDOUT);
	assert(packet(in)->mad_hdr.tid == htobe64(5));
	for (int try = 0; try < 2; try++)
		assert(receive(server, MAD, &length) == answerer);
}

/* Far more than a socket holds. */
static void backlog(void)
{
	int length;
	for (int tid = 0; tid < 5000; tid++)
		assert(!ask(server_lid, tid, MAD, 0));
	for (int tid = 0; tid < 5000; tid++) {
		assert(receive(server, MAD, &length) == answerer);
		assert((int)be64toh(packet(in)->mad_hdr.tid) == tid);
	}
}

static void *wait_for_ever(void *length)
{
	receive(server, MAD, length);
	abort();
}

static void cancellation(void)
{
	pthread_t thread;
	int length;
	assert(!pthread_create(&thread, NULL, wait_for_ever, &length));
	assert(!pthread_cancel(thread) && !pthread_join(thread, NULL));
	transaction(MAD);
}

static int is_sm(void)
{
	umad_port_t port;
	assert(!umad_get_port("a1", 1, &port) && !umad_release_port(&port));
	return be32toh(port.capmask) & IS_SM;
}

static void issm(void)
{
	char path[64];
	assert(!umad_get_issm_path("a1", 1, path, sizeof path) && !is_sm());
	int device = open(path, O_RDWR);
	assert(device >= 0 && is_sm() && open(path, O_RDWR | O_NONBLOCK) == -1 && errno == EAGAIN);
	assert(!close(device) && !is_sm());
}

int main(void)
{
	out = umad_alloc(1, umad_size() + LONG), in = umad_alloc(1, umad_size() + LONG);
	devices();
	agents();
	transaction(MAD);
	transaction(1000);
	transaction(LONG);
	silence();
	backlog();
	cancellation();
	issm();
	puts("done");
	return 0;
}
