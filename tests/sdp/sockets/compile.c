/* Programs and plug-ins that must be linked otherwise than the suite is. */
#include "sockets.h"

const char *compiled(const char *flags, const char *source)
{
	char file[] = "/tmp/softib-sockets-XXXXXX", *command, *path;

	close(CHECKED(mkstemp(file)));
	CHECKED(asprintf(&command, "cc %s -x c - -o %s", flags, file));
	FILE *compiler = CREATED(popen(command, "w"));
	fputs(source, compiler);
	int status = pclose(compiler), fd = open(file, O_RDONLY | O_CLOEXEC);
	unlink(file);
	free(command);
	EXPECT_EQ(status, 0);
	CHECKED(asprintf(&path, "/proc/self/fd/%d", CHECKED(fd)));
	return path;
}
