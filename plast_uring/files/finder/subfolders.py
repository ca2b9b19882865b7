"""Token shards that lie below the folder that the user named, as in a Hub snapshot or the output of Spark."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from .. import paths
from ..file import Folder
from . import copies, indexes, names, numbering, roles, splits
from .decisions import PassedOver
from .selection import Selection

S = TypeVar("S", bound=Selection)


def folders_below(top: S, has_index: Callable[[S], bool]) -> list[S]:
    """Each folder once, with its files, in natural order. One with an index stands for all that is below it."""
    seen: set[str] = set()

    def visit(folder: Folder) -> Iterator[S]:
        if (real := paths.real(folder.path)) in seen:
            return
        seen.add(real)
        listed = folder.names()
        indexes.refuse_versioned_table(folder, listed)
        if snapshot := indexes.current_snapshot(folder, listed):
            yield from visit(snapshot)
            return
        if "dataset_dict.json" in listed and top.split is None:
            indexes.refuse_saved_splits(folder)
        whole = dataclasses.replace(top, folder=folder, files=folder.paths_of(listed), split=None)
        if has_index(whole):
            yield whole
            return
        inner = folder.subfolders()
        yield dataclasses.replace(whole, files=folder.paths_of(name for name in listed if name not in inner))
        for name in paths.natural_order(inner):
            if name[0] != "." and not copies.is_leftover(f"/{name}/"):
                yield from visit(Folder.at(folder / name))

    assert top.folder
    if top.folder.server:
        top.folder.server.list_all(str(top.folder))
    return list(visit(top.folder))


def of_one_split(top: S, folders: Sequence[S], data_in: Callable[[S], list[str]]) -> list[S]:
    """The folders that hold data of the wanted split, each without its other data."""
    passed_over = PassedOver()
    data = [data_in(folder) for folder in folders]
    if not (found := [path for files in data for path in files]):
        return []
    files = splits.one_split(copies.without_leftovers(found, passed_over), top, passed_over)
    files = passed_over.without(files, roles.in_folders_without_tokens(files), roles.NO_TOKENS)
    if len(set(map(os.path.dirname, files))) > 1:
        roles.refuse_other_stages(names.by_shape(files))
        numbering.note_configurations(files)
    passed_over.warn()
    gone = set(found).difference(files)
    return [
        dataclasses.replace(folder, files=[path for path in folder.files if path not in gone])
        for folder, own in zip(folders, data, strict=True)
        if not gone.issuperset(own)
    ]
