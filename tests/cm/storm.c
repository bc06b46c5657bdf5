/* Usage: storm client|server whole|killed
 *
 * This process takes the role named, for rounds of 10,000 connections. Each round's peer is a
 * new child. With `killed`, all but the first die when half of the connections are up. */
#include "common.h"

#include <dirent.h>
#include <poll.h>
#include <signal.h>
#include <sys/wait.h>

enum { CONNECTIONS = 10000, PORT = 7000, SLACK_KIB = 512 };

static struct rdma_event_channel *channel;
static struct ibv_cq *cq;
static int live, established, disconnected;

static void set_up(void)
{
    channel = rdma_create_event_channel();
    struct ibv_context **devices = rdma_get_devices(NULL);
    assert(channel && devices);
    cq = ibv_create_cq(devices[0], 16, NULL, NULL, 0);
    assert(cq);
    rdma_free_devices(devices);
    live = established = disconnected = 0;
}

static void create_qp(struct rdma_cm_id *id)
{
    struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC };
    init.cap = (struct ibv_qp_cap){ 4, 4, 1, 1, 0 };
    OK(rdma_create_qp(id, NULL, &init));
}

static void destroy(struct rdma_cm_id *id)
{
    rdma_destroy_qp(id);
    OK(rdma_destroy_id(id));
    live--;
}

/* Returns the id if it has just been established. */
static struct rdma_cm_id *handle_event(void)
{
    struct rdma_cm_event *event;
    OK(rdma_get_cm_event(channel, &event));
    struct rdma_cm_id *id = event->id;
    enum rdma_cm_event_type type = event->event;
    OK(rdma_ack_cm_event(event));
    switch (type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
        OK(rdma_resolve_route(id, 1000));
        break;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
        create_qp(id);
        OK(rdma_connect(id, NULL));
        break;
    case RDMA_CM_EVENT_CONNECT_REQUEST:
        live++;
        create_qp(id);
        if (rdma_accept(id, NULL) != 0) {
            assert(errno == EINVAL);
            destroy(id);
        }
        break;
    case RDMA_CM_EVENT_ESTABLISHED:
        id->context = id;
        established++;
        return id;
    case RDMA_CM_EVENT_DISCONNECTED:
        assert(id->context == id);
        disconnected++;
        OK(rdma_disconnect(id));
        destroy(id);
        break;
    case RDMA_CM_EVENT_REJECTED:
    case RDMA_CM_EVENT_CONNECT_ERROR:
        assert(id->context == NULL);
        destroy(id);
        break;
    default:
        fprintf(stderr, "%s\n", rdma_event_str(type));
        abort();
    }
    return NULL;
}

static void run_client(int listening, bool dies)
{
    static struct rdma_cm_id *ids[CONNECTIONS];
    assert(read(listening, &(char){ 0 }, 1) == 1);
    for (live = 0; live < CONNECTIONS; live++) {
        OK(rdma_create_id(channel, &ids[live], NULL, RDMA_PS_TCP));
        OK(rdma_resolve_addr(ids[live], NULL, loopback(PORT), 1000));
    }
    while (live > 0) {
        bool one_more = handle_event();
        if (dies && established == CONNECTIONS / 2)
            raise(SIGKILL);
        for (int i = 0; one_more && established == CONNECTIONS && i < CONNECTIONS; i++)
            OK(rdma_disconnect(ids[i]));
    }
}

/* The pipe's other end is the client's alone, so it hangs up when that is gone. */
static void run_server(int listening, bool dies)
{
    struct rdma_cm_id *listener;
    OK(rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
    OK(rdma_bind_addr(listener, loopback(PORT)));
    OK(rdma_listen(listener, 16));
    assert(write(listening, "", 1) == 1);
    struct pollfd waits[] = { { channel->fd, POLLIN, 0 }, { listening, 0, 0 } };
    for (int count = 2; count == 2 || live > 0;) {
        assert(poll(waits, count, -1) > 0);
        if (waits[0].revents)
            handle_event();
        else
            count = 1;
        if (dies && established == CONNECTIONS / 2)
            raise(SIGKILL);
    }
    OK(rdma_destroy_id(listener));
}

static void run_round(bool is_server, bool peer_dies)
{
    int ends[2], status;
    OK(pipe(ends));
    pid_t peer = fork();
    if (peer == 0) {
        set_up();
        is_server = !is_server;
    }
    established = disconnected = 0;
    close(ends[!is_server]);
    (is_server ? run_server : run_client)(ends[is_server], peer == 0 && peer_dies);
    close(ends[is_server]);
    assert(established == disconnected);
    assert(peer_dies ? established > 0 : established == CONNECTIONS);
    if (peer == 0)
        _exit(0);
    assert(waitpid(peer, &status, 0) == peer && status == (peer_dies ? SIGKILL : 0));
}

static int descriptors(void)
{
    int count = 0;
    DIR *dir = opendir("/proc/self/fd");
    while (readdir(dir))
        count++;
    closedir(dir);
    return count;
}

static long private_kib(void)
{
    char line[256];
    long kib = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof(line), status) && sscanf(line, "RssAnon: %ld", &kib) != 1)
        ;
    fclose(status);
    assert(kib > 0);
    return kib;
}

int main(int argc, char **argv)
{
    assert(argc == 3);
    bool is_server = strcmp(argv[1], "server") == 0, peer_dies = strcmp(argv[2], "killed") == 0;
    set_up();
    int at_start = descriptors();
    checkpoint("ready");
    /* The heap is kept for reuse, so a whole round sets the mark that no later one may pass. */
    run_round(is_server, false);
    long mark = private_kib();
    for (int round = 0; round < 1 + peer_dies; round++)
        run_round(is_server, peer_dies);
    assert(descriptors() == at_start);
    assert(private_kib() <= mark + SLACK_KIB);
    checkpoint("done");
    return 0;
}
