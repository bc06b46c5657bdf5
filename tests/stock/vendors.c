/* Loads the libraries that its arguments name, then asks the vendors about softib's device. */
#include <assert.h>
#include <dlfcn.h>
#include <infiniband/manadv.h>
#include <infiniband/mlx4dv.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    for (int index = 1; index < argc; index++) {
        if (!dlopen(argv[index], RTLD_NOW)) {
            fprintf(stderr, "%s\n", dlerror());
            return 1;
        }
    }

    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    struct mlx4dv_context attributes;
    struct manadv_ctx_allocators allocators = {0};
    __typeof__(mlx4dv_query_device) *query =
        dlsym(dlopen("libmlx4.so.1", RTLD_NOW), "mlx4dv_query_device");
    assert(mlx4dv_query_device(context, &attributes) == EOPNOTSUPP);
    assert(query(context, &attributes) == EOPNOTSUPP);
    assert(manadv_set_context_attr(context, MANADV_CTX_ATTR_BUF_ALLOCATORS, &allocators) == EOPNOTSUPP);
    assert(ibv_alloc_pd(context));
    printf("%s\n", ibv_get_device_name(context->device));
    return 0;
}
