import numpy as np
from numpy.typing import NDArray

def copy_ranges(
    source: NDArray[np.uint8],
    offsets: NDArray[np.int64],
    lengths: NDArray[np.int64],
    target: NDArray[np.uint8],
    places: NDArray[np.int64],
) -> None: ...
def gather_bits(source: NDArray[np.uint8], moves: NDArray[np.int64], target: NDArray[np.uint64]) -> None: ...
