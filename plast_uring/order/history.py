"""Where each step of a run began, through changes of batch size and length, and through skips."""

import bisect
import dataclasses
from typing import NamedTuple

from .epochs import Cursor
from .schedule import Schedule


class Leg(NamedTuple):
    """A run of steps with no jump and no change of batch size or length. It begins with the run's step number `step`.

    `position` counts rows of the `seq_len` that this leg had.
    """

    step: int
    epoch: int
    position: int
    global_batch: int
    parts: int
    drop_last: bool

    @property
    def start(self) -> Cursor:
        return Cursor(self.epoch, self.position)

    def walker(self, schedule: Schedule) -> Schedule:
        """A run's schedule as it was in this leg."""
        return dataclasses.replace(schedule.of_all_ranks(self.global_batch), parts=self.parts, drop_last=self.drop_last)


class History(NamedTuple):
    """Steps count the batches that were handed out. The last leg is open, and has the loader's own settings."""

    legs: tuple[Leg, ...]
    is_whole: bool = True  # if not, step 0 is the first one after a state that had no history

    @staticmethod
    def begun(schedule: Schedule, cursor: Cursor, *, is_whole: bool = True) -> "History":
        return History((_leg(0, schedule, cursor),), is_whole)

    def step_at(self, schedule: Schedule, cursor: Cursor) -> int:
        """The number of the next step, for a cursor that the last leg has walked to."""
        last = self.legs[-1]
        return last.step + last.walker(schedule).steps_between(last.start, cursor)

    def find(self, schedule: Schedule, step: int) -> tuple[Leg, Cursor]:
        """The leg of a step, and where the step began in the rows of that leg."""
        leg = self.legs[bisect.bisect_right(self.legs, step, key=lambda leg: leg.step) - 1]
        walker = leg.walker(schedule)
        return leg, walker.next_step(walker.after(leg.start, step - leg.step))

    def going_on(self, schedule: Schedule, step: int, cursor: Cursor) -> "History":
        """From `step` on the run has this schedule, and begins at this cursor. Later legs are forgotten."""
        earlier, new = (
            self._replace(legs=tuple(leg for leg in self.legs if leg.step < step)),
            _leg(step, schedule, cursor),
        )
        if earlier.legs:
            last, due = earlier.find(schedule, step)
            if last[3:] == new[3:] and due == schedule.next_step(cursor):
                return earlier
        return self._replace(legs=(*earlier.legs, new))

    def moved(self, schedule: Schedule, start: Cursor, stop: Cursor) -> "History":
        """A move forward passes over rows and takes no step. A move back undoes the steps that began from there on."""
        step = self.step_at(schedule, start)
        if stop < start:
            place = stop.epoch, stop.position

            def is_undone(number: int) -> bool:
                leg, cursor = self.find(schedule, number)
                return (cursor.epoch, cursor.position * schedule.parts // leg.parts) >= place

            step = bisect.bisect_left(range(step), True, key=is_undone)
        return self.going_on(schedule, step, stop)


def _leg(step: int, schedule: Schedule, cursor: Cursor) -> Leg:
    return Leg(step, *cursor, schedule.global_batch, schedule.parts, schedule.drop_last or schedule.repeat)
