/* Reading from a file mapping. */
#pragma once
#include <string.h>

#include "../checksum.h"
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
    uint32_t *crcs; /* or NULL. For the blocks that the copy touches, which take in so many bytes before and after it: */
    size_t before;
    size_t after;
};

/* The CRCs are of the copy, as the file may change at any time. Only the rest of its first and last block is not. */
static inline void take_crcs(const struct mapped_copy *copy)
{
    const ptrdiff_t length = copy->length, end = length + copy->after;
    uint32_t *out = copy->crcs;
    for (ptrdiff_t at = -(ptrdiff_t)copy->before; at < end;) {
        ptrdiff_t size = at < 0 ? 0 : (length - at) / CHECKED_BLOCK * CHECKED_BLOCK;
        if (size) {
            crc_blocks(copy->target + at, size, out);
            out += size / CHECKED_BLOCK;
        } else {
            char block[CHECKED_BLOCK];
            size = end - at < CHECKED_BLOCK ? end - at : CHECKED_BLOCK;
            const ptrdiff_t first = at < 0 ? 0 : at, last = at + size < length ? at + size : length;
            memcpy(block, copy->source + at, size);
            memcpy(block + (first - at), copy->target + first, last - first);
            *out++ = crc_of(block, size);
        }
        at += size;
    }
}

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
    __builtin_prefetch(copy.next_source + done, 0, 2);
    memcpy(copy.target + done, copy.source + done, copy.length - done);
    if (copy.crcs) {
        for (size_t ahead = CACHE_LINE; ahead < CHECKED_BLOCK; ahead += CACHE_LINE) {
            __builtin_prefetch(copy.next_source + done + ahead, 0, 2);
            if (copy.before)
                __builtin_prefetch(copy.next_source - ahead, 0, 2);
        }
        take_crcs(&copy);
    }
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

static void run_crcs(void *argument)
{
    const struct mapped_copy *range = argument;
    crc_blocks(range->source, range->length, range->crcs);
}

/* Returns 0, or -1 if the range could not be read. */
static inline int crc_mapped(const char *source, size_t length, uint32_t *out)
{
    struct mapped_copy range = {.source = source, .length = length, .crcs = out};
    return guarded_call(run_crcs, &range);
}

/* Takes the page faults of a range that is not empty. Returns 0, or -1 if it could not be read. */
static inline int touch_mapped(const char *source, size_t length)
{
    struct mapped_copy range = {.source = source, .length = length};
    return guarded_call(run_touch, &range);
}
