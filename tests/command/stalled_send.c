/* Prints "ready", waits for a line, and polls for a SEND that only the daemon can fail. */
#include "../support/loopback.h"

CASE(polls_in_vain)
{
	struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_SEND };
	struct ibv_wc wc;

	CHECK(write(STDOUT_FILENO, "ready\n", 6) == 6 && getchar() == '\n');
	CHECK(ibv_post_send(qp, &wr, &bad) == 0);
	while (ibv_poll_cq(qp->send_cq, 1, &wc) == 0)
		;
	CHECK(errno == EIO);
}
