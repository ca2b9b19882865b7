"""Zephon's `index.json`, which lists a folder's JSON Lines, Parquet or Vortex files with their sizes and rows."""

import os
from collections.abc import Sequence

from ...errors import DataError
from ...files import access
from .. import picking

NAMES = ("index.json", "_index.json")


def read(folder: str) -> tuple[str, dict[str, int]] | None:
    """The path of the folder's index, and the sizes of its files in its order."""
    for path in (os.path.join(folder, name) for name in NAMES):
        content = access.read_json(path) if access.exists(path) else None
        if isinstance(content, dict) and "format_version" in content and "shards" in content:
            with picking.parsing(path):
                if content["format_version"] != 1:
                    raise DataError(f"{path} has version {content['format_version']!r}, and we read 1. Delete it.")
                entries = content["shards"]
                sizes = {access.inside(folder, entry["basename"]): picking.count(entry, "bytes") for entry in entries}
                if len(sizes) < len(entries):
                    raise ValueError("a file is listed twice")
            return path, sizes
    return None


def in_order(folder: str | None, files: Sequence[str]) -> list[str]:
    """The files in the order of the folder's index, if it has one for them. It decides the order, so it must fit."""
    found = None if folder is None else read(folder)
    suffixes = set() if found is None else {_suffix(path) for path in found[1]}
    if found is None or not (alike := [path for path in files if _suffix(path) in suffixes]):
        return list(files)
    index, sizes = found
    problems = [f"{path} is not in it" for path in alike if path not in sizes]
    for path, size in sizes.items():
        if not access.exists(path) or access.find(path).size != size:
            problems.append(f"{path} {'has another size' if access.exists(path) else 'is gone'}")
    if problems:
        raise DataError(f"Zephon's index {index} is stale: {problems[0]}. Build it again, or delete it.")
    wanted = set(files)
    return [path for path in sizes if path in wanted] + [path for path in files if path not in sizes]


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1]
