// AddressSanitizer calls free and mkdir while it starts, when softib's instrumented hooks cannot run
// yet. This is preloaded ahead of those hooks. It leaks those few blocks, and the report's directory exists.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/types.h>

static void (*next_free)(void *);
static int (*next_mkdir)(const char *, mode_t);

__attribute__((constructor)) static void start(void)
{
    next_free = dlsym(RTLD_NEXT, "free");
    next_mkdir = dlsym(RTLD_NEXT, "mkdir");
}

void free(void *block)
{
    if (next_free)
        next_free(block);
}

int mkdir(const char *path, mode_t mode)
{
    return next_mkdir ? next_mkdir(path, mode) : 0;
}
