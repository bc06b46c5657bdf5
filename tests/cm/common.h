/* What the programs of these tests share. A failed check aborts. */
#pragma once
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define OK(call) ((call) == 0 ? (void)0 : (perror(#call), abort()))

static inline struct sockaddr *loopback(int port)
{
    static struct sockaddr_in address = { .sin_family = AF_INET };
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    address.sin_port = htons(port);
    return (struct sockaddr *)&address;
}

/* Tells the test where we are, and waits for its answer. */
static inline void checkpoint(const char *name)
{
    printf("%s\n", name);
    fflush(stdout);
    assert(getchar() == '\n');
}
