from typing import final

import numpy as np
from numpy.typing import NDArray

from ._base import Engine
from ._descriptors import Descriptors
from ._mmap import MmapEngine

@final
class UringEngine(Engine):
    def __new__(
        cls, descriptors: Descriptors, counters: NDArray[np.int64], staging: NDArray[np.uint8], depth: int
    ) -> UringEngine: ...
    @property
    def registered(self) -> bool: ...
    def copy_cached_with(self, mapped: MmapEngine, retry_bytes: int) -> None: ...
    def register_later(self, memory: NDArray[np.uint8], direct_reads: int) -> None: ...
