"""The list of the rows that a job has skipped."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import trying_to
from ..text import corpus
from .encode import BAD_ROWS_SUFFIX, Unit
from .tasks import Result


def places(done: Sequence[tuple[Unit, Result]]) -> Iterator[tuple[Result, list[tuple[str, int]]]]:
    """For each piece of each unit: the name of its file, and the rows of that file which lie in earlier pieces.

    A file is named from the folder that holds all inputs, so that no path is absolute.
    """
    paths = [piece.file.path for unit, _ in done for piece in unit.pieces]
    common = os.path.commonprefix(paths)  # noqa: RUF071 (commonpath would spoil the "//" of a URL)
    root = common[: common.rfind("/") + 1]
    before = 0
    for unit, result in done:
        found = []
        for piece, count in zip(unit.pieces, result.lines, strict=True):
            before = before if piece.start else 0
            found.append((corpus.name_of(piece.file).removeprefix(root), before))
            before += count
        yield result, found


def lines(work: Path, done: Sequence[tuple[Unit, Result]]) -> Iterator[bytes]:
    """The lines of `bad_rows.jsonl`, in the corpus's order."""
    for result, pieces in places(done):
        for path in (work / name for name in result.files if name.endswith(BAD_ROWS_SUFFIX)):
            for number, row, reason in map(json.loads, stored_lines(path)):
                name, before = pieces[number]
                yield json.dumps({"file": name, "row": row + before, "reason": reason}).encode() + b"\n"


def stored_lines(path: Path) -> Iterator[bytes]:
    with trying_to(f"read {path}"), open(path, "rb") as file:
        yield from file
