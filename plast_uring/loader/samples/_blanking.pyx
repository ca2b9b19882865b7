"""Turning the tokens that are left out into padding."""

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset

ctypedef fused token_t:
    uint8_t
    uint16_t
    uint32_t
    uint64_t


def blank(
    token_t[:, :, :] tokens,
    uint8_t[:, :, ::1] loss_bits,
    uint64_t pad_id,
    const int64_t[:, :] spans,
    const int64_t[::1] widths,
    int64_t row_bytes,
    const int64_t[:, ::1] ranges,
    const int64_t[::1] guide,
    int shift,
):
    """Wherever spans meet ranges, write `pad_id` and clear the loss bits.

    The next token of the row loses its bit too, or it would be predicted from padding.

    A span is a row of (first token, tokens, byte among the rows), and `widths` has the bytes of a token in each row.
    A range is a row of (first token, end). `guide[i]` is the first range that ends after the token `i << shift`.
    """
    cdef Py_ssize_t i, at, row, batch_size = tokens.shape[1], columns = tokens.shape[2]
    cdef int64_t start, stop, offset, first, end, column
    cdef token_t *line
    if loss_bits.shape[0] != tokens.shape[0] or loss_bits.shape[1] != batch_size or 8 * loss_bits.shape[2] < columns:
        raise ValueError("the loss bits do not fit the tokens")
    if widths.shape[0] != tokens.shape[0] * batch_size or (columns > 1 and tokens.strides[2] != sizeof(token_t)):
        raise ValueError("the rows have the wrong shape")
    with nogil:
        for i in range(spans.shape[0]):
            start, stop, row = spans[i, 0], spans[i, 0] + spans[i, 1], spans[i, 2] // row_bytes
            if not (0 <= start <= stop <= ranges[ranges.shape[0] - 1, 0] and 0 <= row < widths.shape[0]):
                raise ValueError("a span lies outside the data or the rows")
            offset = spans[i, 2] % row_bytes // widths[row] - start
            if start + offset < 0 or stop + offset > columns:
                raise ValueError("a span lies outside its row")
            at, line = guide[start >> shift], &tokens[row // batch_size, row % batch_size, 0]
            while ranges[at, 0] < stop:
                first, end = max(start, ranges[at, 0]) + offset, min(stop, ranges[at, 1]) + offset
                at += 1
                if first < end:
                    for column in range(first, end):
                        line[column] = <token_t>pad_id
                    clear(&loss_bits[row // batch_size, row % batch_size, 0], first, min(end + 1, columns))


cdef inline void clear(uint8_t *bits, int64_t first, int64_t end) noexcept nogil:
    cdef int64_t last = (end - 1) >> 3
    cdef uint8_t below = (1 << (first & 7)) - 1, above = 0xFE << ((end - 1) & 7)
    if first >> 3 == last:
        bits[last] &= below | above
    else:
        bits[first >> 3] &= below
        memset(bits + (first >> 3) + 1, 0, last - (first >> 3) - 1)
        bits[last] &= above
