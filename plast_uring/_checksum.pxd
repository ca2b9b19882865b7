from libc.stdint cimport int64_t, uint32_t, uint64_t


cdef extern from "checksum.h" nogil:
    enum:
        CHECKED_BLOCK
    bint crc_in_hardware
    uint32_t crc_of(const char *data, size_t length)
    void crc_blocks(const char *data, size_t length, uint32_t *out)
    int64_t blocks_touched(int64_t offset, int64_t length)
    uint32_t place_mask(uint64_t salt, uint64_t block)
