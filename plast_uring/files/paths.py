"""Finding files, in an order that is the same on every machine."""

import functools
import glob
import os
import re
from collections.abc import Iterable
from typing import Any

from .. import arguments
from ..errors import ArgumentError, MissingError, trying_to
from .remote import opening

_DIGITS = re.compile("([0-9]+)")
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


def natural_order(paths: Iterable[str]) -> list[str]:
    """Sort folder by folder, with runs of digits compared as numbers: 2 comes before 10."""

    paths = list(paths)
    shapes = set(without_digits("\0".join(paths)).split("\0"))
    # Where the numbers are padded and the names differ only in those and in their suffix, text sorts the same.
    if len({re.sub(r"\.[a-z]+$", "", shape) for shape in shapes}) == 1:
        return sorted(paths)

    def part_key(part: str) -> tuple[list[Any], str]:
        runs: list[Any] = _DIGITS.split(part)
        runs[1::2] = map(int, runs[1::2])
        return runs, part

    folder_key = functools.cache(lambda folder: [part_key(part) for part in folder.split("/")[:-1]])
    return sorted(paths, key=lambda path: [*folder_key(path[: (at := path.rfind("/") + 1)]), part_key(path[at:])])


def without_digits(text: str) -> str:
    """With a zero for each digit."""
    return text.encode(errors="surrogatepass").translate(_ZEROS).decode(errors="surrogatepass")


def expand(name: str, sources: Any) -> list[tuple[str, bool]]:
    """Turn a path, a glob or a list of them into absolute paths, each with whether a glob found it.

    A URL must be an address from a `remote.Opener`.
    """
    items = sources if isinstance(sources, list | tuple) else [sources]
    if not items:
        raise ArgumentError(f"{name} is an empty list. Name at least one file, folder or glob.")
    found: list[tuple[str, bool]] = []
    for item in items:
        if opening.is_remote(item):
            places = dict(opening.expand(item))
            found.extend((place, places[place]) for place in natural_order(places))
            continue
        path = arguments.path(name, item)
        if os.path.lexists(path) or not re.search(r"[*?\[]", path):
            with trying_to(f"open {path}"):
                os.stat(path)
            found.append((absolute(path), False))
        elif matches := glob.glob(path, recursive=True):
            found.extend((absolute(match), True) for match in natural_order(set(matches)))
        else:
            raise MissingError(f"no file matches {path}. Check the pattern and the working directory.")
    return found


def common_folder(files: Iterable[str]) -> str:
    """Like `commonpath` of their folders, which would take a slash out of a URL."""
    files = list(files)
    ends = (min(files), max(files)) if files else ()
    shared = os.path.commonprefix([os.path.dirname(path).split("/") for path in ends])  # noqa: RUF071
    return "/".join(shared) or "/"


def absolute(path: str) -> str:
    """Like `abspath`, but `link/..` means what it means to the kernel."""
    if ".." in path.split("/"):
        folder, name = os.path.split(path)
        path = os.path.join(os.path.realpath(folder), name)
    return os.path.abspath(path)
