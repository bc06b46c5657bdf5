/* Calls a function of each library for each way of reporting failure. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <infiniband/efadv.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <stdio.h>

#define REFUSED(failure)                                                                           \
    do {                                                                                           \
        errno = 0;                                                                                 \
        assert(failure);                                                                           \
        assert(errno == EOPNOTSUPP);                                                               \
    } while (0)

int main(void)
{
    /* Older headers and libraries lack it. */
    int (*create)(int) = dlsym(RTLD_DEFAULT, "repoll_create");

    REFUSED(ibv_import_device(-1) == NULL);
    REFUSED(ibv_query_ece(NULL, NULL) == EOPNOTSUPP);
    REFUSED(create && create(1) == -1);
    REFUSED(!mlx5dv_is_supported(NULL));
    REFUSED(mlx5dv_open_device(NULL, NULL) == NULL);
    REFUSED(mlx5dv_query_device(NULL, NULL) == EOPNOTSUPP);
    REFUSED(efadv_query_device(NULL, NULL, 0) == EOPNOTSUPP);
    puts("all refused");
    return 0;
}
