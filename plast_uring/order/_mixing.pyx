"""Which source stands at a position of a mixture. Saved states depend on this, as they do on _shuffle.pyx.

The sources are the leaves of a balanced tree. Each fork sends a fixed share of what reaches it to the left, spread as
evenly as a line is drawn on a grid, so over any stretch each level is off by less than one row. The fork between
leaves `middle - 1` and `middle` has its share, in units of 2^-63, at `shares[middle]`.

That deal is periodic, so a rank may meet the same sources at every step. With a `key` the line wanders up and down at
random, which gives every position the chances of the weights. Each level is then off by less than three rows.
"""

from libc.stdint cimport UINT64_MAX, int64_t, uint64_t

from ._shuffle cimport Place, Shuffle, fold, mix, parse_shuffle, place_of, sample_at

import numpy as np


cdef extern from * nogil:
    ctypedef unsigned long long wide "unsigned __int128"
    int __builtin_clzll(unsigned long long)

cdef uint64_t ONE = 1ULL << 63

cdef struct Tree:
    const uint64_t *shares
    uint64_t key  # 0 for the straight line


cdef inline uint64_t height(uint64_t key, uint64_t knot) noexcept nogil:
    """At random, from 0 to ONE."""
    return mix(key + knot * 0x9E3779B97F4A7C15ULL) >> 1


cdef inline uint64_t to_the_left(Tree tree, Py_ssize_t fork, uint64_t rows) noexcept nogil:
    """Of the first rows that reach a fork.

    The wandering line is lifted by two random heights. Between two knots one holds still, which makes the lift's
    fraction uniform, and the other slides to a new value, so slowly that a row never adds less than 0 or more than 1.
    """
    cdef uint64_t share = tree.shares[fork], key
    cdef wide line = <wide>rows * share, lift
    if tree.key == 0 or share == 0 or share == ONE:
        return <uint64_t>((line + ONE // 2) >> 63)
    cdef int bits = __builtin_clzll(min(share, ONE - share))  # the knots lie 2^bits rows apart
    cdef uint64_t knot = rows >> bits, past = rows - (knot << bits)
    key = mix(tree.key + fork)
    lift = (<wide>height(key, knot) * ((1ULL << bits) - past) + <wide>height(key, knot + 2) * past) >> bits
    return <uint64_t>((line + lift + height(key, knot + 1)) >> 63) - ((height(key, 0) + height(key, 1)) >> 63)


cdef void deal(Tree tree, Py_ssize_t low, Py_ssize_t high, uint64_t rows, int64_t *out) noexcept nogil:
    cdef Py_ssize_t middle = (low + high) // 2
    cdef uint64_t left
    if middle == low:
        out[low] = rows
    else:
        left = to_the_left(tree, middle, rows)
        deal(tree, low, middle, left, out)
        deal(tree, middle, high, rows - left, out)


def dealt(const uint64_t[::1] shares, uint64_t key, const int64_t[::1] rows):
    """For each entry of `rows`, how many of so many first rows each leaf gets."""
    result = np.empty((rows.shape[0], shares.shape[0]), np.int64)
    cdef int64_t[:, ::1] out = result
    for i in range(rows.shape[0]):
        deal(Tree(&shares[0], key), 0, shares.shape[0], rows[i], &out[i, 0])
    return result


def draw(
    const uint64_t[::1] shares,
    uint64_t key,
    const int64_t[::1] sources,
    const int64_t[:, ::1] offsets,
    uint64_t origin,
    uint64_t start,
    uint64_t stop,
    const uint64_t[::1] source_keys,
    const int64_t[:, :, ::1] editions,
    shuffle,
    uint64_t seed,
    uint64_t block_samples,
    uint64_t lanes,
    uint64_t parts,
    uint64_t first,
    uint64_t stride,
    int64_t[:, :, ::1] out,
):
    """Write the editions and the samples at positions `first + step * stride + row` to `out`, of [2, steps, rows].

    Only rows of the windows from `start` to `stop` are written. The arguments up to there are a `Stage` of mixing.py.
    `editions` has for each source, in rising order: the windows it gave before, the first epoch, its windows, and its
    number.
    """
    cdef Shuffle how = parse_shuffle(shuffle, block_samples, lanes)
    cdef Tree tree = Tree(&shares[0], key)
    cdef Py_ssize_t step, row, low, middle, high, source, i
    cdef uint64_t at, left, window, lane = 0, tracks = offsets.shape[0]
    cdef Place place
    with nogil:
        for step in range(out.shape[1]):
            for row in range(out.shape[2]):
                place = place_of(how, first + step * stride + row, parts, UINT64_MAX)
                if not start <= place.window < stop:
                    continue
                at, low, high = place.window - origin, 0, shares.shape[0]
                if tracks > 1:
                    lane = at % tracks
                    at = at // tracks + lane
                while high - low > 1:
                    middle = (low + high) // 2
                    left = to_the_left(tree, middle, at)
                    if to_the_left(tree, middle, at + 1) > left:
                        at, high = left, middle
                    else:
                        at, low = at - left, middle
                source, i = sources[low], editions.shape[1] - 1
                at = (at + offsets[lane, source]) * tracks + lane
                while i and <uint64_t>editions[source, i, 0] > at:
                    i -= 1
                at -= editions[source, i, 0]
                window = sample_at(
                    how, editions[source, i, 2], fold(seed, source_keys[source]), editions[source, i, 1], at
                )
                out[0, step, row], out[1, step, row] = editions[source, i, 3], window * parts + place.part
