"""Checksums of small blocks. checksum.h defines them, and files/checksums.py says how they are stored."""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

import numpy as np

cdef enum:
    LONG_BYTES = 4 * 1024 * 1024  # for less, getting the GIL back may take longer than the work

BLOCK = CHECKED_BLOCK


def crcs(const uint8_t[::1] content):
    """The CRC-32C of each block. The last may be short."""
    result = np.empty((content.shape[0] + CHECKED_BLOCK - 1) // CHECKED_BLOCK, np.uint32)
    cdef uint32_t[::1] out = result
    if content.shape[0] < LONG_BYTES:
        crc_blocks(<const char *>&content[0], content.shape[0], &out[0])
    else:
        with nogil:
            crc_blocks(<const char *>&content[0], content.shape[0], &out[0])
    return result


def masked(const uint32_t[::1] values, uint64_t salt, int64_t first_block):
    """The CRCs of consecutive blocks as they are stored; or, given those, the CRCs."""
    result = np.empty(values.shape[0], np.uint32)
    cdef uint32_t[::1] out = result
    cdef Py_ssize_t i
    for i in range(values.shape[0]):
        out[i] = values[i] ^ place_mask(salt, first_block + i)
    return result


def use_hardware(bint wanted):
    """For tests of the code that other CPUs run. Returns the setting before, which alone may be turned on again."""
    global crc_in_hardware
    before, crc_in_hardware = crc_in_hardware, wanted
    return before
