/* Prints which library it runs on, and then what the stateless functions answer. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/sa.h>
#include <infiniband/umad.h>
#include <infiniband/umad_str.h>
#include <infiniband/verbs.h>
#include <rdma/ib_user_sa.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>

/* Exported, but declared in no installed header. */
void ibv_copy_ah_attr_from_kern(struct ibv_ah_attr *, struct ib_uverbs_ah_attr *);
void ibv_copy_qp_attr_from_kern(struct ibv_qp_attr *, struct ib_uverbs_qp_attr *);
void ibv_copy_path_rec_from_kern(struct ibv_sa_path_rec *, struct ib_user_path_rec *);
void ibv_copy_path_rec_to_kern(struct ib_user_path_rec *, struct ibv_sa_path_rec *);
const char *ibv_get_sysfs_path(void);
int ibv_read_sysfs_file(const char *dir, const char *file, char *buffer, size_t size);

/* Newer releases give names to the values just past `last`, so the unknown one is far off. */
#define NAMES(function, last)                                                                      \
    do {                                                                                           \
        for (int value = -1; value <= (last); value++)                                             \
            printf(#function " %d %s\n", value, function(value));                                  \
        printf(#function " 1000 %s\n", function(1000));                                            \
    } while (0)

#define COPY(function, to_type, from_type)                                                         \
    do {                                                                                           \
        to_type to;                                                                                \
        from_type from;                                                                            \
        memset(&to, 0xee, sizeof to);                                                              \
        number_bytes(&from, sizeof from);                                                          \
        function(&to, &from);                                                                      \
        print_bytes(#function, &to, sizeof to);                                                    \
    } while (0)

static void number_bytes(void *object, size_t size)
{
    for (size_t i = 0; i < size; i++)
        ((uint8_t *)object)[i] = i + 1;
}

static void print_bytes(const char *label, const void *object, size_t size)
{
    printf("%s ", label);
    for (size_t i = 0; i < size; i++)
        printf("%02x", ((const uint8_t *)object)[i]);
    printf("\n");
}

static void rates(void)
{
    for (int rate = -1; rate <= IBV_RATE_1200_GBPS; rate++) {
        int mbps = ibv_rate_to_mbps(rate), mult = ibv_rate_to_mult(rate);
        printf("rate %d: %d %d and back %d %d, off by one %d %d\n", rate, mbps, mult,
               mbps_to_ibv_rate(mbps), mult_to_ibv_rate(mult), mbps_to_ibv_rate(mbps + 1),
               mult_to_ibv_rate(mult + 1));
    }
}

static void management_names(void)
{
    for (int class = 0; class < 256; class++) {
        printf("class %d %s\n", class, umad_class_str(class));
        for (int id = 0; id < 256; id++)
            printf("class %d id %d: %s, %s\n", class, id, umad_method_str(class, id),
                   umad_attribute_str(class, htobe16(id)));
    }
    for (int status = 0; status < 4096; status++)
        printf("status %d: %s, %s\n", status, umad_common_mad_status_str(htobe16(status)),
               umad_sa_mad_status_str(htobe16(status)));
}

static void management_buffer(void)
{
    ib_user_mad_t umad = {.status = ETIMEDOUT};
    ib_mad_addr_t route;
    number_bytes(&route, sizeof route);
    umad_set_addr(&umad, 0x0102, 0x030405, 6, 0x0708090a);
    umad_set_grh(&umad, &route);
    print_bytes("host order", &umad, sizeof umad);
    umad_set_addr_net(&umad, 0x0102, 0x030405, 6, 0x0708090a);
    umad_set_grh(&umad, NULL);
    print_bytes("network order", umad_get_mad_addr(&umad), sizeof umad.addr);
    printf("status %d\n", umad_status(&umad));
}

static void sysfs_file(const char *text)
{
    FILE *file = fopen("attribute", "w");
    fputs(text, file);
    fclose(file);
    for (size_t size = 1; size < 7; size++) {
        char buffer[8] = "";
        int length = ibv_read_sysfs_file(".", "attribute", buffer, size);
        printf("read into %zu: %d %s\n", size, length, length < 0 ? "" : buffer);
    }
}

int main(void)
{
    Dl_info library;
    dladdr(dlsym(RTLD_NEXT, "ibv_wc_status_str"), &library);
    puts(library.dli_fname);

    NAMES(ibv_wc_status_str, IBV_WC_TM_RNDV_INCOMPLETE);
    NAMES(ibv_node_type_str, IBV_NODE_UNSPECIFIED);
    NAMES(ibv_port_state_str, IBV_PORT_ACTIVE_DEFER);
    NAMES(ibv_event_type_str, IBV_EVENT_WQ_FATAL);
    NAMES(rdma_event_str, RDMA_CM_EVENT_TIMEWAIT_EXIT);
    rates();
    COPY(ibv_copy_ah_attr_from_kern, struct ibv_ah_attr, struct ib_uverbs_ah_attr);
    COPY(ibv_copy_qp_attr_from_kern, struct ibv_qp_attr, struct ib_uverbs_qp_attr);
    COPY(ibv_copy_path_rec_from_kern, struct ibv_sa_path_rec, struct ib_user_path_rec);
    COPY(ibv_copy_path_rec_to_kern, struct ib_user_path_rec, struct ibv_sa_path_rec);
    management_names();
    management_buffer();
    puts(ibv_get_sysfs_path());
    sysfs_file("abc\n");
    sysfs_file("abc");
    sysfs_file("");
    printf("absent: %d\n", ibv_read_sysfs_file(".", "absent", (char[8]){0}, 8));
    return 0;
}
