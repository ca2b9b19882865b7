"""Telling training data from validation and test data, by the names of files and folders."""

import os
import re
from collections.abc import Sequence

from ...errors import ArgumentError
from .. import paths
from ..file import Folder
from .selection import Selection

_SPLITS = {
    word + ending: split
    for split, words in {
        "train": ("train", "training"),
        "val": ("val", "valid", "validation"),
        "test": ("test", "testing"),
        "dev": ("dev",),
        "eval": ("eval", "evaluation"),
        "holdout": ("holdout", "heldout"),
    }.items()
    for word in words
    for ending in ("", "set")
}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
NUMBERED = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\b")  # as on the Hub, where the stem is the split


def words_in(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _splits_in(name: str) -> tuple[str, ...]:
    return tuple(_SPLITS[word] for word in words_in(name) if word in _SPLITS)


def shapes_of(files: Sequence[str]) -> list[str]:
    """The names below the folder that all share, with zeros for digits. Most lists have only a few different ones."""
    shared = len(paths.common_folder(files))
    return paths.without_digits("\0".join([path[shared:] for path in files])).split("\0")


def splits_of(files: Sequence[str]) -> list[str | None]:
    """Each one's split, as "a+b" if it names two. Words that all share, as in test_run_train, count only alone."""
    shapes = shapes_of(files)
    found = {shape: _splits_in(shape) for shape in set(shapes)}
    if len(kinds := set(found.values())) == 1:
        return [next(iter(kinds.pop()), None)] * len(files)
    first = len(os.path.commonprefix(list(kinds)))  # noqa: RUF071 - of tuples
    last = len(os.path.commonprefix([kind[first:][::-1] for kind in kinds]))  # noqa: RUF071
    labels = {
        shape: "+".join(dict.fromkeys(kind[first : len(kind) - last] or kind[:1])) or None
        for shape, kind in found.items()
    }
    return [labels[shape] for shape in shapes]


def one_split(files: Sequence[str], selection: Selection) -> list[str]:
    """Validation data that slips into training spoils every later measurement, so splits never merge unasked."""
    labels = splits = splits_of(files)
    if selection.folder and all("-of-" in path for path in files):
        stems = [(match := NUMBERED.match(os.path.basename(path))) and match[1] for path in files]
        labels = stems if len(set(stems)) > 1 and all(stems) else splits
    found = ", ".join(sorted(repr(label) for label in set(labels) if label)) or "none"
    if selection.split is not None:
        wanted = selection.split
        own, wanted = (labels, wanted) if wanted in labels else (splits, _SPLITS.get(wanted, ""))
        for split in sorted(filter(None, set(own) - {wanted})):
            if wanted in split.split("+"):
                raise ArgumentError(
                    f"the name of {files[own.index(split)]} has more than one split in it. Name the files that you "
                    "want with a list or a glob."
                )
        if len({label for label, split in zip(labels, own, strict=True) if split == wanted}) != 1:
            raise ArgumentError(f"{selection.place} has no split {selection.split!r}. Its splits: {found}.")
        return [path for path, split in zip(files, own, strict=True) if split == wanted]
    if not selection.by_name and len(set(labels)) > 1:
        raise ArgumentError(
            f"{selection.folder or paths.common_folder(files)} holds files of different splits ({found}). "
            "Pass split=, or name the files in a list."
        )
    return list(files)


def no_split(selection: Selection) -> None:
    if selection.split is not None:
        raise ArgumentError(f"{selection.place} has no splits. Leave split out.")


def is_split(path: str, selection: Selection) -> bool:
    """Whether a folder inside the selected one would be a split."""
    name = os.path.basename(path)
    return name[0] != "." and (bool(_splits_in(name)) or selection.has("dataset_dict.json"))


def split_folder(selection: Selection) -> Folder | None:
    """The folder of the wanted split, if the splits of the selected folder are folders."""
    inner = [path for path in selection.files if os.path.basename(path)[0] != "." and paths.is_folder(path)]
    named = [path for path in inner if os.path.basename(path) == selection.split]
    if not (named or selection.has("dataset_dict.json") or any(_splits_in(os.path.basename(path)) for path in inner)):
        return None
    # Without a split no folder is left out: beside `web` and `code`, `test` is not what was meant.
    chosen = named or (inner if selection.split is None else one_split(inner, selection))
    if len(chosen) > 1:
        names = ", ".join(repr(os.path.basename(path)) for path in paths.natural_order(chosen))
        raise ArgumentError(f"{selection.place} holds different splits ({names}). Pass split=, or name one's folder.")
    return Folder.at(chosen[0]) if chosen else None
