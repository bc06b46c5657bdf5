/* Each call that reads or writes, in loops: TCP does not determine where a call stops. */
#include "actor.h"

#include <linux/sockios.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/sendfile.h>
#include <sys/uio.h>

enum { LONGEST_CALL = 1 << 20, PIPEFUL = 32 << 10 };

const char *const read_names[WAYS] = {
	"read",		 "readv",	 "recv",   "recvfrom", "recvmsg",     "recvmmsg",
	"recv DONTWAIT", "recv WAITALL", "splice", "fread",    "inline read",
};
const char *const write_names[WAYS] = {
	"write",	 "writev",   "send NOSIGNAL", "sendto", "sendmsg",	"sendmmsg",
	"send DONTWAIT", "sendfile", "splice",	      "fwrite", "inline write",
};

static uint8_t buffers[THREADS][LONGEST_CALL];

static uint8_t byte_at(const struct flow *flow, size_t offset)
{
	uint64_t place = ((uint64_t)flow->stream << 40) + flow->position + flow->done + offset;
	place *= 0x9e3779b97f4a7c15;
	return place >> 56 ^ place >> 29;
}

void check_bytes(struct call *call, const uint8_t *bytes, size_t length)
{
	for (size_t i = 0; i < length; i++) {
		if (bytes[i] != byte_at(&call->in, i)) {
			report(call, " WRONG BYTE at %zu", call->in.done + i);
			call->failed = true;
			return;
		}
	}
}

static ssize_t by_stdio(int fd, uint8_t *bytes, size_t length, bool writing)
{
	FILE *file = fdopen(dup(fd), writing ? "w" : "r");
	if (!file)
		return -1;
	setvbuf(file, NULL, _IONBF, 0);
	ssize_t count = writing ? fwrite(bytes, 1, length, file) : fread(bytes, 1, length, file);
	if (count == 0 && ferror(file))
		count = -1;
	int error = errno;
	fclose(file);
	errno = error;
	return count;
}

static ssize_t by_splice(int fd, uint8_t *bytes, size_t length, bool writing)
{
	int ends[2];
	if (pipe(ends) < 0)
		return -1;
	ssize_t count = MIN(length, PIPEFUL);
	if (writing) {
		count = write(ends[1], bytes, count);
		count = splice(ends[0], NULL, fd, NULL, count, 0);
	} else {
		count = splice(fd, NULL, ends[1], NULL, count, 0);
		if (count > 0)
			count = read(ends[0], bytes, count);
	}
	close(ends[0]);
	close(ends[1]);
	return count;
}

static ssize_t by_sendfile(int fd, const uint8_t *bytes, size_t length)
{
	int file = memfd_create("payload", 0);
	ssize_t count = write(file, bytes, length);
	if (count > 0)
		count = sendfile(fd, file, &(off_t){ 0 }, count);
	close(file);
	return count;
}

static ssize_t one_call(int fd, enum way way, uint8_t *bytes, size_t length, bool writing)
{
	size_t cut = length / 3;
	struct iovec parts[] = { { bytes, cut }, { bytes, 0 }, { bytes + cut, length - cut } };
	struct mmsghdr many = { .msg_hdr = { .msg_iov = parts, .msg_iovlen = COUNT(parts) } };
	struct address from = { .length = sizeof(from.v6) };
	switch (way) {
	case PLAIN:
		return writing ? write(fd, bytes, length) : read(fd, bytes, length);
	case VECTOR:
		return (writing ? writev : readv)(fd, parts, COUNT(parts));
	case FLAGS:
		return writing ? send(fd, bytes, length, MSG_NOSIGNAL) : recv(fd, bytes, length, 0);
	case ADDRESSED:
		if (writing)
			return sendto(fd, bytes, length, 0, NULL, 0);
		return recvfrom(fd, bytes, length, 0, &from.any, &from.length);
	case MESSAGE:
		return writing ? sendmsg(fd, &many.msg_hdr, 0) : recvmsg(fd, &many.msg_hdr, 0);
	case MESSAGES:
		if ((writing ? sendmmsg(fd, &many, 1, 0) : recvmmsg(fd, &many, 1, 0, NULL)) < 0)
			return -1;
		return many.msg_len;
	case DONTWAIT:
		if (writing)
			return send(fd, bytes, length, MSG_DONTWAIT);
		return recv(fd, bytes, length, MSG_DONTWAIT);
	case SPECIAL:
		if (writing)
			return by_sendfile(fd, bytes, length);
		return recv(fd, bytes, length, MSG_WAITALL);
	case SPLICE:
		return by_splice(fd, bytes, length, writing);
	case STDIO:
		return by_stdio(fd, bytes, length, writing);
	default:
		return inline_call(writing ? SYS_write : SYS_read, fd, (long)bytes, length, 0);
	}
}

static ssize_t next_piece(struct call *call, struct flow *flow, size_t length)
{
	bool writing = flow == &call->out;
	uint8_t *bytes = buffers[self.thread];
	for (;;) {
		ssize_t count = one_call(call->fd, flow->way, bytes, length, writing);
		if (count >= 0 || errno != EAGAIN || !flow->patient)
			return count;
		if (wait_for(call->fd, flow->wait, writing ? POLLOUT : POLLIN, -1) < 0)
			return -1;
	}
}

/* Loopback delivers a segment as it is sent, but the kernel may pace the sending. */
static void await_sending(int fd)
{
	for (int tries = 0; tries < 1000; tries++) {
		int unsent = 0;
		inline_call(SYS_ioctl, fd, SIOCOUTQNSD, (long)&unsent, 0);
		if (unsent == 0)
			return;
		usleep(1000);
	}
}

void send_flow(struct call *call)
{
	struct flow *flow = &call->out;
	uint8_t *bytes = buffers[self.thread];
	broken_pipes = 0;
	while (flow->done < flow->length) {
		size_t most = flow->way == SPLICE ? PIPEFUL : LONGEST_CALL;
		size_t length = MIN(flow->length - flow->done, most);
		for (size_t i = 0; i < length; i++)
			bytes[i] = byte_at(flow, i);
		ssize_t count = next_piece(call, flow, length);
		if (count <= 0) {
			report_result(call, "write", count);
			report(call, " SIGPIPE=%d", broken_pipes);
			return;
		}
		flow->done += count;
	}
	await_sending(call->fd);
}

void receive_flow(struct call *call)
{
	struct flow *flow = &call->in;
	do {
		size_t room = MIN(flow->length - flow->done + flow->slack, LONGEST_CALL);
		ssize_t count = next_piece(call, flow, room);
		/* Only recvmmsg reports a reset before the bytes that precede it. */
		if (count < 0 && flow->way == MESSAGES && flow->length > 0) {
			report_result(call, "first", count);
			count = next_piece(call, flow, room);
		}
		if (count <= 0) {
			report_result(call, "read", count);
			return;
		}
		check_bytes(call, buffers[self.thread], count);
		flow->done += count;
	} while (flow->done < flow->length && !call->failed);
	if (flow->done > flow->length) {
		report(call, " %zu BYTES TOO MANY", flow->done - flow->length);
		call->failed = true;
	}
}
