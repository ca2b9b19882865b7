"""Finding the files of a corpus."""

import errno
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from ..config import Config
from ..errors import ArgumentError, DataError, MissingError, StorageError, trying_to
from ..files import access, paths, remote
from ..formats.native import reader as native
from ..formats.tables import offline_index, zephon_index
from . import opening, tables

_NOT_CORPUS = re.compile(
    r"\..*|_success|_(common_)?metadata|(md5|sha[0-9]+)sums(\.txt)?|.*\.(idx|index|crc|md5|sha[0-9]+)"
    r"|(readme([._-][a-z]{2}([_-][a-z]{2})?)?|licen[cs]e(-[a-z]+)?|notice|copying)(\.(md|txt|rst))?"
    r"|(_?index|dataset_infos?|dataset_dict|state|manifest|metadata)\.json|(?-i:README|LICEN[CS]E)[._-].*\.(md|txt|rst)",
    re.IGNORECASE | re.DOTALL,
)


def find(
    inputs: Any, out: str, storage_options: remote.StorageOptions | None = None, config: Config | None = None
) -> tuple[list[str], list[str]]:
    """The files of the corpus in order, and what else a folder or a glob held.

    A file that is named outright is always read. One that is found is read once, however many ways lead to it.
    A remote file is a `remote.Url`, which can be opened in any process that gets that very object.
    """
    files: list[str] = []
    passed_over: list[str] = []
    seen: set[str] = set()
    out = _real(out)
    try:
        items = inputs if isinstance(inputs, list | tuple) else [inputs]
        places = paths.expand("inputs", remote.Opener(storage_options, config).addresses("inputs", items))
    except StorageError as error:
        if isinstance(inputs, list | tuple) and (isinstance(error, MissingError) or error.errno == errno.ENAMETOOLONG):
            raise MissingError(f"{str(error)[:1000]} If the list holds documents, pass iter(documents).") from None
        raise
    for place, from_glob in places:
        if not from_glob and not access.is_folder(place):
            seen.add(_real(place))
            files.append(place)
            continue
        if remote.is_url(place) and access.is_folder(place):
            remote.tree_of(place).list_all(place)
        for path, wanted in _walk(place, ()):
            if wanted and path == place and (table := tables.table_at(path)):
                path = table.file.path  # a glob may find a shard both packed and unpacked
            if (real := _real(path)) not in seen:
                seen.add(real)
                (files if wanted and not _is_output(path, out) else passed_over).append(path)
    if not files:
        raise MissingError(f"{places[0][0]} holds no text files. Name the files of a corpus, or their folder.")
    return [_for_workers(path) if remote.is_url(path) else path for path in files], passed_over


def _for_workers(path: str) -> remote.Url:
    url = remote.tree_of(path).find(path)
    if url.object.tree.store.in_process and url.object.st_size:
        url.object.mapped()  # they find it in the cache
    return url


def _real(path: str) -> str:
    return path if remote.is_url(path) else os.path.realpath(path)


def is_corpus(path: str) -> bool:
    return not _NOT_CORPUS.fullmatch(os.path.basename(path))


def _is_output(path: str, out: str) -> bool:
    folder, name = os.path.split(path)
    return native.is_own_file(name) and _real(folder) == out


def _walk(path: str, above: tuple[str, ...]) -> Iterator[tuple[str, bool]]:
    """The files at and below `path`, each with whether it is corpus. A hidden folder counts as one file."""
    if not access.is_folder(path) or (above and os.path.basename(path).startswith(".")):
        yield path, is_corpus(path)
    elif (real := _real(path)) not in above:  # links are followed, but not in a circle
        names = paths.natural_order(map(os.path.basename, access.listing(path)))
        saved = _saved_files(path, names)
        if saved is None and (listed := tables.listed_in(path)):
            saved = [os.path.relpath(file, path) for file in listed]
        if saved is None:
            for name in _as_indexed(path, names):
                yield from _walk(os.path.join(path, name), (*above, real))
        else:  # its cache files, or its shards' unpacked copies, hold the same rows again
            tops = {name.partition("/")[0] for name in saved}
            yield from ((os.path.join(path, name), True) for name in saved)
            yield from ((os.path.join(path, name), False) for name in names if name not in tops)


def _as_indexed(folder: str, names: list[str]) -> list[str]:
    """The names in the order of Zephon's index, if there is one. A stale index of either kind is reported."""
    if not {offline_index.NAME, *zephon_index.NAMES}.intersection(names):
        return names
    files = [path for name in names if is_corpus(path := os.path.join(folder, name)) and not access.is_folder(path)]
    if files and offline_index.NAME in names:
        offline_index.check([access.find(path) for path in files])
    ordered = [os.path.relpath(path, folder) for path in zephon_index.in_order(folder, files)]
    return [*dict.fromkeys(ordered + names)]


def _saved_files(folder: str, names: list[str]) -> list[str] | None:
    """The data files of a folder that `save_to_disk` wrote, in order."""
    if "dataset_dict.json" in names:
        splits = _entry(os.path.join(folder, "dataset_dict.json"), "splits")
        if isinstance(splits, list) and len(splits) > 1:  # test data must not slip into training
            listed = ", ".join(map(repr, splits))
            raise ArgumentError(f"{folder} holds several splits ({listed}). Name the folder of each that you want.")
    if "state.json" not in names or (entries := _entry(os.path.join(folder, "state.json"), "_data_files")) is None:
        return None
    saved: list[Any] = [entry.get("filename") if isinstance(entry, dict) else None for entry in entries]
    for name in saved:
        if name not in names:
            raise MissingError(f"{folder} lacks {name}, which its state.json lists. Copy or save the dataset again.")
    return saved


def _entry(path: str, key: str) -> list[Any] | None:
    with trying_to(f"read {path}"), opening.open_stored(path) as file:
        try:
            content = json.load(file)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path} is not valid JSON ({error}). Restore it, or name the files.") from None
    return value if isinstance(content, dict) and isinstance(value := content.get(key), list) else None
