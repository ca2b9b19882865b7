"""A folder's own index: a file in it that lists its data, and so decides the files and their order."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ...errors import ArgumentError, DataError, PlastError, damaged
from .. import paths
from ..file import File, Folder
from .decisions import PassedOver
from .selection import Selection
from .splits import no_split, one_split

T = TypeVar("T")
Parser = Callable[[Folder, Any], list[tuple[list[str], Callable[[], T]]]]
STAND_FOR_FOLDER = ("/manifest.json", "/index.json", "/state.json", "/dataset_dict.json")
ZEPHON_NAMES = ("index.json", "_index.json")
UNLISTED = "not in its folder's index"
_TABLE_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi"}


def problem_in(error: Exception) -> str:
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)


def _damaged(path: str, error: Exception) -> DataError:
    return damaged(path, problem_in(error))


@contextlib.contextmanager
def parsing(path: str, report: Callable[[str, Exception], DataError] = _damaged) -> Iterator[None]:
    """Report an index of the wrong shape as damage to its file."""
    try:
        yield
    except PlastError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise report(path, error) from None


def count(entry: Any, key: str | int, high: int = 2**62) -> int:
    value = entry[key]
    if type(value) is not int or not 0 <= value <= high:
        raise ValueError(f"{key} is {value!r}, not a number from 0 to {high}")
    return value


def listed(selection: Selection, parse: Parser[T]) -> list[T]:
    """The shards that an `index.json` lists. `parse(folder, content)` gives each one's paths, and how to open it."""

    @functools.cache
    def openers(folder: Folder) -> tuple[list[Callable[[], T]], dict[str, Callable[[], T]]]:
        return _parsed(folder, tuple(folder.file("index.json").stamp), parse)

    if selection.folder:
        no_split(selection)
        return [opener() for opener in openers(selection.folder)[0]]
    chosen: list[Callable[[], T]] = []
    for path in one_split(selection.files, selection):
        folder = Folder.around(path)
        if not folder.has("index.json") and folder.parent.has("index.json"):
            folder = folder.parent  # an index that was merged from those of several folders
        if (opener := openers(folder)[1].get(path)) is None:
            raise DataError(f"{path} is not listed in the index.json beside it. Name the dataset's folder.")
        if selection.by_name or opener not in chosen[-1:]:  # a glob finds a shard both packed and unpacked
            chosen.append(opener)
    return [opener() for opener in chosen]


def paths_in(folder: Folder, parse: Parser[T]) -> list[str]:
    return list(_parsed(folder, tuple(folder.file("index.json").stamp), parse)[1])


@functools.lru_cache(4)  # pretokenize asks for one shard at a time
def _parsed(folder: Folder, stamp: Any, parse: Parser[T]) -> tuple[list[Callable[[], T]], dict[str, Callable[[], T]]]:
    index = folder / "index.json"
    with parsing(index):
        entries = parse(folder, File.at(index).read_json())
        by_path = {path: opener for own, opener in entries for path in own}
        if len(by_path) < sum(len(own) for own, _ in entries):
            raise ValueError("a file is listed twice")
    return [opener for _, opener in entries], by_path


def saved_names(folder: Folder) -> list[Any] | None:
    """The data files that the `state.json` of `save_to_disk` lists, unchecked. None if it is another tool's."""
    entries = _list_in(folder.file("state.json"), "_data_files")
    return entries and [entry.get("filename") if isinstance(entry, dict) else None for entry in entries]


def refuse_saved_splits(folder: Folder) -> None:
    """Raise if the folder's `dataset_dict.json` lists several splits: test data must not slip into training."""
    if len(splits := _list_in(folder.file("dataset_dict.json"), "splits") or ()) > 1:
        names = ", ".join(map(repr, splits))
        raise ArgumentError(f"{folder} holds several splits ({names}). Pass split=, or the folder of one split.")


def refuse_versioned_table(folder: Folder, names: Sequence[str] | None = None) -> None:
    """Such a table keeps the files that it has replaced, and only its log says which count."""
    kinds = [kind for name, kind in _TABLE_LOGS.items() if (folder.has(name) if names is None else name in names)]
    if names and "metadata" in names and "data" in names and paths.is_folder(inner := folder / "metadata"):
        kinds += ["an Iceberg" for name in Folder.at(inner).names() if name.endswith(".metadata.json")]
    if kinds:
        raise ArgumentError(
            f"{folder} is {kinds[0]} table, so it may hold outdated files. Ask its library for the current "
            "files, such as with DeltaTable(path).file_uris(), and name them in a list."
        )
    if "=" in os.path.basename(folder.path):  # a partition, such as lang=en
        refuse_versioned_table(folder.parent)


def current_snapshot(folder: Folder, names: Sequence[str]) -> Folder | None:
    """In the Hub's cache of a repository, the revision to read. Its other folders hold the same files again."""
    if "snapshots" not in names or not ("blobs" in names or "refs" in names):
        return None
    snapshots = Folder.at(folder / "snapshots")
    revisions = [name for name in snapshots.names() if name[0] != "."]
    if folder.has("refs/main") and (main := folder.file("refs/main").read().decode("latin-1").strip()) in revisions:
        revisions = [main]
    if len(revisions) != 1:
        raise ArgumentError(f"{snapshots} holds {len(revisions)} revisions. Name the folder of the one that you want.")
    return Folder.at(snapshots / revisions[0])


def own_list(folder: Folder, by_format: Callable[[Folder], list[str]]) -> list[str]:
    """The paths that the folder's index lists, if it has one. `by_format` reads those that only a format can."""
    if folder.has("state.json") and (saved := saved_names(folder)):
        return folder.paths_of(map(str, saved))
    return list(zephon_sizes(folder)[1]) or by_format(folder)


def only_listed(files: Sequence[str], by_format: Callable[[Folder], list[str]], passed_over: PassedOver) -> list[str]:
    """A glob's files, less those that their folder's index leaves out. An index that lists none is ignored."""
    by_folder: dict[str, list[str]] = {}
    for path in files:
        by_folder.setdefault(path[: path.rfind("/")], []).append(path)
    unlisted: list[str] = []
    sidecars: list[str] = []
    for inner in by_folder.values():
        refuse_versioned_table(folder := Folder.around(inner[0]))
        if (own := set(own_list(folder, by_format))).isdisjoint(inner):
            continue
        others = [path for path in inner if path not in own]
        stems = own.union(os.path.splitext(path)[0] for path in own) if others else own
        for path in others:  # a listed shard's other form, or a file that belongs to it, is no surprise
            (sidecars if path in stems or os.path.splitext(path)[0] in stems else unlisted).append(path)
    return passed_over.without(passed_over.without(files, sidecars), unlisted, UNLISTED)


def _list_in(file: File, key: str) -> list[Any] | None:
    content = file.read_json()
    return value if isinstance(content, dict) and isinstance(value := content.get(key), list) else None


def in_zephon_order(folder: Folder | None, files: Sequence[str]) -> list[str]:
    """The files in the order of Zephon's index, if there is one for them. It decides that order, so it must fit."""
    index, sizes = zephon_sizes(folder) if folder else ("", {})
    suffixes = {os.path.splitext(path)[1] for path in sizes}
    if not sizes or not (alike := [path for path in files if os.path.splitext(path)[1] in suffixes]):
        return list(files)
    problems = [f"{path} is not in it" for path in alike if path not in sizes]
    for path, size in sizes.items():
        if not paths.exists(path) or File.at(path).size != size:
            problems.append(f"{path} {'has another size' if paths.exists(path) else 'is gone'}")
    if problems:
        raise DataError(f"Zephon's index {index} is stale: {problems[0]}. Build it again, or delete it.")
    wanted = set(files)
    return [path for path in sizes if path in wanted] + [path for path in files if path not in sizes]


def zephon_sizes(folder: Folder) -> tuple[str, dict[str, int]]:
    """The path of the folder's index, and the sizes of its files in its order."""
    for path in filter(paths.exists, folder.paths_of(ZEPHON_NAMES)):
        content = File.at(path).read_json()
        if isinstance(content, dict) and "format_version" in content and "shards" in content:
            with parsing(path):
                if content["format_version"] != 1:
                    raise DataError(f"{path} has version {content['format_version']!r}, and we read 1. Delete it.")
                sizes = {folder.inside(entry["basename"]): count(entry, "bytes") for entry in content["shards"]}
                if len(sizes) < len(content["shards"]):
                    raise ValueError("a file is listed twice")
            return path, sizes
    return "", {}
