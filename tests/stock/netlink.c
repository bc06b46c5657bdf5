/* Talks RDMA netlink through libnl and through a plain socket. */
#include <assert.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <netlink/msg.h>
#include <netlink/netlink.h>
#include <rdma/rdma_netlink.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#define TYPE(command) RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_##command)
/* Their dump is far longer than a socket's buffer. */
#define PDS 5000

static int print_device(struct nl_msg *message, void *unused)
{
    (void)unused;
    struct nlattr *name = nlmsg_find_attr(nlmsg_hdr(message), 0, RDMA_NLDEV_ATTR_DEV_NAME);
    struct nlattr *index = nlmsg_find_attr(nlmsg_hdr(message), 0, RDMA_NLDEV_ATTR_DEV_INDEX);
    struct nlattr *guid = nlmsg_find_attr(nlmsg_hdr(message), 0, RDMA_NLDEV_ATTR_NODE_GUID);
    struct ibv_device *device = ibv_get_device_list(NULL)[nla_get_u32(index)];
    assert(ibv_get_device_index(device) == (int)nla_get_u32(index));
    assert(be64toh(ibv_get_device_guid(device)) == nla_get_u64(guid));
    puts(nla_get_string(name));
    return NL_OK;
}

static int count_pds(struct nl_msg *message, void *count)
{
    struct nlattr *entry, *table = nlmsg_find_attr(nlmsg_hdr(message), 0, RDMA_NLDEV_ATTR_RES_PD);
    int left;
    nla_for_each_nested(entry, table, left)
        ++*(int *)count;
    return NL_OK;
}

static void through_libnl(void)
{
    struct nl_sock *socket = nl_socket_alloc();
    assert(nl_connect(socket, NETLINK_RDMA) == 0);
    nl_socket_modify_cb(socket, NL_CB_VALID, NL_CB_CUSTOM, print_device, NULL);
    assert(nl_send_simple(socket, TYPE(GET), NLM_F_DUMP, NULL, 0) > 0);
    assert(nl_recvmsgs_default(socket) == 0);

    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[1]);
    for (int made = 0; made < PDS; made++)
        assert(ibv_alloc_pd(context));
    for (int device = 0; device < 2; device++) {
        int count = 0;
        struct nl_msg *dump = nlmsg_alloc_simple(TYPE(RES_PD_GET), NLM_F_DUMP);
        nla_put_u32(dump, RDMA_NLDEV_ATTR_DEV_INDEX, device);
        nl_socket_modify_cb(socket, NL_CB_VALID, NL_CB_CUSTOM, count_pds, &count);
        assert(nl_send_auto(socket, dump) > 0 && nl_recvmsgs_default(socket) == 0);
        assert(count == device * PDS);
    }
    nl_socket_free(socket);
}

/* Gives the errno of the answer to a request for one device. */
static int ask(int fd, int type, uint32_t device, int flags)
{
    struct {
        struct nlmsghdr header;
        struct nlattr attribute;
        uint32_t index;
    } request = {{sizeof request, type, NLM_F_REQUEST, 7, 0}, {8, RDMA_NLDEV_ATTR_DEV_INDEX}, device};
    struct sockaddr_nl own, peer = {.nl_family = AF_NETLINK};
    socklen_t length = sizeof peer;
    struct nlmsghdr reply[256];

    assert(sendto(fd, &request, sizeof request, 0, (void *)&peer, length) == sizeof request);
    ssize_t size = recv(fd, NULL, 0, MSG_PEEK | MSG_TRUNC | flags);
    peer.nl_pid = 1;
    assert(size > 0 && recvfrom(fd, reply, sizeof reply, flags, (void *)&peer, &length) == size);
    assert(length == sizeof peer && peer.nl_family == AF_NETLINK && peer.nl_pid == 0);
    assert(getsockname(fd, (void *)&own, &length) == 0 && own.nl_family == AF_NETLINK);
    assert(reply->nlmsg_len == size && reply->nlmsg_seq == 7 && reply->nlmsg_pid == own.nl_pid);
    return reply->nlmsg_type == NLMSG_ERROR ? -((struct nlmsgerr *)NLMSG_DATA(reply))->error : 0;
}

static void through_a_plain_socket(void)
{
    int status, fd = socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK, NETLINK_RDMA);
    assert(recv(fd, &status, 1, 0) == -1 && errno == EAGAIN);
    for (int round = 0; round < 100; round++)
        assert(ask(fd, TYPE(GET), 0, MSG_DONTWAIT) == 0);
    assert(send(fd, "too short", 9, 0) == 9);
    assert(ask(fd, TYPE(GET), 2, 0) == EINVAL);
    assert(ask(fd, TYPE(DELLINK), 0, 0) == EOPNOTSUPP);

    struct sockaddr_nl address = {.nl_family = AF_NETLINK, .nl_pid = 1234567};
    fd = socket(AF_NETLINK, SOCK_DGRAM, NETLINK_RDMA);
    assert(bind(fd, (void *)&address, sizeof address) == 0);
    address.nl_pid++;
    assert(bind(fd, (void *)&address, sizeof address) == -1 && errno == EINVAL);
    if (fork() == 0)
        _exit(ask(dup(fd), TYPE(GET), 1, 0));
    assert(wait(&status) > 0 && status == 0);

    /* Other Unix sockets are left as they are. */
    fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    assert(bind(fd, (void *)&address, sizeof address) == -1 && errno == EINVAL);
}

int main(void)
{
    through_a_plain_socket();
    through_libnl();
    return 0;
}
