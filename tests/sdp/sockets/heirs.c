/* A child without the library inherits a socket by its number, with no dup2 to give that away. */
#include "unhooked.h"

static const char STATIC_ECHO[] = "#include <stdlib.h>\n"
				  "#include <unistd.h>\n"
				  "int main(int argc, char **argv) {\n"
				  "	char bytes[4096];\n"
				  "	long got;\n"
				  "	while ((got = read(atoi(argv[2]), bytes, sizeof(bytes))) > 0)\n"
				  "		if (write(atoi(argv[3]), bytes, got) != got)\n"
				  "			return 1;\n"
				  "	return got != 0;\n"
				  "}\n";

static const struct {
	const char *name;
	bool is_static, is_inline, parent_closes;
} heirs[] = {
	{ "static.parent_closes", .is_static = true, .parent_closes = true },
	{ "static.parent_keeps_it", .is_static = true },
	{ "no_environment.parent_closes", .parent_closes = true },
	{ "no_environment.parent_keeps_it", .parent_closes = false },
	{ "inline_execve", .is_inline = true },
};

/* A static program keeps LD_PRELOAD, as one in Go does, and takes no notice of it. */
CASES(exec, heir, heirs)
{
	const char *program = row->is_static ? compiled("-static", STATIC_ECHO) : "/proc/self/exe";
	char **environment = row->is_static ? environ : (char *[]){ NULL };
	struct pair p = busy_pair();
	char number[16], *argv[] = { "heir", "--echo", number, number, NULL };

	snprintf(number, sizeof(number), "%d", p.server);
	CHECKED(fcntl(p.client, F_SETFD, FD_CLOEXEC));
	set_timeout(p.client, SO_RCVTIMEO, PATIENCE);
	send_text(p.client, "first ");
	pid_t child = CHECKED(fork());
	if (child == 0) {
		if (row->is_inline)
			RAW(execve, (long)program, (long)argv, (long)environment);
		else
			execve(program, argv, environment);
		_exit(127);
	}
	if (row->parent_closes)
		close(p.server);
	sleep_for(QUIET);
	send_text(p.client, "second");
	EXPECT_TEXT(p.client, "first second");
	EXPECT_ECHO(p.client);
	CHECKED(shutdown(p.client, SHUT_WR));
	EXPECT_EXIT(child, 0);
}
