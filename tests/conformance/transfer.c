/* Operations that succeed: every kind, size and shape. */
#include "end.h"

static const struct transfer {
	const char *name;
	enum ibv_qp_type type;
	enum ibv_wr_opcode opcode;
} transfers[] = {
	{ "rc_send", IBV_QPT_RC, IBV_WR_SEND },
	{ "rc_send_imm", IBV_QPT_RC, IBV_WR_SEND_WITH_IMM },
	{ "rc_write", IBV_QPT_RC, IBV_WR_RDMA_WRITE },
	{ "rc_write_imm", IBV_QPT_RC, IBV_WR_RDMA_WRITE_WITH_IMM },
	{ "rc_read", IBV_QPT_RC, IBV_WR_RDMA_READ },
	{ "uc_send", IBV_QPT_UC, IBV_WR_SEND },
	{ "uc_send_imm", IBV_QPT_UC, IBV_WR_SEND_WITH_IMM },
	{ "uc_write", IBV_QPT_UC, IBV_WR_RDMA_WRITE },
	{ "uc_write_imm", IBV_QPT_UC, IBV_WR_RDMA_WRITE_WITH_IMM },
	{ "ud_send", IBV_QPT_UD, IBV_WR_SEND },
	{ "ud_send_imm", IBV_QPT_UD, IBV_WR_SEND_WITH_IMM },
};

CASES(transfer, sizes, transfers)
{
	struct end *end = connect_pair(SETUP(.type = row->type, .buffer_size = 4 * MIB));
	const uint32_t mtu = mtu_bytes(end);
	const uint32_t lengths[] = { 0, 1, 7, 8, 31, 32, 33, 63, 64, 65, 255, 257, mtu - 1, mtu,
				     mtu + 1, 2 * mtu, 64 * KIB - 1, 64 * KIB, 64 * KIB + 1,
				     3 * MIB - 1, 3 * MIB + 5 };

	for (size_t i = 0; i < COUNT(lengths); i++) {
		if (row->type == IBV_QPT_UD && lengths[i] > mtu)
			break;
		note("%u bytes", lengths[i]);
		EXPECT_TRANSFER(end, row->opcode, .length = lengths[i], .id = scramble(i),
				.immediate = scramble(i), .offset = 64 + i,
				.remote_offset = 64 + 3 * i);
	}
}

CASE(transfer, every_path_mtu)
{
	struct end *end = fork_pair(SETUP());

	for (end->setup.mtu = IBV_MTU_256; end->setup.mtu <= end->port.active_mtu;
	     end->setup.mtu++) {
		note("MTU %u", mtu_bytes(end));
		connect_end(end);
		EXPECT_TRANSFER(end, IBV_WR_SEND, .length = 10000);
		EXPECT_TRANSFER(end, IBV_WR_RDMA_READ, .length = 10000);
	}
}

enum { SGES = 30, STRIDE = 4096 };

/* Pieces in descending address order, cut differently at each end. Returns their total. */
static uint32_t cut_into_pieces(const struct end *end, struct ibv_sge *sges, uint32_t unit)
{
	uint32_t total = 0;

	for (int i = 0; i < SGES; i++) {
		uint32_t length = unit * (end->requester ? i + 1 : SGES - i);
		sges[i] = sge_at(end, (SGES - i) * STRIDE, length);
		total += length;
	}
	return total;
}

static void scatter(const uint8_t *bytes, const struct ibv_sge *sges, int count)
{
	for (int i = 0; i < count; bytes += sges[i++].length)
		memcpy((void *)sges[i].addr, bytes, sges[i].length);
}

/* Wipes the pieces, so that any byte left in the buffer is a stray one. */
static void collect(uint8_t *bytes, const struct ibv_sge *sges, int count)
{
	for (int i = 0; i < count; bytes += sges[i++].length) {
		memcpy(bytes, (void *)sges[i].addr, sges[i].length);
		memset((void *)sges[i].addr, 0, sges[i].length);
	}
}

static void transfer_pieces(struct end *end, enum ibv_wr_opcode opcode, uint32_t unit)
{
	static uint8_t message[SGES * STRIDE];
	struct ibv_sge sges[SGES];
	uint32_t length = cut_into_pieces(end, sges, unit);
	int count = SGES;

	if (end->responder && !is_send(opcode)) {
		sges[0] = sge_at(end, 0, length);
		count = 1;
	}
	if (end->responder)
		sges[0].length += header_size(end);
	fill_pattern(message, length, unit);
	if (end->requester != (opcode == IBV_WR_RDMA_READ))
		scatter(message, sges, count);
	if (end->responder && consumes_receive(opcode))
		post_receive(end, .sges = sges, .sge_count = count);
	meet(end->peer);

	if (end->requester)
		perform(end, opcode, .sges = sges, .sge_count = count);
	else if (consumes_receive(opcode))
		EXPECT_EQ(EXPECT_RECEIVED(end, 0).byte_len, header_size(end) + length);
	meet(end->peer);
	if (end->responder && !is_send(opcode))
		AWAIT(((volatile uint8_t *)end->buffer)[length - 1]);

	collect(message, sges, count);
	EXPECT_PATTERN(message + (end->responder ? header_size(end) : 0), length, unit);
	EXPECT_UNTOUCHED(end->buffer, end->setup.buffer_size);
}

CASES(transfer, scatter_gather, transfers)
{
	struct end *end = connect_pair(SETUP(.type = row->type, .sges = SGES));

	transfer_pieces(end, row->opcode, 1);
	transfer_pieces(end, row->opcode, row->type == IBV_QPT_UD ? 2 : 131);
}

CASE(transfer, sges_of_different_regions)
{
	struct end *end = connect_pair(SETUP(.sges = 2));
	uint8_t *other = map_private(SMALL), message[2 * SMALL];
	struct ibv_sge sges[] = {
		{ (uintptr_t)other, SMALL, register_memory(end, other, SMALL, FULL_ACCESS)->lkey },
		sge_at(end, 0, SMALL),
	};

	if (end->requester) {
		fill_pattern(message, sizeof(message), 1);
		scatter(message, sges, 2);
		perform(end, IBV_WR_SEND, .sges = sges, .sge_count = 2);
	} else {
		post_receive(end, .sges = sges, .sge_count = 2);
		EXPECT_RECEIVED(end, 0);
		collect(message, sges, 2);
		EXPECT_PATTERN(message, sizeof(message), 1);
	}
}

CASES(transfer, inline_sizes, transports)
{
	struct end *end = connect_pair(SETUP(.type = row->type, .inline_size = 512));
	static const uint32_t lengths[] = { 0, 1, 32, 64, 65, 512 };

	for (size_t i = 0; i < COUNT(lengths); i++) {
		note("%u bytes", lengths[i]);
		EXPECT_TRANSFER(end, IBV_WR_SEND, .length = lengths[i], .flags = IBV_SEND_INLINE);
		if (row->type != IBV_QPT_UD)
			EXPECT_TRANSFER(end, IBV_WR_RDMA_WRITE, .length = lengths[i],
					.flags = IBV_SEND_INLINE);
	}
}

/* The receive comes late, so the message is sent again after its buffer has changed. */
CASE(transfer, inline_data_is_copied_at_once_and_needs_no_key)
{
	struct end *end = connect_pair(SETUP(.inline_size = 512, .sges = 2));
	uint8_t unregistered[512];
	struct ibv_sge sges[] = { { (uintptr_t)unregistered, 100, 0xdeadbeef },
				  { (uintptr_t)unregistered + 100, 412, 0 } };

	if (end->requester) {
		fill_pattern(unregistered, sizeof(unregistered), 1);
		post(end, IBV_WR_SEND, .sges = sges, .sge_count = 2, .flags = IBV_SEND_INLINE);
		explicit_bzero(unregistered, sizeof(unregistered));
		meet(end->peer);
		EXPECT_SENT(end, 0);
	} else {
		meet(end->peer);
		post_receive(end, .length = 512);
		EXPECT_RECEIVED(end, 0);
		EXPECT_PATTERN(end->buffer, 512, 1);
	}
}

CASE(transfer, empty_requests_need_no_remote_key)
{
	struct end *end = connect_pair(SETUP());
	struct region nowhere = { 0x1234, 0xdeadbeef };

	EXPECT_TRANSFER(end, IBV_WR_RDMA_WRITE, .length = 0, .remote = &nowhere);
	EXPECT_TRANSFER(end, IBV_WR_RDMA_WRITE_WITH_IMM, .length = 0, .remote = &nowhere);
	EXPECT_TRANSFER(end, IBV_WR_RDMA_READ, .length = 0, .remote = &nowhere);
}

CASE(transfer, one_sided_requests_consume_no_receive)
{
	struct end *end = connect_pair(SETUP());

	post_receive(end);
	meet(end->peer);
	for (size_t i = 0; end->requester && i < COUNT(one_sided_operations); i++)
		perform(end, one_sided_operations[i].opcode);
	meet(end->peer);
	EXPECT_NO_COMPLETION(end->receive_cq);
}

CASE(transfer, fence_waits_for_a_read)
{
	enum { LENGTH = 256 * KIB };
	struct end *end = connect_pair(SETUP(.buffer_size = 2 * LENGTH));

	if (end->responder) {
		fill_pattern(end->buffer, LENGTH, 1);
		post_receive(end, .offset = LENGTH, .length = LENGTH);
	}
	meet(end->peer);
	if (end->requester) {
		post(end, IBV_WR_RDMA_READ, .id = 1, .length = LENGTH);
		post(end, IBV_WR_SEND, .id = 2, .length = LENGTH, .flags = IBV_SEND_FENCE);
		EXPECT_SENT(end, 1);
		EXPECT_SENT(end, 2);
	} else {
		EXPECT_RECEIVED(end, 0);
		EXPECT_PATTERN(end->buffer + LENGTH, LENGTH, 1);
	}
}

CASE(transfer, more_reads_than_may_be_outstanding)
{
	enum { READS = 4 * RD_ATOMIC };
	struct end *end = connect_pair(SETUP(.depth = READS));

	if (end->responder)
		fill_pattern(end->buffer, READS * KIB, 1);
	meet(end->peer);
	for (int i = 0; end->requester && i < READS; i++)
		post(end, IBV_WR_RDMA_READ, .id = i, .length = KIB, .offset = i * KIB,
		     .remote_offset = i * KIB);
	for (int i = 0; end->requester && i < READS; i++)
		EXPECT_SENT(end, i);
	EXPECT_PATTERN(end->buffer, READS * KIB, 1);
}

CASES(transfer, qp_to_itself, transports)
{
	struct end *end = open_lone_end(SETUP(.type = row->type));

	advance_to(end, IBV_QPS_RTS);
	fill_pattern(end->buffer, SMALL, 1);
	post_receive(end, .offset = KIB);
	perform(end, IBV_WR_SEND);
	EXPECT_RECEIVED(end, 0);
	EXPECT_PATTERN(end->buffer + KIB + header_size(end), SMALL, 1);
}

/* Long enough to wrap every ring several times, with sizes that suit different copy paths. */
CASE(transfer, streams_in_both_directions)
{
	enum { DEPTH = 32, MESSAGES = 2000, SLOT = 20000 };
	struct end *end = connect_pair(SETUP(.depth = DEPTH, .buffer_size = 2 * DEPTH * SLOT));
	uint8_t *outgoing = end->buffer + DEPTH * SLOT;
	static const uint32_t lengths[] = { 8, 8, 60, 500, 8, 4000, SLOT };
	size_t posted = 0, sent = 0, received = 0;
	struct ibv_wc wc;

	for (int i = 0; i < DEPTH; i++)
		post_receive(end, .id = i, .offset = i * SLOT, .length = SLOT);
	while (sent < MESSAGES || received < MESSAGES) {
		for (; posted < MESSAGES && posted < sent + DEPTH; posted++) {
			uint32_t length = lengths[posted % COUNT(lengths)];
			fill_pattern(outgoing + posted % DEPTH * SLOT, length, posted);
			post(end, IBV_WR_SEND, .id = posted, .length = length,
			     .offset = (DEPTH + posted % DEPTH) * SLOT);
		}
		AWAIT(poll_one(end->receive_cq, &wc) || poll_one(end->send_cq, &wc));
		EXPECT_STATUS(wc, IBV_WC_SUCCESS);
		if (wc.opcode == IBV_WC_SEND) {
			EXPECT_EQ(wc.wr_id, sent++);
			continue;
		}
		size_t offset = received % DEPTH * SLOT;
		EXPECT_EQ(wc.wr_id, received);
		EXPECT_EQ(wc.byte_len, lengths[received % COUNT(lengths)]);
		EXPECT_PATTERN(end->buffer + offset, wc.byte_len, received);
		post_receive(end, .id = received++ + DEPTH, .offset = offset, .length = SLOT);
	}
}

CASE(atomic, fetch_and_add)
{
	struct end *end = connect_pair(SETUP());
	uint64_t *words = (uint64_t *)end->buffer;

	if (end->responder)
		words[1] = 0x01020304ffffffff;
	meet(end->peer);
	if (end->requester) {
		perform(end, IBV_WR_ATOMIC_FETCH_AND_ADD, .remote_offset = 8, .compare_add = 1);
		EXPECT_EQ(words[0], 0x01020304ffffffff);
		perform(end, IBV_WR_ATOMIC_FETCH_AND_ADD, .remote_offset = 8, .compare_add = -2);
		EXPECT_EQ(words[0], 0x0102030500000000);
	}
	meet(end->peer);
	if (end->responder) {
		EXPECT_EQ(words[1], 0x01020304fffffffe);
		EXPECT_EQ(words[0] | words[2], 0);
	}
}

CASE(atomic, result_takes_8_bytes_of_a_longer_buffer)
{
	struct end *end = connect_pair(SETUP());
	struct ibv_sge sge = sge_at(end, 0, 16);
	uint64_t *words = (uint64_t *)end->buffer;

	words[0] = end->responder ? 41 : 0;
	words[1] = 7;
	meet(end->peer);
	if (end->requester)
		perform(end, IBV_WR_ATOMIC_FETCH_AND_ADD, .sges = &sge, .sge_count = 1, .compare_add = 1);
	meet(end->peer);
	EXPECT_EQ(words[0], end->responder ? 42 : 41);
	EXPECT_EQ(words[1], 7);
}

CASE(atomic, compare_and_swap)
{
	const uint64_t first = 0x1122334455667788, second = 0x99;
	struct end *end = connect_pair(SETUP());
	uint64_t *word = (uint64_t *)end->buffer;

	if (end->requester) {
		*word = 1;
		perform(end, IBV_WR_ATOMIC_CMP_AND_SWP, .compare_add = 0, .swap = first);
		EXPECT_EQ(*word, 0);
		perform(end, IBV_WR_ATOMIC_CMP_AND_SWP, .compare_add = (uint32_t)first, .swap = 1);
		EXPECT_EQ(*word, first);
		perform(end, IBV_WR_ATOMIC_CMP_AND_SWP, .compare_add = first, .swap = second);
		EXPECT_EQ(*word, first);
	}
	meet(end->peer);
	if (end->responder)
		EXPECT_EQ(*word, second);
}

CASE(large, write_of_2_gib)
{
	struct end *end = fork_pair(SETUP());

	EXPECT_GE(end->port.max_msg_sz, 2 * GIB);
	end = connect_end(open_end(SETUP(.buffer_size = 2 * GIB + PAGE), end->peer));
	if (end->requester) {
		fill_pattern(end->buffer, 2 * GIB + 1, 1);
		post(end, IBV_WR_RDMA_WRITE, .length = 2 * GIB);
		struct ibv_wc wc;
		while (!poll_one(end->send_cq, &wc)) /* may take longer than PATIENCE */
			sleep_for(MS);
		EXPECT_STATUS(wc, IBV_WC_SUCCESS);
	}
	meet(end->peer);
	if (end->responder) {
		EXPECT_PATTERN(end->buffer, 2 * GIB, 1);
		EXPECT_UNTOUCHED(end->buffer + 2 * GIB, PAGE);
	}
}

CASE(large, one_past_max_msg_sz)
{
	enum { PIECES = 16 };
	struct end *end = connect_pair(SETUP(.sges = PIECES, .buffer_size = 2 * GIB / PIECES + 1));
	struct ibv_sge sges[PIECES];

	for (int i = 0; i < PIECES; i++)
		sges[i] = sge_at(end, 0, end->port.max_msg_sz / PIECES + (i == 0));
	if (end->requester) {
		post(end, IBV_WR_RDMA_WRITE, .sges = sges, .sge_count = PIECES);
		EXPECT_COMPLETION(end->send_cq, 0, IBV_WC_LOC_LEN_ERR);
		EXPECT_STATE(end, IBV_QPS_ERR);
	}
}
