/* Runs seeds on the kernel and under a launcher, several at a time, and compares transcripts. */
#include "model.h"

#include <err.h>
#include <limits.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <time.h>

/* A seed mostly waits. */
enum { WORKERS = 8, LINES_BEFORE = 12 };

static struct {
	atomic_ulong next, compared, failed, bytes;
} *totals;

struct run {
	char *transcript;
	int status;
};

static char *contents(int fd)
{
	off_t size = lseek(fd, 0, SEEK_END);
	char *text = calloc(size + 1, 1);
	if (!text || pread(fd, text, size, 0) != size)
		err(1, "cannot read a transcript");
	close(fd);
	return text;
}

static struct run run(unsigned long seed, char **launcher, int words)
{
	char program[PATH_MAX], number[24], *line[words + 4];
	if (!realpath(SELF, program))
		err(1, SELF);
	snprintf(number, sizeof(number), "%lu", seed);
	memcpy(line, launcher, words * sizeof(*line));
	memcpy(line + words, (char *[]){ program, "run", number, NULL }, 4 * sizeof(*line));

	int output = memfd_create("transcript", MFD_CLOEXEC);
	pid_t pid = fork();
	if (output < 0 || pid < 0)
		err(1, "cannot start a run");
	if (pid == 0) {
		setpgid(0, 0);
		dup2(output, STDOUT_FILENO);
		execvp(line[0], line);
		err(1, "%s", line[0]);
	}
	/* Until it is reaped, the group's number is still its own. */
	waitid(P_PID, pid, &(siginfo_t){ 0 }, WEXITED | WNOWAIT);
	kill(-pid, SIGKILL);
	struct run run;
	waitpid(pid, &run.status, 0);
	run.transcript = contents(output);
	return run;
}

/* Cuts off the last line, whose count depends on the buffers' sizes, and returns that count. */
static unsigned long take_bytes(char *transcript)
{
	char *line = strstr(transcript, "\n# ");
	if (!line)
		return 0;
	line[1] = '\0';
	return strtoul(line + 3, NULL, 10);
}

static const char *line_start(const char *text, const char *place)
{
	while (place > text && place[-1] != '\n')
		place--;
	return place;
}

static void show_difference(unsigned long seed, struct run kernel, struct run launched)
{
	const char *text = kernel.transcript;
	size_t same = 0;
	while (text[same] && text[same] == launched.transcript[same])
		same++;
	const char *expected = line_start(text, text + same), *before = expected;
	const char *found = launched.transcript + (expected - text);
	for (int i = 0; i < LINES_BEFORE && before > text; i++)
		before = line_start(text, before - 1);
	say("%.*sFAIL seed %lu: kernel (status %#x) \"%.*s\", launched (status %#x) \"%.*s\"\n",
	    (int)(expected - before), before, seed, kernel.status, (int)strcspn(expected, "\n"),
	    expected, launched.status, (int)strcspn(found, "\n"), found);
}

static void compare_seed(unsigned long seed, char **launcher, int words)
{
	struct run kernel = run(seed, launcher, 0);
	struct run launched = run(seed, launcher, words);
	take_bytes(kernel.transcript);
	totals->bytes += take_bytes(launched.transcript);
	if (kernel.status || launched.status || strcmp(kernel.transcript, launched.transcript)) {
		show_difference(seed, kernel, launched);
		totals->failed++;
	}
	totals->compared++;
	free(kernel.transcript);
	free(launched.transcript);
}

int compare(int count, char **arguments)
{
	char *unit;
	unsigned long first = strtoul(arguments[0], NULL, 10);
	unsigned long amount = strtoul(arguments[1], &unit, 10);
	bool timed = strcmp(unit, "m") == 0;
	if (amount == 0 || (*unit && !timed))
		errx(2, "expected a count, or minutes as in 30m, got \"%s\"", arguments[1]);
	time_t deadline = time(NULL) + 60 * amount;
	totals = mmap(NULL, sizeof(*totals), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
		      -1, 0);
	if (totals == MAP_FAILED)
		err(1, "mmap");

	for (int i = 0; i < WORKERS; i++) {
		pid_t pid = fork();
		if (pid < 0)
			err(1, "fork");
		if (pid > 0)
			continue;
		for (;;) {
			unsigned long index = totals->next++;
			if (timed ? time(NULL) >= deadline : index >= amount)
				exit(0);
			compare_seed(first + index, arguments + 2, count - 2);
		}
	}
	bool complete = true;
	for (int status; wait(&status) > 0;)
		complete &= status == 0;
	say("%lu of %lu seeds failed; bytes read: %lu", totals->failed, totals->compared,
	    totals->bytes);
	return !complete || totals->failed > 0;
}
