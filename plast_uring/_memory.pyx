"""Mappings that last for as long as any array refers to them."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.errno cimport errno
from posix cimport mman
from posix.unistd cimport getpid

import os

import numpy as np


@cython.final
cdef class Mapping:
    """A buffer with no `close`: dropping the last reference unmaps it, so a view can never dangle."""

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.address, self.size, self.readonly, flags)

    def __dealloc__(self):
        # A forked child does not get the ring, and may have something else at that address.
        if self.address != NULL and self.owner_pid in (0, getpid()):
            with nogil:  # a millisecond or more for each GiB
                mman.munmap(self.address, self.size)


cdef Mapping new_mapping(Py_ssize_t size, int protection, int flags, int fd):
    cdef void *address = mman.mmap(NULL, size, protection, flags, fd, 0)
    cdef int code = errno
    if address == mman.MAP_FAILED:
        raise OSError(code, os.strerror(code))
    cdef Mapping mapping = Mapping()
    mapping.address = <char *>address
    mapping.size = size
    mapping.readonly = not protection & mman.PROT_WRITE
    return mapping


cdef Mapping map_file(int fd, Py_ssize_t size):
    return new_mapping(size, mman.PROT_READ, mman.MAP_SHARED, fd)


def mapped_file(int fd, Py_ssize_t size):
    """Unlike the standard library's, this mapping keeps no descriptor open."""
    return np.frombuffer(map_file(fd, size), np.uint8)


def sparse_zeros(shape, dtype):
    """An array that takes memory only for the pages that are written. NumPy's own may take 2 MiB for each."""
    cdef Py_ssize_t count = np.prod(shape)
    cdef Mapping mapping = new_mapping(
        max(1, count * np.dtype(dtype).itemsize),
        mman.PROT_READ | mman.PROT_WRITE,
        mman.MAP_PRIVATE | mman.MAP_ANONYMOUS | mman.MAP_NORESERVE,
        -1,
    )
    mman.madvise(mapping.address, mapping.size, mman.MADV_NOHUGEPAGE)
    return np.frombuffer(mapping, dtype, count).reshape(shape)


def private_memory(Py_ssize_t size):
    """Page-aligned memory for the kernel to read into. Forking during an O_DIRECT read could corrupt other memory."""
    cdef Mapping mapping = new_mapping(
        size, mman.PROT_READ | mman.PROT_WRITE, mman.MAP_PRIVATE | mman.MAP_ANONYMOUS, -1
    )
    mapping.owner_pid = getpid()
    mman.madvise(mapping.address, size, mman.MADV_DONTFORK)
    mman.madvise(mapping.address, size, mman.MADV_HUGEPAGE)  # fewer pages to pin for each read
    return np.frombuffer(mapping, np.uint8)
