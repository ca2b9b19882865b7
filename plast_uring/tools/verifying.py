"""Reading a whole dataset to find damage: sizes, indexes, stored checksums and the range of ids."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from .. import arguments, progress
from ..dataset import Source, documents
from ..errors import ArgumentError, DataError, StorageError, damaged
from ..files import File, Folder, finder, parallel
from ..files.finder import indexes
from ..formats import Layout, Request, Shard, Shards, native
from ..formats.native import manifest
from ..formats.tables import mask_columns, token_layout, token_scan
from ..formats.tables.table import Table
from ..tokenizer import Tokenizer, fitting, load, stored_in
from .contents import Contents
from .json_lines import LinesTable

_STEP = 2**21  # tokens or bytes that are read at once
_Check = Callable[["Report"], None]


@dataclass
class Report:
    """What was read, and what is wrong. A shard has at most one problem."""

    format: str
    shards: int = 0
    tokens: int = 0
    rows: int = 0  # documents, or the rows of a table
    checksums: int = 0  # of whole files, compared and equal
    highest_id: int | None = None  # that occurs
    id_limit: int | None = None  # the highest that may; None if only the type limits it
    problems: list[str] = field(default_factory=list)

    def add(self, other: "Report") -> None:
        for name in ("shards", "tokens", "rows", "checksums", "problems"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in ("highest_id", "id_limit"):
            setattr(self, name, max({getattr(self, name), getattr(other, name)} - {None}, default=None))


def verify(source: Any, *, vocab_size: int | None = None, tokenizer: Any = None, **options: Any) -> Report:
    """Damage is reported, and a wrong argument raised. `options` are those of `open_dataset`."""
    given = None if tokenizer is None else load(tokenizer)
    limit = None if given is None else given.highest_id
    if vocab_size is not None:
        limit = min(arguments.integer("vocab_size", vocab_size, 1) - 1, arguments.MAX_INT if limit is None else limit)
    contents = Contents(source, **options)
    report, checks = Report(contents.format), list[_Check]()
    report.add(_attempt(contents.format, lambda _: checks.extend(_checks(contents, given, limit))))
    with progress.bar("Verifying", len(checks), "shards") as bar:
        for result in parallel.in_order(functools.partial(_attempt, contents.format), checks):
            report.add(result)
            bar.update()
    return report


def _attempt(format: str, check: _Check) -> Report:
    report = Report(format)
    try:
        check(report)
    except (DataError, StorageError) as error:
        report.problems.append(str(error))
    return report


def _checks(contents: Contents, given: Tokenizer | None, limit: int | None) -> Iterator[_Check]:
    if contents.format == native.NAME and contents.found:
        for _, request in contents.found:
            yield from _own_checks(request, given, limit)
        return
    if not contents.has_tokens:
        yield from (functools.partial(_check_lines, table) for table in contents.lines)
        yield from (functools.partial(_check_table, table, None) for table in contents.tables)
        return
    try:
        dataset = contents.dataset
    except DataError:  # opening stops at the first damaged table, and there may be more
        scans = [functools.partial(_check_by_scan, table, contents.found[0][1]) for table in contents.tables]
        results = list(parallel.in_order(functools.partial(_attempt, contents.format), scans))
        if not any(result.problems for result in results):
            raise
        yield from (functools.partial(Report.add, other=result) for result in results)
        return
    for number, shard in enumerate(dataset.layout.shards):
        table = contents.tables[number] if contents.tables else None
        yield functools.partial(_check_shard, dataset.layout, shard, table, limit)


def _own_checks(request: Request, given: Tokenizer | None, limit: int | None) -> Iterator[_Check]:
    """Shard by shard, so that one which is missing or cut short does not hide the state of the others."""
    folder = Folder.at(request.place)
    if not request.has(manifest.NAME):
        native.describe(request)  # says what is wrong
    finder.no_split(request)
    content = manifest.read(folder)
    dtype = np.dtype(content.dtype)
    if request.dtype is not None and request.dtype != dtype:
        raise ArgumentError(f"{folder} holds {dtype} tokens, not {request.dtype}. Leave dtype out.")
    given = given and fitting(given, content.tokenizer["vocabulary_sha256"], str(folder))
    layout = Layout(native.NAME, dtype, Shards.of([]), content.highest_id, cache=request.cache)

    def check(entry: manifest.ShardEntry, report: Report) -> None:
        report.shards = 1
        (shard,) = native.shards(folder, manifest.Columns.of([entry]), dtype.itemsize, True, verify=False)
        for name, checksum in entry.files().items():
            if not name.endswith(native.TOKENS):  # those are compared as they are read
                _compare(folder.file(name), {"xxh3_64": checksum}, report)
        _check_shard(layout, shard, None, limit, report)
        report.rows *= content.boundaries

    def check_tokenizer(report: Report) -> None:
        stored_in(folder, content)
        report.checksums += 1

    yield from (functools.partial(check, entry) for entry in content.shards)
    if content.tokenizer["file"]:
        yield check_tokenizer


def _check_shard(layout: Layout, shard: Shard, table: Table | None, limit: int | None, report: Report) -> None:
    report.shards = 1
    report.id_limit = limit = min({limit, layout.highest_id} - {None}, key=lambda value: value or 0, default=None)
    if table is not None:
        _check_table(table, layout.column, report)
    if shard.documents is not None:
        report.rows = sum(map(len, documents.lengths_in(shard)))
    if layout.masks and layout.masks.bits > 1 and shard.mask is not None:
        _check_byte_mask(shard.mask.file)
    digest = xxhash.xxh3_64()
    for tokens in filter(len, _tokens(layout, shard, table)):
        low, high = int(tokens.min()), int(tokens.max())
        if low < 0 or (limit is not None and high > limit):
            at = int(np.argmax(tokens < 0 if low < 0 else tokens > limit))
            raise DataError(
                f"{shard.path} has the id {tokens[at]} at token {report.tokens + at}, "
                f"{'below 0' if low < 0 else f'outside 0 to {limit}'}. The shard is damaged, or has other ids than "
                "you expect: restore it, or check its type and its tokenizer."
            )
        if shard.checksum:
            digest.update(tokens.data)
        report.tokens += len(tokens)
        report.highest_id = max(high, report.highest_id or 0)
    if report.tokens != shard.tokens:
        raise damaged(shard.path, f"it has {report.tokens} tokens, and its scan or index says {shard.tokens}")
    if shard.checksum:
        if digest.hexdigest() != shard.checksum:
            raise damaged(shard.path, f"its xxh3_64 is {digest.hexdigest()}, and {shard.checksum} was stored")
        report.checksums += 1


def _check_byte_mask(file: File) -> None:
    for start in range(0, file.size, _STEP):
        if (values := np.frombuffer(file.read(start, _STEP), np.uint8)).max() > 1:
            raise damaged(file.path, f"byte {start + int((values > 1).argmax())} is neither 0 nor 1")


def _tokens(layout: Layout, shard: Shard, table: Table | None) -> Iterator[NDArray[Any]]:
    """A table is decoded again: a block in the cache says nothing about the file."""
    parts: Iterable[NDArray[np.uint8]]
    if isinstance(blocks := shard.blocks, token_layout._Decoded):  # these are compared with the hashes of the scan
        parts = (part for block in range(len(blocks.starts) - 1) for part in blocks.make(block))
    elif table is not None and layout.column is not None:
        parts = (rows.joined() for rows in mask_columns.unpadded(table, layout.column, layout.dtype, layout.padding))
    else:
        alone = Source(dataclasses.replace(layout, shards=Shards.of([shard])))
        starts = range(0, shard.tokens, _STEP)
        parts = (alone.read_stored(start, min(start + _STEP, shard.tokens)).view(np.uint8) for start in starts)
    return (part.view(layout.dtype) for part in parts)


def _check_lines(table: LinesTable, report: Report) -> None:
    report.shards = 1
    report.rows = table.check()


def _check_by_scan(table: Table, request: Request, report: Report) -> None:
    _check_table(table, None, report)
    token_scan.scan(table, request.column, request.dtype, request.mask)


def _check_table(table: Table, column: str | None, report: Report) -> None:
    """The file, and the columns beside the one with the tokens."""
    report.shards = 1
    _compare(table.file, table.hashes, report)
    table.check([own for name, own in table.columns().items() if name != column])
    report.rows = table.count() if column is None else 0


def _compare(file: File, stored: Mapping[str, str], report: Report) -> None:
    """Compare a file with each of its stored checksums, in one pass."""
    with indexes.parsing(f"the index of {file.path}"):
        digests = {name: _hasher(name) for name, _ in stored.items()}
    for start in range(0, file.size, _STEP) if digests else ():
        content = file.read(start, _STEP)
        for digest in digests.values():
            digest.update(content)
    for name, digest in digests.items():
        if digest.hexdigest() != str(stored[name]).lower():
            raise damaged(file.path, f"its {name} is {digest.hexdigest()}, and {stored[name]} was stored")
    report.checksums += bool(digests)


def _hasher(name: str) -> Any:
    if name in xxhash.algorithms_available:
        return getattr(xxhash, name)()
    if name not in hashlib.algorithms_guaranteed or name.startswith("shake"):
        raise ValueError(f"the checksum {name!r} is unknown")
    return hashlib.new(name, usedforsecurity=False)
