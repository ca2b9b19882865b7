"""JSON Lines files as tables, as far as inspect, verify and index need. Their rows are found by reading them."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import DataError, RangeError, trying_to
from ..files import File, finder, paths
from ..files.finder import indexes
from ..formats import Request, raw
from ..formats.tables import offline_index
from ..formats.tables.table import Column
from ..text import lines, opening

NAME = "jsonl"
_SUFFIX = re.compile(r"\.(jsonl|ndjson|json)$")
_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}


def is_named(path: str) -> bool:
    return bool(_SUFFIX.search(opening.COMPRESSED_SUFFIX.sub("", path))) and not finder.is_side_file(path)


def tables(request: Request) -> "list[LinesTable]":
    """None beside bare tokens, where such files only describe those."""
    names = [] if request.with_suffix(raw.SUFFIXES) else [path for path in request.files if is_named(path)]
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
        """Those of the first row."""
        first = next((self._parse(0, rows[0]) for rows in self._batches() if rows), {})
        return {name: Column(_TYPES.get(type(value), "null"), "other") for name, value in first.items()}

    def count(self) -> int:
        if self._count is None:
            self._count = sum(map(len, self._batches()))
        return self._count

    def row(self, number: int) -> dict[str, Any]:
        left = number
        for rows in self._batches():
            if left < len(rows):
                return self._parse(number, rows[left])
            left -= len(rows)
        raise RangeError(f"{self.file.path} has no row {number}")

    def check(self) -> int:
        """Parse all rows, and count them."""
        count = 0
        for rows in self._batches():
            for number, line in enumerate(rows, count):
                self._parse(number, line)
            count += len(rows)
        return count

    def _parse(self, number: int, line: bytes) -> dict[str, Any]:
        try:
            value = json.loads(line.decode("utf-8-sig"))
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise DataError(
                f"row {number} (from 0) of {self.file.path} is not a JSON object in UTF-8 on one line, or is too long. "
                "Mend it, or pretokenize the file first if it is not JSON Lines."
            )
        return value

    def _batches(self) -> Iterator[list[bytes]]:
        with trying_to(f"read {self.file.path}"), opening.open_text(self.file.path, None) as text:
            for _, data in lines.runs(text.reader):
                rows = [] if data is None else data.split(b"\n")
                yield [b""] if data is None else [row for row in rows if row.removeprefix(codecs.BOM_UTF8).strip()]
