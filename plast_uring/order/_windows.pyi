from typing import Any

import numpy as np
from numpy.typing import NDArray

def windows(
    source_ids: NDArray[np.int64],
    sample_ids: NDArray[np.int64],
    first_tokens: NDArray[np.int64],
    input_ends: NDArray[np.int64],
    seq_len: int,
    row_tokens: int,
    row_bytes: int,
) -> tuple[NDArray[np.int64], NDArray[np.int32]]: ...
def unmapped(
    source_ids: NDArray[np.int64],
    spans: NDArray[np.int64],
    row_bytes: int,
    separators: NDArray[np.int64],
    starts: NDArray[np.int64],
    tables: NDArray[np.int64],
) -> set[int]: ...
def segments(
    tokens: NDArray[Any],
    source_ids: NDArray[np.int64],
    spans: NDArray[np.int64],
    row_bytes: int,
    separators: NDArray[np.int64],
    starts: NDArray[np.int64],
    tables: NDArray[np.int64],
    seq_len: int,
) -> int | tuple[NDArray[np.int64], NDArray[np.int32], NDArray[np.uint8]]: ...
