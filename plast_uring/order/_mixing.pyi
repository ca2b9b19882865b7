import numpy as np
from numpy.typing import NDArray

def dealt(shares: NDArray[np.uint64], key: int, rows: NDArray[np.int64]) -> NDArray[np.int64]: ...
def draw(
    shares: NDArray[np.uint64],
    key: int,
    sources: NDArray[np.int64],
    offsets: NDArray[np.int64],
    origin: int,
    start: int,
    stop: int,
    source_keys: NDArray[np.uint64],
    editions: NDArray[np.int64],
    shuffle: str | bool,
    seed: int,
    block_samples: int,
    lanes: int,
    parts: int,
    first: int,
    stride: int,
    out: NDArray[np.int64],
) -> None: ...
