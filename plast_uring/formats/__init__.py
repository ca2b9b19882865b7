"""Shards on disk. Each format says where the tokens and documents lie, and this module finds the one that fits.

A format is a module in this package, and is found without being listed anywhere. It has:

- `NAME`, and `SUFFIXES`: those of its shards, or none if an index lists them.
- `RANK`: 0 where an index tells the format, 1 a file beside the shard, 2 its first bytes, 3 its name. Low goes first.
- `recognises(request)`.
- `describe(request)`, which gives a `Layout`; or, if it has rows and columns, `tables(request)`.
"""

import collections
import contextlib
import dataclasses
import functools
import importlib
import os
import pkgutil
import re
from collections.abc import Collection, Iterator
from typing import Any

from numpy.typing import DTypeLike

from .. import arguments
from ..config import Config
from ..errors import ArgumentError, DataError, PlastError
from ..files import File, Folder, finder, remote, signatures
from ..files.cache import Cache
from .layout import Boundaries, Layout, Request, Shard, Shards, made
from .native import manifest
from .tables import token_layout
from .tables.table import Table

__all__ = ["Boundaries", "Layout", "Request", "Shard", "Shards"]

_NO_CACHE = Cache(os.devnull, 0)  # tables are opened without a scan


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
        try:
            layout = _described(module, request)
        except DataError as error:
            raise _blamed_on_pointer(error, request) or error from None
        if request.dtype is not None and request.dtype != layout.dtype:
            raise ArgumentError(f"{request.place} holds {layout.dtype} tokens, not {request.dtype}. Leave dtype out.")
        layouts.append((request.place, dataclasses.replace(layout, cache=request.cache)))
    joined = _join(layouts)
    if config.verify is True:
        joined.require_checksums()
    if len(layouts) > 1 and len(source if isinstance(source, list | tuple) else [source]) == 1:
        for path, times in collections.Counter(joined.shards.files.paths).most_common(1):
            if times > 1:
                raise ArgumentError(f"the glob finds {path} {times} times, through several folders. Narrow it.")
    return joined


def _described(module: Any, request: Request) -> Layout:
    if hasattr(module, "tables"):
        return token_layout.describe(module.NAME, module.tables(request), request)
    if request.column is not None:
        raise ArgumentError(f"{request.place} is in the {module.NAME} format, without columns. Leave column out.")
    layout: Layout = module.describe(request)
    return layout


def _blamed_on_pointer(error: DataError, request: Request) -> DataError | None:
    """To each format a file that was never fetched looks damaged, and that would send its user the wrong way."""
    message = str(error)
    for path in (path for path in request.files if path in message):
        with contextlib.suppress(PlastError):
            if re.match(signatures.LFS_POINTER, File.at(path).read(0, signatures.HEAD_BYTES)):
                return DataError(f"cannot read {path}. {signatures.UNREADABLE[signatures.LFS_POINTER]}.")
    return None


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
    cache = Cache(config.cache_dir, config.cache_size)
    blank = Request(
        None, [], split, cache=cache, dtype=stored, format=format, column=column, verify=bool(config.verify)
    )
    # Megatron's users name a pair of files by its prefix.
    matches = finder.expand("source", source, remote.Opener(storage_options, config), implied_suffix=".idx")
    for request in finder.selections(matches, blank):
        request = _listed(request.folder, request) if request.folder else request
        yield modules()[format] if format else _recognise(request), request


def table_at(path: str, but: Collection[str] = ()) -> Table | None:
    """The table of a file, if it is in a format that has them. It may stand for the same shard in another form."""
    return next(iter(_tables(Request(None, [path], cache=_NO_CACHE, by_name=True), but) or ()), None)


def table_of(layout: Layout, shard: Shard) -> Table | None:
    """The table behind a shard of an open dataset, if its format has them."""
    module = modules()[layout.format]
    request = Request(None, [shard.path], cache=_NO_CACHE, format=layout.format, by_name=True)
    return module.tables(request)[0] if hasattr(module, "tables") else None


def listed_tables(folder: Folder) -> list[Table] | None:
    """The tables of a folder, if its `index.json` lists them."""
    request = Request(folder, [folder / "index.json"], cache=_NO_CACHE)
    return _tables(request, ()) if folder.has("index.json") else None


def _tables(request: Request, but: Collection[str]) -> list[Table] | None:
    fitting = (m for m in modules().values() if hasattr(m, "tables") and m.NAME not in but and m.recognises(request))
    return next((module.tables(request) for module in fitting), None)


def _listed(folder: Folder, blank: Request) -> Request:
    """The folder with its files; or the one in it for the split, if its splits are folders."""
    may_be_ours = blank.format in (None, manifest.FORMAT) and not folder.server
    if may_be_ours and folder.has(manifest.NAME) and not folder.has("index.json"):
        return dataclasses.replace(blank, folder=folder, files=[folder / manifest.NAME])  # a listing is slow
    request = dataclasses.replace(blank, folder=folder, files=folder.paths_of(folder.names()))
    if any(request.with_suffix(m.SUFFIXES) if m.RANK else m.recognises(request) for m in modules().values()):
        return request
    inner = finder.split_folder(request)
    return _listed(inner, dataclasses.replace(blank, split=None)) if inner else request


def _recognise(request: Request) -> Any:
    module = next(module for module in modules().values() if module.recognises(request))
    if module.RANK and not request.by_name:
        suffixes = {suffix for other in modules().values() for suffix in other.SUFFIXES} - set(module.SUFFIXES)
        if (others := request.with_suffix(tuple(suffixes))) and (own := request.with_suffix(module.SUFFIXES)):
            raise ArgumentError(
                f"{min(own)} and {min(others)} are shards of different formats. Pass format=, or name the files."
            )
    return module


def _widened(layout: Layout, dtype: Any) -> Layout:
    if layout.dtype == dtype:
        return layout
    shards = Shards.of([made.widened(shard, layout.dtype, dtype) for shard in layout.shards])
    return dataclasses.replace(layout, dtype=dtype, shards=shards)


def _join(layouts: list[tuple[str, Layout]]) -> Layout:
    if all(layout.column is not None for _, layout in layouts):
        dtype = made.common_dtype(layout.dtype for _, layout in layouts)
        layouts = [(place, _widened(layout, dtype)) for place, layout in layouts]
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
