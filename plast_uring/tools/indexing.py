"""Writing the offline index of a folder of Parquet, Arrow, Vortex or JSON Lines files, or our checksums."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from .. import arguments
from ..config import Config
from ..errors import ArgumentError, MissingError, trying_to
from ..files import File, Folder, finder, paths
from ..formats import identify, modules, native, shard_folders
from ..formats.layout import AUTO, Request
from ..formats.native import manifest
from ..formats.tables import columns, offline_index, scan_file, token_scan
from ..formats.tables.scan_file import Scan
from ..formats.tables.table import Table
from ..text import json_array, opening
from . import json_lines
from .adding_checksums import add_checksums


@dataclasses.dataclass(frozen=True)
class Summary:
    index: str  # in our format the manifest, and `files` counts the sidecars that were written
    format: str
    files: int
    rows: int
    column: str | None  # this and the next are None for text
    tokens: int | None


def formats() -> list[str]:
    return [*(name for name, m in modules().items() if m.RANK and hasattr(m, "tables")), json_lines.NAME]


def write_index(
    place: arguments.PathLike, format: str | None, column: str | None, mask: str | None = AUTO
) -> list[Summary]:
    """Index all splits: one index for each folder that holds data."""
    if format is not None:
        arguments.choice("format", format, formats())
    folder = paths.absolute(arguments.path("the folder", place))
    files = Folder(folder).paths_of(Folder(folder).names())
    whole = finder.Selection(Folder(folder), files)
    texts = paths.natural_order(path for path in files if finder.is_json(path))
    has_shards = any(whole.with_suffix(module.SUFFIXES) for module in modules().values())
    below = [] if texts or has_shards else shard_folders(Folder(folder))
    if inner := [each.path for each in below if each.path != folder]:
        return [summary for path in inner for summary in write_index(path, format, column, mask)]
    if format != json_lines.NAME and (has_shards or whole.has("index.json") or whole.has(manifest.NAME)):
        ((module, request),) = identify(folder, Config(), format=format)
        if module.NAME == native.NAME:
            return [_add_checksums(request, column)]
        if module.NAME in formats():
            return [_index_tables(module, request, column, mask)]
        if not module.RANK or request.candidates(module.SUFFIXES):
            raise ArgumentError(
                f"{folder} is in the {module.NAME} format, which needs no index. You can open it as it is."
            )
    if not texts:
        raise MissingError(f"{folder} holds no files of a format that can be indexed ({', '.join(formats())}).")
    if column is not None:
        raise ArgumentError("an index of JSON Lines only counts their rows. Leave --column out.")
    found = [File.at(path) for path in texts]
    return [
        _write(folder, json_lines.NAME, "rows", None, found, [functools.partial(_count_lines, file) for file in found])
    ]


def _add_checksums(request: Request, column: str | None) -> Summary:
    if column is not None:
        raise ArgumentError(f"{request.place} is in the {native.NAME} format, without columns. Leave --column out.")
    if not request.has(native.manifest.NAME):
        native.describe(request)  # says what is wrong
    written, content = add_checksums(request.place)
    documents, tokens = (sum(getattr(shard, key) for shard in content.shards) for key in ("documents", "tokens"))
    return Summary(Folder.at(request.place) / native.manifest.NAME, native.NAME, written, documents, None, tokens)


def _index_tables(module: Any, request: Request, column: str | None, mask: str | None) -> Summary:
    folder = request.place
    if not request.has("state.json") and (files := request.candidates(module.SUFFIXES)):
        request = dataclasses.replace(request, folder=None, files=files, by_name=True)
    tables: list[Table] = module.tables(request)
    holds = "tokens" if columns.means_tokens(tables[0].columns(), column) else "rows"
    scans = [
        functools.partial(token_scan.scan, t, column, None, mask) if holds == "tokens" else _counter(t) for t in tables
    ]
    return _write(folder, module.NAME, holds, column, [table.file for table in tables], scans)


def _counter(table: Table) -> Callable[[], Scan]:
    return lambda: Scan({"rows": table.count()}, {})


def _count_lines(file: File) -> Scan:
    with trying_to(f"read {file.path}"), opening.open_text(file.path, None) as text:
        if json_array.SPANS_LINES.match(text.head()):
            raise ArgumentError(f"{file.path} is JSON, but not JSON Lines, so it cannot be indexed. Move it elsewhere.")
    return Scan({"rows": json_lines.LinesTable(file).count()}, {})


def _write(folder: str, format: str, holds: str, column: str | None, files: list[File], scans: Any) -> Summary:
    path = offline_index.write(folder, {"format": format, "holds": holds, "column": column}, files, scans)
    entries = scan_file.parse(File.at(path).mapped())["files"]
    tokens = sum(entry["tokens"] for entry in entries) if holds == "tokens" else None
    return Summary(path, format, len(files), sum(e["rows"] for e in entries), entries[0].get("column"), tokens)
