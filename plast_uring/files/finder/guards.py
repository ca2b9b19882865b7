"""What must not pass for data, and what must not be missing from it."""

import collections
import os
import re
from collections.abc import Sequence

from ...errors import ArgumentError, MissingError
from .selection import Selection
from .splits import NUMBERED, one_split, shapes_of, words_in

_SIDE_FILE = re.compile(
    r"\..*|_success|_(common_)?metadata|(md5|sha[0-9]+)sums(\.txt)?|.*\.(idx|index|crc|md5|sha[0-9]+)"
    r"|(readme([._-][a-z]{2}([_-][a-z]{2})?)?|licen[cs]e(-[a-z]+)?|notice|copying)(\.(md|txt|rst))?"
    r"|(_?index|dataset_infos?|dataset_dict|state|manifest|metadata)\.json|(?-i:README|LICEN[CS]E)[._-].*\.(md|txt|rst)",
    re.IGNORECASE | re.DOTALL,
)
_NO_TOKENS = {"mask", "masks", "labels", "offsets", "lengths"}


def is_side_file(path: str) -> bool:
    """Whether it is hidden, or is named like a card, a licence, a checksum or an index."""
    return _SIDE_FILE.fullmatch(os.path.basename(path)) is not None


def shards(selection: Selection, suffixes: tuple[str, ...], sidecars: tuple[str, ...] = ()) -> list[str]:
    """The candidates of one split, once they have passed the guards."""
    files = selection.candidates(suffixes, sidecars)
    if not files:
        raise MissingError(f"{selection.place} holds no {suffixes[0]} files. Check the path and the format.")
    files = one_split(files, selection)
    if not selection.by_name:
        _refuse_companions(files)
    if selection.folder is not None:
        _check_complete(files)
    return files


def _refuse_companions(files: Sequence[str]) -> None:
    """Masks and offsets are arrays of integers too, and are often saved beside the tokens."""
    shapes = shapes_of(files)
    marks = {shape: _NO_TOKENS.intersection(words_in(shape.rpartition("/")[2])) for shape in set(shapes)}
    if len(set(map(frozenset, marks.values()))) > 1:
        path = next(path for path, shape in zip(files, shapes, strict=True) if marks[shape])
        raise ArgumentError(
            f"{path} is not named like a file of tokens. Leave it out with a glob, or name all files in a list."
        )


def _check_complete(files: Sequence[str]) -> None:
    numbers = collections.defaultdict(set)
    for match in filter(None, (NUMBERED.match(path) for path in files if "-of-" in path)):
        numbers[match[1], int(match[3])].add(int(match[2]))
    for (stem, total), present in numbers.items():
        if len(present) < total:
            raise MissingError(
                f"only {len(present)} of the {total} files {stem}-*-of-{total:05d}* are there. Fetch the rest, or "
                "name those that you want with a list or a glob."
            )
