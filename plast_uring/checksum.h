/* The CRC-32C of each small block of some bytes, on the CPU's own instruction where it has one.
 *
 * The instruction is written as assembly and chosen when the module loads, so the build needs no flag for it. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Part of the format. It is the smallest power of two whose checksums stay below 1% of the data, and what O_DIRECT
 * pads a read to on most disks anyway. */
#define CHECKED_BLOCK 512
#define CRC32C_POLYNOMIAL 0x82F63B78u

#if defined(__x86_64__)
#include <cpuid.h>

static inline int cpu_has_crc(void)
{
    unsigned a, b, c, d;
    return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_SSE4_2);
}

#define CRC_STEP(crc, word) __asm__("crc32q %1, %0" : "+r"(crc) : "rm"(word))
#elif defined(__aarch64__)
#include <sys/auxv.h>

static inline int cpu_has_crc(void)
{
    return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0;
}

#define CRC_STEP(crc, word) __asm__(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word))
#else
#define cpu_has_crc() 0
#define CRC_STEP(crc, word) (void)(word)
#endif

static int crc_in_hardware;
static uint32_t crc_of_byte[256];

__attribute__((constructor)) static void crc_set_up(void)
{
    crc_in_hardware = cpu_has_crc();
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? CRC32C_POLYNOMIAL : 0);
        crc_of_byte[byte] = crc;
    }
}

static inline uint64_t word_at(const char *address)
{
    uint64_t word;
    memcpy(&word, address, sizeof word);
    return word;
}

static inline uint32_t crc_of(const char *data, size_t length)
{
    uint64_t crc = UINT32_MAX;
    size_t done = 0;
    for (; crc_in_hardware && done + 8 <= length; done += 8)
        CRC_STEP(crc, word_at(data + done));
    for (; done < length; done++)
        crc = crc >> 8 ^ crc_of_byte[(crc ^ data[done]) & 255];
    return ~(uint32_t)crc;
}

/* Takes a word of each of four consecutive blocks. Alone, each step would wait for the one before it. */
static inline void crc_four(uint64_t crcs[4], const char *at)
{
    CRC_STEP(crcs[0], word_at(at));
    CRC_STEP(crcs[1], word_at(at + CHECKED_BLOCK));
    CRC_STEP(crcs[2], word_at(at + 2 * CHECKED_BLOCK));
    CRC_STEP(crcs[3], word_at(at + 3 * CHECKED_BLOCK));
}

/* The last block may be short. */
static inline void crc_blocks(const char *data, size_t length, uint32_t *out)
{
    size_t done = 0;
    for (; crc_in_hardware && done + 4 * CHECKED_BLOCK <= length; done += 4 * CHECKED_BLOCK) {
        uint64_t crcs[4] = {UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX};
        for (size_t at = done; at < done + CHECKED_BLOCK; at += 8)
            crc_four(crcs, data + at);
        for (int block = 0; block < 4; block++)
            *out++ = ~(uint32_t)crcs[block];
    }
    for (; done < length; done += CHECKED_BLOCK)
        *out++ = crc_of(data + done, length - done < CHECKED_BLOCK ? length - done : CHECKED_BLOCK);
}

/* How many blocks a range touches. It must not be empty. */
static inline int64_t blocks_touched(int64_t offset, int64_t length)
{
    return (offset + length - 1) / CHECKED_BLOCK - offset / CHECKED_BLOCK + 1;
}

/* A block's CRC is stored XORed with this, so that it fits only at its own place in its own file. */
static inline uint32_t place_mask(uint64_t salt, uint64_t block)
{
    return (uint32_t)((salt + block) * 0x9E3779B97F4A7C15u >> 32);
}
