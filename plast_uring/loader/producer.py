"""What makes a loader's batches. `shards.py` has the producer for token shards, and `stream/` the one for text."""

import threading
import time
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from ..deliver import Batches, Delivery, Output, try_gpu
from ..engine import Ring
from . import memory
from .chunks import Chunk
from .read_ahead import ReadAhead
from .settings import Settings

Position = TypeVar("Position")
_CLOSE_TIMEOUT_S = 5.0  # past this a hung disk keeps its thread and the ring, and the program goes on
_SLOW_STEP_S = 0.001  # a consumer that is faster than this makes its batches sooner than it could be handed them


class _InHand(Generic[Position]):
    """The chunk whose steps are being handed out. It is one object, so any thread can tell the position from it."""

    __slots__ = ("batches", "start", "steps", "taken")

    def __init__(self, start: Position, batches: Batches | None = None, steps: int = 0) -> None:
        self.start = start
        self.batches = batches or Batches()
        self.steps = steps
        self.taken = 0


class Producer(Generic[Position]):
    """Keeps the position, the ring and the threads that read ahead. A subclass says how chunks are read.

    The loader calls it under its lock. It holds no reference to the loader, whose end closes it. A copy of it has the
    same position, and starts with no ring and no threads.
    """

    def __init__(self, settings: Settings, output: Output, start: Position, ring_size: int, readers: int | str) -> None:
        self.settings = settings
        self._set_output(output)
        self._ring_size = ring_size
        self._readers = readers
        self._hand = _InHand(start)
        self._earlier_batches = 0  # those handed out before the chunk in hand
        self._waited_s = 0.0
        self._slow_steps = 0
        self._last_taken = 0.0
        self._memory: tuple[Delivery, Ring] | None = None
        self._read_ahead: ReadAhead | None = None
        self._ended = False

    def __getstate__(self) -> dict[str, Any]:
        counts = {"_hand": _InHand(self.position), "_earlier_batches": self.handed_out}
        return vars(self) | counts | {"_memory": None, "_read_ahead": None, "_ended": False}

    @property
    def position(self) -> Position:
        """The position after the last batch that was handed out."""
        hand = self._hand
        return self._advance(hand.start, hand.taken) if hand.steps else hand.start

    @property
    def handed_out(self) -> int:
        return self._earlier_batches + self._hand.taken

    def take(self) -> Any:
        """The next batch of this epoch, or None at its end. After an error the position is where it was."""
        hand = self._hand
        try:
            if hand.taken == hand.steps:
                if not self._next_chunk():
                    return None
                hand = self._hand
            if self._steps_ahead:
                self._plan_ahead()
            batch = hand.batches.batch(hand.taken)
            hand.taken += 1  # no call may follow: Ctrl-C could come in it, and lose the batch
        except BaseException:
            self.move(self.position)  # so another try reads this step again
            raise
        return batch

    def move(self, position: Position) -> None:
        """Go to a position, and discard what was read ahead."""
        self.stop()
        self._hold(position)

    def stats(self) -> dict[str, Any]:
        return {"backend": self.backend, "checked": False, "batches": self.handed_out, "wait_seconds": self._waited_s}

    def stop(self) -> None:
        """Tell the threads to end. Safe from any thread."""
        if (read_ahead := self._read_ahead) is not None:
            read_ahead.stop()

    def close(self) -> None:
        read_ahead, held = self._read_ahead, self._memory
        self._read_ahead = self._memory = None
        self._hold(self.position)
        # If a thread lives on, it holds the delivery, which is released when the thread lets go of it.
        if held is not None and (read_ahead is None or read_ahead.join(_CLOSE_TIMEOUT_S)):
            held[0].close()

    def end(self) -> None:
        """Close for good, because the loader was garbage collected or the program is exiting."""
        self._ended = True
        self.close()

    def dismiss_daemon(self) -> None:
        """At exit, end a daemon thread that still takes batches. Python reports every exception but this one."""
        if self._ended and threading.current_thread().daemon:
            raise SystemExit

    def _set_output(self, output: Output) -> None:
        """Change the output. Call this only while no ring is allocated."""
        if self.settings.target.gpu is not None:
            try_gpu(output, self.settings.target)
        self.output = output
        self._steps_ahead = memory.steps_made_ahead(output, self.settings.target, self.settings.batch_size)

    def _hold(self, start: Position, batches: Batches | None = None, steps: int = 0) -> None:
        self._earlier_batches, self._hand = self.handed_out, _InHand(start, batches, steps)

    def _next_chunk(self) -> bool:
        """Returns False at the end of an epoch."""
        position = self.position
        self._hold(position)
        if self._read_ahead is None or self._read_ahead.stopped:
            self.dismiss_daemon()
            if self._read_ahead is not None:
                self._read_ahead.join()
            batch_size, target = self.settings.batch_size, self.settings.target
            self._memory = self._memory or memory.allocate(
                self._ring_size, self.output, target, batch_size, self._readers
            )
            self._read_ahead = self._start_reading(*self._memory, position)
        started = time.perf_counter()
        chunk, batches = self._read_ahead.take()
        self._last_taken += (waited := time.perf_counter() - started)  # a wait is no slow step
        self._waited_s += waited
        self._hold(self._start_of(chunk, position), batches, chunk.good_steps)
        return True

    def _plan_ahead(self) -> None:
        """While the consumer takes its time, the threads make its batches for it."""
        if time.perf_counter() - self._last_taken > _SLOW_STEP_S:
            self._slow_steps += 1
            if self._slow_steps > self._steps_ahead // 2 and self._read_ahead is not None:
                self._slow_steps = 0
                self._read_ahead.make_ahead(self._steps_ahead)
        self._last_taken = time.perf_counter()

    # A subclass gives what follows.

    def _start_reading(self, delivery: Delivery, ring: Ring, position: Position) -> ReadAhead:
        raise NotImplementedError

    def _start_of(self, chunk: Chunk, position: Position) -> Position:
        """What `_advance` needs to count on through a chunk that begins at this position."""
        return position

    def _advance(self, start: Position, steps: int) -> Position:
        raise NotImplementedError

    def begin_loop(self) -> None:
        """A `for` loop begins."""

    # These stand behind `Loader`'s members of the same names.

    @property
    def backend(self) -> str:
        raise NotImplementedError

    @property
    def epoch(self) -> int:
        raise NotImplementedError

    def settled(self) -> dict[str, Any]:
        """The part of `Loader.settings` that depends on the data."""
        raise NotImplementedError

    def steps_per_epoch(self) -> int:
        raise NotImplementedError

    def seek(self, step: int) -> None:
        raise NotImplementedError

    def samples_before(self) -> int:
        """`Loader.position`."""
        raise NotImplementedError

    def seek_samples(self, samples: int) -> None:
        raise NotImplementedError

    def skip(self, steps: int) -> None:
        raise NotImplementedError

    def batch_at(self, step: int) -> Any:
        raise NotImplementedError

    def set_epoch(self, epoch: int) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        raise NotImplementedError
