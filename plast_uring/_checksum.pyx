"""Checksums of small blocks. checksum.h defines them, and files/checksums.py says how they are stored."""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

import numpy as np


cdef extern from "guard.h" nogil:
    void guard_install()
    int guarded_call(void (*function)(void *) noexcept nogil, void *argument)

cdef struct Summing:
    const char *data
    size_t length
    uint32_t *out

BLOCK = CHECKED_BLOCK


cdef void run_summing(void *argument) noexcept nogil:
    cdef const Summing *job = <Summing *>argument
    crc_blocks(job.data, job.length, job.out)


def crcs(const uint8_t[::1] content, bint is_mapped=False):
    """The CRC-32C of each block. Where a mapping cannot be read, those from there on are 0."""
    result = np.zeros((content.shape[0] + CHECKED_BLOCK - 1) // CHECKED_BLOCK, np.uint32)
    cdef uint32_t[::1] out = result
    cdef Summing job = Summing(<const char *>&content[0], content.shape[0], &out[0])
    if is_mapped:
        guard_install()
    with nogil:
        guarded_call(run_summing, &job)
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
