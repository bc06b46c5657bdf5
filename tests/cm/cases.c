/* What the conformance suite cannot ask of every device. The argument names the case. */
#include "common.h"

#include <dlfcn.h>
#include <infiniband/ib.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <sys/resource.h>
#include <sys/syscall.h>

static struct rdma_event_channel *channel;
static struct rdma_cm_event last;
static char last_data[256];

static struct rdma_cm_id *expect(enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;
    OK(rdma_get_cm_event(channel, &event));
    last = *event;
    if (type == RDMA_CM_EVENT_CONNECT_REQUEST)
        memcpy(last_data, last.param.conn.private_data, last.param.conn.private_data_len);
    OK(rdma_ack_cm_event(event));
    assert(last.event == type);
    return last.id;
}

static struct rdma_cm_id *new_id(enum rdma_port_space space)
{
    struct rdma_cm_id *id;
    OK(rdma_create_id(channel, &id, NULL, space));
    return id;
}

static void create_qp(struct rdma_cm_id *id)
{
    struct ibv_qp_init_attr init = { .cap = { 8, 8, 1, 1, 512 }, .qp_type = id->qp_type };
    OK(rdma_create_qp(id, NULL, &init));
}

static struct rdma_cm_id *listening_at(struct sockaddr *address, enum rdma_port_space space)
{
    struct rdma_cm_id *id = new_id(space);
    OK(rdma_bind_addr(id, address));
    OK(rdma_listen(id, 1));
    return id;
}

static struct rdma_cm_id *resolved(struct sockaddr *address, enum rdma_port_space space)
{
    OK(rdma_resolve_addr(new_id(space), NULL, address, 1000));
    return expect(RDMA_CM_EVENT_ADDR_RESOLVED);
}

/* Both ends are ours. Returns the passive one. */
static struct rdma_cm_id *connect_routed(struct rdma_cm_id *id, struct rdma_conn_param *param)
{
    create_qp(id);
    OK(rdma_connect(id, param));
    struct rdma_cm_id *passive = expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    create_qp(passive);
    OK(rdma_accept(passive, NULL));
    assert(expect(RDMA_CM_EVENT_ESTABLISHED) == id && expect(RDMA_CM_EVENT_ESTABLISHED) == passive);
    return passive;
}

static struct ibv_qp_attr attributes_of(struct rdma_cm_id *id)
{
    struct ibv_qp_attr attributes;
    OK(ibv_query_qp(id->qp, &attributes, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }));
    return attributes;
}

static void stays_connected(void)
{
    listening_at(loopback(7000), RDMA_PS_TCP);
    OK(rdma_resolve_route(resolved(loopback(7000), RDMA_PS_TCP), 1000));
    connect_routed(expect(RDMA_CM_EVENT_ROUTE_RESOLVED), NULL);
    checkpoint("ready");
    for (int ids = 0; ids < 2; ids++) { /* the listener has no device */
        struct rdma_cm_id *id = expect(RDMA_CM_EVENT_DEVICE_REMOVAL);
        assert(rdma_disconnect(id) == -1 && errno == ENODEV);
        rdma_destroy_qp(id);
        OK(rdma_destroy_id(id));
    }
    assert(rdma_get_cm_event(channel, &(struct rdma_cm_event *){ 0 }) == -1 && errno == ENODEV);
}

static void by_gid(void)
{
    struct rdma_addrinfo hints = { .ai_flags = RAI_FAMILY | RAI_NUMERICHOST | RAI_PASSIVE,
                                   .ai_family = AF_IB, .ai_port_space = RDMA_PS_IB }, *own, *peer;
    union ibv_gid gid;
    char text[INET6_ADDRSTRLEN], data[92];
    OK(ibv_query_gid(rdma_get_devices(NULL)[0], 1, 0, &gid));
    inet_ntop(AF_INET6, &gid, text, sizeof(text));
    OK(rdma_getaddrinfo(text, "7000", &hints, &own));
    hints.ai_flags &= ~RAI_PASSIVE;
    OK(rdma_getaddrinfo(text, "7000", &hints, &peer));
    assert(be64toh(((struct sockaddr_ib *)peer->ai_dst_addr)->sib_sid) == RDMA_IB_PS_IB + 7000);

    listening_at(own->ai_src_addr, RDMA_PS_IB);
    OK(rdma_resolve_route(resolved(peer->ai_dst_addr, RDMA_PS_IB), 1000));
    /* With no IP header, all of a REQ's private data is the program's. */
    memset(data, 'x', sizeof(data));
    struct rdma_conn_param param = { .private_data = data, .private_data_len = sizeof(data) };
    struct rdma_cm_id *passive = connect_routed(expect(RDMA_CM_EVENT_ROUTE_RESOLVED), &param);
    assert(memcmp(last_data, data, sizeof(data)) == 0);
    assert(rdma_get_peer_addr(passive)->sa_family == AF_IB && ntohs(rdma_get_src_port(passive)) == 7000);
}

static void chosen_path(void)
{
    listening_at(loopback(7000), RDMA_PS_TCP);
    struct rdma_cm_id *id = resolved(loopback(7000), RDMA_PS_TCP);
    struct ibv_port_attr port;
    OK(ibv_query_port(id->verbs, 1, &port));
    struct ibv_path_data data = {
        .flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
        .path = { .dgid = id->route.addr.addr.ibaddr.dgid, .sgid = id->route.addr.addr.ibaddr.sgid,
                  .dlid = htons(port.lid), .slid = htons(port.lid), .qosclass_sl = htons(3),
                  .mtu = 0x80 | IBV_MTU_1024, .packetlifetime = 0x80 | 11 },
    };
    OK(rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &data, sizeof(data)));
    struct rdma_cm_id *ends[] = { id, connect_routed(expect(RDMA_CM_EVENT_ROUTE_RESOLVED), NULL) };
    for (int end = 0; end < 2; end++) {
        struct ibv_qp_attr set = attributes_of(ends[end]);
        assert(set.path_mtu == IBV_MTU_1024 && set.ah_attr.sl == 3 && set.timeout == 12);
    }
}

static void unreliable_connection(void)
{
    struct rdma_addrinfo info = { .ai_flags = RAI_PASSIVE, .ai_qp_type = IBV_QPT_UC,
                                  .ai_port_space = RDMA_PS_IB, .ai_src_addr = loopback(7000),
                                  .ai_src_len = sizeof(struct sockaddr_in) };
    struct rdma_cm_id *listener, *id;
    OK(rdma_create_ep(&listener, &info, NULL, NULL));
    OK(rdma_listen(listener, 1));
    info = (struct rdma_addrinfo){ .ai_qp_type = IBV_QPT_UC, .ai_port_space = RDMA_PS_IB,
                                   .ai_dst_addr = loopback(7000), .ai_dst_len = info.ai_src_len };
    OK(rdma_create_ep(&id, &info, NULL, NULL));
    OK(rdma_migrate_id(listener, channel) || rdma_migrate_id(id, channel));
    struct rdma_cm_id *passive = connect_routed(id, NULL);
    assert(passive->qp->qp_type == IBV_QPT_UC && attributes_of(passive).qp_state == IBV_QPS_RTS);
    assert(attributes_of(id).dest_qp_num == passive->qp->qp_num);
}

static struct rdma_cm_id *endpoint(enum ibv_qp_type type, int flags)
{
    struct rdma_addrinfo hints = { .ai_flags = flags, .ai_qp_type = type, .ai_port_space = RDMA_PS_IB }, *info;
    struct rdma_cm_id *id;
    OK(rdma_getaddrinfo("127.0.0.1", "7000", &hints, &info) || rdma_create_ep(&id, info, NULL, NULL));
    OK(rdma_migrate_id(id, channel));
    assert(id->qp_type == type);
    return id;
}

static void extended_connection(void)
{
    OK(rdma_listen(endpoint(IBV_QPT_XRC_RECV, RAI_PASSIVE), 1));
    struct rdma_conn_param external = { .qp_num = 0x99 };
    assert(rdma_connect(endpoint(IBV_QPT_XRC_RECV, 0), &external) == -1 && errno == EINVAL);
    OK(rdma_connect(endpoint(IBV_QPT_RC, 0), &external));
    expect(RDMA_CM_EVENT_REJECTED);

    struct rdma_cm_id *id = endpoint(IBV_QPT_XRC_SEND, 0), *passive = connect_routed(id, NULL);
    assert(passive->qp->qp_type == IBV_QPT_XRC_RECV && passive->qp->state == IBV_QPS_RTS);
    OK(rdma_create_srq(passive, NULL, &(struct ibv_srq_init_attr){ .attr = { 1, 1, 0 } }));
    char sent[] = "through the SRQ", received[sizeof(sent)] = "";
    struct ibv_mr *mr = rdma_reg_msgs(passive, received, sizeof(received));
    OK(rdma_post_recv(passive, NULL, received, sizeof(received), mr));
    struct ibv_sge sge = { (uintptr_t)sent, sizeof(sent), 0 };
    struct ibv_send_wr *bad, wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND,
                                    .send_flags = IBV_SEND_INLINE };
    struct ibv_wc wc;
    OK(ibv_get_srq_num(passive->srq, &wr.qp_type.xrc.remote_srqn) || ibv_post_send(id->qp, &wr, &bad));
    assert(rdma_get_recv_comp(passive, &wc) == 1 && !wc.status && !strcmp(received, sent));

    OK(rdma_disconnect(passive));
    assert(expect(RDMA_CM_EVENT_DISCONNECTED) == id && passive->qp->state == IBV_QPS_ERR);
    rdma_destroy_qp(passive);
    assert(passive->recv_cq);
    rdma_destroy_srq(passive);
    assert(!passive->recv_cq && !passive->recv_cq_channel);
}

static void parent_domain_takes_the_newest_flag(void)
{
    enum { ALLOW_CC_UNPROTECTED_ALLOC = 1 << 2 };
    struct ibv_pd *pd = resolved(loopback(7000), RDMA_PS_TCP)->pd;
    struct ibv_parent_domain_init_attr init = { .pd = pd, .comp_mask = ALLOW_CC_UNPROTECTED_ALLOC };
    assert(ibv_alloc_parent_domain(pd->context, &init));
    init.comp_mask <<= 1;
    assert(!ibv_alloc_parent_domain(pd->context, &init) && errno == EINVAL);
}

/* Debian's header lacks these. */
static void newer_functions(void)
{
    enum { ADDRINFO_RESOLVED = 16, ADDRINFO_ERROR, USER };
    int (*write_event)(struct rdma_cm_id *, int, int, uint64_t) =
        dlvsym(RTLD_DEFAULT, "rdma_write_cm_event", "RDMACM_1.4");
    int (*resolve)(struct rdma_cm_id *, const char *, const char *, struct rdma_addrinfo *) =
        dlvsym(RTLD_DEFAULT, "rdma_resolve_addrinfo", "RDMACM_1.4");
    int (*query)(struct rdma_cm_id *, struct rdma_addrinfo **) =
        dlvsym(RTLD_DEFAULT, "rdma_query_addrinfo", "RDMACM_1.4");
    struct rdma_addrinfo hints = { .ai_flags = RAI_NUMERICHOST }, *info;
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    uint64_t argument = 0x0123456789abcdef;

    assert(write_event(id, RDMA_CM_EVENT_ESTABLISHED, 0, 0) == -1 && errno == EINVAL);
    OK(write_event(id, USER, 5, argument));
    assert(expect((int)USER) == id && last.status == 5 && !memcmp(&last.param, &argument, 8));
    OK(resolve(id, "no number", "7000", &hints));
    assert(expect((int)ADDRINFO_ERROR) == id && query(id, &info) == -1);
    OK(resolve(id, "127.0.0.1", "7000", &hints));
    assert(expect((int)ADDRINFO_RESOLVED) == id && query(id, &info) == 0);
    assert(memcmp(info->ai_dst_addr, loopback(7000), sizeof(struct sockaddr_in)) == 0);
    rdma_freeaddrinfo(info);
}

/* Four are malformed, one is a REP for no connection, and one has the wrong Q_Key. */
static void sends_bad_mads(void)
{
    enum { GSI_QKEY = 0x80010000 };
    struct rdma_cm_id *id = resolved(loopback(7000), RDMA_PS_UDP);
    struct ibv_port_attr port;
    create_qp(id);
    OK(ibv_query_port(id->verbs, 1, &port));
    OK(ibv_modify_qp(id->qp, &(struct ibv_qp_attr){ .qkey = GSI_QKEY }, IBV_QP_QKEY));
    struct ibv_ah *ah = ibv_create_ah(id->pd, &(struct ibv_ah_attr){ .dlid = port.lid, .port_num = 1 });
    const struct {
        uint8_t version, attribute;
        uint32_t length, qkey;
    } mads[] = { { 1, 0x13, 0, GSI_QKEY },   { 1, 0x13, 300, GSI_QKEY }, { 9, 0x13, 256, GSI_QKEY },
                 { 1, 0x77, 256, GSI_QKEY }, { 1, 0x13, 256, GSI_QKEY }, { 1, 0x77, 256, 1 } };
    for (size_t i = 0; i < sizeof(mads) / sizeof(*mads); i++) {
        uint8_t mad[300] = { mads[i].version, 7, 2, 3, [17] = mads[i].attribute };
        struct ibv_sge sge = { (uintptr_t)mad, mads[i].length, 0 };
        struct ibv_send_wr wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND,
                                  .send_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED,
                                  .wr.ud = { ah, 1, mads[i].qkey } }, *bad;
        struct ibv_wc wc;
        OK(ibv_post_send(id->qp, &wr, &bad));
        while (ibv_poll_cq(id->send_cq, 1, &wc) == 0)
            ;
        assert(wc.status == IBV_WC_SUCCESS);
    }
    rdma_destroy_qp(id);
    OK(rdma_destroy_id(id));
    stays_connected();
}

static struct ibv_comp_channel *completions;
static struct ibv_context *context;
static _Atomic pid_t readers[3];

static void *read_for_ever(void *which)
{
    readers[(intptr_t)which] = gettid();
    switch ((intptr_t)which) {
    case 0: rdma_get_cm_event(channel, &(struct rdma_cm_event *){ 0 }); break;
    case 1: ibv_get_cq_event(completions, &(struct ibv_cq *){ 0 }, &(void *){ 0 }); break;
    case 2: ibv_get_async_event(context, &(struct ibv_async_event){ 0 }); break;
    }
    abort();
}

static bool is_in_read(pid_t thread)
{
    char path[64];
    long number = -1;
    snprintf(path, sizeof(path), "/proc/self/task/%d/syscall", thread);
    FILE *file = fopen(path, "r");
    return file && (fscanf(file, "%ld", &number), fclose(file), number == SYS_read);
}

/* Programs exit like this, and a reader that returned would make them fail. */
static void readers_outlast_their_channels(void)
{
    pthread_t threads[3];
    context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    completions = ibv_create_comp_channel(context);
    for (intptr_t which = 0; which < 3; which++) {
        OK(pthread_create(&threads[which], NULL, read_for_ever, (void *)which));
        while (!is_in_read(readers[which]))
            usleep(1000);
    }
    rdma_destroy_event_channel(channel);
    OK(ibv_destroy_comp_channel(completions) || ibv_close_device(context));
    usleep(100000);
    for (int which = 0; which < 3; which++)
        OK(pthread_cancel(threads[which]) || pthread_join(threads[which], NULL));
}

static void listens_on_any_port(void)
{
    listening_at(loopback(0), RDMA_PS_TCP);
    checkpoint("ready");
}

static int bind_errno(const char *host)
{
    struct rdma_addrinfo *info;
    OK(rdma_getaddrinfo(host, "0", &(struct rdma_addrinfo){ .ai_flags = RAI_PASSIVE }, &info));
    return rdma_bind_addr(new_id(RDMA_PS_TCP), info->ai_src_addr) ? errno : 0;
}

/* The test has made the network namespace. */
static void tells_own_addresses(void)
{
    assert(!bind_errno("10.9.0.1") && !bind_errno("10.9.0.2") && !bind_errno("fd09::1"));
    const char *foreign[] = { "10.9.0.3", "10.9.0.255", "255.255.255.255", "192.0.2.77", "fd09::2" };
    for (size_t i = 0; i < sizeof(foreign) / sizeof(*foreign); i++)
        assert(bind_errno(foreign[i]) == EADDRNOTAVAIL);
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 0, 0 }));
    assert(bind_errno("10.9.0.1") == EMFILE);
}

/* In that namespace too, on RoCE at 10.9.0.1. */
static void only_the_nodes_address_has_a_device(void)
{
    struct sockaddr_in own = { .sin_family = AF_INET, .sin_addr = { inet_addr("10.9.0.1") } };
    assert(listening_at((struct sockaddr *)&own, RDMA_PS_TCP)->verbs);
    assert(!listening_at(loopback(0), RDMA_PS_TCP)->verbs);
    assert(bind_errno("10.9.0.2") == ENODEV && bind_errno("fd09::1") == ENODEV);
}

static void *destroy_id(void *id)
{
    OK(rdma_destroy_id(id));
    return NULL;
}

static void late_call_does_not_revive_an_id(void)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    struct rdma_cm_event *event;
    pthread_t destroyer;
    OK(rdma_resolve_addr(id, NULL, loopback(7000), 1000) || rdma_get_cm_event(channel, &event));
    OK(pthread_create(&destroyer, NULL, destroy_id, id));
    while (rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, "", 1) == 0)
        usleep(1000);
    assert(errno == ENOENT);
    OK(rdma_ack_cm_event(event) || pthread_join(destroyer, NULL));
}

static void ids_go_with_the_channel_they_are_on(void)
{
    struct rdma_event_channel *old = channel;
    struct rdma_cm_id *moved = listening_at(loopback(7000), RDMA_PS_TCP);
    listening_at(loopback(7001), RDMA_PS_TCP);
    OK(rdma_migrate_id(moved, channel = rdma_create_event_channel()));
    rdma_destroy_event_channel(old);
    listening_at(loopback(7001), RDMA_PS_TCP);
    assert(rdma_bind_addr(new_id(RDMA_PS_TCP), loopback(7000)) == -1 && errno == EADDRINUSE);
    rdma_destroy_event_channel(channel);
    channel = rdma_create_event_channel();
    listening_at(loopback(7000), RDMA_PS_TCP);
}

static struct rdma_cm_id *connecting_to(int port)
{
    OK(rdma_resolve_route(resolved(loopback(port), RDMA_PS_TCP), 1000));
    struct rdma_cm_id *id = expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
    create_qp(id);
    OK(rdma_connect(id, NULL));
    return id;
}

/* The server is late as qperf's is, then as perftest's is, and then it does not come. */
static void request_waits_for_a_likely_listener(void)
{
    struct rdma_cm_id *listener = new_id(RDMA_PS_TCP);
    OK(rdma_bind_addr(listener, loopback(7000)));
    connecting_to(7000);
    OK(rdma_listen(listener, 1));
    expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    OK(rdma_destroy_id(listener));

    OK(rdma_destroy_id(connecting_to(7000)));
    uint32_t qpn = connecting_to(7000)->qp->qp_num;
    listener = listening_at(loopback(7000), RDMA_PS_TCP);
    expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    assert(last.param.conn.qp_num == qpn);
    OK(rdma_destroy_id(listener));

    struct rdma_cm_id *late = connecting_to(7000), *hopeless = connecting_to(7001);
    assert(expect(RDMA_CM_EVENT_REJECTED) == hopeless);
    assert(expect(RDMA_CM_EVENT_REJECTED) == late && last.status == 8);
}

int main(int argc, char **argv)
{
#define CASE(name) { #name, name }
    const struct {
        const char *name;
        void (*run)(void);
    } cases[] = { CASE(stays_connected),       CASE(by_gid),          CASE(chosen_path),
                  CASE(unreliable_connection), CASE(newer_functions), CASE(sends_bad_mads),
                  CASE(readers_outlast_their_channels),
                  CASE(extended_connection),
                  CASE(parent_domain_takes_the_newest_flag),
                  CASE(listens_on_any_port),
                  CASE(tells_own_addresses),
                  CASE(only_the_nodes_address_has_a_device),
                  CASE(late_call_does_not_revive_an_id),
                  CASE(ids_go_with_the_channel_they_are_on),
                  CASE(request_waits_for_a_likely_listener) };
    channel = rdma_create_event_channel();
    for (size_t i = 0; argc == 2 && i < sizeof(cases) / sizeof(*cases); i++)
        if (strcmp(argv[1], cases[i].name) == 0)
            return cases[i].run(), 0;
    return 2;
}
