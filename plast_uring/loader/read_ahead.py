"""The background threads that keep the ring full."""

import functools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from ..deliver import Batches, Delivery
from ..errors import ArgumentError
from .chunks import Chunk

Outcome = tuple[Chunk, Batches] | BaseException


class ReadAhead:
    """A thread that fills slots with steps, until it is stopped or fails. A subclass says how, and may add threads.

    Slots go round between two queues. No thread holds a reference to the loader, so dropping that stops them.
    """

    def __init__(self, delivery: Delivery, slots: list[NDArray[np.uint8]]) -> None:
        self._delivery = delivery
        # A SimpleQueue may be used from a finalizer, and Ctrl-C gets through while it waits.
        self._free: queue.SimpleQueue[NDArray[np.uint8] | int | None] = queue.SimpleQueue()  # or steps to make
        self._filled: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        for slot in slots:
            self._free.put(slot)
        self._current: Chunk | None = None
        self._waited_s = 0.0
        self._sent: dict[int, Batches] = {}  # by the id of the slot, oldest first
        self._pid = os.getpid()
        self.stopped = False
        self._threads: dict[int, threading.Thread] = {}
        self._start_thread(0, functools.partial(self._begin, slots))

    def take(self) -> tuple[Chunk, Batches]:
        """The next chunk that has a step. It gives the last one back, so that must have been used up."""
        while True:
            if (chunk := self._current) is not None:
                self._current = None  # an error's traceback will hold the loader, which could then never end
                if chunk.error is not None:
                    raise chunk.error
                self._free.put(chunk.slot)
            started = time.perf_counter()
            outcome = self._filled.get()
            self._waited_s += time.perf_counter() - started
            if isinstance(outcome, BaseException):
                raise outcome
            self._current = outcome[0]
            if self._current.good_steps:
                return outcome

    def make_ahead(self, steps: int) -> None:
        """Have the consumer's next batches made by a thread that has nothing else to do."""
        self._free.put(steps)

    def stop(self) -> None:
        """Tell the threads to drain their reads and end. Safe from any thread, and to repeat."""
        if self._pid == os.getpid():
            self.stopped = True
            self._interrupt()
            self._free.put(None)
            self._filled.put(ArgumentError("the loader was closed while this thread waited for a batch"))

    def join(self, timeout_s: float | None = None) -> bool:
        """Stop, and wait until the ring is no longer written to. Returns whether that is so."""
        self.stop()
        if self._pid == os.getpid() and threading.current_thread() not in list(self._threads.values()):
            deadline = None if timeout_s is None else time.monotonic() + timeout_s
            for thread in self._each_thread():
                thread.join(None if deadline is None else deadline - time.monotonic())
        return not any(thread.is_alive() for thread in self._each_thread())

    def _each_thread(self) -> Iterator[threading.Thread]:
        """The first starts the others, so they are all known only once it has ended."""
        yield self._threads[0]
        yield from list(self._threads.values())[1:]

    def _start_thread(self, number: int, work: Callable[[], None]) -> None:
        thread = self._threads[number] = threading.Thread(
            target=self._run, args=(work,), name="plast_uring reader", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:
            del self._threads[number]
            raise

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._filled.put(error)
        finally:
            if self.stopped:
                self._sent.clear()

    def _begin(self, slots: list[NDArray[np.uint8]]) -> None:
        self._delivery.adopt(slots)
        self._work()

    def _work(self) -> None:
        raise NotImplementedError

    def _interrupt(self) -> None:
        """End a wait that `_work` may be in."""

    def _free_slot(self, *, wait: bool = True) -> NDArray[np.uint8] | None:
        """A slot that may be written; batches are made meanwhile. None once stopped, or where it must not wait."""
        while not self.stopped:
            try:
                slot = self._free.get(wait)
            except queue.Empty:
                return None
            if isinstance(slot, int):
                for batches in list(self._sent.values()):
                    slot = slot and batches.make_ahead(slot)
            elif slot is not None and not self.stopped:
                self._sent.pop(id(slot), None)
                self._delivery.reclaim(slot)
                return slot
        self._free.put(None)  # which wakes the next thread that waits
        return None

    def _send(self, chunk: Chunk) -> None:
        self._hand_over((chunk, self._delivery.send(chunk.slot, chunk.rows)))

    def _hand_over(self, outcome: Outcome) -> None:
        if not isinstance(outcome, BaseException):
            self._sent[id(outcome[0].slot)] = outcome[1]
        self._filled.put(outcome)
