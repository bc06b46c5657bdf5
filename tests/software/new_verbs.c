/* The verbs that are newer than Debian's headers. */
#include <assert.h>
#include <infiniband/verbs.h>
#include <stdio.h>

enum { SIZE = 1 << 16 };

int main(void)
{
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct ibv_pd *pd = ibv_alloc_pd(context), *other = ibv_alloc_pd(context);
	struct ibv_buf *buffer;
	char *bytes = ibv_alloc_buf(pd, SIZE, &buffer);
	struct ibv_mr_init_attr init = {
		.length = SIZE - 1, .addr = bytes + 1, .buf = buffer,
		.comp_mask = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_BUF,
	};
	struct ibv_mr *mr = ibv_reg_mr_ex(pd, &init);

	assert(mr && mr->addr == bytes + 1 && mr->length == SIZE - 1 && ibv_dereg_mr(mr) == 0);
	assert(!ibv_reg_mr_ex(other, &init) && errno == EINVAL);
	assert(!ibv_reg_buf_mr(pd, buffer, bytes + 1, SIZE, 0) && errno == EINVAL);
	init.comp_mask = IBV_REG_MR_MASK_FD;
	assert(!ibv_reg_mr_ex(pd, &init) && errno == EOPNOTSUPP);
	assert(ibv_export_buf_dmabuf_fd(buffer) == -1 && errno == ENODATA);
	ibv_free_buf(buffer);
	puts("as documented");
}
