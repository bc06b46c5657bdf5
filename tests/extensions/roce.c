/* What ConnectX adapters report on RoCE, and UCX relies on. */
#include "end.h"

CASE(roce, sl_names_the_kind_of_header)
{
	struct end *end = connect_pair(SETUP(.type = IBV_QPT_UD));

	if (end->responder)
		post_receive(end);
	meet(end->peer);
	if (end->requester)
		perform(end, IBV_WR_SEND);
	else
		EXPECT_EQ(EXPECT_RECEIVED(end, 0).sl, is_ipv4_mapped(&end->local.gid) ? 0xa : 0x9);
}
