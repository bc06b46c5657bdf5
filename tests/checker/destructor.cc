// A C++ program that loses a posted buffer to a destructor.
#include <infiniband/verbs.h>

#include <vector>

namespace shop {
template <typename T> struct Inbox {
	__attribute__((noinline)) void expect(ibv_qp *qp)
	{
		std::vector<T> slots(64);
		ibv_mr *mr = ibv_reg_mr(qp->pd, slots.data(), sizeof(T), IBV_ACCESS_LOCAL_WRITE);
		ibv_sge sge = { reinterpret_cast<uintptr_t>(mr->addr), sizeof(T), mr->lkey };
		ibv_recv_wr *bad, wr = { 0, nullptr, &sge, 1 };
		ibv_post_recv(qp, &wr, &bad);
	}
};
}

int main()
{
	ibv_pd *pd = ibv_alloc_pd(ibv_open_device(ibv_get_device_list(nullptr)[0]));
	ibv_cq *cq = ibv_create_cq(pd->context, 1, nullptr, nullptr, 0);
	ibv_qp_init_attr init = { nullptr, cq, cq, nullptr, { 1, 1, 1, 1, 0 }, IBV_QPT_UD, 0 };
	ibv_qp *qp = ibv_create_qp(pd, &init);
	ibv_qp_attr to = {};
	to.qp_state = IBV_QPS_INIT;
	to.port_num = 1;
	ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
	shop::Inbox<int>().expect(qp);
}
