from typing import Any

import numpy as np
from numpy.typing import NDArray

def join(sources: list[Any], bos: int, eos: int, tokens: NDArray[Any], lengths: NDArray[np.int64]) -> None: ...
