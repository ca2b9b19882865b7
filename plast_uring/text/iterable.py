"""Documents from a Python iterable. The caller's process walks it, and hands parts to workers in spool files."""

import contextlib
import io
import itertools
import marshal
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

from ..errors import ArgumentError, ArgumentTypeError, trying_to
from ..files import remote
from . import base, dict_rows, guesses, json_array, jsonl, opening, plain, warc, whole_rows
from .base import BadRow, LazyBatch, Piece, RowProblem, TextBatch, TextFile

NAME = "iterable"
PLACE = "the iterable"  # in messages, where a file's path would stand


def separate(inputs: Any) -> tuple[Any, Iterator[Any] | None]:
    """Either paths and None, or None and rows. In a list or a tuple, strings are paths."""
    if isinstance(inputs, str | os.PathLike) or remote.is_remote(inputs):
        return inputs, None
    if isinstance(inputs, list | tuple):
        return (None, iter(inputs)) if inputs and isinstance(inputs[0], Mapping) else (inputs, None)
    try:
        # These would give keys, column names or numbers, or another order each time.
        if isinstance(inputs, Mapping | Set | bytes | bytearray) or hasattr(inputs, "columns"):
            raise TypeError
        rows = iter(inputs)
    except TypeError:
        raise ArgumentTypeError(
            f"inputs must be paths, or an iterable of strings or rows, not {type(inputs).__name__}. "
            "Pass one split of a DatasetDict, or one column of a table."
        ) from None
    if isinstance(inputs, io.IOBase) or hasattr(inputs, "readline"):
        return None, _rows_of_file(rows, str(getattr(inputs, "name", "the open file")))
    first = list(itertools.islice(rows, 1))
    if first and (isinstance(first[0], os.PathLike) or (isinstance(first[0], str) and os.path.isfile(first[0]))):
        raise ArgumentError(
            f"inputs yields {first[0]}, a file's path, which would be tokenized as text. Pass paths in a list, or "
            "documents as rows such as {'text': ...}."
        )
    with contextlib.suppress(RowProblem):
        if first and isinstance(first[0], str) and first[0].endswith("}\n") and jsonl.row_of(first[0]):
            warnings.warn(
                "inputs yields lines of JSON, which are tokenized with their braces and escapes. For the text in them, "
                "pass the file's path, or map(json.loads, lines).",
                RuntimeWarning,
                stacklevel=6,
            )
    return None, itertools.chain(first, rows)


def _rows_of_file(lines: Iterator[Any], name: str) -> Iterator[Any]:
    """The lines of an open file are documents only in plain text. Those of JSON Lines are rows."""
    start: list[Any] = []
    for line in lines:
        start.append(line)
        if line.strip():
            break
    head = start[-1] if start else ""
    head = (head if isinstance(head, str) else head.decode("latin-1").removeprefix("\xef\xbb\xbf")).lstrip("\ufeff \t")
    lines, by_name = itertools.chain(start, lines), opening.format_by_name(name)
    if head.startswith("{") and json_array.LOOKS_LIKE_JSON.match(head) and by_name in (None, json_array.NAME):
        return (_parsed(line) for line in lines if line.strip())
    is_other = (
        json_array.LOOKS_LIKE_JSON.match(head) or head.strip() in ("[", "{") or re.match(warc.MAGIC.decode(), head)
    )
    if by_name == plain.NAME or (by_name is None and not is_other):
        return lines
    raise ArgumentError(f"{name} cannot be read line by line. Pass its path in place of the open file.")


def _parsed(line: str | bytes) -> Any:
    """The row, or the `RowProblem` that it has."""
    try:
        return jsonl.row_of(line.removeprefix("\ufeff") if isinstance(line, str) else base.decoded(line, "utf-8"), int)
    except RowProblem as problem:
        return problem


def batches(rows: Iterator[Any], wanted: str | None) -> Iterator[TextBatch]:
    sampled: list[Any] = []

    def sample() -> Iterator[Any]:
        for row in rows:
            sampled.append(dict(row) if isinstance(row, Mapping) else row)  # a generator may reuse its dict
            yield row
            if isinstance(row, str):
                return

    def document(number: int, row: Any) -> base.Row:
        try:
            if isinstance(row, RowProblem):
                raise row
            if isinstance(row, Mapping):
                return number, dict_rows.text_of(row, column)
            if not isinstance(row, str):
                raise RowProblem(f"it is {'None' if row is None else type(row).__name__}, not a string or a dict")
            return number, base.checked(row)
        except RowProblem as problem:
            return problem.at(number)

    column = dict_rows.text_column(PLACE, sample(), wanted)
    guesses.warn(PLACE, guesses.count([column], wanted))
    documents = itertools.starmap(document, enumerate(itertools.chain(sampled, rows), 1))
    return (lazy.parse() for lazy in base.gather(documents, lambda: 0))


def whole_row_batches(rows: Iterator[Any], fields: tuple[str, ...], from_arrow: bool) -> Iterator[TextBatch]:
    def document(number: int, row: Any) -> base.Row:
        try:
            return row.at(number) if isinstance(row, RowProblem) else (number, whole_rows.dump(row, fields, from_arrow))
        except RowProblem as problem:
            return problem.at(number)

    return (lazy.parse() for lazy in base.gather(itertools.starmap(document, enumerate(rows, 1)), lambda: 0))


def spool(path: str, parts: Iterable[TextBatch], limit: int) -> Piece | None:
    """Write batches until the file has `limit` characters. None if there are no more."""
    size = 0
    for batch in parts:
        content = marshal.dumps(
            ([str.__str__(text) for text in batch.texts], batch.rows, list(map(tuple, batch.bad_rows)))
        )
        with trying_to(f"write {path}"), open(path, "ab") as file:
            file.write(len(content).to_bytes(8) + content)
        size += sum(map(len, batch.texts)) + len(batch.texts) + 1
        if size >= limit:
            break
    return base.whole(TextFile(path, 0, 0, "", NAME, size)) if size else None


def lazy_batches(piece: Piece) -> Iterator[LazyBatch]:
    with opening.open_stored(piece.file.path) as file:
        os.unlink(piece.file.path)
        while size := int.from_bytes(file.read(8)):
            texts, rows, bad_rows = marshal.loads(file.read(size))
            yield base.ready(0, 0, TextBatch(texts, rows, [BadRow(*row) for row in bad_rows]))
