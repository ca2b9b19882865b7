"""Finding the format of what the user named.

A format is a module in this package, and is found without being listed anywhere. It has:

- `NAME`, and `SUFFIXES`: those of its shards, or none if an index lists them.
- `RANK`: 0 where an index tells the format, 1 a file beside the shard, 2 its first bytes, 3 its name. Low goes first.
- `recognises(request)`.
- `describe(request)`, which gives a `Layout`; or, if it has rows and columns, `tables(request)`.
"""

import collections
import dataclasses
import functools
import importlib
import itertools
import os
import pkgutil
from collections.abc import Collection, Iterator
from typing import Any

from numpy.typing import DTypeLike

from .. import arguments
from ..config import Config
from ..errors import ArgumentError
from ..files import access, paths, remote
from ..files.cache import Cache
from . import picking
from .layout import Layout, Request, Shard, Shards
from .native import manifest
from .tables import token_layout
from .tables.table import Table

_NO_CACHE = Cache(os.devnull, 0)  # tables are opened without a scan
_STAND_FOR_FOLDER = ("/manifest.json", "/index.json", "/state.json", "/dataset_dict.json")


@functools.cache
def modules() -> dict[str, Any]:
    listed = sorted(pkgutil.walk_packages([os.path.dirname(__file__)], f"{__package__}."), key=_short_name)
    found = [importlib.import_module(info.name) for info in listed]
    return {m.NAME: m for m in sorted((m for m in found if hasattr(m, "recognises")), key=lambda m: m.RANK)}


def _short_name(info: pkgutil.ModuleInfo) -> str:
    return info.name.removeprefix(f"{__package__}.").removeprefix("tables.")


def describe(source: Any, config: Config, **options: Any) -> Layout:
    layouts = []
    for module, request in identify(source, config, **options):
        if hasattr(module, "tables"):
            layout = token_layout.describe(module.NAME, module.tables(request), request)
        elif request.column is not None:
            raise ArgumentError(f"{request.place} is in the {module.NAME} format, without columns. Leave column out.")
        else:
            layout = module.describe(request)
        if request.dtype is not None and request.dtype != layout.dtype:
            raise ArgumentError(f"{request.place} holds {layout.dtype} tokens, not {request.dtype}. Leave dtype out.")
        layouts.append((request.place, dataclasses.replace(layout, cache=request.cache)))
    joined = _join(layouts)
    if len(layouts) > 1 and len(source if isinstance(source, list | tuple) else [source]) == 1:
        for path, times in collections.Counter(joined.shards.files.paths).most_common(1):
            if times > 1:
                raise ArgumentError(f"the glob finds {path} {times} times, through several folders. Narrow it.")
    return joined


def identify(
    source: Any,
    config: Config,
    *,
    format: str | None = None,
    dtype: DTypeLike | None = None,
    column: str | None = None,
    split: str | None = None,
    storage_options: remote.StorageOptions | None = None,
) -> Iterator[tuple[Any, Request]]:
    """Each folder, and each run of files, with its format's module."""
    if format is not None:
        arguments.choice("format", format, modules())
    for name, value, example in (("column", column, "input_ids"), ("split", split, "train")):
        if value is not None and not isinstance(value, str):
            raise ArgumentError(f"{name} must be a name such as {example!r}, not {value!r}")
    stored = None if dtype is None else arguments.integer_dtype("dtype", dtype)
    blank = Request(None, [], Cache(config.cache_dir, config.cache_size), stored, split, format, column)
    found = _places(source, remote.Opener(storage_options, config))
    for are_folders, group in itertools.groupby(found, lambda place: access.is_folder(place[0])):
        places, globbed = zip(*group, strict=True)
        if not are_folders:
            requests = [dataclasses.replace(blank, files=places, by_name=not any(globbed))]
        elif any(globbed) and any(picking.splits_of(places)):
            folders = picking.one_split(places, dataclasses.replace(blank, files=places))
            requests = [_in_folder(folder, dataclasses.replace(blank, split=None)) for folder in folders]
        else:
            requests = [_in_folder(folder, blank) for folder in places]
        for request in requests:
            yield modules()[format] if format else _recognise(request), request


def table_at(path: str, but: Collection[str] = ()) -> Table | None:
    """The table of a file, if it is in a format that has them. It may stand for the same shard in another form."""
    return next(iter(_tables(Request(None, [path], _NO_CACHE, by_name=True), but) or ()), None)


def table_of(layout: Layout, shard: Shard) -> Table | None:
    """The table behind a shard of an open dataset, if its format has them."""
    module = modules()[layout.format]
    access.return_to(shard.path)
    request = Request(None, [shard.path], _NO_CACHE, format=layout.format, by_name=True)
    return module.tables(request)[0] if hasattr(module, "tables") else None


def listed_tables(folder: str) -> list[Table] | None:
    """The tables of a folder, if its `index.json` lists them."""
    request = Request(folder, [os.path.join(folder, "index.json")], _NO_CACHE)
    return _tables(request, ()) if access.exists(request.files[0]) else None


def _tables(request: Request, but: Collection[str]) -> list[Table] | None:
    fitting = (m for m in modules().values() if hasattr(m, "tables") and m.NAME not in but and m.recognises(request))
    return next((module.tables(request) for module in fitting), None)


def _places(source: Any, opener: remote.Opener) -> list[tuple[str, bool]]:
    items = opener.addresses("source", source if isinstance(source, list | tuple) else [source])
    items = [item if remote.is_remote(item) else arguments.path("source", item) for item in items]
    found = paths.expand("source", list(map(_with_suffix, items)))
    whole = {os.path.dirname(path) for path, globbed in found if globbed and _folder_of(path) != path}
    folders = [os.path.dirname(path) for path, _ in found]
    entered = {folder for folder, (_, globbed) in zip(folders, found, strict=True) if globbed}
    places: list[tuple[str, bool]] = []
    for folder, (path, globbed) in zip(folders, found, strict=True):
        if globbed and path in entered:  # ** finds a folder, and then all that is in it
            continue
        place = (folder if globbed and folder in whole else _folder_of(path), globbed)
        if not (globbed and place in places[-1:]):  # a glob that takes in an index names that dataset once
            places.append(place)
    return places


def _with_suffix(path: str) -> str:
    """Megatron's users name a pair of files by its prefix."""
    if remote.is_url(path) and remote.urls.glob_pattern(path):
        return path
    return f"{path}.idx" if not access.exists(path) and access.exists(f"{path}.idx") else path


def _folder_of(path: str) -> str:
    return os.path.dirname(path) if path.endswith(_STAND_FOR_FOLDER) else path


def _in_folder(folder: str, blank: Request) -> Request:
    """The folder, or the one in it for the split, if its splits are folders."""
    own = os.path.join(folder, manifest.NAME)
    may_be_ours = blank.format in (None, manifest.FORMAT) and not remote.is_url(folder)
    if may_be_ours and access.exists(own) and not access.exists(os.path.join(folder, "index.json")):
        return dataclasses.replace(blank, folder=folder, files=[own])  # it names the others, and a listing is slow
    request = dataclasses.replace(blank, folder=folder, files=access.listing(folder))
    if any(request.with_suffix(m.SUFFIXES) if m.RANK else m.recognises(request) for m in modules().values()):
        return request
    inner = [path for path in request.files if os.path.basename(path)[0] != "." and access.is_folder(path)]
    named = [path for path in inner if os.path.basename(path) == request.split]
    if not (named or request.has("dataset_dict.json") or any(picking.split_of(os.path.basename(p)) for p in inner)):
        return request
    # Without a split no folder is left out: beside `web` and `code`, `test` is not what was meant.
    chosen = named or (inner if request.split is None else picking.one_split(inner, request))
    if not chosen:
        return request
    if len(chosen) > 1:
        names = ", ".join(repr(os.path.basename(path)) for path in paths.natural_order(chosen))
        raise ArgumentError(f"{folder} holds different splits ({names}). Pass split=, or name one's folder.")
    return _in_folder(chosen[0], dataclasses.replace(blank, split=None))


def _recognise(request: Request) -> Any:
    module = next(module for module in modules().values() if module.recognises(request))
    if module.RANK and not request.by_name:
        suffixes = {suffix for other in modules().values() for suffix in other.SUFFIXES} - set(module.SUFFIXES)
        if (others := request.with_suffix(tuple(suffixes))) and (own := request.with_suffix(module.SUFFIXES)):
            raise ArgumentError(
                f"{min(own)} and {min(others)} are shards of different formats. Pass format=, or name the files."
            )
    return module


def _join(layouts: list[tuple[str, Layout]]) -> Layout:
    first_place, first = layouts[0]
    for place, layout in layouts[1:]:
        for field in ("format", "dtype", "column", "vocabulary", "bos", "eos"):
            if getattr(layout, field) != getattr(first, field):
                raise ArgumentError(
                    f"{first_place} and {place} cannot form one dataset: they differ in {field} "
                    f"({getattr(first, field)} and {getattr(layout, field)}). Open them separately."
                )
    shards = Shards.joined([layout.shards for _, layout in layouts])
    # A conversion without a tokenizer records the highest id that it met.
    highest_id = max((layout.highest_id for _, layout in layouts if layout.highest_id is not None), default=None)
    return dataclasses.replace(first, shards=shards, highest_id=highest_id)
