"""The memory that reads land in."""

import copy
from collections.abc import Callable
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .._memory import private_memory
from ..errors import trying_to

PAGE = 4096
_SLOTS = 8
_READERS = _SLOTS // 2  # each needs a slot to fill while its last one waits for the caller
MAX_SLOTS = 32
_MAX_SLOT_BYTES = 2**30  # JAX counts offsets in 32 bits
# On NVMe, kernels from before December 2023 fail a read that begins exactly one page into a registered buffer.
_UNUSED = 2 * PAGE
_MIN_STAGING = 64 * 1024
_MAX_STAGING = 32 * 1024 * 1024


def _whole_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE


def _slot_size(row_bytes: int) -> int:
    return _whole_pages(row_bytes) + PAGE


class Ring:
    """One mapping, allocated once: a staging area, then slots.

    A slot holds the rows of many batches, and has a page to spare so that they may start anywhere in its first one.
    A read that cannot land in its place there, because O_DIRECT pads it or because its rows lie apart in the slot,
    lands in the staging area and is copied on.

    The room for slots is there once for every four `readers`. Their number never changes the size of a slot.
    """

    def __init__(
        self,
        size: int,
        batch_bytes: int,
        allocate: Callable[[int], NDArray[np.uint8]] = private_memory,
        readers: int = 1,
    ) -> None:
        staging = _whole_pages(min(max(size // 8, _MIN_STAGING), _MAX_STAGING))
        self._room = max(size // PAGE * PAGE - staging, 2 * _slot_size(batch_bytes))
        self._rooms = -(-readers // _READERS)
        size = staging + self._rooms * self._room
        with trying_to(f"allocate {size} bytes (ring_size) to read ahead batches of {batch_bytes} bytes"):
            memory = allocate(_UNUSED + size)
        self.size = size
        self.memory = memory
        self.staging = memory[_UNUSED : _UNUSED + staging]
        self._rows = memory[_UNUSED + staging :]
        self._batch_bytes = batch_bytes

    def with_own_staging(self) -> Self:
        """The same slots, for a further reader. Its staging area is smaller, and lies outside the mapping."""
        own, size = copy.copy(self), _whole_pages(max(len(self.staging) // 4, _MIN_STAGING))
        with trying_to(f"allocate {size} bytes for a reader"):
            own.staging = private_memory(size)
        return own

    def slots(self, max_batches: int, together: int = 1) -> tuple[int, list[NDArray[np.uint8]]]:
        """Cut the ring into slots. Returns the batches in each, a multiple of `together` where two such slots fit."""
        max_batches = min(max_batches, _MAX_SLOT_BYTES // self._batch_bytes)
        batches = max(1, min(max_batches, (self._room // _SLOTS - 2 * PAGE) // self._batch_bytes))
        if together <= max_batches and 2 * _slot_size(together * self._batch_bytes) <= self._room:
            batches = max(1, batches // together) * together
        size = _slot_size(batches * self._batch_bytes)
        count = self._rooms * min(self._room // size, MAX_SLOTS)
        return batches, [self._rows[i * size : (i + 1) * size] for i in range(count)]
