"""Has blocks downloaded or decoded ahead of time, and passes their extents to an engine once they are in the cache."""

import collections
import concurrent.futures
import os
import queue
import threading
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...config import Config
from ...engine import Engine, Files
from ...errors import StorageError
from ...files.remote import retrying
from .cached import CachedBlocks

_MAX_THREADS = 8
_POLL_S = 0.05


@dataclass
class _Round:
    """The part of a job whose blocks fit into the cache together."""

    extents: NDArray[np.int64]
    blocks: NDArray[np.int64]
    slot: NDArray[np.uint8]
    ends_job: bool
    making: list[concurrent.futures.Future[None]] | None = None  # None until its blocks are asked for


class Feeder:
    """Wraps an engine, and has the same methods. Only the engine's thread writes to slots."""

    def __init__(self, engine: Engine, files: Files, blocks: CachedBlocks, config: Config) -> None:
        self._engine = engine
        self._files = files
        self._blocks = blocks
        self._first_file = len(blocks.first_blocks) - 1
        self._rounds: collections.deque[_Round] = collections.deque()
        self._making: dict[int, concurrent.futures.Future[None]] = {}
        self._closed = threading.Event()
        # Not an executor: at the program's end that would first make every block that was asked for.
        self._asked: queue.SimpleQueue[tuple[int, concurrent.futures.Future[None]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._max_threads = min(max(2, len(os.sched_getaffinity(0))), _MAX_THREADS)
        if blocks.any_remote:  # these threads mostly wait, but one that decodes holds a row group or a shard
            waiting = config.fetch_concurrency
            self._max_threads = waiting if blocks.any_fetched else min(waiting, 2 * _MAX_THREADS)
        self._ahead_bytes = config.fetch_ahead if blocks.any_remote else blocks.cache.limit

    def submit(self, extents: NDArray[np.int64], slot: NDArray[np.uint8]) -> None:
        numbers = extents[:, 0] - self._first_file  # negative for a shard that is read in place
        blocks = np.unique(numbers[numbers >= 0])
        quarters = np.cumsum(self._blocks.sizes[blocks]) // max(1, self._blocks.cache.room // 4)
        groups = np.split(blocks, np.flatnonzero(np.diff(quarters)) + 1)
        for group in groups:
            own = extents
            if len(groups) > 1:
                own = extents[((numbers >= group[0]) | (group is groups[0])) & (numbers <= group[-1])]
            self._rounds.append(_Round(own, group, slot, group is groups[-1]))
        self._look_ahead()

    def wait(self) -> bool:
        while True:
            self._look_ahead()
            current = self._rounds.popleft()
            for future in current.making or ():
                while not future.done():
                    if self._engine.interrupted:
                        return False
                    concurrent.futures.wait([future], _POLL_S)
                future.result()
            if not self._read(current):
                return False
            if current.ends_job:
                self._look_ahead()
                return True

    def interrupt(self) -> None:
        self._engine.interrupt()

    def close(self) -> None:
        self._engine.close()
        self._closed.set()
        for _ in self._threads:
            self._asked.put(None)
        for thread in self._threads:
            thread.join()

    def _look_ahead(self) -> None:
        """Ask for the blocks of as many rounds as half of the cache holds, so that they do not evict one another."""
        self._making = {block: future for block, future in self._making.items() if not future.done()}
        wanted = np.empty(0, np.int64)
        for ahead in self._rounds if self._rounds and self._rounds[-1].making is None else ():
            before, wanted = wanted, np.union1d(wanted, ahead.blocks)
            if ahead.making is None:
                # The last round may go past fetch_ahead, or a turn that is larger than that would never come early.
                first, sizes = self._rounds[0], self._blocks.sizes
                enough = sizes[before].sum() >= sizes[first.blocks].sum() + self._ahead_bytes
                if ahead is not first and (enough or sizes[wanted].sum() > self._blocks.cache.room // 2):
                    return
                ahead.making = [self._ask_for(block) for block in self._blocks.doubtful(ahead.blocks).tolist()]

    def _ask_for(self, block: int) -> concurrent.futures.Future[None]:
        if block not in self._making:
            self._making[block] = concurrent.futures.Future()
            self._asked.put((block, self._making[block]))
            if len(self._threads) < self._max_threads:
                thread = threading.Thread(target=self._work, name="plast_uring blocks", daemon=True)
                thread.start()
                self._threads.append(thread)
        return self._making[block]

    def _work(self) -> None:
        retrying.cancelled.set(self._closed)
        while (task := self._asked.get()) and not self._closed.is_set():
            block, future = task
            try:
                self._blocks.ensure(block, self._closed)
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)

    def _read(self, current: _Round) -> bool:
        engine = self._engine
        for series in self._blocks.series(self._files.undescribed(current.blocks)):
            self._files.describe(series)
        try:
            engine.submit(current.extents, current.slot)
            return engine.wait()
        except StorageError:
            # A block was evicted in between. That could happen again and again, so copy from mappings, which last.
            numbers = current.extents[:, 0] - self._first_file
            engine.submit(current.extents[numbers < 0], current.slot)
            if not engine.wait():
                return False
            for block in current.blocks.tolist():
                if engine.interrupted:
                    return False
                self._blocks.copy(block, current.extents[numbers == block], current.slot)
            return True
        finally:
            engine.close_evicted()
