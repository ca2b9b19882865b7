"""Applying the finder's rules to token files, to get the shards of one format."""

import os
from collections.abc import Sequence

from ...errors import MissingError
from .. import paths
from ..file import Folder
from . import copies, indexes, numbering, roles, splits
from .decisions import PassedOver
from .selection import Selection

_INDEX = ".idx"  # Megatron's index, which is kept or dropped together with its .bin


def shards(selection: Selection, suffixes: tuple[str, ...], sidecars: tuple[str, ...] = ()) -> list[str]:
    """The candidates of one split. Unless the user named each, they are without copies and side files."""
    files = selection.candidates(suffixes, sidecars)
    if not files:
        raise MissingError(f"{selection.place} holds no {suffixes[0]} files. Check the path and the format.")
    passed_over = PassedOver()
    if selection.by_name or _has_zephon_index(selection, files):
        return splits.one_split(files, selection, passed_over)
    if selection.folder:
        known = suffixes + sidecars
        others = [path for path in selection.files if not path.endswith(known)]
        copies.refuse_unfinished(others, files, suffixes)
        _note_subfolders(others, suffixes, passed_over)
    data = files
    if _INDEX in suffixes:  # a pair counts once, even if one half is lost, which its format reports
        halves = [path[: -len(_INDEX)] + suffixes[0] if path.endswith(_INDEX) else path for path in files]
        data = list(dict.fromkeys(paths.on_servers_of(files, halves)))
    kept = splits.one_split(copies.without_leftovers(data, passed_over), selection, passed_over)
    kept = roles.only_tokens(kept, passed_over)
    kept = numbering.check(kept, passed_over, globbed=selection.folder is None, subset_is_usual=False)
    passed_over.warn()
    if len(kept) == len(data):
        return files
    gone = set(data).difference(kept)
    gone |= {path.removesuffix(suffixes[0]) + _INDEX for path in gone}
    return [path for path in files if path not in gone]


def _has_zephon_index(selection: Selection, files: Sequence[str]) -> bool:
    """Such an index lists the data, so the rules about names are not needed."""
    if not selection.folder or "index.json\0" not in selection.text:
        return False
    return not indexes.zephon_sizes(selection.folder)[1].keys().isdisjoint(files)


def _note_subfolders(others: Sequence[str], suffixes: tuple[str, ...], passed_over: PassedOver) -> None:
    """A folder with shards of its own is the dataset, but more of them below it must not go unnoticed."""
    for path in others:
        name = os.path.basename(path)
        is_plain = "." not in name and splits.without_split(name) == name and not copies.is_leftover(f"/{name}/")
        if is_plain and paths.is_folder(path) and any(inner.endswith(suffixes) for inner in Folder.at(path).names()):
            passed_over.add(path, "a subfolder with more shards; to read those too, use a glob with **")
