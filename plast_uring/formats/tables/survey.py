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
from ...files import cache, parallel
from ...files.access import File, Status
from ...files.cache import CacheError
from ..layout import Boundaries
from . import survey_file
from .survey_file import Finding

_QUIET_S = 2.0  # a scan that takes longer shows its progress on a terminal


class Results(NamedTuple):
    path: str
    content: NDArray[np.uint8]
    entries: list[dict[str, Any]]  # one for each file of the survey, in its order
    is_index: bool = False


def scan_all(scans: Sequence[Callable[[], Finding]]) -> Iterator[Finding]:
    findings = parallel.in_order(lambda scan: scan(), scans)
    if sys.stderr is None or not sys.stderr.isatty():
        return findings
    from tqdm import tqdm

    return iter(tqdm(findings, "Scanning", len(scans), leave=False, unit=" files", delay=_QUIET_S))


class Survey:
    """Nothing is scanned until it is asked for. A pickled survey finds its results again, or scans again.

    `settings` is all besides the files that decides the findings. `from_index` may give results to use instead.
    """

    def __init__(
        self,
        files: Sequence[File],
        settings: Any,
        scans: Sequence[Callable[[], Finding]],
        store: cache.Cache,
        from_index: Callable[[], Results | None] | None = None,
    ) -> None:
        self._arguments = (files, settings, scans, store, from_index)
        self.files = files
        self._results: Results | None = None
        self._verified: set[tuple[int, str]] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Survey, self._arguments

    @property
    def results(self) -> Results:
        if self._results is None:
            from_index = self._arguments[-1]
            self._results = (from_index and from_index()) or self._from_cache()
        return self._results

    def facts(self, number: int) -> dict[str, Any]:
        return self.results.entries[number]

    def array(self, number: int, name: str, is_sound: Callable[[NDArray[np.int64]], Any]) -> NDArray[np.int64]:
        """A table from the mapping. It is checked at its first use, so that opening does not read all tables."""
        for last_try in (False, True):
            results, first_use = self.results, (number, name) not in self._verified
            try:
                found = survey_file.array(results.content, results.entries[number], name, first_use)
                if first_use and not is_sound(found):
                    raise ValueError(f"a table does not fit {self.files[number].path}")
                break
            except (ValueError, LookupError, TypeError) as error:
                if results.is_index or last_try:
                    raise damaged_index(results.path, error) from None
                with contextlib.suppress(OSError):
                    os.unlink(results.path)
                self._results = None
        self._verified.add((number, name))
        return found

    def _from_cache(self) -> Results:
        files, settings, scans, store, _ = self._arguments
        name = cache.key(survey_file.VERSION, settings, [(file.path, file.stamp) for file in files]) + ".scan"
        made: list[NDArray[np.uint8]] = []
        parsed: list[dict[str, Any]] = []

        def make(folder: str | None = store.folder) -> tuple[int, list[Any]]:
            with tempfile.TemporaryFile(dir=folder) as scratch:  # it has no name, so nothing can be left behind
                survey_file.write(scratch, {}, scan_all(scans))
                made.append(mapped_file(scratch.fileno(), scratch.tell()))
            return len(made[0]), [made[0].data]

        def is_sound(content: NDArray[np.uint8]) -> bool:
            with contextlib.suppress(ValueError):
                parsed.append(survey_file.parse(content))
            return bool(parsed)

        try:
            content = store.fetch(name, make, is_sound)
        except CacheError as error:
            if not made:
                with trying_to(f"write the scan of {files[0].path} to a temporary file"):
                    make(None)
            content = made[0]
            message = f"the scan of {files[0].path} cannot be kept, and will run again next time: {error}"
            warnings.warn(printable(message), RuntimeWarning, stacklevel=2)
        return Results(store.path(name), content, (parsed[0] if parsed else survey_file.parse(content))["files"])


def damaged_index(path: str, error: Exception) -> DataError:
    reason = f"it lacks {error}" if isinstance(error, KeyError) else error
    remedy = "Upgrade plast_uring, delete it" if isinstance(error, survey_file.NewerVersion) else "Delete it"
    return DataError(f"the index {path} cannot be used: {reason}. {remedy}, or run `plast-uring index` again.")


def rises(values: NDArray[np.int64], first: int, last: int) -> bool:
    """Whether the values go from `first` to `last` and never fall."""
    return bool(len(values) and values[0] == first and values[-1] == last and (values[1:] >= values[:-1]).all())


@dataclass(frozen=True, slots=True)
class Documents:
    """A shard's documents, from the table "documents" of a survey: each one's first token, then the end."""

    survey: Survey
    number: int
    count: int
    tokens: int

    @property
    def status(self) -> Status:
        return self.survey.files[self.number].status

    def span(self, document: int) -> tuple[int, int]:
        start, end = self.boundaries().places[document : document + 2].tolist()
        return start, end

    def boundaries(self) -> Boundaries:
        places = self.survey.array(self.number, "documents", self._fits)
        return Boundaries(self.survey.results.path, places)

    def _fits(self, places: NDArray[np.int64]) -> bool:
        return len(places) == self.count + 1 and rises(places, 0, self.tokens)
