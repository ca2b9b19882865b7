"""Telling training data from validation and test data, by the names of files and folders."""

import os
import re
from collections.abc import Sequence

from ...errors import ArgumentError, DataError
from .. import paths
from ..file import Folder
from .decisions import PassedOver, warn
from .names import shapes_of, stem_and_suffix, words_in
from .roles import PROSE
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
_VAGUE = ("eval", "holdout")  # SlimPajama has validation/example_holdout_0 and test/example_holdout_0
_SPLIT_WORD = re.compile(f"(?<![a-z])({'|'.join(_SPLITS)})(?![a-z])", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\b")  # as on the Hub, where the stem is the split


def _splits_in(name: str) -> tuple[str, ...]:
    return tuple(_SPLITS[word] for word in words_in(name) if word in _SPLITS)


def without_split(name: str) -> str:
    return _SPLIT_WORD.sub("", name)


def splits_of(files: Sequence[str], *, text: bool = False) -> list[str | None]:
    """Each file's split, as "a+b" if its name has two.

    A word that all names share is ignored if they have others: `test_run_train` and `test_run_val` are train and val.
    """
    shapes = shapes_of(files)
    found = {shape: _splits_in(shape) for shape in set(shapes)}
    if text:
        found |= _in_titles(found)
    if len(kinds := set(found.values())) == 1:
        return [next(iter(kinds.pop()), None)] * len(files)
    first = len(os.path.commonprefix(list(kinds)))  # noqa: RUF071 - of tuples
    last = len(os.path.commonprefix([kind[first:][::-1] for kind in kinds]))  # noqa: RUF071
    labels = {shape: _label(kind[first : len(kind) - last] or kind[:1]) for shape, kind in found.items()}
    return [labels[shape] for shape in shapes]


def _label(words: tuple[str, ...]) -> str | None:
    if "train" not in words:
        words = tuple(word for word in words if word not in _VAGUE) or words
    return "+".join(dict.fromkeys(words)) or None


def _in_titles(found: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    """The splits of plain text files, whose names may be titles, as how_to_train_a_dog.txt is.

    There a name counts if it says nothing but a split, or if another differs from it only in the split.
    """
    titled = [shape for shape, kind in found.items() if kind and stem_and_suffix(shape)[1] in PROSE]
    alike: dict[str, set[tuple[str, ...]]] = {}
    for name in {name for shape in titled for name in shape.split("/")}:
        alike.setdefault(without_split(name).replace("0", ""), set()).add(_splits_in(name))

    def counts(name: str) -> bool:
        others = alike[without_split(name).replace("0", "")]
        return len(words_in(stem_and_suffix(name)[0])) == 1 or (len(others - {()}) > 1 and ("train",) in others)

    sure = {shape: _splits_in("/".join(filter(counts, shape.split("/")))) for shape in titled}
    return {shape: kind for shape, kind in sure.items() if kind} if all(found.values()) else sure


def one_split(
    files: Sequence[str], selection: Selection, passed_over: PassedOver | None = None, *, text: bool = False
) -> list[str]:
    """Validation data that slips into training spoils every later measurement, so splits never merge unasked.

    Among the files of a `text` corpus such names may be chance, so they are splits only if one of them is train.
    """
    if selection.by_name and selection.split is None:
        return list(files)
    splits = splits_of(files, text=text)
    labels = _hub_splits(files, selection, text) or splits
    different = set(labels)
    found = ", ".join(sorted(repr(label) for label in different if label)) or "none"
    if selection.split is not None:
        if not (chosen := _chosen(files, labels, splits, selection)):
            raise ArgumentError(f"{selection.place} has no split {selection.split!r}. Its splits: {found}.")
        if passed_over is not None and None in different and len(different) > 1:
            unnamed = {path for path, label in zip(files, labels, strict=True) if label is None}
            passed_over.without(files, unnamed.difference(chosen), "in none of the splits")
        return chosen
    if len(different) > 1:
        place, named = selection.folder or paths.common_folder(files), list(filter(None, different))
        if not text or (len(named) > 1 and any("train" in _splits_in(label) for label in named)):
            raise ArgumentError(
                f"{place} holds files of different splits ({found}). Pass split=, or name the files in a list."
            )
        for path in [path for path, split in zip(files, splits, strict=True) if split not in (None, "train")][:1]:
            warn(
                f"{path} is named like held-out data ({found}), but is read with the rest of {place}. To leave it out, "
                "pass split= or use a glob. To keep it without this warning, pass the files in a list."
            )
    return list(files)


def _hub_splits(files: Sequence[str], selection: Selection, text: bool) -> list[str | None] | None:
    """The stems of names such as NAME-00000-of-00003, if they differ and are splits."""
    if not all("-of-" in path for path in files):
        return None
    stems = [(match := _NUMBERED.match(path, path.rfind("/") + 1)) and match[1] for path in files]
    if len(different := set(stems)) < 2 or not all(different):
        return None
    in_folder = selection.folder and (not text or any(str(stem).startswith("train") for stem in different))
    return stems if in_folder or "train" in different or selection.split in different else None


def _chosen(
    files: Sequence[str], labels: list[str | None], splits: list[str | None], selection: Selection
) -> list[str]:
    name = str(selection.split)
    own, wanted = (labels, name) if name in labels else (splits, _SPLITS.get(name, ""))
    for split in sorted(filter(None, set(own) - {wanted})):
        if wanted in split.split("+"):
            raise ArgumentError(
                f"the name of {files[own.index(split)]} has more than one split in it. Name the files that you "
                "want with a list or a glob."
            )
    if matching := {label for label, split in zip(labels, own, strict=True) if split == wanted}:
        return [path for path, split in zip(files, own, strict=True) if split == wanted] if len(matching) == 1 else []
    # A split may have any name, or be the only one and so lie in the folder that all files share.
    above = len(os.path.dirname(selection.folder.path if selection.folder else paths.common_folder(files)))

    def is_named(path: str) -> bool:
        steps = [*path[above:].split("/")[:-1], stem_and_suffix(path)[0]]
        return any(_SPLITS.get(step, step) == _SPLITS.get(name, name) for step in steps)

    return [path for path, label in zip(files, labels, strict=True) if (not wanted or not label) and is_named(path)]


class Arriving:
    """Watches for mixed splits among names that arrive one by one, as an archive's members do."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._names: dict[tuple[str, ...], str] = {(): "/any"}  # it stands for all that name no split

    def add(self, name: str) -> None:
        """Raises once training data and another split have both come."""
        key = tuple(" ".join(_SPLIT_WORD.findall(part)).lower() for part in os.path.split(name))
        if any(key) and key not in self._names:
            self._names[key] = f"/{name}"
            found = sorted(set(filter(None, splits_of(list(self._names.values()), text=True))))
            if "train" in found and len(found) > 1:
                raise DataError(
                    f"{self._place} holds members of different splits ({', '.join(map(repr, found))}). Unpack it, "
                    "and pass its folder and split=."
                )


def no_split(selection: Selection) -> None:
    if selection.split is not None:
        raise ArgumentError(f"{selection.place} has no splits. Leave split out.")


def split_folder(selection: Selection) -> Folder | None:
    """The folder of the wanted split, if the splits of the selected folder are folders."""
    inner = [path for path in selection.files if os.path.basename(path)[0] != "." and paths.is_folder(path)]
    named = [path for path in inner if os.path.basename(path) == selection.split]
    by_word = selection.split is None and any(_splits_in(os.path.basename(path)) for path in inner)
    if not (named or by_word or selection.has("dataset_dict.json")):
        return None
    # Without a split no folder is left out: beside `web` and `code`, `test` is not what was meant.
    chosen = named or (inner if selection.split is None else one_split(inner, selection))
    if len(chosen) > 1:
        names = ", ".join(repr(os.path.basename(path)) for path in paths.natural_order(chosen))
        raise ArgumentError(
            f"{selection.place} holds different splits ({names}). Pass split=, or the folder of one split."
        )
    return Folder.at(chosen[0]) if chosen else None
