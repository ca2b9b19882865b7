"""Taking file names apart.

The shape of a name has a zero for each digit, so `part-017.jsonl` has the shape `part-000.jsonl`. A rule runs once for
each shape and not for each file, which keeps a folder of 100,000 files quick.
"""

import re
from collections.abc import Sequence

from .. import paths

COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def words_in(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def shapes_of(files: Sequence[str]) -> list[str]:
    """The names below the folder that all share, with zeros for digits. Most lists have only a few different ones."""
    shared = len(paths.common_folder(files))
    if _have_one_shape(files):
        return [paths.without_digits(path[shared:]) for path in files[:1]] * len(files)
    return paths.without_digits("\0".join([path[shared:] for path in files])).split("\0")


def _have_one_shape(files: Sequence[str]) -> bool:
    ends = {paths.without_digits(path) for path in (*files[:1], *files[-1:])}
    return len(ends) < 2 and paths.without_digits("\0".join(files)) == "\0".join([*ends] * len(files))


def by_shape(files: Sequence[str]) -> dict[str, list[str]]:
    if len(set(shapes := shapes_of(files))) == 1:
        return {shapes[0]: list(files)}
    groups: dict[str, list[str]] = {}
    for shape, path in zip(shapes, files, strict=True):
        groups.setdefault(shape, []).append(path)
    return groups


def stem_and_suffix(path: str) -> tuple[str, str]:
    """Split the file's name, ignoring a compression suffix: `a/b.JSON.gz` gives `b` and `.json`."""
    name = COMPRESSED_SUFFIX.sub("", path[path.rfind("/") + 1 :])
    stem, dot, suffix = name.rpartition(".")
    return (stem, dot + suffix.lower()) if stem and suffix[:1].isalpha() else (name, "")
