/* Reading from a file mapping. */
#pragma once
#include <string.h>

#include "../guard.h"

#define CACHE_LINE 64
#define SMALLEST_PAGE 4096
#define SHORT_COPY 16384 /* in a longer one the CPU's own prefetcher has time to get going */

struct mapped_copy {
    char *target;
    const char *source;
    size_t length;
    const char *next_target; /* of the copy that follows. These two are only prefetched, so they may point anywhere */
    const char *next_source;
};

/* Both ends of a row are far from the CPU, and its prefetcher stops at every page. So each line that is copied asks
 * for the same line of the next row: that takes a third off the time of memcpy. */
static void run_mapped_copy(void *argument)
{
    const struct mapped_copy copy = *(struct mapped_copy *)argument;
    size_t done = 0;
    for (; copy.length <= SHORT_COPY && done + CACHE_LINE <= copy.length; done += CACHE_LINE) {
        __builtin_prefetch(copy.next_source + done, 0, 2);
        __builtin_prefetch(copy.next_target + done, 1, 2);
        memcpy(copy.target + done, copy.source + done, CACHE_LINE);
    }
    memcpy(copy.target + done, copy.source + done, copy.length - done);
}

/* Returns 0, or -1 if the source could not be read. */
static inline int copy_mapped(struct mapped_copy *copy)
{
    return guarded_call(run_mapped_copy, copy);
}

/* Whether a handler that came later gets SIGBUS before ours. It may end the process, as in a worker of torch. */
static inline int guard_displaced(void)
{
    struct sigaction current;
    return sigaction(SIGBUS, NULL, &current) != 0 || current.sa_sigaction != guard_handler;
}

static void run_touch(void *argument)
{
    const struct mapped_copy *range = argument;
    const volatile char *source = range->source;
    for (size_t i = 0; i < range->length; i += SMALLEST_PAGE)
        (void)source[i];
    (void)source[range->length - 1];
}

/* Takes the page faults of a range that is not empty. Returns 0, or -1 if it could not be read. */
static inline int touch_mapped(const char *source, size_t length)
{
    struct mapped_copy range = {.source = source, .length = length};
    return guarded_call(run_touch, &range);
}
