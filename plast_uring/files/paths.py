"""Paths: where they lead, and an order that is the same on every machine.

A local path is a string. A remote one is a `Url`, a string that knows its server. Cutting or joining one gives a plain
string, so derive paths with `Folder` or with what is here.
"""

import functools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from .remote import Tree, Url, is_url

_DIGITS = re.compile("([0-9]+)")
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


def server_of(path: str) -> Tree | None:
    if isinstance(path, Url):
        return path.tree
    if is_url(path):  # on the local disk it would merely seem to be missing
        raise AssertionError(f"{path} has lost its server")
    return None


def any_remote(paths: Iterable[str]) -> bool:
    return Url in set(map(type, paths))


def exists(path: str) -> bool:
    return tree.exists(str(path)) if (tree := server_of(path)) else os.path.lexists(path)


def is_folder(path: str) -> bool:
    return tree.is_folder(str(path)) if (tree := server_of(path)) else os.path.isdir(path)


def real(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)


def swap_suffix(path: str, old: str, new: str) -> str:
    return on_servers_of([path], [path.removesuffix(old) + new])[0]


def on_servers_of(originals: Sequence[str], derived: list[str]) -> list[str]:
    """Each derived path, on the server of its original."""
    if not any_remote(originals):
        return derived
    return [Url(new, old.tree) if isinstance(old, Url) else new for old, new in zip(originals, derived, strict=True)]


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
