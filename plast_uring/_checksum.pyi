from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCK: int

def crcs(content: Any) -> NDArray[np.uint32]: ...
def masked(values: NDArray[np.uint32], salt: int, first_block: int) -> NDArray[np.uint32]: ...
def use_hardware(wanted: bool) -> bool: ...
