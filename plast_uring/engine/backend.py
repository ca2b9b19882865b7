"""The choice between io_uring and mmap."""

import os
import warnings
from typing import TYPE_CHECKING

import numpy as np

from .._checksum import BLOCK
from ..config import Config
from ..errors import BackendError
from . import machine
from ._base import Engine
from ._descriptors import Descriptors
from ._mmap import MmapEngine
from .files import Files
from .ring import Ring

if TYPE_CHECKING:
    from ._uring import UringEngine

_READS_BEFORE_REGISTERING = 4096  # the first batches do not wait for it
_RETRY_MAPPINGS_BYTES = 64 * 2**20  # a try on cold data empties io_uring's queue and waits for the disk once


class Counters:
    """What engines have done so far. One engine at a time writes to `values`, as `Tally` in _base.pxd."""

    NAMES = ("reads", "direct_reads", "bytes", "submit_calls")

    def __init__(self) -> None:
        self.values = np.zeros(len(self.NAMES) + 32, np.int64)[16:-16]  # in no cache line of another reader's


def open_uring(descriptors: Descriptors, counters: Counters, ring: Ring, depth: int) -> "UringEngine":
    try:
        from ._uring import UringEngine
    except ModuleNotFoundError:
        raise BackendError(f"io_uring is not available: {machine.NOT_BUILT}") from None
    except ImportError as error:
        raise BackendError(
            f"io_uring is not available: {error}. Install liburing (apt-get install liburing2)"
        ) from None
    try:
        engine = UringEngine(descriptors, counters.values, ring.staging, depth)
    except OSError as error:
        raise BackendError(f"io_uring is not available: {machine.explain_refusal(error)}") from error
    if machine.may_lock_freely():
        engine.register_later(ring.memory, _READS_BEFORE_REGISTERING)
    return engine


def uring_problem() -> str | None:
    """Why io_uring cannot be used here, or None after a real read through it."""
    descriptors = Descriptors(Files([(os.devnull, 0, 0, 0)]), False, "none")
    try:
        open_uring(descriptors, Counters(), Ring(1, 1), 8).close()
    except BackendError as error:
        return str(error)
    return None


class Backend:
    """Opens engines for one set of files, and settles what the config leaves to "auto".

    `name` is "uring" also where that engine has cached data copied out of mappings.
    """

    def __init__(self, files: Files, config: Config, *, prefer_mmap: bool) -> None:
        self._files = files
        self._config = config
        self.name = "mmap" if config.backend == "mmap" or (config.backend == "auto" and prefer_mmap) else "uring"
        # Past half of the memory, cached pages are pushed out before their next use, and push out the program's.
        self._direct = files.total_bytes > machine.memory_limit() // 2 if config.direct == "auto" else config.direct
        if self.name == "uring" and (problem := uring_problem()):
            self._fall_back(problem)

    def open(self, ring: Ring, counters: Counters, *, in_order: bool) -> Engine:
        """A new engine, for the calling thread. `in_order` says that reads will follow one another in the files."""
        advice, depth = self._config.advice, self._config.queue_depth
        if advice == "auto":
            advice = "sequential" if in_order else "random"
        engine = self._open(ring, counters, advice, depth)
        if checked := self._files.checked_bytes:
            # Checksums are small and read again and again, so they come from the page cache, whatever the backend.
            descriptors = Descriptors(self._files, False, advice)
            reader = MmapEngine(descriptors, Counters().values, advice, depth, 4 * (checked // BLOCK + 1))
            engine.read_checksums_with(reader)
        return engine

    def _open(self, ring: Ring, counters: Counters, advice: str, depth: int) -> Engine:
        if self.name == "uring":
            descriptors = Descriptors(self._files, bool(self._direct), advice)
            try:
                engine = open_uring(descriptors, counters, ring, depth)
            except BackendError as error:
                self._fall_back(str(error))
            else:
                if self._config.backend == "auto" and not self._direct and machine.may_map_freely():
                    mapped = MmapEngine(descriptors, counters.values, advice, depth)
                    if mapped.keeps_mappings:
                        engine.copy_cached_with(mapped, _RETRY_MAPPINGS_BYTES)
                return engine
        return MmapEngine(Descriptors(self._files, False, advice), counters.values, advice, depth)

    def _fall_back(self, problem: str) -> None:
        if self._config.backend == "uring":
            raise BackendError(f"{problem}. Or pass backend='mmap', which gives the same batches.")
        self.name = "mmap"
        warnings.warn(
            f"{problem}. Reading through mmap, which gives the same batches; backend='mmap' turns this warning off.",
            RuntimeWarning,
            stacklevel=4,
        )
