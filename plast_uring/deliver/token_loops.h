/* The loops that touch every token. They are in C so that each can be compiled twice, with and without AVX2:
 * the dynamic linker picks one, and a wheel stays portable. Widths are in bytes, and ids are taken as unsigned. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) && defined(__GLIBC__) && defined(__has_attribute)
#if __has_attribute(target_clones)
#define ALSO_AVX2 __attribute__((unused, target_clones("avx2", "default")))
#endif
#endif
#ifndef ALSO_AVX2
#define ALSO_AVX2 __attribute__((unused))
#endif

#define FOR_EACH_WIDTH(DO, OTHER) DO(uint8_t, OTHER) DO(uint16_t, OTHER) DO(uint32_t, OTHER) DO(uint64_t, OTHER)

#define CACHE_LINE 64

#define CONVERT(TO, FROM)                                                 \
    if (from_width == sizeof(FROM) && to_width == sizeof(TO)) {           \
        const size_t line = CACHE_LINE / sizeof(FROM);                    \
        size_t i = 0;                                                     \
        for (; i + line <= count; i += line) {                            \
            __builtin_prefetch((void *)((uintptr_t)next + i * sizeof(FROM))); \
            for (size_t j = 0; j < line; j++)                             \
                ((TO *)to)[i + j] = (TO)((const FROM *)from)[i + j];      \
        }                                                                 \
        for (; i < count; i++)                                            \
            ((TO *)to)[i] = (TO)((const FROM *)from)[i];                  \
    }

/* A disk or another core wrote the ids, so they come from far away: the `next` ones are fetched line by line while
 * these are stored. It may point anywhere. */
ALSO_AVX2 static void convert_ids(
    const void *restrict from, size_t from_width, void *restrict to, size_t to_width, size_t count, const void *next)
{
    FOR_EACH_WIDTH(CONVERT, uint8_t)
    FOR_EACH_WIDTH(CONVERT, uint16_t)
    FOR_EACH_WIDTH(CONVERT, uint32_t)
    FOR_EACH_WIDTH(CONVERT, uint64_t)
}

#define FILL(ID, VALUE)                    \
    if (width == sizeof(ID))               \
        for (size_t i = 0; i < count; i++) \
            ((ID *)to)[i] = (ID)(VALUE);

ALSO_AVX2 static void fill_ids(void *to, size_t width, size_t count, int64_t value)
{
    FOR_EACH_WIDTH(FILL, value)
}

/* 0, 1, 2 and so on. */
ALSO_AVX2 static void count_ids(void *to, size_t width, size_t count)
{
    FOR_EACH_WIDTH(FILL, i)
}

/* Bit i of a row's loss bits, which are whole 64-bit words, and the 63 after it. Those past `words` are 0. */
static inline uint64_t bits_from(const uint64_t *bits, size_t words, size_t i)
{
    const size_t word = i / 64, shift = i % 64;
    return bits[word] >> shift | (shift && word + 1 < words ? bits[word + 1] << (64 - shift) : 0);
}

#define FILL_UNSET(ID, UNUSED)                                                                 \
    if (width == sizeof(ID))                                                                   \
        for (size_t at = 0; at < count; at += 64) {                                            \
            ID *const own = (ID *)to + at;                                                     \
            uint64_t unset = ~bits_from(bits, words, first + at);                              \
            if (count - at < 64)                                                               \
                unset &= ((uint64_t)1 << (count - at)) - 1;                                    \
            if (unset == ~(uint64_t)0)                                                         \
                for (size_t i = 0; i < 64; i++)                                                \
                    own[i] = (ID)value;                                                        \
            else                                                                               \
                while (unset) { /* a run at a time: adding its lowest bit carries to its end */ \
                    const uint64_t carried = unset + (unset & -unset);                         \
                    const size_t stop = carried ? (size_t)__builtin_ctzll(carried) : 64;       \
                    for (size_t i = __builtin_ctzll(unset); i < stop; i++)                     \
                        own[i] = (ID)value;                                                    \
                    unset &= carried;                                                          \
                }                                                                              \
        }

/* Writes `value` to each of `count` places whose bit, counted from `first`, is 0. */
ALSO_AVX2 static void fill_unset(
    void *to, size_t width, size_t count, int64_t value, const uint64_t *bits, size_t words, size_t first)
{
    FOR_EACH_WIDTH(FILL_UNSET, )
}

ALSO_AVX2 static size_t count_set(size_t count, const uint64_t *bits, size_t words, size_t first)
{
    size_t total = 0;
    for (size_t at = 0; at < count; at += 64)
        total += __builtin_popcountll(bits_from(bits, words, first + at) << (count - at < 64 ? 64 - (count - at) : 0));
    return total;
}

/* It has no early exit, so that it becomes vector instructions. */
#define ANY_ABOVE(ID, UNUSED)                                               \
    if (width == sizeof(ID) && highest < (ID)-1) {                          \
        ID most = 0;                                                        \
        for (size_t i = 0; i < count; i++)                                  \
            most = ((const ID *)ids)[i] > most ? ((const ID *)ids)[i] : most; \
        return most > highest;                                              \
    }

ALSO_AVX2 static int any_id_above(const void *ids, size_t width, size_t count, uint64_t highest)
{
    FOR_EACH_WIDTH(ANY_ABOVE, )
    return 0;
}
