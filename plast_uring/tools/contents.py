"""What a source holds: tokens, tables of rows and columns, or both. Unlike a `Dataset`, it may be text."""

import functools
from collections.abc import Sequence
from typing import Any

from .. import formats
from ..config import resolve
from ..dataset import Dataset, Source, open_dataset, source_of
from ..errors import ArgumentError
from ..formats import AUTO, Request, raw
from ..formats.tables import columns
from ..formats.tables.table import Table
from . import json_lines

_UNSET = {"mask": AUTO}  # and None for the other options


class Contents:
    """Nothing is scanned until `dataset` is asked for, so the rows of any table can be seen."""

    def __init__(self, source: Any, **options: Any) -> None:
        """`source` is a `Dataset`, or whatever `open_dataset` takes with these options."""
        self._source, self._options = source, options
        self.found: list[tuple[Any, Request]] = []  # each folder or run of files, with the module of its format
        self.lines: list[json_lines.LinesTable] = []
        if isinstance(source, Dataset):
            if given := [name for name, value in options.items() if value != _UNSET.get(name)]:
                raise ArgumentError(
                    f"{given[0]} only applies to a path, and {source} is open already. Pass it to open_dataset."
                )
            self.format = source_of(source).layout.format
            return
        own = {name: options.get(name) for name in ("format", "dtype", "column", "split", "storage_options")}
        own["mask"] = options.get("mask", AUTO)
        self.found = list(formats.identify(source, resolve(options.get("config"), None), **own))
        self.format = self.found[0][0].NAME
        for module, request in self.found:
            if self.format != module.NAME:
                raise ArgumentError(
                    f"{self.found[0][1].place} and {request.place} differ in format ({self.format} and {module.NAME}). "
                    "Open them separately."
                )
        if self.format == raw.NAME and own["format"] is None and own["dtype"] is None:
            parts = [json_lines.tables(request) for _, request in self.found]
            if all(parts):
                self.format, self.lines = json_lines.NAME, [table for part in parts for table in part]

    @functools.cached_property
    def tables(self) -> Sequence[Table]:
        """One for each shard, or none if the format has no rows and columns."""
        if self.lines or not hasattr(formats.modules()[self.format], "tables"):
            return []
        if isinstance(self._source, Dataset):
            layout = self.dataset.layout
            return [table for shard in layout.shards if (table := formats.table_of(layout, shard))]
        return [table for module, request in self.found for table in module.tables(request)]

    @functools.cached_property
    def has_tokens(self) -> bool:
        """False for tables in which no column is, or is said to be, one of tokens."""
        if self.lines:
            return False
        if isinstance(self._source, Dataset) or not self.tables or self._options.get("dtype") is not None:
            return True
        return columns.means_tokens(self.tables[0].columns(), self._options.get("column"))

    @functools.cached_property
    def dataset(self) -> Source:
        return source_of(
            self._source if isinstance(self._source, Dataset) else open_dataset(self._source, **self._options)
        )
