/*
 * Exports the hooks on the functions whose code registration caches overwrite.
 *
 * Open MPI, UCX and libfabric find `munmap` and its kin with dlsym, and write a jump over what
 * they find. That has to be libc's function, or they would miss the calls that `free` makes.
 * Their replacements use `syscall`, where we still see every call.
 *
 * So each name has two versions. Linked references bind to libc's version, which is the hook.
 * dlsym finds only the default version, whose resolver chooses the answer.
 *
 * The build script defines LIBC_VERSION, LOOKUP_VERSION and NAMES. The hooks are `__wrap_NAME`.
 */
#define _GNU_SOURCE
#include <dlfcn.h>

/* All their arguments and results travel in general registers. */
typedef long hook(long, long, long, long, long, long);

static hook *answer(const char *name, hook *ours)
{
	/* volatile: glibc declares that dlsym does not call back. */
	static __thread volatile int is_asking;

	if (is_asking)
		return ours;
	is_asking = 1;
	hook *first = (hook *)dlsym(RTLD_DEFAULT, name);
	is_asking = 0;
	/* A wrapper stands before us, such as a sanitizer's, and wants the next in the chain. */
	if (first != ours)
		return ours;
	hook *next = (hook *)dlsym(RTLD_NEXT, name);
	return next ? next : ours;
}

#define EXPORT(name)                                                               \
	hook __wrap_##name;                                                        \
	long patchable_linked_##name(long a, long b, long c, long d, long e, long f) \
	{                                                                          \
		return __wrap_##name(a, b, c, d, e, f);                            \
	}                                                                          \
	static hook *resolve_##name(void)                                          \
	{                                                                          \
		return answer(#name, __wrap_##name);                               \
	}                                                                          \
	hook patchable_found_##name __attribute__((ifunc("resolve_" #name)));      \
	__asm__(".symver patchable_linked_" #name ", " #name "@" LIBC_VERSION);    \
	__asm__(".symver patchable_found_" #name ", " #name "@@" LOOKUP_VERSION);

NAMES
