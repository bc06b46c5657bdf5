/* Ways to the kernel that a preloaded library does not see. */
#pragma once

#include "sockets.h"

/* An inline system call, as Go, rustix and Zig make them. A failure is a negative errno. */
static inline long raw_call(long number, const long arguments[6])
{
#if defined(__x86_64__)
	register long r10 __asm__("r10") = arguments[3];
	register long r8 __asm__("r8") = arguments[4];
	register long r9 __asm__("r9") = arguments[5];
	__asm__ volatile("syscall"
			 : "+a"(number)
			 : "D"(arguments[0]), "S"(arguments[1]), "d"(arguments[2]), "r"(r10),
			   "r"(r8), "r"(r9)
			 : "rcx", "r11", "memory");
	return number;
#elif defined(__aarch64__)
	register long x8 __asm__("x8") = number;
	register long x0 __asm__("x0") = arguments[0], x1 __asm__("x1") = arguments[1];
	register long x2 __asm__("x2") = arguments[2], x3 __asm__("x3") = arguments[3];
	register long x4 __asm__("x4") = arguments[4], x5 __asm__("x5") = arguments[5];
	__asm__ volatile("svc 0"
			 : "+r"(x0)
			 : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
			 : "memory");
	return x0;
#else
#error "no inline system call is known for this architecture"
#endif
}

#define RAW(name, ...) raw_call(SYS_##name, (const long[6]){ __VA_ARGS__ })
