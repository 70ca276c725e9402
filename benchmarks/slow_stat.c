/* Preloaded into a program, this makes each look at a file under in/ or out/ take a millisecond more, as on NFS. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <time.h>

#define SLOW(name, parameters, arguments)                                   \
    int name parameters {                                                   \
        static int (*real) parameters;                                      \
        if (!real) real = dlsym(RTLD_NEXT, #name);                          \
        if (!strncmp(path, "in/", 3) || !strncmp(path, "out/", 4))          \
            nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);        \
        return real arguments;                                              \
    }

/* Programs that were built with glibc before 2.33 call the second kind. */
#define BOTH(name, old)                                                     \
    SLOW(name, (const char *path, void *status), (path, status))            \
    SLOW(old, (int version, const char *path, void *status), (version, path, status))

BOTH(stat, __xstat)
BOTH(stat64, __xstat64)
BOTH(lstat, __lxstat)
BOTH(lstat64, __lxstat64)
