from typing import final

import numpy as np
from numpy.typing import NDArray

from ._base import Engine
from ._descriptors import Descriptors

@final
class MmapEngine(Engine):
    def __new__(
        cls, descriptors: Descriptors, counters: NDArray[np.int64], advice: str, depth: int, read_bytes: int = 0
    ) -> MmapEngine: ...
    @property
    def keeps_mappings(self) -> bool: ...
    def view(self, file: int, offset: int, piece: int, stride: int, count: int) -> NDArray[np.uint8]: ...
