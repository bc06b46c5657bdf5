/* Socket cases. With -DKERNEL they run on the kernel's TCP and UDP, which give the right answers. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <rdma/rsocket.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef KERNEL
#define R(name) name
#else
#define R(name) r##name
#endif

#define FAILS(call, code) assert((call) == -1 && errno == (code))
#define ADDRESS(address) (struct sockaddr *)&(address), sizeof(address)

enum { BULK = 3 << 20 };

static struct sockaddr_in place;
static int near, far;
static char bytes[1 << 16];

static struct sockaddr_in name_of(int socket)
{
    struct sockaddr_in address;
    socklen_t length = sizeof address;
    assert(R(getsockname)(socket, (struct sockaddr *)&address, &length) == 0);
    assert(length == sizeof address);
    return address;
}

/* Leaves its address in `place`. */
static int bound(int type)
{
    int socket_ = R(socket)(AF_INET, type, 0);
    place = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    assert(R(bind)(socket_, ADDRESS(place)) == 0);
    place = name_of(socket_);
    return socket_;
}

static int listening(void)
{
    int listener = bound(SOCK_STREAM);
    assert(R(listen)(listener, 8) == 0);
    return listener;
}

static int connected(void)
{
    int client = R(socket)(AF_INET, SOCK_STREAM, 0);
    assert(R(connect)(client, ADDRESS(place)) == 0);
    return client;
}

static void pair(void)
{
    int listener = listening();
    near = connected();
    assert((far = R(accept)(listener, NULL, NULL)) >= 0);
    assert(R(close)(listener) == 0);
}

static int events(int socket, short wanted, int timeout)
{
    struct pollfd entry = {socket, wanted, 0};
    assert(R(poll)(&entry, 1, timeout) >= 0);
    return entry.revents;
}

static int option(int socket, int level, int name)
{
    int value = -1;
    socklen_t length = sizeof value;
    assert(R(getsockopt)(socket, level, name, &value, &length) == 0);
    return value;
}

static void expect(int socket, const char *text, int flags)
{
    ssize_t length = strlen(text);
    assert(R(recv)(socket, bytes, length, flags | MSG_WAITALL) == length);
    assert(memcmp(bytes, text, length) == 0);
}

static void wrong_states(void)
{
    int fresh = R(socket)(AF_INET, SOCK_STREAM, 0), listener = listening();
    FAILS(R(recv)(fresh, bytes, 1, 0), ENOTCONN);
    FAILS(R(accept)(fresh, NULL, NULL), EINVAL);
    FAILS(R(shutdown)(fresh, SHUT_WR), ENOTCONN);
    FAILS(R(bind)(fresh, (struct sockaddr *)&place, 3), EINVAL);
    FAILS(R(bind)(fresh, ADDRESS(place)), EADDRINUSE);
    FAILS(R(bind)(listener, ADDRESS(place)), EINVAL);
    FAILS(R(connect)(connected(), ADDRESS(place)), EISCONN);
    assert(R(close)(fresh) == 0);
    FAILS(R(close)(fresh), EBADF);
}

static void names_and_options(void)
{
    int listener = listening(), on = 1;
    assert(R(setsockopt)(listener, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0);
    struct sockaddr_in peer, own = name_of(near = connected());
    socklen_t length = sizeof peer;
    far = R(accept)(listener, (struct sockaddr *)&peer, &length);
    assert(memcmp(&peer, &own, sizeof own) == 0);
    assert(R(getpeername)(near, (struct sockaddr *)&peer, &length) == 0);
    assert(memcmp(&peer, &place, sizeof place) == 0);
    assert(option(far, IPPROTO_TCP, TCP_NODELAY) && !option(near, IPPROTO_TCP, TCP_NODELAY));
    assert(option(listener, SOL_SOCKET, SO_ACCEPTCONN) && !option(far, SOL_SOCKET, SO_ACCEPTCONN));
}

static void connecting_without_blocking(void)
{
    int listener = listening(), client = R(socket)(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    assert(R(fcntl)(listener, F_SETFL, O_NONBLOCK) == 0);
    FAILS(R(accept)(listener, NULL, NULL), EAGAIN);
    FAILS(R(connect)(client, ADDRESS(place)), EINPROGRESS);
    assert(events(listener, POLLIN, -1) == POLLIN);
    assert(!(R(fcntl)(R(accept)(listener, NULL, NULL), F_GETFL) & O_NONBLOCK));
    assert(events(client, POLLOUT, -1) == POLLOUT && option(client, SOL_SOCKET, SO_ERROR) == 0);
}

static void refusal(void)
{
    bound(SOCK_STREAM);
    FAILS(R(connect)(R(socket)(AF_INET, SOCK_STREAM, 0), ADDRESS(place)), ECONNREFUSED);
    int client = R(socket)(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    FAILS(R(connect)(client, ADDRESS(place)), EINPROGRESS);
    assert(events(client, POLLOUT, -1) == (POLLOUT | POLLERR | POLLHUP));
    assert(option(client, SOL_SOCKET, SO_ERROR) == ECONNREFUSED);
    assert(option(client, SOL_SOCKET, SO_ERROR) == 0);
}

static void closing_before_the_accept(void)
{
    int listener = listening(), client = connected();
    assert(R(write)(client, "early", 5) == 5 && R(close)(client) == 0);
    expect(far = R(accept)(listener, NULL, NULL), "early", 0);
    assert(R(read)(far, bytes, 1) == 0);
}

static void flags_and_vectors(void)
{
    pair();
    FAILS(R(recv)(far, bytes, 1, MSG_DONTWAIT), EAGAIN);
    struct iovec out[] = {{"ab", 2}, {NULL, 0}, {"cde", 3}}, in[] = {{bytes + 9, 1}, {bytes, 9}};
    assert(R(writev)(near, out, 3) == 5);
    expect(far, "abcde", MSG_PEEK);
    assert(R(readv)(far, in, 2) == 5 && bytes[9] == 'a' && memcmp(bytes, "bcde", 4) == 0);
}

static void half_close(void)
{
    pair();
    assert(R(write)(near, "last", 4) == 4 && R(shutdown)(near, SHUT_WR) == 0);
    FAILS(R(send)(near, "x", 1, MSG_NOSIGNAL), EPIPE);
    assert(R(recv)(far, bytes, 100, MSG_WAITALL) == 4 && R(read)(far, bytes, 1) == 0);
    assert(events(far, POLLIN | POLLOUT | POLLRDHUP, 0) == (POLLIN | POLLOUT | POLLRDHUP));
    assert(R(write)(far, "reply", 5) == 5 && R(close)(far) == 0);
    expect(near, "reply", 0);
    assert(R(read)(near, bytes, 1) == 0 && events(near, 0, 0) == POLLHUP);
}

static void writing_to_a_closed_peer(void)
{
    pair();
    assert(R(close)(far) == 0 && R(read)(near, bytes, 1) == 0);
    assert(R(write)(near, "x", 1) == 1 && events(near, 0, -1) & POLLHUP);
    FAILS(R(send)(near, "x", 1, MSG_NOSIGNAL), EPIPE);
}

static void unread_bytes_reset(void)
{
    pair();
    assert(R(write)(near, "x", 1) == 1 && events(far, POLLIN, -1) && R(close)(far) == 0);
    FAILS(R(read)(near, bytes, 1), ECONNRESET);
    assert(R(read)(near, bytes, 1) == 0);
}

/* Small messages run out of receives, and large ones out of bytes. */
static void filling_up(void)
{
    for (size_t size = 100; size <= sizeof bytes; size *= 200) {
        ssize_t total = 0, length;
        pair();
        while ((length = R(send)(near, bytes, size, MSG_DONTWAIT)) > 0)
            total += length;
        assert(errno == EAGAIN);
        for (; total > 0; total -= length)
            assert((length = R(read)(far, bytes, sizeof bytes)) > 0);
        assert(total == 0 && events(near, POLLOUT, -1) == POLLOUT);
    }
}

static void *send_bulk(void *socket)
{
    unsigned char *data = malloc(BULK);
    for (size_t at = 0; at < BULK; at++)
        data[at] = at % 251;
    for (size_t at = 0, size = 1; at < BULK; at += size, size = size * 7 % 300007) {
        size = size < BULK - at ? size : BULK - at;
        assert(R(write)(*(int *)socket, data + at, size) == (ssize_t)size);
    }
    assert(R(shutdown)(*(int *)socket, SHUT_WR) == 0);
    return NULL;
}

static void *receive_bulk(void *socket)
{
    unsigned char data[9973];
    ssize_t total = 0, length;
    while ((length = R(read)(*(int *)socket, data, sizeof data)) > 0)
        for (ssize_t at = 0; at < length; at++)
            assert(data[at] == total++ % 251);
    assert(length == 0 && total == BULK);
    return NULL;
}

static void four_threads(void)
{
    pthread_t threads[4];
    pair();
    for (int n = 0; n < 4; n++)
        assert(!pthread_create(threads + n, NULL, n & 1 ? send_bulk : receive_bulk,
                               n & 2 ? &near : &far));
    for (int n = 0; n < 4; n++)
        pthread_join(threads[n], NULL);
}

static void *read_nothing(void *socket)
{
    assert(R(read)(*(int *)socket, bytes, 1) == 0);
    return NULL;
}

static void shutdown_wakes_a_reader(void)
{
    pthread_t thread;
    pair();
    assert(!pthread_create(&thread, NULL, read_nothing, &near));
    usleep(20000);
    assert(R(shutdown)(near, SHUT_RD) == 0 && !pthread_join(thread, NULL));
}

static void mixed_descriptors(void)
{
    int ends[2];
    fd_set set;
    pair();
    assert(pipe(ends) == 0);
    struct pollfd entries[] = {{ends[0], POLLIN, 0}, {-1, POLLIN, 0}, {far, POLLIN, 0}};
    assert(R(poll)(entries, 3, 5) == 0);
    assert(write(ends[1], "x", 1) == 1 && R(poll)(entries, 3, -1) == 1);
    assert(entries[0].revents == POLLIN && read(ends[0], bytes, 1) == 1);
    FD_ZERO(&set);
    FD_SET(ends[0], &set);
    FD_SET(far, &set);
    assert(R(write)(near, "x", 1) == 1 && R(select)(FD_SETSIZE, &set, NULL, NULL, NULL) == 1);
    assert(FD_ISSET(far, &set) && !FD_ISSET(ends[0], &set));
}

static void ignore(int signal) { (void)signal; }

static void *write_later(void *socket)
{
    usleep(30000);
    assert(R(write)(*(int *)socket, "x", 1) == 1);
    return NULL;
}

static void timeouts_and_signals(void)
{
    struct timeval brief = {0, 5000};
    pair();
    assert(R(setsockopt)(far, SOL_SOCKET, SO_RCVTIMEO, &brief, sizeof brief) == 0);
    FAILS(R(read)(far, bytes, 1), EAGAIN);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){brief, brief}, NULL);
    FAILS(R(read)(near, bytes, 1), EINTR);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART}, NULL);
    pthread_t thread;
    assert(!pthread_create(&thread, NULL, write_later, &far));
    assert(R(read)(near, bytes, 1) == 1 && !pthread_join(thread, NULL));
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

/* Connects to a child that says "bye", and then exits or waits. */
static pid_t child_that_speaks(int exits)
{
    int ends[2];
    assert(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        int listener = listening();
        assert(write(ends[1], &place, sizeof place) == sizeof place);
        assert(R(write)(far = R(accept)(listener, NULL, NULL), "bye", 3) == 3);
        if (!exits)
            R(read)(far, bytes, 1);
        exit(0);
    }
    assert(read(ends[0], &place, sizeof place) == sizeof place);
    near = connected();
    return child;
}

static void a_peer_exits(void)
{
    assert(waitpid(child_that_speaks(1), NULL, 0) > 0);
    expect(near, "bye", 0);
    assert(R(read)(near, bytes, 1) == 0);
}

static void a_peer_is_killed(void)
{
    pid_t child = child_that_speaks(0);
    expect(near, "bye", 0);
    assert(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
#ifndef KERNEL
    FAILS(rread(near, bytes, 1), ECONNRESET);
#endif
    assert(R(read)(near, bytes, 1) == 0);
}

/* The first goes over UDP, as do those that exceed the MTU. */
static void datagrams(void)
{
    struct sockaddr_in from, client = name_of(near = bound(SOCK_DGRAM));
    socklen_t length = sizeof from;
    far = bound(SOCK_DGRAM);
    FAILS(R(send)(near, "x", 1, 0), EDESTADDRREQ);
    FAILS(R(sendto)(near, bytes, sizeof bytes, 0, ADDRESS(place)), EMSGSIZE);
    assert(R(connect)(near, ADDRESS(place)) == 0);
    for (ssize_t size = 0; size < 9000; size = size * 2 + 1) {
        char data[9000];
        memset(data, size % 251, size);
        assert(R(send)(near, data, size, 0) == size);
        assert(R(recv)(far, bytes, 0, MSG_PEEK | MSG_TRUNC) == size);
        assert(R(recvfrom)(far, bytes, sizeof bytes, 0, (struct sockaddr *)&from, &length) == size);
        assert(memcmp(bytes, data, size) == 0 && memcmp(&from, &client, sizeof from) == 0);
        assert(R(sendto)(far, "long", 4, 0, ADDRESS(from)) == 4);
        struct msghdr message = {.msg_iov = &(struct iovec){bytes, 2}, .msg_iovlen = 1};
        assert(R(recvmsg)(near, &message, 0) == 2 && message.msg_flags == MSG_TRUNC);
    }
    FAILS(R(recv)(near, bytes, 1, MSG_DONTWAIT), EAGAIN);
}

static void a_datagram_peer_restarts(void)
{
    datagrams();
    assert(R(close)(far) == 0);
    assert(R(bind)(far = R(socket)(AF_INET, SOCK_DGRAM, 0), ADDRESS(place)) == 0);
    do
        assert(R(send)(near, "x", 1, 0) == 1);
    while (!events(far, POLLIN, 50));
}

#ifndef KERNEL
static void mappings(void)
{
    static char target[300000], source[sizeof target];
    pair();
    memset(source, 7, sizeof source);
    assert(riomap(far, target, sizeof target, PROT_WRITE, 0, 1000) == 1000);
    FAILS(riomap(far, source, 10, PROT_WRITE, 0, 995), EINVAL);
    assert(rwrite(far, "mapped", 6) == 6);
    expect(near, "mapped", 0);
    FAILS((ssize_t)riowrite(near, source, 1, 999, 0), EINVAL);
    assert(riowrite(near, source, sizeof source, 1001, 0) == sizeof target - 1);
    assert(rwrite(near, "written", 7) == 7);
    expect(far, "written", 0);
    assert(target[0] == 0 && memcmp(target + 1, source, sizeof target - 1) == 0);
    assert(riounmap(far, target, sizeof target) == 0 && rwrite(far, "gone", 4) == 4);
    expect(near, "gone", 0);
    FAILS((ssize_t)riowrite(near, source, 1, 1000, 0), EINVAL);
}

/* As librspreload needs, if another thread frees a descriptor after it has opened its own. */
static void numbered_above_the_last_open(void)
{
    int freed = open("/dev/null", O_RDONLY), own = open("/dev/null", O_RDONLY);
    close(freed);
    near = rsocket(AF_INET, SOCK_STREAM, 0);
    far = rsocket(AF_INET, SOCK_STREAM, 0);
    assert(near > own && far > own);
    close(own);
}

static void smallest_queues(void)
{
    int listener = listening(), one = 1;
    near = rsocket(AF_INET, SOCK_STREAM, 0);
    assert(rsetsockopt(near, SOL_RDMA, RDMA_SQSIZE, &one, sizeof one) == 0);
    assert(rsetsockopt(listener, SOL_RDMA, RDMA_RQSIZE, &one, sizeof one) == 0);
    assert(rsetsockopt(listener, SOL_SOCKET, SO_RCVBUF, &one, sizeof one) == 0);
    assert(rconnect(near, ADDRESS(place)) == 0);
    assert(option(far = raccept(listener, NULL, NULL), SOL_RDMA, RDMA_RQSIZE) == 16);
    FAILS(rsetsockopt(near, SOL_RDMA, RDMA_SQSIZE, &one, sizeof one), EISCONN);
    pthread_t thread;
    assert(!pthread_create(&thread, NULL, send_bulk, &near));
    receive_bulk(&far);
    pthread_join(thread, NULL);
}
#endif

static int waiting_listener;

static void *block_for_ever(void *call)
{
    fd_set set;
    FD_ZERO(&set);
    FD_SET(far, &set);
    switch (*(char *)call) {
    case 'a': R(accept)(waiting_listener, NULL, NULL); break;
    case 'r': R(recv)(far, bytes, 1, 0); break;
    case 'p': events(far, POLLIN, -1); break;
    case 's': R(select)(far + 1, &set, NULL, NULL, NULL); break;
    case 'n': R(poll)(NULL, 0, -1); break;
    case 'w': while (R(send)(far, bytes, sizeof bytes, 0) > 0) {} break;
    case 'b': while (R(recv)(far, bytes, 1, MSG_DONTWAIT) == -1) {} break;
    }
    abort();
}

static void *receive_uncancellably(void *byte)
{
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    assert(R(recv)(far, byte, 1, 0) == 1);
    return byte;
}

static int open_descriptors(void)
{
    int count = 0;
    for (int number = 0; number < 1024; number++)
        count += fcntl(number, F_GETFD) != -1;
    return count;
}

static void cancellation(void)
{
    pthread_t thread;
    void *result;
    char byte = 0;
    pair();
    waiting_listener = listening();
    for (const char *call = "arpsnwb"; *call; call++) {
        for (int delay = 0; delay <= 20000; delay += 10000) {
            assert(pthread_create(&thread, NULL, block_for_ever, (void *)call) == 0);
            usleep(delay);
            assert(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0);
            assert(result == PTHREAD_CANCELED);
        }
    }
    assert(pthread_create(&thread, NULL, receive_uncancellably, &byte) == 0);
    assert(pthread_cancel(thread) == 0);
    usleep(10000);
    assert(R(send)(near, "x", 1, 0) == 1 && pthread_join(thread, &result) == 0);
    assert(result == &byte && byte == 'x');

    /* The sockets still work, and the cancelled calls hold on to nothing. */
    int client = connected(), server = R(accept)(waiting_listener, NULL, NULL);
    assert(server >= 0 && R(close)(client) == 0 && R(close)(server) == 0);
    int before = open_descriptors();
    assert(pthread_create(&thread, NULL, block_for_ever, "r") == 0);
    usleep(10000);
    assert(pthread_cancel(thread) == 0 && pthread_join(thread, NULL) == 0);
    assert(open_descriptors() <= before);
    assert(R(close)(near) == 0 && R(close)(far) == 0);
    FAILS(fcntl(far, F_GETFD), EBADF);
    assert(R(close)(waiting_listener) == 0);
}

#define RUN(name) (puts(#name), name())

int main(void)
{
    setbuf(stdout, NULL);
    RUN(wrong_states);
    RUN(names_and_options);
    RUN(connecting_without_blocking);
    RUN(refusal);
    RUN(closing_before_the_accept);
    RUN(flags_and_vectors);
    RUN(half_close);
    RUN(writing_to_a_closed_peer);
    RUN(unread_bytes_reset);
    RUN(filling_up);
    RUN(four_threads);
    RUN(shutdown_wakes_a_reader);
    RUN(mixed_descriptors);
    RUN(timeouts_and_signals);
    RUN(cancellation);
    RUN(a_peer_exits);
    RUN(a_peer_is_killed);
    RUN(datagrams);
    RUN(a_datagram_peer_restarts);
#ifndef KERNEL
    RUN(mappings);
    RUN(numbered_above_the_last_open);
    RUN(smallest_queues);
#endif
    return 0;
}
