"""Rows of ids from an iterable, for `tokenizer=None`.

To reach the workers by the same path as text, each row is packed into a string: its ids as uint32, read as Latin-1.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import ArgumentTypeError
from . import base
from .base import RowProblem, TextBatch

COLUMN = "input_ids"


class IdRows:
    def __init__(self, inputs: Any) -> None:
        is_iterable = hasattr(inputs, "__iter__") or hasattr(inputs, "__getitem__")
        if not is_iterable or isinstance(inputs, str | bytes | Mapping | set | frozenset) or hasattr(inputs, "columns"):
            raise ArgumentTypeError(
                f"with tokenizer=None, inputs must be an iterable of rows of ids, not {type(inputs).__name__}. "
                "For text, pass a tokenizer. For files of tokens, use open_dataset or `plast-uring convert`."
            )
        self.rows: Iterator[Any] = iter(inputs)
        self.highest_id = 0  # so far

    def batches(self, column: str | None, max_id: int) -> Iterator[TextBatch]:
        def document(number: int, row: Any) -> base.Row:
            try:
                return number, self._text(row, column or COLUMN, max_id)
            except RowProblem as problem:
                return problem.at(number)

        return (lazy.parse() for lazy in base.gather(itertools.starmap(document, enumerate(self.rows, 1)), lambda: 0))

    def _text(self, row: Any, column: str, max_id: int) -> str:
        if isinstance(row, Mapping):
            if column not in row:
                raise RowProblem(
                    f"it has no field {column!r}", "Fix or remove it, or pass the field with the ids as text_column"
                )
            row = row[column]
        try:
            ids = np.asarray(row)
        except (ValueError, TypeError):
            ids = np.asarray(None)
        if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            raise RowProblem("it is not a flat row of integers", "Fix or remove it; for text, pass a tokenizer")
        low, high = (int(ids.min()), int(ids.max())) if len(ids) else (0, 0)
        if low < 0 or high > max_id:
            raise RowProblem(
                f"it has the id {low if low < 0 else high}, and the dataset's dtype holds only 0 to {max_id}"
            )
        if 4 * len(ids) > base.MAX_DOCUMENT_BYTES:
            raise base.too_long()
        self.highest_id = max(self.highest_id, high)
        return ids.astype(np.uint32).tobytes().decode("latin-1")
