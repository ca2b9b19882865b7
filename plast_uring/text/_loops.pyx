"""Counting lines, which NumPy would make slow."""

from libc.string cimport memchr


def count_line_ends(bytes data not None):
    cdef const char *at = data
    cdef const char *end = at + len(data)
    cdef Py_ssize_t count = 0
    while True:
        at = <const char *>memchr(at, 10, end - at)
        if at == NULL:
            return count
        at += 1
        count += 1
