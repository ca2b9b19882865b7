"""The columns beside a table's tokens that say which of them are padding, and which are trained on."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import ArgumentError, DataError, damaged
from ..layout import AUTO
from .columns import LABELS, LOSS_COLUMNS, PADDING, Column
from .table import ALL, Table, TokenRows

_IGNORED = -100
_OTHER_NUMBERS = re.compile(r"\w*list\w*<\w+: (bool|halffloat|float|double)\b.*")  # as Arrow spells them
_REMEDY = "Pass mask=None to ignore the masks, or name the right column with mask=."


class Found(NamedTuple):
    padding: str | None
    loss: list[str]  # a token is trained on if all of them say so, as in TRL


def find(table: Table, tokens: str, wanted: str | None) -> Found:
    """The columns that `mask=wanted` stands for, whatever they hold."""
    if wanted is None:
        return Found(None, [])
    columns = table.columns()
    if wanted != AUTO and wanted not in columns:
        raise ArgumentError(f"{table.file.path} has no column {wanted!r}. Pass one of {list(columns)} as mask=.")
    names = [name for name in (PADDING, *(LOSS_COLUMNS if wanted == AUTO else [wanted])) if name in columns]
    if wanted == AUTO and LABELS in names and columns[LABELS].holds not in ("tokens", columns[tokens].holds):
        names.remove(LABELS)  # they are class labels, not a mask
    names = [name for name in names if name != tokens]
    for name in names:
        if not _holds_numbers(columns[name]):
            raise DataError(f"the mask {name!r} of {table.file.path} holds {columns[name].type}. {_REMEDY}")
    return Found(PADDING if PADDING in names else None, [name for name in names if name != PADDING])


def _holds_numbers(column: Column) -> bool:
    return column.holds in ("tokens", "bytes") or _OTHER_NUMBERS.fullmatch(column.type) is not None


def has_zeros(table: Table, column: str, dtype: np.dtype[Any] | None) -> bool:
    return not all(_values(rows).all() for rows in table.tokens(column, dtype, 0, ALL))


def unpadded(
    table: Table, column: str, dtype: np.dtype[Any] | None, padding: str | None, start: int = 0, stop: int = ALL
) -> Iterator[TokenRows]:
    """As `Table.tokens`, without what the column `padding` marks with 0 at either end of a row."""
    parts = table.tokens(column, dtype, start, stop)
    if padding is None or padding not in table.columns():
        yield from parts
        return
    marks = _Beside(table, padding, column, table.tokens(padding, dtype, start, stop), start)
    for rows in parts:
        first_row, kept = marks.row, np.append(marks.flags(rows.lengths), False)
        ends = np.cumsum(rows.lengths)
        starts, before = ends - rows.lengths, np.append(0, np.cumsum(kept))
        lengths = before[ends] - before[starts]
        firsts = np.where(lengths > 0, before.searchsorted(before[starts], "right") - 1, starts)
        for row in np.flatnonzero(before[firsts + lengths] != before[ends])[:1]:
            raise marks.refusal(first_row + row, "has a 0 between two 1s, but padding may only be at a row's ends")
        yield rows._replace(offsets=rows.offsets + (firsts - starts) * rows.dtype.itemsize, lengths=lengths)


def loss_bits(table: Table, column: str, dtype: np.dtype[Any] | None, found: Found) -> NDArray[np.int64] | None:
    """A bit for each token, lowest first, in whole words. None if all tokens are trained on."""
    masks = [_Beside(table, name, column, unpadded(table, name, dtype, found.padding), 0) for name in found.loss]
    packed, odd, excludes = [], np.empty(0, np.bool_), False
    for rows in unpadded(table, column, dtype, found.padding) if masks else ():
        trained = np.logical_and.reduce([mask.trained(rows) for mask in masks])
        excludes |= not trained.all()
        trained = np.concatenate([odd, trained])
        whole = len(trained) // 64 * 64
        packed.append(np.packbits(trained[:whole], bitorder="little"))
        odd = trained[whole:]
    packed.append(np.packbits(np.pad(odd, (0, -len(odd) % 64)), bitorder="little"))
    return np.concatenate(packed).view("<i8") if excludes else None


class _Beside:
    """One column, read in step with another, whose batches may end at other rows."""

    def __init__(self, table: Table, name: str, other: str, parts: Iterator[TokenRows], first_row: int) -> None:
        self._path, self._name, self._other, self._parts = table.file.path, name, other, parts
        self._values: NDArray[Any] = np.empty(0, np.int8)
        self._lengths = np.empty(0, np.int64)
        self.row = first_row  # the next one

    def trained(self, rows: TokenRows) -> NDArray[np.bool_]:
        if self._name != LABELS:
            return self.flags(rows.lengths)
        labels = self._take(rows.lengths)
        trained: NDArray[np.bool_] = labels != _IGNORED
        problem = f"is neither {_IGNORED} nor the token's id. Labels must not be shifted"
        self._refuse(trained & (labels != _values(rows)), labels, rows.lengths, problem)
        return trained

    def flags(self, lengths: NDArray[np.int64]) -> NDArray[np.bool_]:
        values = self._take(lengths)
        self._refuse((values != 0) & (values != 1), values, lengths, "is neither 0 nor 1")
        return np.asarray(values != 0)

    def refusal(self, row: int, problem: str) -> DataError:
        return DataError(f"row {row} (from 0) of the column {self._name!r} in {self._path} {problem}. {_REMEDY}")

    def _take(self, lengths: NDArray[np.int64]) -> NDArray[Any]:
        """The values of the next rows, which must be so long."""
        while len(self._lengths) < len(lengths):
            if (rows := next(self._parts, None)) is None:
                raise damaged(self._path, f"{self._name!r} has fewer rows than {self._other!r}")
            self._values = np.concatenate([self._values, _values(rows)]) if len(self._values) else _values(rows)
            self._lengths = np.concatenate([self._lengths, rows.lengths])
        own, self._lengths = np.split(self._lengths, [len(lengths)])
        for row in np.flatnonzero(own != lengths)[:1]:
            raise self.refusal(self.row + row, f"has {own[row]} values, and {self._other!r} has {lengths[row]}")
        values, self._values = np.split(self._values, [own.sum()])
        self.row += len(lengths)
        return values

    def _refuse(self, wrong: NDArray[np.bool_], values: NDArray[Any], lengths: NDArray[np.int64], why: str) -> None:
        """Raise for the first wrong value among the rows that `_take` returned last."""
        if wrong.any():
            at = int(wrong.argmax())
            row = self.row - len(lengths) + int(np.cumsum(lengths).searchsorted(at, "right"))
            raise self.refusal(row, f"has {values[at]}, which {why}")


def _values(rows: TokenRows) -> NDArray[Any]:
    return rows.joined().view(rows.dtype)
