/*
 * The differential test: a seed's random program must observe the same on SDP as on kernel TCP.
 *
 *   differential run SEED                          prints the transcript
 *   differential compare FIRST COUNT LAUNCHER...   compares runs with and without LAUNCHER
 *
 * COUNT may be minutes, as in 30m. With no LAUNCHER, the kernel is compared with itself.
 * In a transcript, p2.1 is a process's thread, and c3 and s3 are a connection's two sockets.
 */
#include "model.h"

int main(int argc, char **argv)
{
	if (argc == 3 && strcmp(argv[1], "run") == 0) {
		run_seed(strtoull(argv[2], NULL, 10));
		return 0;
	}
	if (argc >= 4 && strcmp(argv[1], "compare") == 0)
		return compare(argc - 2, argv + 2);
	/* An actor's new program: its process, and after exec the thread that owes an answer. */
	if (argc >= 3 && strcmp(argv[1], "act") == 0) {
		map_mailboxes();
		if (argc == 4)
			answer((struct actor){ atoi(argv[2]), atoi(argv[3]) });
		become(atoi(argv[2]));
	}
	fputs("usage: differential run SEED | compare FIRST COUNT [LAUNCHER]...\n", stderr);
	return 2;
}
