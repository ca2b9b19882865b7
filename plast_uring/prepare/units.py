"""Cutting a corpus into units of work. Shards never span units, so the cut depends on the input alone."""

import collections
import dataclasses
import heapq
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from ..text import base, corpus, iterable
from ..text.base import Piece, TextBatch, TextFile
from .encode import JobSettings, Unit
from .tasks import Result

_MIN_UNIT_BYTES = 2**20
_MAX_UNIT_BYTES = 2**32
_FEW_FILES = 64


@dataclass(frozen=True)
class Series:
    """The units of a file whose text has an unknown length, such as a compressed one.

    Unit n covers the n-th `unit_bytes` of text, and units are handed out until one reaches the file's end. Each worker
    reads the file itself and discards the text before its unit, so no text has to be sent between processes.
    """

    settings: JobSettings
    name: str
    file: TextFile
    unit_bytes: int
    first: int = 0  # a part may have only every `step`th unit
    step: int = 1

    @property
    def size(self) -> int:
        return self.file.text_bytes // self.step

    def unit(self, number: int) -> Unit:
        piece = Piece(self.file, 0, number * self.unit_bytes, (number + 1) * self.unit_bytes, self.unit_bytes)
        return Unit(self.settings, f"{self.name}-{number}", [piece])


def unit_bytes(total_bytes: int) -> int:
    """Grows with the square root of the corpus, so that both the units and their number stay reasonable.

    1 GiB makes 64 units of 16 MiB, and 1 TiB makes 2,048 units of 512 MiB.
    """
    return min(max(1 << math.isqrt(total_bytes << 18).bit_length() >> 1, _MIN_UNIT_BYTES), _MAX_UNIT_BYTES)


def cut(files: Sequence[TextFile], settings: JobSettings) -> list[Unit | Series]:
    """Large files are split, and small ones share a unit."""
    limit = unit_bytes(sum(file.text_bytes for file in files))
    groups: list[list[Piece] | TextFile] = []
    room = 0
    for file in files:
        pieces = corpus.pieces(file, limit)
        # A small compressed file may hold much text, which matters if there is little else to keep the workers busy.
        if pieces is None and (file.text_bytes > limit or (not file.measured and len(files) <= _FEW_FILES)):
            groups.append(file)
            continue
        for piece in [base.whole(file)] if pieces is None else pieces:
            if not groups or isinstance(group := groups[-1], TextFile) or piece.size > room:
                groups.append(group := [])
                room = limit
            group.append(piece)
            room -= piece.size

    seen: collections.Counter[str] = collections.Counter()

    def name(content: object) -> str:
        """A hash of the unit's input, not its number, so that fixing one file leaves the other files' units valid."""
        digest = xxhash.xxh3_128_hexdigest(ascii((settings.fingerprint, content)).encode())
        seen[digest] += 1  # a list may name a file twice
        return f"{digest}-{seen[digest]}"

    return [
        Series(settings, name((_content(group), limit)), group, limit)
        if isinstance(group, TextFile)
        else Unit(settings, name([(_content(piece.file), piece.start, piece.stop) for piece in group]), group)
        for group in groups
    ]


def _content(file: TextFile) -> tuple[Any, ...]:
    return os.path.basename(file.path), file.size, file.sample_xxh3, corpus.stamp(file), file.format, file.column


def spooled(batches: Iterator[TextBatch], settings: JobSettings, made: list[Unit | Series]) -> Iterator[Unit]:
    """The units of an iterable, which is walked as they are asked for. Each is also added to `made`."""
    total = 0
    for number in itertools.count():
        name = f"rows-{os.urandom(8).hex()}-{number}"
        piece = iterable.spool(os.path.join(settings.folder, f"{name}.spool"), batches, unit_bytes(total))
        if piece is None:
            return
        total += piece.size
        made.append(unit := Unit(settings, name, [piece]))
        yield unit


def part(todo: Sequence[Unit | Series], index: int, count: int) -> list[Unit | Series]:
    """One of `count` parts of about equal size. A series is split only if it is too large for one."""
    total = max(1, sum(entry.size for entry in todo))
    loads = [(0, number) for number in range(count)]
    mine: dict[int, Unit | Series] = {}
    for place, entry in sorted(enumerate(todo), key=lambda item: -item[1].size):
        ways = max(1, min(count, -(-2 * entry.size * count // total))) if isinstance(entry, Series) else 1
        for first, (load, number) in enumerate([heapq.heappop(loads) for _ in range(ways)]):
            heapq.heappush(loads, (load + entry.size // ways + 1, number))
            if number == index:
                mine[place] = dataclasses.replace(entry, first=first, step=ways) if isinstance(entry, Series) else entry
    return [mine[place] for place in sorted(mine)]


def outcome(todo: Sequence[Unit | Series], finished: Mapping[str, Result]) -> list[tuple[Unit, Result]] | None:
    """All units in the corpus's order, or None if one is not finished."""
    done = []
    for entry in todo:
        for unit in map(entry.unit, itertools.count()) if isinstance(entry, Series) else [entry]:
            if (result := finished.get(unit.name)) is None:
                return None
            done.append((unit, result))
            if result.at_end:
                break
    return done
