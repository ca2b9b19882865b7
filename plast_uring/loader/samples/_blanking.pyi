from typing import Any

import numpy as np
from numpy.typing import NDArray

def blank(
    tokens: NDArray[Any],
    loss_bits: NDArray[np.uint8],
    pad_id: int,
    spans: NDArray[np.int64],
    widths: NDArray[np.int64],
    row_bytes: int,
    ranges: NDArray[np.int64],
    guide: NDArray[np.int64],
    shift: int,
) -> None: ...
