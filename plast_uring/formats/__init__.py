"""Shards on disk. Each format says where the tokens and documents lie, and this module finds the one that fits.

A format is a module in this package, and is found without being listed anywhere. It has:

- `NAME`, and `SUFFIXES`: those of its shards, or none if an index lists them.
- `RANK`: formats with a lower rank are tried first. It is 0 for one that is recognised by an index, 1 by a file beside
  the shard, 2 by the shard's first bytes, and 3 by its name.
- `recognises(request)`.
- `describe(request)`, which gives a `Layout`; or, if it has rows and columns, `tables(request)`.
- `parse_index(folder, content)`, if an `index.json` lists its shards.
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
from ..files.finder import indexes
from .layout import AUTO, Boundaries, Layout, Request, Shard, Shards, made
from .native import is_shard_file, manifest, shard_name
from .tables import token_layout
from .tables.table import Table

__all__ = ["AUTO", "Boundaries", "Layout", "Request", "Shard", "Shards"]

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
        if (
            request.folder
            and hasattr(module, "parse_index")
            and not indexes.paths_in(request.folder, module.parse_index)
        ):
            continue  # an index with no shards, from a writer that got no rows
        try:
            layout = _described(module, request)
        except DataError as error:
            raise _blamed_on_pointer(error, request) or error from None
        if request.dtype is not None and request.dtype != layout.dtype:
            raise ArgumentError(f"{request.place} holds {layout.dtype} tokens, not {request.dtype}. Leave dtype out.")
        layouts.append((request.place, dataclasses.replace(layout, cache=request.cache)))
    if not layouts:
        raise DataError(f"{request.place}/index.json lists no shards. Check the path, or write the dataset again.")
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
        raise ArgumentError(f"{request.place} is in the {module.NAME} format, which has no columns. Leave column out.")
    layout: Layout = module.describe(request)
    if request.mask not in (AUTO, None, layout.masks and layout.masks.name):
        raise ArgumentError(f"{request.place} has no mask named {request.mask!r}. Leave mask out.")
    return layout


def _blamed_on_pointer(error: DataError, request: Request) -> DataError | None:
    """A better error if the "damaged" file is really a Git LFS pointer, whose content was never downloaded."""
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
    mask: str | None = AUTO,
    storage_options: remote.StorageOptions | None = None,
) -> Iterator[tuple[Any, Request]]:
    """Each folder, and each run of files, with its format's module."""
    if format is not None:
        arguments.choice("format", format, modules())
    for name, value, example in (("column", column, "input_ids"), ("split", split, "train"), ("mask", mask, AUTO)):
        if value is not None and not isinstance(value, str):
            raise ArgumentError(f"{name} must be a name such as {example!r}, not {value!r}")
    stored = None if dtype is None else arguments.integer_dtype("dtype", dtype)
    cache = Cache(config.cache_dir, config.cache_size)
    blank = Request(
        None, [], split, cache=cache, dtype=stored, format=format, column=column, mask=mask, verify=bool(config.verify)
    )
    # Megatron's users name a pair of files by its prefix.
    matches = finder.expand("source", source, remote.Opener(storage_options, config), implied_suffix=".idx")
    for request in finder.selections(matches, blank):
        for part in _in_folder(request.folder, request) if request.folder else [_without_unlisted(request)]:
            yield modules()[format] if format else _recognise(part), part


def shard_folders(folder: Folder) -> list[Folder]:
    """The folder and its subfolders that hold data of any split. Empty if they differ in format."""
    below = finder.folders_below(Request(folder, [], "", cache=_NO_CACHE), _has_index)
    parts = list(filter(_shards_in, below)) or list(filter(_rows_in, below))
    return [part.folder for part in parts if part.folder] if len(set(map(_recognise, parts))) == 1 else []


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


def _in_folder(folder: Folder, blank: Request) -> list[Request]:
    """The folder with its files. If it has no shards of its own, those below it that hold the split."""
    may_be_ours = blank.format in (None, manifest.FORMAT) and not folder.server
    if may_be_ours and folder.has(manifest.NAME) and not folder.has("index.json"):
        return [dataclasses.replace(blank, folder=folder, files=[folder / manifest.NAME])]  # a listing is slow
    names = folder.names()
    indexes.refuse_versioned_table(folder, names)
    request = dataclasses.replace(blank, folder=folder, files=folder.paths_of(names))
    if any(request.with_suffix(m.SUFFIXES) if m.RANK else m.recognises(request) for m in modules().values()):
        return [request]
    if inner := finder.split_folder(request):
        return _in_folder(inner, dataclasses.replace(blank, split=None))
    below = finder.folders_below(request, _has_index)
    if parts := finder.of_one_split(request, below, _shards_in):
        return parts
    # Text is no dataset, but inspect and verify take it.
    return [request] if _rows_in(request) else finder.of_one_split(request, below, _rows_in) or [request]


def _has_index(request: Request) -> bool:
    return any(module.recognises(request) for module in modules().values() if not module.RANK)


def _shards_in(request: Request) -> list[str]:
    """The folder's shard files. If an index lists them, one path stands for them all."""
    if request.folder and _has_index(request):
        return [request.folder / "index"]
    wanted = [module for module in modules().values() if request.format in (None, module.NAME)]
    return request.with_suffix((*(suffix for module in wanted for suffix in module.SUFFIXES), manifest.INDEX))


def _rows_in(request: Request) -> list[str]:
    return list(filter(finder.is_json, request.files))


def _without_unlisted(request: Request) -> Request:
    """Files without the sidecars of our own shards; and those of a glob, without what an index leaves out."""
    files = request.files
    if "/shard_" in request.text:
        others = (path for path in files if not path.endswith((manifest.TOKENS, manifest.INDEX)))
        files = finder.PassedOver().without(files, [p for p in others if is_shard_file(os.path.basename(p))]) or files
    if not request.by_name:
        files = finder.only_listed(files, _indexed_in, passed_over := finder.PassedOver())
        passed_over.warn()
    return request if len(files) == len(request.files) else dataclasses.replace(request, files=files)


def _indexed_in(folder: Folder) -> list[str]:
    """The files that our manifest, or the index of a table format, lists."""
    if folder.has(manifest.NAME) and folder.has(shard_name(0) + manifest.INDEX):
        with contextlib.suppress(DataError):  # a glob is the way to shards whose manifest is damaged
            names = manifest.read_apart(folder)[1].names
            return folder.paths_of(name + suffix for name in names for suffix in (manifest.TOKENS, manifest.INDEX))
    return indexed_shards(folder)


def indexed_shards(folder: Folder) -> list[str]:
    """The paths that the `index.json` of a table format lists, in each form, whether they are there or not."""
    request = Request(folder, [folder / "index.json"], cache=_NO_CACHE)
    fitting = (m for m in modules().values() if hasattr(m, "parse_index") and m.recognises(request))
    module = next(fitting, None) if folder.has("index.json") else None
    return indexes.paths_in(folder, module.parse_index) if module else []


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
    masks = next((layout.masks for _, layout in layouts if layout.masks), None)
    padding = next((layout.padding for _, layout in layouts if layout.padding), None)
    return dataclasses.replace(first, masks=masks, padding=padding, shards=shards, highest_id=highest_id)
