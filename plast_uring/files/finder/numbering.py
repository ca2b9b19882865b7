"""What the numbers in file names show: a missing part, data that was saved twice, or a merged file with its parts."""

import functools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ...errors import ArgumentError, MissingError
from .. import paths
from ..file import Folder
from . import copies, names, splits
from .decisions import PassedOver, warn

_OF = re.compile(r"(0+)[-_]of[-_](0+)(-[0a-f]{16}\b)?")  # in a shape; the Hub once added a hash of the content
_JOB = re.compile(r"-(tid-0+-)?[0a-f]{8}(-[0a-f]{4}){3}-[0a-f]{12}")  # Spark's, in a shape
_MERGED = re.compile("merged|combined", re.IGNORECASE)
_PADDED = 3  # with this many digits, a leading zero means a counter (007), and not a month (07)


class _Series(NamedTuple):
    """Files whose paths differ in one number."""

    head: str
    tail: str
    total: int | None = None  # in names such as 00001-of-00003
    job: str = ""

    def __str__(self) -> str:
        return f"{self.head}*{self.job}{self.tail}"


_Parts = list[tuple[str, str]]  # each one's number, as it is written, and path


def check(files: Sequence[str], passed_over: PassedOver, *, globbed: bool, subset_is_usual: bool) -> list[str]:
    """Report gaps in the numbering. Returns the files, without parts that a merged file among them also holds."""
    if _is_one_whole_series(files):
        return list(files)
    found = _series_in(files)
    _check_generations(found)
    files = _without_merged_parts(files, found, passed_over)
    kept, around = set(files), functools.cache(_series_around)
    for series, parts in found.items():
        if parts[0][1] not in kept or not (gap := _gap(series, parts)):
            continue
        if _is_elsewhere(series, parts, around(Folder.around(parts[0][1]))):
            continue
        first = min(int(number) for number, _ in parts)
        is_counter = first <= 1 and len(parts[0][0]) >= _PADDED and not series.job  # Spark skips an empty part
        if not (globbed or subset_is_usual) and (series.total or is_counter):
            raise MissingError(f"{gap}. Download the rest, or name those that you want with a list or a glob.")
        warn(f"{gap}. Download the rest. If you want only these files, pass them in a list.")
        break
    return list(files)


def _is_one_whole_series(files: Sequence[str]) -> bool:
    """The usual case, told without a look at each name."""
    shapes = set(names.shapes_of(files))
    if len(shapes) != 1 or not (places := _places(shapes.pop().rpartition("/")[2])):
        return False
    head, number, total, _, _ = places
    first, last = min(files), max(files)
    rest = first[len(first[head] + first[number]) :]
    return (
        first[head] == last[head]
        and int(last[number]) - int(first[number]) + 1 == len(files) >= int(first[total] or 0)
        and all(path.endswith(rest) for path in files)
    )


def _series_in(files: Sequence[str]) -> dict[_Series, _Parts]:
    found: dict[tuple[str, str, str, str], _Parts] = {}
    for shape, group in names.by_shape(files).items():
        if not (places := _places(shape.rpartition("/")[2])):
            continue
        head, number, total, job, tail = places
        for path in group:
            found.setdefault((path[head], path[tail], path[total], path[job]), []).append((path[number], path))
    return {_Series(head, tail, int(total) if total else None, job): p for (head, tail, total, job), p in found.items()}


def _places(shape: str) -> tuple[slice, slice, slice, slice, slice] | None:
    """Slices that cut a path of this shape into its head, its number, the total, a Spark job's id and its tail."""

    def span(start: int, stop: int) -> slice:
        return slice(start - len(shape), stop - len(shape) or None) if start < stop else slice(0, 0)

    total = job = span(0, 0)
    if match := _OF.search(shape):
        (start, stop), total, rest = match.span(1), span(*match.span(2)), match.end()
    else:
        named = _JOB.search(shape)
        runs = list(re.finditer("0+", shape[: named.start() if named else None].removesuffix(".bz0")))
        if not runs:
            return None
        start, stop = max(reversed(runs), key=lambda run: len(run[0])).span()
        rest = stop
        if named and named.start() == stop:
            job, rest = span(*named.span()), named.end()
    return slice(start - len(shape)), span(start, stop), total, job, span(rest, len(shape))


def _check_generations(found: dict[_Series, _Parts]) -> None:
    """Look for data that was saved twice. Different totals prove it; a repeated number may just be later data."""
    first: dict[tuple[str, str, bool], _Series] = {}
    doubts = []
    for series, parts in found.items():
        earlier = first.setdefault((series.head, series.tail, series.total is None), series)
        pair = (found[earlier][0][1], parts[0][1]) if earlier != series else _repeat(parts)
        if pair and series.total is not None:
            raise ArgumentError(
                f"{pair[0]} and {pair[1]} belong to two versions of the data: it was saved twice. "
                "Delete the older files, or name those of one version with a glob or a list."
            )
        doubts += [pair] if pair else []
    for one, other in doubts[:1]:
        warn(
            f"{one} and {other} were written by different jobs, and both are read. If one was to replace the other, "
            "delete the older files. If you want both, pass the files in a list."
        )


def _repeat(parts: _Parts) -> tuple[str, str] | None:
    seen: dict[int, str] = {}
    return next(
        ((old, path) for number, path in parts if (old := seen.setdefault(int(number), path)) is not path), None
    )


def _gap(series: _Series, parts: _Parts) -> str | None:
    if series.total is not None:
        return (
            f"only {len(parts)} of the {series.total} files {series} are there" if len(parts) < series.total else None
        )
    numbers = {int(number) for number, _ in parts}
    low, high, written = min(numbers), max(numbers), parts[0][0]
    is_counted = low <= 1 or (len(written) >= _PADDED and written[0] == "0")  # years and ids are not
    if not (is_counted and len(numbers) < high - low + 1 <= 2 * len(numbers)):  # nor are offsets, which lie far apart
        return None
    missing = next(number for number in range(low, high) if number not in numbers)
    return f"{series.head}{missing:0{len(written)}d}{series.job}{series.tail} is missing from the files {series}"


def _series_around(folder: Folder) -> dict[_Series, list[_Parts]]:
    """All series of a folder, under a name that leaves out their split and format."""
    found: dict[_Series, list[_Parts]] = {}
    for series, parts in _series_in(folder.paths_of(folder.names())).items():
        found.setdefault(_family(series), []).append(parts)
    return found


def _family(series: _Series) -> _Series:
    folder, name = os.path.split(series.head)
    return _Series(f"{folder}/{splits.without_split(name)}", "", series.total)


def _is_elsewhere(series: _Series, parts: _Parts, around: dict[_Series, list[_Parts]]) -> bool:
    """Whether the folder has the missing numbers: outside the glob, or in a split or format that shares the count."""
    own = {path for _, path in parts}
    numbers = {int(number) for number, _ in parts}
    joined = list(parts)
    for others in around.get(_family(series), ()):
        if any(path in own for _, path in others):
            joined += [part for part in others if part[1] not in own]
        elif numbers.isdisjoint(int(number) for number, _ in others):
            joined += others
    return len(joined) > len(parts) and not _gap(series, joined)


def _without_merged_parts(files: Sequence[str], found: dict[_Series, _Parts], passed_over: PassedOver) -> list[str]:
    present = {path: path for path in files}  # the values know their server
    for series, parts in found.items():
        # web_0_text.bin is a part of web_text.bin, and web.part0.bin one of web.bin.
        whole = present.get(re.sub(r"[-_.]?(part|shard|chunk)?[-_.]?$", "", series.head) + series.tail)
        if whole and paths.exists(whole) and copies.is_merged(whole, [path for _, path in parts]):
            for _, path in parts:
                passed_over.add(present.pop(path), "merged into another file")
    files = list(present.values())
    if merged := [path for shape, group in names.by_shape(files).items() if _MERGED.search(shape) for path in group]:
        suffix = names.stem_and_suffix(merged[0])[1]
        others = [path for path in files if path != merged[0] and names.stem_and_suffix(path)[1] == suffix]
        if len(merged) == 1 and others and copies.is_merged(merged[0], others):
            return passed_over.without(files, others, "merged into another file")
    return files


def note_configurations(files: Sequence[str]) -> bool:
    """The Hub numbers the files of each configuration alike, and one is often a sample or a cleaned form of another."""
    folders: dict[str, set[str]] = {}
    for series in _series_in([path for path in files if "-of-" in path]):
        folder, name = os.path.split(series.head)
        if splits.without_split(name) != name:
            folders.setdefault(name, set()).add(folder)
    alike = paths.natural_order(next((places for places in folders.values() if len(places) > 1), ()))
    if len(alike) > 1:
        warn(
            f"{alike[0]} and {alike[1]} look like different configurations of a dataset, which may share documents. "
            "All are read. Name the folder of each that you want."
        )
    return len(alike) > 1
