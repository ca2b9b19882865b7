"""Scans of shards: run in parallel, once for a machine, and then mapped from the cache or from an offline index."""

import contextlib
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._memory import mapped_file
from ...errors import DataError, printable, trying_to
from ...files import File, Status, cache, parallel
from ...files.cache import CacheError
from ...files.finder import indexes
from ..layout import Boundaries
from . import scan_file
from .scan_file import Scan

_MAX_COPIED_BYTES = 64 * 2**20  # the tables of a scan up to this size are copied, so later damage cannot reach them
_QUIET_S = 2.0  # a scan that takes longer shows its progress on a terminal


class StoredScans(NamedTuple):
    path: str
    content: NDArray[np.uint8]
    entries: list[dict[str, Any]]  # one for each file of the scans, in its order
    is_index: bool = False


def scan_all(scanners: Sequence[Callable[[], Scan]]) -> Iterator[Scan]:
    results = parallel.in_order(lambda scan: scan(), scanners)
    if sys.stderr is None or not sys.stderr.isatty():
        return results
    from tqdm import tqdm

    return iter(tqdm(results, "Scanning", len(scanners), leave=False, unit=" files", delay=_QUIET_S))


class Scans:
    """Nothing is scanned until it is asked for. Once unpickled, it finds its results again, or scans again.

    `settings` is all besides the files that decides the results. `from_index` may give results to use instead.
    """

    def __init__(
        self,
        files: Sequence[File],
        settings: Any,
        scanners: Sequence[Callable[[], Scan]],
        store: cache.Cache,
        from_index: Callable[[], StoredScans | None] | None = None,
    ) -> None:
        self._arguments = (files, settings, scanners, store, from_index)
        self.files = files
        self._results: StoredScans | None = None
        self._tables: dict[tuple[int, str], NDArray[np.int64]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Scans, self._arguments

    @property
    def results(self) -> StoredScans:
        if self._results is None:
            from_index = self._arguments[-1]
            self._results = (from_index and from_index()) or self._from_cache()
        return self._results

    def facts(self, number: int) -> dict[str, Any]:
        return self.results.entries[number]

    def array(self, number: int, name: str, is_sound: Callable[[NDArray[np.int64]], Any]) -> NDArray[np.int64]:
        """A table is checked at its first use, so that opening does not read them all."""
        is_last_try = False
        while (number, name) not in self._tables:
            results = self.results
            try:
                copy = len(results.content) <= _MAX_COPIED_BYTES
                found = scan_file.array(results.content, results.entries[number], name, copy)
                if not is_sound(found):
                    raise ValueError(f"a table does not fit {self.files[number].path}")
                self._tables.setdefault((number, name), found)
            except (ValueError, LookupError, TypeError) as error:
                if results.is_index or is_last_try:
                    raise _damaged_index(results.path, error) from None
                with contextlib.suppress(OSError):
                    os.unlink(results.path)
                self._results, is_last_try = None, True
        return self._tables[number, name]

    def _from_cache(self) -> StoredScans:
        files, settings, scanners, store, _ = self._arguments
        name = cache.key(scan_file.VERSION, settings, [(file.path, file.stamp) for file in files]) + ".scan"
        made: list[NDArray[np.uint8]] = []
        parsed: list[dict[str, Any]] = []

        def make(folder: str | None = store.folder) -> tuple[int, list[Any]]:
            with tempfile.TemporaryFile(dir=folder) as scratch:  # it has no name, so nothing can be left behind
                scan_file.write(scratch, {}, scan_all(scanners))
                made.append(mapped_file(scratch.fileno(), scratch.tell()))
            return len(made[0]), [made[0].data]

        def is_sound(content: NDArray[np.uint8]) -> bool:
            with contextlib.suppress(ValueError):
                parsed.append(scan_file.parse(content))
            return bool(parsed)

        try:
            content = store.fetch(name, make, is_sound, verify=False)  # `array` checks each table at its first use
        except CacheError as error:
            if not made:
                with trying_to(f"write the scan of {files[0].path} to a temporary file"):
                    make(None)
            content = made[0]
            message = f"the scan of {files[0].path} cannot be cached, so opening will be slow next time too: {error}"
            warnings.warn(printable(message), RuntimeWarning, stacklevel=2)
        return StoredScans(store.path(name), content, (parsed[0] if parsed else scan_file.parse(content))["files"])


def parsing(path: str) -> contextlib.AbstractContextManager[None]:
    return indexes.parsing(path, _damaged_index)


def _damaged_index(path: str, error: Exception) -> DataError:
    reason = indexes.problem_in(error)
    remedy = "Upgrade plast_uring, delete it" if isinstance(error, scan_file.NewerVersion) else "Delete it"
    return DataError(f"the index {path} cannot be used: {reason}. {remedy}, or run `plast-uring index` again.")


def rises(values: NDArray[np.int64], first: int, last: int) -> bool:
    """Whether the values go from `first` to `last` and never fall."""
    return bool(len(values) and values[0] == first and values[-1] == last and (values[1:] >= values[:-1]).all())


@dataclass(frozen=True, slots=True)
class Documents:
    """A shard's documents, from the table "documents" of the scans: each one's first token, then the end."""

    scans: Scans
    number: int
    count: int
    tokens: int

    @property
    def status(self) -> Status:
        return self.scans.files[self.number].status

    def span(self, document: int) -> tuple[int, int]:
        start, end = self.boundaries().places[document : document + 2].tolist()
        return start, end

    def boundaries(self) -> Boundaries:
        places = self.scans.array(self.number, "documents", self._fits)
        return Boundaries(self.scans.results.path, places)

    def _fits(self, places: NDArray[np.int64]) -> bool:
        return len(places) == self.count + 1 and rises(places, 0, self.tokens)
