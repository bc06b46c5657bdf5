/* Making connections, and passing them on. */
#include "sockets.h"

#include <arpa/inet.h>

struct address address_of(const char *ip, in_port_t network_port)
{
	struct address address = { .v6 = { .sin6_port = network_port } };
	bool v6 = strchr(ip, ':');
	address.any.sa_family = v6 ? AF_INET6 : AF_INET;
	address.length = v6 ? sizeof(address.v6) : sizeof(address.v4);
	void *host = v6 ? (void *)&address.v6.sin6_addr : &address.v4.sin_addr;
	EXPECT_EQ(inet_pton(address.any.sa_family, ip, host), 1);
	return address;
}

int tcp_socket(int family)
{
	int fd = CHECKED(socket(family, SOCK_STREAM, 0));
	set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	return fd;
}

int bind_to(const char *ip, struct address *bound)
{
	*bound = address_of(ip, 0);
	int fd = tcp_socket(bound->any.sa_family);
	if (bound->any.sa_family == AF_INET6)
		set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
	CHECKED(bind(fd, &bound->any, bound->length));
	CHECKED(getsockname(fd, &bound->any, &bound->length));
	return fd;
}

int listen_on(const char *ip, struct address *bound)
{
	int fd = bind_to(ip, bound);
	CHECKED(listen(fd, 64));
	return fd;
}

int connect_to(const struct address *address)
{
	int fd = tcp_socket(address->any.sa_family);
	CHECKED(connect(fd, &address->any, address->length));
	return fd;
}

static int warm_rounds(void)
{
	const char *warm = getenv("WARM") ?: "0";
	char *rest;
	if (strcmp(warm, "full") == 0)
		return ROUNDS;
	long rounds = strtol(warm, &rest, 10);
	if (*rest || rounds < 0)
		FAIL("expected WARM to be \"full\" or a count, got \"%s\"", warm);
	return rounds;
}

void ping_pong(struct pair pair, int rounds)
{
	while (rounds-- > 0) {
		send_text(pair.client, "p");
		EXPECT_TEXT(pair.server, "p");
		send_text(pair.server, "q");
		EXPECT_TEXT(pair.client, "q");
	}
}

void take_turns(const struct peer *peer, int end, int rounds)
{
	while (rounds-- > 0) {
		if (peer->is_parent)
			send_text(end, "p");
		EXPECT_TEXT(end, "p");
		if (!peer->is_parent)
			send_text(end, "p");
	}
}

struct pair warmed(struct pair pair)
{
	ping_pong(pair, warm_rounds());
	return pair;
}

struct pair connected_pair(void)
{
	struct address address;
	int listener = listen_on("127.0.0.1", &address);
	int client = connect_to(&address);
	int server = CHECKED(accept(listener, NULL, NULL));
	close(listener);
	return warmed((struct pair){ client, server });
}

struct peer *fork_connected(int *end)
{
	struct address address;
	int listener = listen_on("127.0.0.1", &address);
	struct peer *peer = fork_peer();
	*end = peer->is_parent ? connect_to(&address) : CHECKED(accept(listener, NULL, NULL));
	close(listener);
	take_turns(peer, *end, warm_rounds());
	meet(peer);
	return peer;
}

struct pair pair_from(int listener, const struct address *to, struct address *from)
{
	int client = tcp_socket(AF_INET);

	CHECKED(bind(client, &from->any, from->length));
	CHECKED(getsockname(client, &from->any, &from->length));
	CHECKED(connect(client, &to->any, to->length));
	return (struct pair){ client, CHECKED(accept(listener, NULL, NULL)) };
}

struct pair busy_pair(void)
{
	struct pair pair = connected_pair();
	ping_pong(pair, ROUNDS);
	return pair;
}

struct peer *fork_busy(int *end)
{
	struct peer *peer = fork_connected(end);
	take_turns(peer, *end, ROUNDS);
	meet(peer);
	return peer;
}

bool same(struct address one, struct address other)
{
	return one.length == other.length && memcmp(&one, &other, one.length) == 0;
}

union rights {
	struct cmsghdr header;
	char space[CMSG_SPACE(sizeof(int))];
};

int pass(int channel, int fd)
{
	union rights rights = { .header = { CMSG_LEN(sizeof(fd)), SOL_SOCKET, SCM_RIGHTS } };
	struct msghdr message = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 }, .msg_iovlen = 1,
				  .msg_control = &rights, .msg_controllen = sizeof(rights) };
	memcpy(CMSG_DATA(&rights.header), &fd, sizeof(fd));
	EXPECT_EQ(fd < 0 ? recvmsg(channel, &message, 0) : sendmsg(channel, &message, 0), 1);
	EXPECT_EQ(message.msg_flags, 0);
	memcpy(&fd, CMSG_DATA(&rights.header), sizeof(fd));
	return fd;
}
