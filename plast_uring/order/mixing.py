"""The endless order of a mixture with weights.

Each source is an endless sequence of windows, epoch after epoch. A deal is a sequence of sources, in the proportions of
the weights, which says whose window comes at each position. _mixing.pyx computes it.

In order 1 there is one deal, and a source's next window goes to whichever rank holds that position. Order 2 differs:

- Under block shuffle each lane follows the deal by itself. It takes from a source only the windows of that source's
  same lane, so it keeps to its own blocks. Lane l starts l places into the deal. So one row from each lane is a run of
  consecutive places in the deal, and so are the rows of one lane. Both are thus as close to the weights as the deal is.
- Under the other shuffles the deal is varied at random, so that no rank meets the same sources at every step.
"""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..arguments import MAX_INT
from . import _mixing
from .epochs import Cursor, Epochs
from .schedule import Schedule


class Recipe(NamedTuple):
    """The weights that a loader was given. They hold from the window `start` on, until a resume brings others."""

    start: int
    names: list[str]  # sorted
    phases: list[tuple[int, list[int]]]  # each with its first window, and a weight for each name

    @staticmethod
    def of(names: Sequence[str], phases: Sequence[tuple[int, Sequence[Fraction]]]) -> "Recipe":
        """Put weights into a canonical form, so that 0.7 to 0.3 equals 7 to 3.

        If several phases begin at the same window, the last one counts.
        """
        by_start = {}
        for start, weights in phases:
            scale = math.lcm(*(weight.denominator for weight in weights))
            whole = [int(weight * scale) for _, weight in sorted(zip(names, weights, strict=True))]
            by_start[start] = [weight // math.gcd(*whole) for weight in whole]
        return Recipe(0, sorted(names), list(by_start.items()))


class Stage(NamedTuple):
    """The windows that are dealt by one set of weights."""

    shares: NDArray[np.uint64]
    key: int
    sources: NDArray[np.int64]  # of the leaves
    offsets: NDArray[np.int64]  # [lanes, sources]: from a count in this deal to the count since the run began
    origin: int  # the window at which the deal begins
    start: int
    stop: int

    def drawn(self, window: int) -> NDArray[np.int64]:
        """The windows that each lane has taken from each source before one."""
        lanes = np.arange(len(self.offsets))
        turns = (window - self.origin - lanes + len(lanes) - 1) // len(lanes)
        drawn = self.offsets.copy()
        drawn[:, self.sources] += _mixing.dealt(self.shares, self.key, turns + lanes)
        return drawn


class Blend:
    """How many windows each source has given at any point. The order in which sources were listed has no effect."""

    def __init__(
        self,
        names: Sequence[str],
        recipes: Sequence[Recipe],
        drawn_before: Mapping[str, int],
        order: int,
        seed: int,
        lanes: int | None,
    ) -> None:
        """`drawn_before` has what was given before the first recipe. There are `lanes` only under block shuffle."""
        self.recipes = recipes
        self.drawn_before = drawn_before
        self.source_keys = np.array([_hashed(name) for name in names], np.uint64)
        key = _hashed(f"deal {seed}") | 1 if order > 1 and lanes is None else 0
        drawn = np.tile(
            np.array([drawn_before.get(name, 0) for name in names]), (lanes if order > 1 and lanes else 1, 1)
        )
        self.stages: list[Stage] = []
        for recipe, end in zip(recipes, [*(later.start for later in recipes[1:]), MAX_INT], strict=True):
            sources = np.array([names.index(name) for name in recipe.names], np.int64)
            for (first, weights), (after, _) in itertools.pairwise([*recipe.phases, (MAX_INT, [])]):
                if (start := max(first, recipe.start)) < (stop := min(after, end)):
                    drawn = self.stages[-1].drawn(start) if self.stages else drawn
                    stage = Stage(_shares(weights), key, sources, 0 * drawn, first if order == 1 else 0, start, stop)
                    self.stages.append(stage._replace(offsets=drawn - stage.drawn(start)))
        self._starts = [stage.start for stage in self.stages]

    @property
    def digest(self) -> str:
        """A hash of the latest weights. The states of a DataLoader's workers hold it, so it must never change."""
        _, names, phases = self.recipes[-1]
        keys, starts = np.array(list(map(_hashed, names)), np.uint64), np.array([s for s, _ in phases], np.int64)
        return xxhash.xxh3_64_hexdigest(b"".join(map(bytes, [keys, starts, *(_shares(own) for _, own in phases)])))

    def stage_at(self, window: int) -> int:
        return max(0, bisect.bisect_right(self._starts, window) - 1)

    def drawn(self, window: int) -> NDArray[np.int64]:
        return self.stages[self.stage_at(window)].drawn(window)


def _hashed(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode("utf-8", "surrogatepass"))


def _shares(weights: Sequence[int]) -> NDArray[np.uint64]:
    """The tree of _mixing.pyx, in exact arithmetic, so that it is the same on every machine."""
    sums = [0, *itertools.accumulate(weights)]
    shares, forks = [0] * len(weights), [(0, len(weights))]
    for low, high in forks:
        if (middle := (low + high) // 2) > low:
            shares[middle] = ((sums[middle] - sums[low]) << 63) // max(1, sums[high] - sums[low])
            forks += [(low, middle), (middle, high)]
    return np.array(shares, np.uint64)


@dataclasses.dataclass(frozen=True)
class MixedSchedule(Schedule):
    """One epoch that never ends. Its size is the sum over the sources, and serves only to give a length."""

    blend: Blend = dataclasses.field(kw_only=True)

    @classmethod
    def like(cls, schedule: Schedule, blend: Blend) -> "MixedSchedule":
        return cls(*(getattr(schedule, field.name) for field in dataclasses.fields(Schedule)), blend=blend)

    @cached_property
    def epochs(self) -> Epochs:
        return Epochs([(0, sum(own[-1].windows for own in self.editions) * self.parts)])

    @property
    def in_order(self) -> bool:
        return False

    @property
    def steps_per_turn(self) -> int:
        return 1

    @property
    def known_from(self) -> int:
        width = self.lanes if self.shuffle == "block" and self.parts > 1 else 1
        return -(-self.blend.recipes[0].start // width) * width * self.parts

    def steps_left(self, cursor: Cursor) -> int:
        return MAX_INT

    def at(self, total: int) -> Cursor:
        return Cursor(0, total)

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        return Cursor(0, cursor.position + steps * self.stride)

    def windows_begun(self, cursor: Cursor) -> int:
        first, width, rows = self._open_windows(cursor, self.parts)
        return first + min(width, rows)

    def epochs_begun(self, cursor: Cursor) -> list[int]:
        drawn = self.blend.drawn(self.windows_begun(cursor))
        ends = ((drawn - 1) * len(drawn) + np.arange(1, len(drawn) + 1)[:, None]).max(axis=0, initial=0)
        places = [self.rows_of(source).cursor(end * self.parts) for source, end in enumerate(ends.tolist())]
        return [epoch + bool(position) for epoch, position in places]

    def drawn(self, cursor: Cursor) -> list[int]:
        first, width, rows = self._open_windows(cursor, self.parts)
        turns, further = divmod(rows, width)
        before, each_turn, begun = (self.blend.drawn(first + more).sum(axis=0) for more in (0, width, further))
        drawn = before * self.parts + turns * (each_turn - before) + (begun - before)
        return [int(count) for count in drawn]

    def first_window(self, edition: int) -> int:
        return 0

    def draw(self, cursor: Cursor, steps: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        blend, out = self.blend, np.empty((2, steps, self.batch_size), np.int64)
        first = blend.stage_at(self._open_windows(cursor, self.parts)[0])
        last = blend.stage_at(self.windows_begun(self.advance(cursor, steps)))
        for stage in blend.stages[first : last + 1]:
            _mixing.draw(
                *stage,
                blend.source_keys,
                self._by_source,
                self.shuffle,
                self.seed,
                self.block_samples,
                self.lanes,
                self.parts,
                cursor.position + self.rank * self.batch_size,
                self.stride,
                out,
            )
        return out[0], out[1]

    def _windows_in(self, epoch: int) -> int:
        return MAX_INT

    @cached_property
    def _by_source(self) -> NDArray[np.int64]:
        """The editions as `_mixing.draw` has them. A source that has fewer than others repeats its last."""
        table = np.empty((len(self.editions), max(map(len, self.editions)), 4), np.int64)
        for source, own in enumerate(self.editions):
            epochs = self.rows_of(source)
            for i, (first_epoch, windows, _, number) in enumerate(own):
                table[source, i:] = epochs.total(Cursor(first_epoch, 0)) // self.parts, first_epoch, windows, number
        return table
