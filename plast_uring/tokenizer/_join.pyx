"""Loops over the characters and the ids of many texts, which NumPy would make slow."""

from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_KIND
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

ctypedef fused token_t:
    uint16_t
    uint32_t

ctypedef fused id_t:
    uint32_t
    int64_t


cdef struct DLTensor:  # as DLPack lays it out, at the start of what a "dltensor" capsule points to
    void *data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t *shape
    int64_t *strides
    uint64_t byte_offset


cdef enum:
    CPU = 1
    SIGNED = 0


cdef inline token_t *put(
    token_t *out, token_t *end, const id_t *ids, int64_t count, int64_t bos, int64_t eos
) except NULL:
    """Write `[bos] + ids + [eos]`, and give the place after that. A marker of -1 is left out."""
    cdef int64_t i
    if count < 0 or count + (bos >= 0) + (eos >= 0) > end - out:
        raise ValueError("there are more ids than were announced")
    if bos >= 0:
        out[0] = <token_t>bos
        out += 1
    for i in range(count):
        out[i] = <token_t>ids[i]
    if eos >= 0:
        out[count] = <token_t>eos
    return out + count + (eos >= 0)


def join_flat(const uint32_t[::1] ids, const int64_t[::1] counts, int64_t bos, int64_t eos, token_t[::1] tokens):
    """Fill `tokens` with a document for each text that has ids. Those of all texts lie back to back."""
    cdef Py_ssize_t at = 0, number
    if not tokens.shape[0]:
        return
    cdef token_t *out = &tokens[0]
    cdef token_t *end = out + tokens.shape[0]
    for number in range(counts.shape[0]):
        if counts[number] > ids.shape[0] - at:
            raise ValueError("there are fewer ids than were announced")
        if counts[number]:
            out = put(out, end, &ids[at], counts[number], bos, eos)
            at += counts[number]
    if out != end:
        raise ValueError("there are fewer ids than were announced")


def join_exported(list sources, const int64_t[::1] counts, int64_t bos, int64_t eos, token_t[::1] tokens):
    """Like `join_flat`, from a DLPack source of int64 ids for each text that has any.

    `tokenizers` 1.0 exports ids as a fresh copy. Narrowing each and freeing it at once keeps reusing the same few
    kilobytes, so that the tokenizer's own tables stay in the CPU's cache.
    """
    cdef Py_ssize_t number
    cdef DLTensor *tensor
    if counts.shape[0] != len(sources):
        raise ValueError("there must be a count for each source")
    if not tokens.shape[0]:
        return
    cdef token_t *out = &tokens[0]
    cdef token_t *end = out + tokens.shape[0]
    for number in range(len(sources)):
        if not counts[number]:
            continue
        capsule = sources[number].__dlpack__()  # owns the ids, and frees them when it goes
        tensor = <DLTensor *>PyCapsule_GetPointer(capsule, "dltensor")
        if tensor.device_type != CPU or tensor.ndim != 1 or tensor.code != SIGNED or tensor.bits != 64:
            raise TypeError("the ids are not a row of int64")
        if tensor.lanes != 1 or (tensor.shape[0] > 1 and tensor.strides != NULL and tensor.strides[0] != 1):
            raise TypeError("the ids are not contiguous")
        out = put(out, end, <const int64_t *>(<char *>tensor.data + tensor.byte_offset), tensor.shape[0], bos, eos)
        capsule = None
    if out != end:
        raise ValueError("there are fewer ids than were announced")


def with_any_of(list texts, const uint8_t[::1] wanted):
    """The numbers of the texts that have a character whose entry in `wanted` is set. Those below 256 never count."""
    cdef Py_ssize_t number, length
    cdef bint found
    if wanted.shape[0] != 0x110000:
        raise ValueError("there must be an entry for each code point")
    numbers = []
    for number in range(len(texts)):
        text = <str?>texts[number]
        length = len(text)
        if PyUnicode_KIND(text) == 1:
            continue
        if PyUnicode_KIND(text) == 2:
            found = has_any(<const uint16_t *>PyUnicode_DATA(text), length, &wanted[0])
        else:
            found = has_any(<const uint32_t *>PyUnicode_DATA(text), length, &wanted[0])
        if found:
            numbers.append(number)
    return numbers


cdef bint has_any(const token_t *characters, Py_ssize_t length, const uint8_t *wanted) noexcept:
    cdef Py_ssize_t start = 0, i, stop
    cdef token_t bits
    while start < length:
        stop, bits = min(start + 128, length), 0
        for i in range(start, stop):  # the compiler vectorizes this, and most stretches need no more
            bits |= characters[i]
        if bits > 255:
            for i in range(start, stop):
                if wanted[characters[i]]:
                    return True
        start = stop
    return False
