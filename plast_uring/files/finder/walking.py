"""All the data at and below what the user named, each file once."""

import os
from collections.abc import Iterator, Sequence
from typing import Protocol

from ...errors import MissingError
from .. import paths
from ..file import Folder
from . import indexes
from .guards import is_side_file
from .selection import OFFLINE_INDEX
from .sources import Match


class Formats(Protocol):
    """What a walk has to ask of those who know the formats."""

    def listed_in(self, folder: Folder) -> list[str]:
        """The shards that the folder's `index.json` lists, if it has one, in its order."""

    def stored_as(self, path: str) -> str:
        """The file to read for this one. A glob may find a shard both packed and unpacked."""

    def check_offline_index(self, files: Sequence[str]) -> None:
        """Warn if the one in their folder is stale."""

    def is_output(self, path: str) -> bool:
        """Whether the job that reads also writes this file."""


def walk(matches: list[Match], formats: Formats) -> tuple[list[str], list[str]]:
    """The files of data in order, and what else a folder or a glob held.

    A file that is named outright is always taken. One that is found is taken once, however many ways lead to it.
    """
    files: list[str] = []
    passed_over: list[str] = []
    seen: set[str] = set()
    for place, globbed in matches:
        if not globbed and not paths.is_folder(place):
            seen.add(paths.real(place))
            files.append(place)
            continue
        if (server := paths.server_of(place)) and paths.is_folder(place):
            server.list_all(str(place))
        for path, is_data in _below(place, (), formats):
            if is_data and path == place:
                path = formats.stored_as(path)
            if (real := paths.real(path)) in seen:
                continue
            seen.add(real)
            if is_data and not formats.is_output(path):
                files.append(path)
            else:
                passed_over.append(str(path))
    return files, passed_over


def _below(path: str, above: tuple[str, ...], formats: Formats) -> Iterator[tuple[str, bool]]:
    """The files at and below `path`, each with whether it is data. A hidden folder counts as one file."""
    if not paths.is_folder(path) or (above and os.path.basename(path).startswith(".")):
        yield path, not is_side_file(path)
    elif (real := paths.real(path)) not in above:  # links are followed, but not in a circle
        folder = Folder.at(path)
        names = paths.natural_order(folder.names())
        if (listed := _listed(folder, names, formats)) is None:
            for inner in _in_order(folder, names, formats):
                yield from _below(inner, (*above, real), formats)
        else:  # its cache files, or its shards' unpacked copies, hold the same rows again
            tops = {name.partition("/")[0] for name in listed}
            yield from ((file, True) for file in folder.paths_of(listed))
            yield from ((folder / name, False) for name in names if name not in tops)


def _listed(folder: Folder, names: list[str], formats: Formats) -> list[str] | None:
    """The names of a folder's data, if an index lists all of it."""
    if "dataset_dict.json" in names:
        indexes.refuse_saved_splits(folder)
    if "state.json" in names and (saved := indexes.saved_names(folder)) is not None:
        for name in (name for name in saved if name not in names):
            raise MissingError(f"{folder} lacks {name}, which its state.json lists. Copy or save the dataset again.")
        return saved
    return [os.path.relpath(path, folder.path) for path in formats.listed_in(folder)] or None


def _in_order(folder: Folder, names: list[str], formats: Formats) -> list[str]:
    """The paths, in the order of Zephon's index if there is one. A stale index of either kind is reported."""
    inner = folder.paths_of(names)
    if not {OFFLINE_INDEX, *indexes.ZEPHON_NAMES}.intersection(names):
        return inner
    files = [path for path in inner if not is_side_file(path) and not paths.is_folder(path)]
    if files and OFFLINE_INDEX in names:
        formats.check_offline_index(files)
    return [*dict.fromkeys(indexes.in_zephon_order(folder, files) + inner)]
