/*
 * A buggy end, which writes over the library's shared memory in between its requests. It knows no
 * layout: its own queues are the cache lines that change while it alone has traffic.
 */
#include "pair.h"

#include <dlfcn.h>

enum { LINE = 64, MOST_LINES = 1 << 16, STEPS = 100, LINK_START = 2048 };

static uint64_t *lines[MOST_LINES], state;
static size_t line_count;
static bool hits_anything;
static struct pair *bystanders;

/* The lines that are in memory and can be written, or a sample of them. */
static void find_lines(const char *file)
{
	size_t page = sysconf(_SC_PAGESIZE), seen = 0;
	FILE *maps = fopen("/proc/self/maps", "r");
	char text[512], rights[5], *start, *end;

	while (fgets(text, sizeof text, maps)) {
		CHECK(sscanf(text, "%p-%p %4s", (void **)&start, (void **)&end, rights) == 3);
		if (!strstr(text, file) || rights[1] != 'w')
			continue;
		unsigned char *is_resident = malloc((end - start) / page);
		CHECK(mincore(start, end - start, is_resident) == 0);
		for (size_t index = 0; index < (end - start) / page; index++)
			for (size_t at = 0; is_resident[index] & 1 && at < page; at += LINE) {
				size_t place = seen++ < MOST_LINES ? line_count++ : draw(&state, seen);
				if (place < MOST_LINES)
					lines[place] = (uint64_t *)(start + index * page + at);
			}
		free(is_resident);
	}
	fclose(maps);
}

static void stream_a_while(struct pair *pair)
{
	unsigned long goal = pair->ends[1].received + 32;

	for (int steps = 0; steps < STEPS || pair->ends[1].received < goal; steps++)
		step();
}

/* Gives how many of the first lines have changed, and moves those to the front. */
static size_t find_changing_lines(struct pair *pair, size_t count)
{
	char(*before)[LINE] = malloc(count * LINE);
	size_t changed = 0;

	for (size_t index = 0; index < count; index++)
		memcpy(before[index], lines[index], LINE);
	stream_a_while(pair);
	for (size_t index = 0; index < count; index++)
		if (memcmp(before[index], lines[index], LINE)) {
			uint64_t *other = lines[changed];
			lines[changed++] = lines[index];
			lines[index] = other;
		}
	return changed;
}

/* Near misses get further than noise does. */
static uint64_t garbage(uint64_t old)
{
	switch (draw(&state, 6)) {
	case 0:
		return old ^ 1ul << draw(&state, 64);
	case 1:
		return old + ((draw(&state, 5) - 2) << 32 * draw(&state, 2));
	case 2:
		return draw(&state, 256) << 8 * draw(&state, 8);
	case 3:
		return -draw(&state, 2);
	case 4:
		return lines[draw(&state, line_count)][draw(&state, LINE / 8)];
	default:
		return draw(&state, UINT64_MAX);
	}
}

static void spoil(uint64_t *line)
{
	uint64_t *word = line + draw(&state, LINE / 8);

	*word = garbage(*word);
}

/* All of a link is the peer's to write. Its start has the positions, and the rest only bytes. */
static void meddle_with_link(struct pair *pair)
{
	size_t each = 1 << draw(&state, 6), pause = 1 << draw(&state, 6);
	void (*exit_past_the_hooks)(int) = dlsym(dlopen("libc.so.6", RTLD_LAZY), "_exit");

	do {
		stream_a_while(pair);
		find_lines("memfd:softib-sdp ");
	} while (line_count == 0);
	pair->is_damaged = true;
	if (bystanders)
		bystanders->should_pause = false;
	/* The library unmaps a link that it has given up, and this must go on writing there. */
	uint64_t *link = mremap(lines[0], 0, LINK_START, MREMAP_MAYMOVE);
	CHECK(link != MAP_FAILED);
	for (line_count = 0; line_count < LINK_START / LINE; line_count++)
		lines[line_count] = link + line_count * LINE / 8;
	for (size_t steps = 0; steps < STEPS; steps++) {
		for (size_t left = steps % pause ? 0 : each; left > 0; left--)
			spoil(lines[draw(&state, line_count)]);
		step();
	}
	/* What it tells its daemon, which is root's if it has dropped root. It cannot go on itself. */
	if (hits_anything) {
		line_count = 0;
		find_lines("memfd:softib-");
		for (int steps = 0; steps < STEPS; steps++) {
			for (size_t left = each; left > 0; left--)
				spoil(lines[draw(&state, line_count)]);
			usleep(2000);
		}
	}
	exit_past_the_hooks(0);
}

static void meddle(struct pair *pair)
{
	stream_a_while(pair);
	find_lines("memfd:softib ");
	size_t own = line_count, each = 1 << draw(&state, 6);

	/* Others' lines may change once or twice more, as they come to rest. */
	for (int pass = 0; pass < 3; pass++)
		own = find_changing_lines(pair, own);
	CHECK(own > 0 || hits_anything);
	pair->is_damaged = true;
	if (bystanders)
		bystanders->should_pause = false;
	for (int steps = 0; steps < STEPS; steps++) {
		for (size_t left = hits_anything ? each * line_count / 256 : each; left > 0; left--)
			spoil(lines[draw(&state, hits_anything ? line_count : own)]);
		step();
	}
	_exit(0);
}

void scribble(bool over_sdp, bool anywhere, uint64_t seed, int rounds)
{
	hits_anything = anywhere;
	bystanders = anywhere ? NULL : start_pair(over_sdp, NULL);
	for (int round = 0, status; round < rounds; round++) {
		state = mix(seed) + round;
		if (bystanders)
			pause_pair(bystanders);
		/* Until its garbage comes, each pair also shows that the last has left no harm. */
		struct pair *pair = start_pair(over_sdp, over_sdp ? meddle_with_link : meddle);
		AWAIT(waitpid(pair->ends[1].pid, &status, WNOHANG) > 0);
		if (status != 0)
			FAIL("round %d: the buggy end has ended with wait status %#x", round, status);
		end_pair(pair);
		if (bystanders)
			expect_progress(bystanders);
	}
	struct pair *last = bystanders ?: start_pair(over_sdp, NULL);
	expect_progress(last);
	end_pair(last);
}
