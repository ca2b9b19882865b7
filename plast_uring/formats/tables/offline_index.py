"""The offline index, `plast_uring.index`: scan results stored beside the shards, so no machine has to scan."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import xxhash

from ...errors import printable, trying_to
from ...files import File, Folder, parallel, paths, remote
from ...files.finder.selection import OFFLINE_INDEX
from . import scan_cache, scan_file
from .scan_file import Scan

NAME = OFFLINE_INDEX
_SAMPLE_BYTES = 32 * 1024


def write(folder: str, about: dict[str, Any], files: Sequence[File], scans: Sequence[Callable[[], Scan]]) -> str:
    """Replace the folder's index, all at once. Returns its path."""

    def results() -> Iterator[Scan]:
        for file, (facts, arrays) in zip(files, scan_cache.scan_all(scans), strict=True):
            known = {"name": os.path.relpath(file.path, folder), "stamp": file.stamp, "sample": _sample(file)}
            yield Scan(known | facts, arrays)

    path, part = os.path.join(folder, NAME), os.path.join(folder, f".{NAME}.{os.getpid()}")
    with trying_to(f"write {path}"):
        try:
            with open(part, "wb") as out:
                scan_file.write(out, about, results())
                os.fsync(out.fileno())
            os.replace(part, path)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(part)
    return path


def for_tokens(format: str, files: Sequence[File], column: str | None, whole: bool) -> scan_cache.StoredScans | None:
    def suits(about: dict[str, Any]) -> bool:
        columns = {entry["column"] for entry in about["files"]}
        return (about["format"], about["holds"]) == (format, "tokens") and (
            about["column"] == column or columns == {column}
        )

    results = load(files, suits, whole)
    # Other time stamps may mean a copy, or an edit. A decoded block is compared with its hash from the scan, so an edit
    # would show. Tokens that are read in place ("offset") have no such check, so those files are scanned again.
    for file, entry in zip(files, results.entries, strict=True) if results else ():
        if entry["stamp"] != file.stamp and "offset" in entry:
            return None
    return results


def check(files: Sequence[File]) -> None:
    """Warn if the folder's index is stale for those of its files that are of the indexed kind."""
    path = files[0].folder / NAME
    with scan_cache.parsing(path):
        names = [entry["name"] for entry in scan_file.parse(File.at(path).mapped())["files"]]
        suffixes = {os.path.splitext(name)[1] for name in names}
    if alike := [file for file in files if os.path.splitext(file.path)[1] in suffixes]:
        load(alike, lambda about: True, whole=True)


def load(files: Sequence[File], suits: Callable[[dict[str, Any]], bool], whole: bool) -> scan_cache.StoredScans | None:
    """The entries for these files from the index in their folder, if it `suits`. A stale one gives a warning.

    `whole` says that the user named the folder, so that no file may have gone from it.
    """
    folder = Folder(paths.common_folder(file.path for file in files), files[0].folder.server)
    path = folder / NAME
    if not paths.exists(path):
        return None
    content = File.at(path).mapped()
    with scan_cache.parsing(path):
        about = scan_file.parse(content)
        if not suits(about):
            return None
        by_path = {folder.inside(entry["name"]): entry for entry in about["files"]}
        problem = _staleness(files, by_path, whole)
    if problem:
        message = f"the index {path} is stale: {problem}. Opening is slower without it. Run `plast-uring index` again."
        warnings.warn(printable(message), RuntimeWarning, stacklevel=2)
        return None
    return scan_cache.StoredScans(path, content, [by_path[file.path] for file in files], is_index=True)


def _staleness(files: Sequence[File], by_path: dict[str, Any], whole: bool) -> str | None:
    for file in files:
        if file.path not in by_path or by_path[file.path]["stamp"][0] != file.size:
            return f"{file.path} {'has another size' if file.path in by_path else 'is not in it'}"
    for path in sorted(by_path.keys() - {file.path for file in files}) if whole else ():
        if not paths.exists(path):
            return f"{path} is gone"
    touched = [file for file in files if by_path[file.path]["stamp"] != file.stamp]
    samples = parallel.in_order(_sample, touched, remote=remote.is_url(files[0].path))
    for file, sample in zip(touched, samples, strict=True):
        if sample != by_path[file.path]["sample"]:
            return f"{file.path} has changed"
    return None


def _sample(file: File) -> str:
    """A hash of both ends of the file, where formats keep their schema, sizes and statistics."""
    tail = max(_SAMPLE_BYTES, file.size - _SAMPLE_BYTES)
    return xxhash.xxh3_64_hexdigest(file.read(0, _SAMPLE_BYTES) + file.read(tail, _SAMPLE_BYTES))
