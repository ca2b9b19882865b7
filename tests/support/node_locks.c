/* Preloaded, it gives a process the locks of a network filesystem. With NODE_LOCKS naming a folder, a lock holds only
 * among the processes that name the same one, as on one node of Lustre with `localflock`. Without, there are none. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_FD 4096

static int stand_ins[MAX_FD]; /* for each descriptor, that of the node's own file which is locked in its place */

static int stand_in(int fd)
{
    char path[4096];
    struct stat status;
    if (!getenv("NODE_LOCKS") || fd >= MAX_FD || fstat(fd, &status)) {
        errno = ENOSYS;
        return -1;
    }
    if (!stand_ins[fd]) {
        snprintf(path, sizeof path, "%s/%llu", getenv("NODE_LOCKS"), (unsigned long long)status.st_ino);
        stand_ins[fd] = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    }
    return stand_ins[fd];
}

int flock(int fd, int operation)
{
    return (fd = stand_in(fd)) < 0 ? -1 : syscall(SYS_flock, fd, operation);
}

int fcntl64(int fd, int command, ...)
{
    va_list rest;
    va_start(rest, command);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (command == F_OFD_SETLKW && (fd = stand_in(fd)) < 0)
        return -1;
    return syscall(SYS_fcntl, fd, command, argument);
}

int fcntl(int fd, int command, ...) __attribute__((alias("fcntl64")));

int close(int fd)
{
    if (fd >= 0 && fd < MAX_FD && stand_ins[fd]) {
        syscall(SYS_close, stand_ins[fd]);
        stand_ins[fd] = 0;
    }
    return syscall(SYS_close, fd);
}
