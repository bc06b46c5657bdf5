// AddressSanitizer calls free while it starts, when softib's instrumented hook cannot run yet.
// This is preloaded ahead of that hook, and leaks those few blocks.

#define _GNU_SOURCE
#include <dlfcn.h>

static void (*next)(void *);

__attribute__((constructor)) static void start(void)
{
    next = dlsym(RTLD_NEXT, "free");
}

void free(void *block)
{
    if (next)
        next(block);
}
