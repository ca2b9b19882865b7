"""What batches are made from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._fields import Writer
from .output import Output


class Segments(NamedTuple):
    """The pieces of documents in each row. Padding follows a row's last piece, and a padding row has no pieces."""

    first: NDArray[np.int64]  # row r has the ends from first[r] up to first[r + 1]
    ends: NDArray[np.int32]  # the column after each segment
    runs_on: NDArray[np.uint8]  # for each row: its last document goes on into the token that follows


class IdCheck(NamedTuple):
    """What rows must pass before the caller gets them."""

    highest: NDArray[np.uint64]  # the highest id that each row may hold
    blame: Callable[["Rows", int], Exception]  # the error for a step that fails


@dataclass
class Rows:
    """The rows of consecutive steps. Padding rows come last, and have ids of -1."""

    tokens: NDArray[Any]  # [steps, batch_size, row_tokens], at the stored width; in stored order rows may overlap
    sample_ids: NDArray[np.int64]  # [steps, batch_size]
    source_ids: NDArray[np.int64]
    segments: Segments | None = None  # None: each row counts as one
    is_view: bool = False  # the tokens lie in a file mapping, `seq_len` apart
    check: IdCheck | None = None  # None once it is made
    # [steps, batch_size, loss_bytes], behind the tokens in their slot: a bit for each token, lowest first, which is set
    # if the token is trained on. None: all are.
    loss_bits: NDArray[np.uint8] | None = None


def loss_bits_in(slot: NDArray[np.uint8], after: int, shape: tuple[int, ...], output: Output) -> Any:
    """The room for the loss bits of rows whose tokens end at the byte `after`, or None if they have none."""
    return np.ndarray((*shape, output.loss_bytes), np.uint8, slot, -(-after // 8) * 8) if output.loss_bytes else None


def num_targets(output: Output, writer: Writer) -> list[int]:
    """The field `num_targets` for each step, or an empty list if it is not asked for."""
    if "num_targets" not in output.fields:
        return []
    counts: list[int] = writer.count_targets(output.loss_pattern).sum(axis=1).tolist()
    return counts
