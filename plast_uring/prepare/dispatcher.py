"""Which task a free worker gets next."""

import itertools
from collections.abc import Iterable, Mapping

from .encode import Unit
from .tasks import Result, Task
from .units import Stream

_PASSING_SPEED = 16  # about how many times faster text is passed over than tokenized


class _Walk:
    """How far the units of one stream have been handed out."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.number = stream.first  # of the next unit
        self.running = 0
        self.ended = False
        self.length = stream.file.text_bytes  # an estimate, which each result improves

    @property
    def place(self) -> int:
        return self.number * self.stream.unit_bytes

    @property
    def left(self) -> int:
        return 0 if self.ended else max(0, self.length - self.place) // self.stream.step

    @property
    def wants_help(self) -> bool:
        """Whether there will still be work once another worker has passed over all that lies behind."""
        return not self.running or self.left * _PASSING_SPEED > self.place * self.running

    def note(self, unit: Unit, result: Result) -> None:
        self.ended |= result.at_end
        # A file that is packed tightly enough is read in one go, long before its text ends.
        self.length = int(unit.pieces[0].stop / (result.fraction if 0 < result.fraction < 1 else 0.25))


class Feed:
    """A worker stays with its stream, then takes new work, and at last helps with the stream that has most left."""

    def __init__(self, plan: Iterable[Task | Stream], finished: Mapping[str, Result]) -> None:
        self._plan = iter(plan)
        self._finished = finished
        self._ahead: list[Task | Stream] = []
        self._walks: list[_Walk] = []
        self._by_worker: dict[int, _Walk] = {}
        self._running: dict[str, tuple[Task, _Walk | None]] = {}
        self._untouched = sum(entry.size for entry in plan) if isinstance(plan, list) else 0
        self.reused = 0  # tasks that an earlier run has finished

    @property
    def left(self) -> int:
        """About how many bytes are not finished."""
        running = sum(task.size for task, _ in self._running.values())
        return max(0, self._untouched) + running + sum(walk.left for walk in self._walks)

    def take(self, worker: int) -> Task | None:
        """None means nothing for now. If no task is running, that is the end."""
        if worker in self._by_worker and (task := self._go_on(self._by_worker[worker], worker)):
            return task
        while entry := (self._ahead.pop() if self._ahead else next(self._plan, None)):
            self._untouched -= entry.size
            if isinstance(entry, Stream):
                self._walks.append(_Walk(entry))
                if task := self._go_on(self._walks[-1], worker):
                    return task
            elif entry.name in self._finished:
                self.reused += 1
            else:
                self._running[entry.name] = entry, None
                return entry
        for walk in sorted(self._walks, key=lambda walk: -walk.left / (walk.running + 1)):
            if walk.wants_help and (task := self._go_on(walk, worker)):
                return task
        return None

    def look_ahead(self) -> None:
        """Have the next task ready while the workers are busy: an iterable takes time to make one."""
        self._ahead += itertools.islice(self._plan, 1 - len(self._ahead))

    def done(self, result: Result) -> None:
        task, walk = self._running.pop(result.name)
        if walk and isinstance(task, Unit):
            walk.running -= 1
            walk.note(task, result)
        self._walks = [walk for walk in self._walks if not walk.ended]

    def _go_on(self, walk: _Walk, worker: int) -> Task | None:
        while not walk.ended:
            unit = walk.stream.unit(walk.number)
            walk.number += walk.stream.step
            if unit.name not in self._finished:
                walk.running += 1
                self._by_worker[worker], self._running[unit.name] = walk, (unit, walk)
                return unit
            self.reused += 1
            walk.note(unit, self._finished[unit.name])
        return None
