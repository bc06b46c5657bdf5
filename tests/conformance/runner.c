/* The command line, and running each case in a process group of its own. */
#include "harness.h"

#include <arpa/inet.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { MAX_CASES = 1024, TIME_LIMIT_S = 60, LARGE_TIME_LIMIT_S = 300, EXIT_USAGE = 2 };

struct options options = { .gid_index = -1, .ipv4 = "127.0.0.1", .ipv6 = "::1" };

static struct test_case {
	char name[96];
	struct site site;
	void (*run)(const void *);
	const void *row;
	bool selected;
} cases[MAX_CASES];
static size_t case_count;

/* Shared with every process of the running case. */
static struct verdict {
	atomic_bool failed;
	char reason[512];
} *verdict;

static __thread char noted[128];

void register_case(const char *name, const char *row_name, struct site site,
		   void (*run)(const void *), const void *row)
{
	if (case_count == MAX_CASES)
		abort();
	struct test_case *added = &cases[case_count++];
	*added = (struct test_case){ .site = site, .run = run, .row = row };
	snprintf(added->name, sizeof(added->name), row_name ? "%s.%s" : "%s", name, row_name);
}

void note(const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(noted, sizeof(noted), format, arguments);
	va_end(arguments);
}

static bool record_failure(struct site site, const char *text)
{
	if (atomic_exchange(&verdict->failed, true))
		return false;
	snprintf(verdict->reason, sizeof(verdict->reason), *noted ? "%s:%d: %s (%s)" : "%s:%d: %s",
		 basename(site.file), site.line, text, noted);
	return true;
}

void fail_at(struct site site, const char *format, ...)
{
	char text[320];
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	if (record_failure(site, text))
		kill(0, SIGKILL); /* the case's own process group */
	for (;;)
		pause();
}

static bool starts_with(const char *text, const char *prefix)
{
	return strncmp(text, prefix, strlen(prefix)) == 0;
}

static pid_t start_case(const struct test_case *test)
{
	pid_t leader = fork();
	if (leader < 0) {
		perror("conformance: fork");
		exit(EXIT_FAILURE);
	}
	if (leader == 0) {
		if (setpgid(0, 0) != 0 || prctl(PR_SET_PDEATHSIG, SIGKILL) != 0)
			abort();
		test->run(test->row);
		finish_process();
	}
	return leader;
}

/* Leaves the process unreaped, so that its pid goes on naming the group. */
static bool ends_within(pid_t leader, int seconds, siginfo_t *ending)
{
	for (int64_t deadline = now() + seconds * 1000LL * MS; now() < deadline; sleep_for(MS)) {
		ending->si_pid = 0;
		if (waitid(P_PID, leader, ending, WEXITED | WNOHANG | WNOWAIT) == 0 &&
		    ending->si_pid)
			return true;
	}
	return false;
}

/* The deadline is for processes that are stuck in a driver. */
static bool end_group(pid_t leader)
{
	kill(-leader, SIGKILL);
	for (int64_t deadline = now() + PATIENCE; now() < deadline;) {
		pid_t reaped = waitpid(-leader, NULL, WNOHANG);
		if (reaped < 0)
			return true;
		if (reaped == 0)
			sleep_for(MS);
	}
	return false;
}

static bool run_case(const struct test_case *test)
{
	int limit = starts_with(test->name, "large.") ? LARGE_TIME_LIMIT_S : TIME_LIMIT_S;
	char problem[128] = "";
	siginfo_t ending;

	verdict = map_shared(sizeof(*verdict));
	pid_t leader = start_case(test);
	if (!ends_within(leader, limit, &ending))
		snprintf(problem, sizeof(problem), "expected an end within %d s, got none", limit);
	else if (ending.si_code != CLD_EXITED || ending.si_status != 0)
		snprintf(problem, sizeof(problem), "expected exit status 0, got %s %d",
			 ending.si_code == CLD_EXITED ? "status" : "signal", ending.si_status);
	if (*problem)
		record_failure(test->site, problem);
	if (!end_group(leader))
		record_failure(test->site, "expected all processes to end, got one that cannot");

	bool passed = !verdict->failed;
	printf(passed ? "PASS %s\n" : "FAIL %s: %s\n", test->name, verdict->reason);
	fflush(stdout);
	munmap(verdict, sizeof(*verdict));
	return passed;
}

/* A whole name selects one case, even if it is also a prefix of others. */
static bool select_cases(const char *pattern)
{
	bool found = false;
	for (size_t i = 0; i < case_count; i++)
		if (strcmp(cases[i].name, pattern) == 0)
			return cases[i].selected = true;
	for (size_t i = 0; i < case_count; i++)
		if (starts_with(cases[i].name, pattern))
			found = cases[i].selected = true;
	return found;
}

static _Noreturn void usage(FILE *stream, int status)
{
	fputs("Usage: conformance [--list] [-d DEVICE] [-g GID_INDEX] [--lid] [-a IP] [-A IPv6]\n"
	      "                   [NAME or PREFIX]...\n"
	      "  --list  print the names of the cases instead of running them\n"
	      "  -d      the device to test, on its port 1 (default: the first)\n"
	      "  -g      address by this GID (default on Ethernet: 1)\n"
	      "  --lid   address by LID (default on InfiniBand); with -g, by both\n"
	      "  -a      the IPv4 address that the cm_ cases use (default: 127.0.0.1)\n"
	      "  -A      the IPv6 address that they use (default: ::1)\n",
	      stream);
	exit(status);
}

static int parse_gid_index(const char *text)
{
	char *rest;
	long index = strtol(text, &rest, 10);
	if (rest == text || *rest || index < 0 || index > UINT8_MAX)
		usage(stderr, EXIT_USAGE);
	return index;
}

static const char *checked_address(int family, const char *text)
{
	struct in6_addr parsed;
	if (inet_pton(family, text, &parsed) != 1)
		usage(stderr, EXIT_USAGE);
	return text;
}

/* Returns whether --list was given. */
static bool parse_command_line(int argc, char **argv)
{
	static const struct option long_options[] = {
		{ .name = "list", .val = 'l' },
		{ .name = "lid", .val = 'L' },
		{ .name = "help", .val = 'h' },
		{ 0 },
	};
	bool list = false;
	int option;

	while ((option = getopt_long(argc, argv, "a:A:d:g:h", long_options, NULL)) != -1) {
		switch (option) {
		case 'l': list = true; break;
		case 'L': options.lid = true; break;
		case 'a': options.ipv4 = checked_address(AF_INET, optarg); break;
		case 'A': options.ipv6 = checked_address(AF_INET6, optarg); break;
		case 'd': options.device = optarg; break;
		case 'g': options.gid_index = parse_gid_index(optarg); break;
		case 'h': usage(stdout, EXIT_SUCCESS);
		default: usage(stderr, EXIT_USAGE);
		}
	}
	if (optind == argc)
		select_cases("");
	for (int i = optind; i < argc; i++) {
		if (!select_cases(argv[i])) {
			fprintf(stderr, "conformance: no case starts with \"%s\"\n", argv[i]);
			exit(EXIT_USAGE);
		}
	}
	return list;
}

static int by_name(const void *left, const void *right)
{
	return strverscmp(((const struct test_case *)left)->name,
			  ((const struct test_case *)right)->name);
}

int main(int argc, char **argv)
{
	int passed = 0, failed = 0;

	qsort(cases, case_count, sizeof(*cases), by_name);
	bool list = parse_command_line(argc, argv);
	prctl(PR_SET_CHILD_SUBREAPER, 1); /* a failed case leaves orphans to reap */
	for (const struct test_case *test = cases; test < cases + case_count; test++) {
		if (!test->selected)
			continue;
		if (list)
			puts(test->name);
		else if (run_case(test))
			passed++;
		else
			failed++;
	}
	if (!list)
		printf("%d passed, %d failed\n", passed, failed);
	return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
