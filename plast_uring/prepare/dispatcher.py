"""Which task a free worker gets next.

Most tasks are simply taken in order. A `Series` is harder: it is a file that can only be read from its start, such as
a compressed one. A worker that joins it must first read past all earlier units, so it pays to keep workers on theirs.
"""

import itertools
from collections.abc import Iterable, Mapping

from .encode import Unit
from .tasks import Result, Task
from .units import Series

_PASSING_SPEED = 16  # about how many times faster text is passed over than tokenized


class _Handout:
    """How far the units of one series have been handed out."""

    def __init__(self, series: Series) -> None:
        self.series = series
        self.number = series.first  # of the next unit
        self.running = 0
        self.ended = False
        self.length = series.file.text_bytes  # an estimate, which each result improves

    @property
    def place(self) -> int:
        return self.number * self.series.unit_bytes

    @property
    def left(self) -> int:
        return 0 if self.ended else max(0, self.length - self.place) // self.series.step

    @property
    def wants_help(self) -> bool:
        """Whether work would still be left once another worker has read up to the current place in the file."""
        return not self.running or self.left * _PASSING_SPEED > self.place * self.running

    def note(self, unit: Unit, result: Result) -> None:
        self.ended |= result.at_end
        # Estimate the text's length from the share of the stored file that was read. A highly compressed file is read
        # whole long before its text ends, and then we assume that a quarter of the text is done.
        self.length = int(unit.pieces[0].stop / (result.fraction if 0 < result.fraction < 1 else 0.25))


class Dispatcher:
    """A worker stays with its series, then takes new work, and at last helps with the series that has most left."""

    def __init__(self, todo: Iterable[Task | Series], finished: Mapping[str, Result]) -> None:
        self._todo = iter(todo)
        self._finished = finished
        self._ahead: list[Task | Series] = []
        self._handouts: list[_Handout] = []
        self._by_worker: dict[int, _Handout] = {}
        self._running: dict[str, tuple[Task, _Handout | None]] = {}
        self._untouched = sum(entry.size for entry in todo) if isinstance(todo, list) else 0
        self.reused = 0  # tasks that an earlier run has finished

    @property
    def left(self) -> int:
        """About how many bytes are not finished."""
        running = sum(task.size for task, _ in self._running.values())
        return max(0, self._untouched) + running + sum(handout.left for handout in self._handouts)

    def take(self, worker: int) -> Task | None:
        """None means nothing for now. If no task is running, that is the end."""
        if worker in self._by_worker and (task := self._go_on(self._by_worker[worker], worker)):
            return task
        while entry := (self._ahead.pop() if self._ahead else next(self._todo, None)):
            self._untouched -= entry.size
            if isinstance(entry, Series):
                self._handouts.append(_Handout(entry))
                if task := self._go_on(self._handouts[-1], worker):
                    return task
            elif entry.name in self._finished:
                self.reused += 1
            else:
                self._running[entry.name] = entry, None
                return entry
        for handout in sorted(self._handouts, key=lambda handout: -handout.left / (handout.running + 1)):
            if handout.wants_help and (task := self._go_on(handout, worker)):
                return task
        return None

    def look_ahead(self) -> None:
        """Have the next task ready while the workers are busy: an iterable takes time to make one."""
        self._ahead += itertools.islice(self._todo, 1 - len(self._ahead))

    def done(self, result: Result) -> None:
        task, handout = self._running.pop(result.name)
        if handout and isinstance(task, Unit):
            handout.running -= 1
            handout.note(task, result)
        self._handouts = [handout for handout in self._handouts if not handout.ended]

    def _go_on(self, handout: _Handout, worker: int) -> Task | None:
        while not handout.ended:
            unit = handout.series.unit(handout.number)
            handout.number += handout.series.step
            if unit.name not in self._finished:
                handout.running += 1
                self._by_worker[worker], self._running[unit.name] = handout, (unit, handout)
                return unit
            self.reused += 1
            handout.note(unit, self._finished[unit.name])
        return None
