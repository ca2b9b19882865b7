"""Narrowing and joining the ids of many texts, which NumPy would make slow."""

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

ctypedef fused token_t:
    uint16_t
    uint32_t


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


def join(list sources, int64_t bos, int64_t eos, token_t[::1] tokens, int64_t[::1] lengths):
    """Write `[bos] + ids + [eos]` for each source of int64 ids, and its length. A marker of -1 is left out.

    `tokenizers` 1.0 exports ids as a fresh copy. Narrowing each and freeing it at once keeps reusing the same few
    kilobytes, so that the tokenizer's own tables stay in the CPU's cache.
    """
    cdef Py_ssize_t at = 0, number, count, i, markers = (bos >= 0) + (eos >= 0)
    cdef DLTensor *tensor
    cdef const int64_t *ids
    cdef token_t *out
    if lengths.shape[0] != len(sources):
        raise ValueError("there must be a length for each source")
    for number in range(len(sources)):
        capsule = sources[number].__dlpack__()  # owns the ids, and frees them when it goes
        tensor = <DLTensor *>PyCapsule_GetPointer(capsule, "dltensor")
        if tensor.device_type != CPU or tensor.ndim != 1 or tensor.code != SIGNED or tensor.bits != 64:
            raise TypeError("the ids are not a row of int64")
        count = tensor.shape[0]
        if tensor.lanes != 1 or (count > 1 and tensor.strides != NULL and tensor.strides[0] != 1):
            raise TypeError("the ids are not contiguous")
        if count + markers > tokens.shape[0] - at:
            raise ValueError("there are more ids than were announced")
        ids = <const int64_t *>(<char *>tensor.data + tensor.byte_offset)
        out = &tokens[at]
        if bos >= 0:
            out[0] = <token_t>bos
            out += 1
        for i in range(count):
            out[i] = <token_t>ids[i]
        if eos >= 0:
            out[count] = <token_t>eos
        lengths[number] = count + markers
        at += count + markers
        capsule = None
    if at != tokens.shape[0]:
        raise ValueError("there are fewer ids than were announced")
