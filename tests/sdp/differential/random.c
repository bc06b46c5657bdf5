/* The director's choices, from SplitMix64. */
#include "model.h"

static uint64_t state;

void seed_random(uint64_t seed)
{
	state = seed;
}

unsigned below(unsigned bound)
{
	uint64_t mixed = state += 0x9e3779b97f4a7c15;
	mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
	mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
	return (mixed ^ mixed >> 31) % bound;
}

bool one_in(unsigned n)
{
	return below(n) == 0;
}

size_t some_size(size_t most)
{
	size_t bound = most >> below(64 - __builtin_clzl(most));
	return 1 + below(bound);
}
