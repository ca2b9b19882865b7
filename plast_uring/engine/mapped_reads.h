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

/* Both ends of a row are far from the CPU, and its prefetcher stops at every page. So each line that is copied asks
 * for the same line of the next row: that takes a third off the time of memcpy. */
static inline void copy_line(const struct mapped_copy *copy, size_t at)
{
    __builtin_prefetch(copy->next_source + at, 0, 2);
    __builtin_prefetch(copy->next_target + at, 1, 2);
    memcpy(copy->target + at, copy->source + at, CACHE_LINE);
}

/* As `crc_blocks`, but between the lines of a copy, so that the CRCs are taken while the CPU waits for memory. */
static inline void copy_four_blocks(const struct mapped_copy *copy, size_t first, uint32_t *out)
{
    uint64_t crcs[4] = {UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX};
    for (size_t line = first; line < first + CHECKED_BLOCK; line += CACHE_LINE) {
        for (int block = 0; block < 4; block++)
            copy_line(copy, line + block * CHECKED_BLOCK);
        for (size_t at = line; at < line + CACHE_LINE; at += 8)
            crc_four(crcs, copy->target + at);
    }
    for (int block = 0; block < 4; block++)
        out[block] = ~(uint32_t)crcs[block];
}

/* The CRCs are of the copy, and not of the file, which may change at any time. */
static inline void copy_with_crcs(const struct mapped_copy *copy)
{
    const ptrdiff_t length = copy->length, end = length + copy->after;
    uint32_t *out = copy->crcs;
    for (ptrdiff_t at = -(ptrdiff_t)copy->before; at < end; at += CHECKED_BLOCK, out++) {
        if (crc_in_hardware && at >= 0 && at + 4 * CHECKED_BLOCK <= length) {
            copy_four_blocks(copy, at, out);
            at += 3 * CHECKED_BLOCK, out += 3;
            continue;
        }
        char block[CHECKED_BLOCK]; /* the copy may want only a part of it */
        const ptrdiff_t size = end - at < CHECKED_BLOCK ? end - at : CHECKED_BLOCK;
        const ptrdiff_t first = at < 0 ? 0 : at, last = at + size < length ? at + size : length;
        for (ptrdiff_t line = 0; line < size; line += CACHE_LINE)
            __builtin_prefetch(copy->next_source + at + line, 0, 2);
        memcpy(block, copy->source + at, size);
        memcpy(copy->target + first, block + (first - at), last - first);
        *out = crc_of(block, size);
    }
}

static void run_mapped_copy(void *argument)
{
    const struct mapped_copy copy = *(struct mapped_copy *)argument;
    size_t done = 0;
    if (copy.crcs) {
        copy_with_crcs(&copy);
        return;
    }
    for (; copy.length <= SHORT_COPY && done + CACHE_LINE <= copy.length; done += CACHE_LINE)
        copy_line(&copy, done);
    __builtin_prefetch(copy.next_source + done, 0, 2);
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
