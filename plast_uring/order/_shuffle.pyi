import numpy as np
from numpy.typing import NDArray

def sample_ids(
    shuffle: str | bool,
    count: int,
    seed: int,
    block_samples: int,
    lanes: int,
    epoch: int,
    first: int,
    steps: int,
    rows: int,
    stride: int,
    repeat: bool,
) -> NDArray[np.int64]: ...
def draw(
    first_epochs: NDArray[np.int64],
    editions: NDArray[np.int64],
    shuffle: str | bool,
    seed: int,
    block_samples: int,
    lanes: int,
    parts: int,
    epoch: int,
    first: int,
    steps: int,
    rows: int,
    stride: int,
    repeat: bool,
) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...
