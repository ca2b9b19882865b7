"""Finding the files of a corpus. `files/finder` has the rules, and `_Formats` answers its questions on content."""

import contextlib
import errno
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import formats
from ..config import Config
from ..errors import ArgumentError, DataError, MissingError, StorageError, trying_to
from ..files import File, Folder, finder, paths, remote
from ..formats import native
from ..formats.native import manifest
from ..formats.tables import columns, offline_index
from . import archive, corpus, jsonl, opening, plain, tables, warc
from .base import RowProblem, TextFile

_ANY_READING = corpus.Reading()
_LISTING_LINE = re.compile(
    r"[a-z0-9]+://\S+|[0-9a-f]{8,} +\*?\S+\.\w+|[0-9a-f]{32,}\b.*|[\w./=-]+\.(json|parq|gz|zst)\w*"
)
_LIST_IS_PATHS = (
    "the strings in a list are taken as paths. If they are the texts themselves, pass iter(documents) in place of the "
    "list, or save them to a file."
)
_SAMPLED = 100  # lines or rows
_TEXT_NAMES = (columns.TEXT, "content")
_FIRST_INDEX = native.shard_name(0) + manifest.INDEX


def find(
    inputs: Any,
    out: str,
    storage_options: remote.StorageOptions | None = None,
    config: Config | None = None,
    reading: corpus.Reading = _ANY_READING,
    split: str | None = None,
) -> tuple[list[str], finder.PassedOver]:
    """The files in order, and what else a folder or a glob held. Any process that gets a path can open it."""
    if split is not None and not isinstance(split, str):
        raise ArgumentError(f"split must be a name such as 'train', not {split!r}")
    try:
        sources = finder.expand_each("inputs", inputs, remote.Opener(storage_options, config))
    except (StorageError, ArgumentError) as error:
        if isinstance(inputs, list | tuple) and inputs and _names_no_file(error):
            kind = ArgumentError if isinstance(error, ArgumentError) else MissingError
            reason = str(error)[:1000]
            if all(len(str(item).split()) == 1 for item in inputs):  # a mistyped path is likelier than a text
                raise kind(f"{reason} In Python, {_LIST_IS_PATHS}") from None
            raise kind(f"{_LIST_IS_PATHS} As a path, one of them fails: {reason}") from None
        raise
    files, passed_over = finder.walk(sources, _Formats(paths.real(out), reading), split)
    if not files:
        raise MissingError(f"{sources[0][0][0]} holds no text files. Name the files of a corpus, or their folder.")
    return [_for_workers(File.at(path)) if remote.is_url(path) else path for path in files], passed_over


def _names_no_file(error: StorageError | ArgumentError) -> bool:
    if isinstance(error, ArgumentError):
        return "must be a path" in str(error)
    return isinstance(error, MissingError) or error.errno in (errno.ENAMETOOLONG, errno.ENOTDIR)


def _for_workers(file: File) -> str:
    if (server := file.folder.server) and server.store.in_process:
        file.mapped()  # they find it in the cache
    return file.path


@dataclass(frozen=True)
class _Formats:
    out: str
    reading: corpus.Reading

    @property
    def takes_any_suffix(self) -> bool:
        return self.reading.text_format == plain.NAME

    def listed_in(self, folder: Folder) -> list[str]:
        return [table.file.path for table in formats.listed_tables(folder) or ()]

    def named_in(self, folder: Folder) -> list[str]:
        return formats.indexed_shards(folder)

    def stored_as(self, path: str) -> str:
        return table.file.path if (table := tables.table_at(path)) else path

    def check_offline_index(self, files: Sequence[str]) -> None:
        offline_index.check([File.at(path) for path in files])

    def is_output(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        if not native.is_own_file(name):
            return False
        own = Folder.around(path)
        return paths.real(folder) == self.out or (own.has(manifest.NAME) and own.has(_FIRST_INDEX))

    def head(self, path: str) -> bytes:
        with trying_to(f"read {path}"), opening.open_text(path, self.reading.encoding) as text:
            return text.reader.read(opening.HEAD_BYTES)

    def documents(self, path: str, count: int) -> list[str]:
        try:
            with contextlib.closing(corpus.documents(self._examine(path))) as texts:
                return list(itertools.islice(texts, count))
        except (ArgumentError, DataError):  # the job reports it, unless the file is passed over
            return []

    def is_listing(self, path: str) -> bool:
        lines = [line.strip().decode("latin-1") for line in self.head(path).splitlines()[:_SAMPLED]]
        return any(lines) and all(map(_LISTING_LINE.fullmatch, filter(None, lines)))

    def is_settings(self, path: str) -> bool:
        try:
            return isinstance(json.loads(self.head(path)), dict)
        except (ValueError, RecursionError):
            return False

    def has_documents(self, path: str, like: str | None) -> bool | None:
        try:
            column = (file := self._examine(path)).column
        except (ArgumentError, DataError) as error:  # an error that asks for text_column means valid rows with no text
            return False if "text_column" in str(error) else None
        if self.reading.fields:
            try:
                rows = list(map(jsonl.row_of, self.documents(path, _SAMPLED)))
            except RowProblem:
                return None
            return any(row.keys() & set(self.reading.fields) for row in rows)
        if file.format in (archive.NAME, warc.NAME) and not column:
            return bool(self.documents(path, 1))
        if not column or like is None or self.reading.text_column or column[-1].strip().lower() in _TEXT_NAMES:
            return bool(column)
        try:
            return column == self._examine(like).column
        except (ArgumentError, DataError):
            return True

    def _examine(self, path: str) -> TextFile:
        return corpus.examine(path, self.reading, sampled=False)
