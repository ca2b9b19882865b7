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
def places_as_bits(
    spans: NDArray[np.int64], source_ids: NDArray[np.int64], widths: NDArray[np.int64], row_bytes: int, row_bits: int
) -> NDArray[np.int64]: ...
def plan_moves(
    pieces: NDArray[np.int64], first_bytes: NDArray[np.int64], strides: NDArray[np.int64], first_place: int
) -> tuple[NDArray[np.int64], int, NDArray[np.int64]]: ...
