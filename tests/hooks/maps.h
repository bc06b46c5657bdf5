/* What the kernel says of the process's mappings. */
#pragma once

#include "../support/loopback.h"

static inline int mappings_of(const char *file)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	char line[512];
	int count = 0;
	while (fgets(line, sizeof(line), maps))
		count += strstr(line, file) != NULL;
	fclose(maps);
	return count;
}
