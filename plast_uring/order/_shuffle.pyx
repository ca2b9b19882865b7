"""Which sample stands at a position.

Saved states depend on every constant and operation here and in the .pxd: a seed must give the same order for ever.
"""

from libc.stdint cimport int64_t, uint64_t

import numpy as np

cdef enum Purpose:  # keeps the keys of one epoch apart
    SAMPLES = 1
    BLOCKS = 2
    INSIDE_BLOCK = 3
    LONG_PIECES = 4
    SHORT_PIECES = 5
    INSIDE_PIECE = 6
    ROTATION = 7

cdef uint64_t GOLDEN = 0x9E3779B97F4A7C15ULL


cdef extern from *:
    int __builtin_clzll(unsigned long long) nogil


cdef uint64_t permute(uint64_t index, uint64_t count, uint64_t key) noexcept nogil:
    """A keyed bijection of range(count): a Feistel network on the next power of two, repeated until it lands inside.

    The halves are added, not XORed, because XOR yields only even permutations. Narrow halves mix slowly, so small
    ranges get more rounds.
    """
    if count < 2:
        return 0
    cdef int bits = max(4, 64 - __builtin_clzll(count - 1))
    cdef int low_bits = bits // 2
    cdef int double_rounds = 12 if bits < 12 else 4
    cdef uint64_t low_mask = (1ULL << low_bits) - 1
    cdef uint64_t high_mask = (1ULL << (bits - low_bits)) - 1
    cdef uint64_t low, high, round_key
    while True:
        low = index & low_mask
        high = index >> low_bits
        round_key = key
        for _ in range(double_rounds):
            round_key += GOLDEN
            high = (high + mix(round_key ^ low)) & high_mask
            round_key += GOLDEN
            low = (low + mix(round_key ^ high)) & low_mask
        index = (high << low_bits) | low
        if index < count:
            return index


cdef uint64_t in_blocks(
    uint64_t position, uint64_t count, uint64_t block_samples, uint64_t lanes, uint64_t key
) noexcept nogil:
    """Block shuffle. In each turn every lane is dealt one of the permuted blocks.

    The blocks seldom divide evenly among the lanes. The samples of those left over, and of the short block at the end
    of the data, are shared out equally, so that all lanes end together. With 23 samples, blocks of 4 and 2 lanes, each
    lane gets two of the five whole blocks. Of the other 7 samples, one lane gets a piece of 4 and the other of 3.
    """
    cdef uint64_t blocks = count // block_samples
    cdef uint64_t turns = blocks // lanes
    cdef uint64_t lane = position % lanes
    cdef uint64_t along = position // lanes
    cdef uint64_t block, dealt, rest, length, long_pieces, start, place
    if along // block_samples < turns:
        block = permute(along // block_samples * lanes + lane, blocks, fold(key, BLOCKS))
        place = permute(along % block_samples, block_samples, fold(fold(key, INSIDE_BLOCK), block))
        return block * block_samples + place

    dealt = turns * lanes * block_samples
    rest = count - dealt
    length = rest // lanes
    long_pieces = rest % lanes
    if lane < long_pieces:
        length += 1
        start = permute(lane, long_pieces, fold(key, LONG_PIECES)) * length
    else:
        start = long_pieces * (length + 1)
        start += permute(lane - long_pieces, lanes - long_pieces, fold(key, SHORT_PIECES)) * length
    place = start + permute(along - turns * block_samples, length, fold(fold(key, INSIDE_PIECE), lane))
    # The rotation moves the cuts, and so the samples that drop_last leaves out, from epoch to epoch.
    place = dealt + (place + fold(key, ROTATION) % rest) % rest
    if place // block_samples == blocks:
        return place
    return permute(place // block_samples, blocks, fold(key, BLOCKS)) * block_samples + place % block_samples


cdef Shuffle parse_shuffle(shuffle, uint64_t block_samples, uint64_t lanes) except *:
    if block_samples == 0 or lanes == 0:
        raise ValueError("block_samples and lanes must be positive")
    return Shuffle({False: STORED, "full": FULL, "block": BLOCK}[shuffle], block_samples, lanes)


cdef uint64_t sample_at(Shuffle shuffle, uint64_t count, uint64_t seed, uint64_t epoch, uint64_t at) noexcept nogil:
    """A position past the end of the epoch lies in a later one."""
    cdef uint64_t key = fold(seed, epoch + at // count)
    if shuffle.kind == FULL:
        return permute(at % count, count, fold(key, SAMPLES))
    if shuffle.kind == BLOCK:
        return in_blocks(at % count, count, shuffle.block_samples, shuffle.lanes, key)
    return at % count


def sample_ids(
    shuffle,
    uint64_t count,
    uint64_t seed,
    uint64_t block_samples,
    uint64_t lanes,
    uint64_t epoch,
    uint64_t first,
    Py_ssize_t steps,
    Py_ssize_t rows,
    uint64_t stride,
    bint repeat,
):
    """The samples at positions `first + step * stride + row`, as an array of [steps, rows].

    A position past the end of the epoch lies in a later one if `repeat` is set, and gives -1 otherwise.
    """
    if count == 0:
        raise ValueError("count must be positive")
    cdef Shuffle how = parse_shuffle(shuffle, block_samples, lanes)
    result = np.empty((steps, rows), np.int64)
    cdef int64_t[:, ::1] out = result
    cdef Py_ssize_t step, row
    cdef uint64_t position
    with nogil:
        for step in range(steps):
            for row in range(rows):
                position = first + step * stride + row
                if position >= count and not repeat:
                    out[step, row] = -1
                else:
                    out[step, row] = sample_at(how, count, seed, epoch, position)
    return result


def draw(
    const int64_t[::1] first_epochs,
    const int64_t[:, :, ::1] editions,
    shuffle,
    uint64_t seed,
    uint64_t block_samples,
    uint64_t lanes,
    uint64_t parts,
    uint64_t epoch,
    uint64_t first,
    Py_ssize_t steps,
    Py_ssize_t rows,
    uint64_t stride,
    bint repeat,
):
    """Like `sample_ids`, over sources that are laid end to end and may grow. Returns the editions and the samples.

    From `first_epochs[i]` on, `editions[i]` has for each source: the windows up to its end, its rows, and its number.
    """
    cdef Shuffle how = parse_shuffle(shuffle, block_samples, lanes)
    result = np.full((2, steps, rows), -1, np.int64)
    cdef int64_t[:, :, ::1] out = result
    cdef Py_ssize_t step, row, source, i = 0, last = first_epochs.shape[0] - 1, sources = editions.shape[1]
    cdef uint64_t position, windows, epochs, passed = 0
    cdef int64_t window, sample
    cdef Place place
    with nogil:
        for step in range(steps):
            for row in range(rows):
                position = first + step * stride + row - passed
                while True:
                    while i < last and <uint64_t>first_epochs[i + 1] <= epoch:
                        i += 1
                    windows = editions[i, sources - 1, 0]
                    if position < windows * parts or not repeat:
                        break
                    epochs = position // (windows * parts)
                    if i < last:
                        epochs = min(epochs, first_epochs[i + 1] - epoch)
                    epoch += epochs
                    passed += epochs * windows * parts
                    position -= epochs * windows * parts
                if position >= windows * parts:
                    continue
                place = place_of(how, position, parts, windows)
                window, source = sample_at(how, windows, seed, epoch, place.window), 0
                while editions[i, source, 0] <= window:
                    source += 1
                sample = (window - (editions[i, source - 1, 0] if source else 0)) * parts + place.part
                if sample < editions[i, source, 1]:
                    out[0, step, row], out[1, step, row] = editions[i, source, 2], sample
    return result[0], result[1]
