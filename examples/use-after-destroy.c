/*
 * The handler of a last message closes the connection, and the receive loop then reposts its
 * buffer, as it does after every message, on the QP that has gone.
 *
 * Without --check, the faulty program may crash. With it, the call returns an error.
 */
#include "common.h"

static void handle_goodbye(struct end *end)
{
	ibv_destroy_qp(end->qp);
	end->qp = NULL;
}

static void receive_one(struct end *end)
{
	struct ibv_qp *qp = end->qp;
	struct ibv_sge sge = all_of(end->mr);
	struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };

	await_completion(end->cq);
	if (strcmp(end->buffer, "goodbye") == 0) {
		handle_goodbye(end);
#ifdef FIXED
		return;
#endif
	}
	printf("ibv_post_recv: %s\n", strerror(ibv_post_recv(qp, &wr, &bad)));
}

int main(void)
{
	set_up();
	post_receive(b.qp, b.mr);
	strcpy(a.buffer, "goodbye");
	post_send(a.qp, a.mr);
	await_completion(a.cq);

	receive_one(&b);
	tear_down();
}
