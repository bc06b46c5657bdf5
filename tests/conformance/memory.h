/* What the cases about memory regions share. */
#pragma once

#include "end.h"

/* How much of a region is used, and the seeds of what it holds. */
enum { LENGTH = 20000, BEFORE = 1, WRITTEN, SENT, NEWCOMER };

void *map_at(void *address, size_t length, int protection, int flags, int file);
/* Leaves in the requester's buffer what a READ finds in the offered region. */
void read_back(struct end *end, uint32_t length);
/* Expects BEFORE in the offered region, and leaves WRITTEN there. */
void read_then_overwrite(struct end *end);
