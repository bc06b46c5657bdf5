/* A library with memory to register, which its destructor fills. */
#include <string.h>

char data[1 << 20];

__attribute__((destructor)) static void fill(void)
{
	memset(data, 0x33, sizeof(data));
}
