/* Preloaded into a program, this makes each look at a file under in/ or out/ take a millisecond more, as on NFS. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <time.h>

#define SLOW(name)                                                          \
    int name(const char *path, void *status) {                              \
        static int (*real)(const char *, void *);                           \
        if (!real) real = dlsym(RTLD_NEXT, #name);                          \
        if (!strncmp(path, "in/", 3) || !strncmp(path, "out/", 4))          \
            nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);        \
        return real(path, status);                                          \
    }

SLOW(stat)
SLOW(stat64)
SLOW(lstat)
SLOW(lstat64)
