/* The hooks that take a variable number of arguments, which stable Rust cannot define. Each only
 * calls the hook that takes a list. No header is needed. */

extern char **environ;
int vdprintf(int fd, const char *format, __builtin_va_list arguments);
int __vdprintf_chk(int fd, int level, const char *format, __builtin_va_list arguments);
int execve(const char *path, char *const arguments[], char *const environment[]);
int execvpe(const char *file, char *const arguments[], char *const environment[]);

#define WITH_ARGUMENTS_AFTER(last, call)     \
    __builtin_va_list arguments;             \
    __builtin_va_start(arguments, last);     \
    int result = call;                       \
    __builtin_va_end(arguments);             \
    return result

int dprintf(int fd, const char *format, ...)
{
    WITH_ARGUMENTS_AFTER(format, vdprintf(fd, format, arguments));
}

int __dprintf_chk(int fd, int level, const char *format, ...)
{
    WITH_ARGUMENTS_AFTER(format, __vdprintf_chk(fd, level, format, arguments));
}

static int exec_list(__typeof__(execve) *exec, const char *path, const char *first,
                     __builtin_va_list rest, int has_environment)
{
    __builtin_va_list counted;
    int count = 1;
    __builtin_va_copy(counted, rest);
    for (const char *word = first; word; word = __builtin_va_arg(counted, const char *))
        count++;
    __builtin_va_end(counted);

    char *words[count];
    words[0] = (char *)first;
    for (int index = 1; index < count; index++)
        words[index] = __builtin_va_arg(rest, char *);
    return exec(path, words, has_environment ? __builtin_va_arg(rest, char **) : environ);
}

int execl(const char *path, const char *first, ...)
{
    WITH_ARGUMENTS_AFTER(first, exec_list(execve, path, first, arguments, 0));
}

int execle(const char *path, const char *first, ...)
{
    WITH_ARGUMENTS_AFTER(first, exec_list(execve, path, first, arguments, 1));
}

int execlp(const char *file, const char *first, ...)
{
    WITH_ARGUMENTS_AFTER(first, exec_list(execvpe, file, first, arguments, 0));
}
