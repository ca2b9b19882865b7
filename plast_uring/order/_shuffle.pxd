from libc.stdint cimport uint64_t

cdef enum Kind:
    STORED
    FULL
    BLOCK

cdef struct Shuffle:
    Kind kind
    uint64_t block_samples
    uint64_t lanes

cdef struct Place:
    uint64_t window  # its position in the order of windows
    uint64_t part


cdef inline uint64_t mix(uint64_t x) noexcept nogil:
    """SplitMix64's output function: a bijection in which each bit of the input reaches each bit of the output."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL
    return x ^ (x >> 31)


cdef inline uint64_t fold(uint64_t key, uint64_t value) noexcept nogil:
    """Derive a key. Unlike a sum, this keeps (seed + 1, epoch) apart from (seed, epoch + 1)."""
    return mix(mix(key + 0x9E3779B97F4A7C15ULL) ^ value)


cdef inline Place place_of(Shuffle shuffle, uint64_t position, uint64_t parts, uint64_t windows) noexcept nogil:
    """Where a row stands in an order of so many windows, each of which is cut into `parts` rows.

    A window's rows follow one another. Under block shuffle they stay in their lane: with 2 lanes and 2 parts, the
    windows A to E give A0 B0 A1 B1, C0 D0 C1 D1, E0 E1.
    """
    if parts == 1:
        return Place(position, 0)
    cdef uint64_t width = shuffle.lanes if shuffle.kind == BLOCK else 1
    cdef uint64_t first = position // (width * parts) * width
    position -= first * parts
    width = min(width, windows - first)
    return Place(first + position % width, position // width)


cdef Shuffle parse_shuffle(shuffle, uint64_t block_samples, uint64_t lanes) except *
cdef uint64_t sample_at(Shuffle shuffle, uint64_t count, uint64_t seed, uint64_t epoch, uint64_t at) noexcept nogil
