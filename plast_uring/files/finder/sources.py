"""From paths, globs, URLs and lists of them to the files and folders that they name."""

import dataclasses
import fnmatch
import glob
import itertools
import os
from collections.abc import Iterator
from typing import Any, TypeVar

from ... import arguments
from ...errors import AccessError, ArgumentError, MissingError, trying_to
from .. import paths
from ..file import Folder
from ..remote import Opener, Tree, Url, urls
from .indexes import STAND_FOR_FOLDER
from .selection import Selection
from .splits import one_split, splits_of

S = TypeVar("S", bound=Selection)
Match = tuple[str, bool]  # an absolute path or a `Url`, and whether a glob found it


def expand(name: str, source: Any, opener: Opener, implied_suffix: str = "") -> list[Match]:
    """What the argument `name` stands for. A path that leads nowhere is tried with `implied_suffix`."""
    return [match for matches in expand_each(name, source, opener, implied_suffix) for match in matches]


def expand_each(name: str, source: Any, opener: Opener, implied_suffix: str = "") -> list[list[Match]]:
    """Like `expand`, but with a separate list of matches for each item of `source`."""
    items = opener.addresses(name, source if isinstance(source, list | tuple) else [source])
    if not items:
        raise ArgumentError(f"{name} is an empty list. Name at least one file, folder or glob.")
    found: list[list[Match]] = []
    for item in items:
        path = item if isinstance(item, Url) else arguments.path(name, item)
        if implied_suffix and not (isinstance(path, Url) and urls.glob_pattern(path)):
            path = _with_implied(path, implied_suffix)
        found.append(_on_server(str(path), path.tree) if isinstance(path, Url) else _on_disk(path))
    return found


def _with_implied(path: str, suffix: str) -> str:
    """Megatron names `PREFIX.idx` by its prefix, and by default also makes a folder `PREFIX/cache` when it trains."""
    if paths.exists(path) and not (paths.is_folder(path) and paths.exists(paths.swap_suffix(path, "", "/cache"))):
        return path
    longer = paths.swap_suffix(path, "", suffix)
    return longer if paths.exists(longer) else path


def selections(matches: list[Match], blank: S) -> Iterator[S]:
    """A copy of `blank` for each run of files, and for each folder, which is not listed yet."""
    for are_folders, group in itertools.groupby(_datasets(matches), lambda match: paths.is_folder(match[0])):
        places, globbed = zip(*group, strict=True)
        if not are_folders:
            yield dataclasses.replace(blank, files=places, by_name=not any(globbed))
        elif any(globbed) and any(splits_of(places)):
            folders = one_split(places, dataclasses.replace(blank, files=places))
            yield from (dataclasses.replace(blank, folder=Folder.at(path), split=None) for path in folders)
        else:
            yield from (dataclasses.replace(blank, folder=Folder.at(path)) for path in places)


def _datasets(matches: list[Match]) -> Iterator[Match]:
    """An index stands for its folder, and a glob that takes in an index names that dataset once."""
    folders = [os.path.dirname(path) for path, _ in matches]
    entered = {folder for folder, (_, globbed) in zip(folders, matches, strict=True) if globbed}
    indexed = {os.path.dirname(path) for path, globbed in matches if globbed and path.endswith(STAND_FOR_FOLDER)}
    last = None
    for folder, (path, globbed) in zip(folders, matches, strict=True):
        if globbed and path in entered:  # ** finds a folder, and then all that is in it
            continue
        if path.endswith(STAND_FOR_FOLDER) or (globbed and folder in indexed):
            path = Folder.around(path).path
        if not (globbed and (path, globbed) == last):
            yield (last := (path, globbed))


def _on_disk(path: str) -> list[Match]:
    if os.path.lexists(path) or not urls.glob_pattern(path):
        with trying_to(f"open {path}"):
            os.stat(path)
        return [(paths.absolute(path), False)]
    if not (found := glob.glob(path, recursive=True)):
        raise MissingError(f"no file matches {path}. Check the pattern and the working directory.")
    return [(paths.absolute(match), True) for match in paths.natural_order(set(found))]


def _on_server(url: str, tree: Tree) -> list[Match]:
    parts = tree.store.below(url).split("/")
    magic = next((i for i, part in enumerate(parts) if urls.glob_pattern(part)), None)
    if magic is None:
        if not tree.exists(url):
            if url in tree.denials:
                raise AccessError(tree.denials[url])
            hint = "" if tree.listing(url) is not None else " If it is a folder with no index page, name its files."
            raise MissingError(f"cannot open {url}: nothing is there. Check the URL.{hint}")
        return [(Url(url, tree), False)]
    top = url[: len(url) - len("/".join(parts[magic:]))]
    top = top if top.endswith("://") else top[:-1]
    if magic < len(parts) - 1 or "**" in parts:
        tree.list_all(top)
    if (listing := tree.listing(top)) is not None and parts[magic] in listing and tree.exists(url):
        return [(Url(url, tree), False)]
    if not (matches := list(dict.fromkeys(_glob(tree, top, parts[magic:])))):
        hint = "Check the pattern" if listing is not None else "The server gives no listing, so name the files"
        raise MissingError(f"no file matches {url}. {hint}.")
    tree.look_at(matches)
    return [(Url(match, tree), True) for match in paths.natural_order(matches)]


def _glob(tree: Tree, folder: str, parts: list[str]) -> Iterator[str]:
    """As `glob` finds them: a hidden name needs its dot in the pattern."""
    part, *rest = parts
    if part == "**":
        yield from _glob(tree, folder, rest or ["*"])
    for name in tree.listing(folder) or ():
        if fnmatch.fnmatchcase(name, part) and (name[0] != "." or part[0] == "."):
            path = os.path.join(folder, name)
            if not rest and part != "**":
                yield path
            elif tree.is_folder(path):
                yield from _glob(tree, path, parts if part == "**" else rest)
