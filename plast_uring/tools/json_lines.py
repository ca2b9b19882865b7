"""JSON Lines files as tables, as far as inspect, verify and index need. Their rows are found by reading them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import DataError, RangeError, trying_to
from ..files import File, finder, paths
from ..files.finder import indexes
from ..formats import Request, raw
from ..formats.tables import offline_index
from ..formats.tables.columns import Column
from ..text import base, dict_rows, jsonl, opening

NAME = jsonl.NAME


def tables(request: Request) -> "list[LinesTable]":
    """The JSON Lines files. If the folder also has `.bin` files, they are only metadata, and the list is empty."""
    names = [] if request.with_suffix(raw.SUFFIXES) else [path for path in request.files if finder.is_json(path)]
    if not names:
        return []
    if request.folder:
        names = indexes.in_zephon_order(request.folder, paths.natural_order(names))
    files = [File.at(path) for path in finder.one_split(names, request)]
    index = offline_index.load(files, lambda about: about["format"] == NAME, request.folder is not None)
    if index is None:
        return [LinesTable(file) for file in files]
    with indexes.parsing(index.path):  # in a copy, only the two ends of a file are known to be the same
        known = zip(files, index.entries, strict=True)
        return [LinesTable(f, indexes.count(e, "rows") if e["stamp"] == f.stamp else None) for f, e in known]


@dataclass
class LinesTable:
    file: File
    _count: int | None = None

    def columns(self) -> dict[str, Column]:
        """The columns of the first row."""
        first = self.row(0) if next(self._lines(), None) is not None else {}
        return {column.name: column for column in dict_rows.columns_of(first) if len(column.way) == 1}

    def count(self) -> int:
        if self._count is None:
            self._count = sum(1 for _ in self._lines())
        return self._count

    def row(self, number: int) -> dict[str, Any]:
        for line in itertools.islice(self._lines(), number, None):
            return self._parse(number, line)
        raise RangeError(f"{self.file.path} has no row {number}")

    def check(self) -> int:
        """Parse all rows, and count them."""
        return sum(1 for _ in itertools.starmap(self._parse, enumerate(self._lines())))

    def _parse(self, number: int, line: str) -> dict[str, Any]:
        try:
            return jsonl.row_of(base.checked(line), int)
        except base.RowProblem:
            raise DataError(
                f"row {number} (from 0) of {self.file.path} is not a JSON object in UTF-8 on one line, or is too long. "
                "Fix it, or pretokenize the file first if it is not JSON Lines."
            ) from None

    def _lines(self) -> Iterator[str]:
        with trying_to(f"read {self.file.path}"), opening.open_text(self.file.path, None) as text:
            yield from jsonl.filled_lines(text)
