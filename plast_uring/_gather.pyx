"""Copies of many ranges of bytes, or of bits, in one call."""

from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

import numpy as np


def copy_ranges(
    const uint8_t[::1] source,
    const int64_t[:] offsets,
    const int64_t[:] lengths,
    uint8_t[::1] target,
    const int64_t[:] places,
):
    cdef Py_ssize_t i, count = offsets.shape[0]
    if lengths.shape[0] != count or places.shape[0] != count:
        raise ValueError("the ranges have different shapes")
    for i in range(count):
        if not (
            lengths[i] >= 0
            and 0 <= offsets[i] <= source.shape[0] - lengths[i]
            and 0 <= places[i] <= target.shape[0] - lengths[i]
        ):
            raise ValueError(f"range {i} lies outside its source or its target")
    with nogil:
        for i in range(count):
            memcpy(&target[places[i]], &source[offsets[i]], lengths[i])


def gather_bits(const uint8_t[::1] source, const int64_t[:, ::1] moves, uint64_t[::1] target):
    """Clear the target, and copy ranges of bits into it. Bits count from the lowest.

    A move is a row of (first bit in the source, stride, count, first bit in the target). The stride is 1 for packed
    bits, 8 for bytes that count as set unless they are 0, and 0 for bits that are all set and read from nowhere.
    """
    cdef Py_ssize_t i, j
    cdef int64_t at, stride, left, to, count
    cdef uint64_t bits
    if moves.shape[1] != 4:
        raise ValueError("the moves have the wrong shape")
    with nogil:
        memset(&target[0], 0, 8 * target.shape[0])
        for i in range(moves.shape[0]):
            at, stride, left, to = moves[i, 0], moves[i, 1], moves[i, 2], moves[i, 3]
            if not (
                left >= 0
                and (stride == 0 or stride == 1 or stride == 8)
                and 0 <= at <= 8 * source.shape[0] - left * stride
                and 0 <= to <= 64 * target.shape[0] - left
            ):
                raise ValueError("a move lies outside its source or its target")
            while left:
                count, bits = min(left, 56), 0  # with those skipped in the first byte, they fit a word
                if stride == 0:
                    bits = ~bits
                elif stride == 8:
                    for j in range(count):
                        bits |= <uint64_t>(source[(at >> 3) + j] != 0) << j
                else:
                    if (at >> 3) + 8 <= source.shape[0]:
                        memcpy(&bits, &source[at >> 3], 8)
                    else:
                        memcpy(&bits, &source[at >> 3], source.shape[0] - (at >> 3))
                    bits >>= at & 7
                bits &= (1ULL << count) - 1
                target[to >> 6] |= bits << (to & 63)
                if (to & 63) + count > 64:
                    target[(to >> 6) + 1] |= bits >> (64 - (to & 63))
                at, to, left = at + count * stride, to + count, left - count


# The next two are a few lines of NumPy each, every one of which would have to win the GIL back from the consumer.

def places_as_bits(
    const int64_t[:, ::1] spans,
    const int64_t[::1] source_ids,
    const int64_t[::1] widths,
    int64_t row_bytes,
    int64_t row_bits,
):
    """The same spans, with each one's byte in rows of tokens turned into its bit in rows of a bit for each token."""
    cdef Py_ssize_t i, row
    result = np.empty((spans.shape[0], 3), np.int64)
    cdef int64_t[:, ::1] out = result
    for i in range(spans.shape[0]):
        row = spans[i, 2] // row_bytes
        out[i, 0], out[i, 1] = spans[i, 0], spans[i, 1]
        out[i, 2] = row * row_bits + (spans[i, 2] - row * row_bytes) // widths[source_ids[row]]
    return result


def plan_moves(
    const int64_t[:, ::1] pieces, const int64_t[::1] first_bytes, const int64_t[::1] strides, int64_t first_place
):
    """The spans that read the pieces' masks to `first_place` and on, their bytes in all, and the moves from there.

    A piece is a row of (shard, first token in it, tokens, first bit in the target). Each shard has the byte at which
    its mask begins, and a stride as `gather_bits` takes it.
    """
    cdef Py_ssize_t i, count = 0
    cdef int64_t stride, bit, length, size = 0
    spans, moves = np.empty((pieces.shape[0], 3), np.int64), np.empty((pieces.shape[0], 4), np.int64)
    cdef int64_t[:, ::1] span = spans, move = moves
    for i in range(pieces.shape[0]):
        stride = strides[pieces[i, 0]]
        bit = pieces[i, 1] * stride
        length = ((bit & 7) + pieces[i, 2] * stride + 7) >> 3
        move[i, 0], move[i, 1], move[i, 2], move[i, 3] = 8 * size + (bit & 7), stride, pieces[i, 2], pieces[i, 3]
        if length:
            span[count, 0] = first_bytes[pieces[i, 0]] + (bit >> 3)
            span[count, 1], span[count, 2] = length, first_place + size
            count, size = count + 1, size + length
    return spans[:count], size, moves
