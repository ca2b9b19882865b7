"""The endless order of a mixture."""

import bisect
import copy
import dataclasses
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..arguments import MAX_INT
from . import _mixing
from .schedule import Cursor, Schedule

Phases = Sequence[tuple[int, Sequence[Fraction]]]  # each with its first position, and a weight for each source


class Blend:
    """How many rows each source has given at any position. The order in which sources were listed has no effect."""

    def __init__(self, names: Sequence[str], samples: Sequence[int], phases: Phases) -> None:
        self._sources = sorted(range(len(names)), key=names.__getitem__)  # of the leaves
        keys = [xxhash.xxh3_64_intdigest(name.encode("utf-8", "surrogatepass")) for name in names]
        self.leaves = np.array([(source, samples[source], keys[source]) for source in self._sources], np.uint64)
        self.phase_starts = np.array([start for start, _ in phases], np.int64)
        self.shares = np.array([_shares([weights[i] for i in self._sources]) for _, weights in phases], np.uint64)
        self.drawn_before = np.zeros(self.shares.shape, np.int64)
        for phase, rows in enumerate(np.diff(self.phase_starts).tolist()):
            self.drawn_before[phase + 1] = self.drawn_before[phase] + _mixing.dealt(self.shares[phase], rows)
        self.digest = xxhash.xxh3_64_hexdigest(
            self.leaves[:, 2].tobytes() + self.phase_starts.tobytes() + self.shares.tobytes()
        )
        self.known_from = 0  # earlier positions were drawn under other weights

    def drawn(self, position: int) -> list[int]:
        """The rows that each source has given before a position."""
        phase = bisect.bisect_right(self.phase_starts, position) - 1
        by_source = np.empty(len(self._sources), np.int64)
        by_source[self._sources] = self.drawn_before[phase] + _mixing.dealt(
            self.shares[phase], position - int(self.phase_starts[phase])
        )
        return [int(rows) for rows in by_source]

    def going_on_from(self, position: int, drawn: Sequence[int]) -> "Blend":
        """The same weights, for sources that have given these rows so far."""
        blend = copy.copy(self)
        blend.drawn_before = self.drawn_before + np.subtract(drawn, self.drawn(position))[self._sources]
        blend.known_from = position if blend.drawn_before[0].any() else 0
        return blend


def _shares(weights: Sequence[Fraction]) -> list[int]:
    """The tree of _mixing.pyx, in exact arithmetic, so that it is the same on every machine."""
    scale = math.lcm(*(weight.denominator for weight in weights))
    sums = [0, *itertools.accumulate(int(weight * scale) for weight in weights)]
    shares, forks = [0] * len(weights), [(0, len(weights))]
    for low, high in forks:
        if (middle := (low + high) // 2) > low:
            shares[middle] = ((sums[middle] - sums[low]) << 63) // max(1, sums[high] - sums[low])
            forks += [(low, middle), (middle, high)]
    return shares


@dataclasses.dataclass(frozen=True)
class MixedSchedule(Schedule):
    """One epoch that never ends. `num_samples` is the sum over the sources, and serves only to give a length."""

    blend: Blend = dataclasses.field(kw_only=True)

    @classmethod
    def like(cls, schedule: Schedule, blend: Blend) -> "MixedSchedule":
        return cls(*(getattr(schedule, field.name) for field in dataclasses.fields(schedule)), blend=blend)

    @property
    def in_order(self) -> bool:
        return False

    @property
    def steps_per_turn(self) -> int:
        return 1

    def steps_left(self, cursor: Cursor) -> int:
        return MAX_INT

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        return Cursor(0, cursor.position + steps * self.stride)

    @property
    def known_from(self) -> int:
        return self.blend.known_from

    @property
    def weights_digest(self) -> str:
        return self.blend.digest

    def drawn(self, position: int) -> list[int]:
        return self.blend.drawn(position)

    def going_on_from(self, position: int, drawn: Sequence[int]) -> Self:
        return dataclasses.replace(self, blend=self.blend.going_on_from(position, drawn))

    def draw(self, cursor: Cursor, steps: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        blend = self.blend
        return _mixing.draw(
            blend.phase_starts,
            blend.shares,
            blend.drawn_before,
            blend.leaves,
            self.shuffle,
            self.seed,
            self.block_samples,
            self.lanes,
            cursor.position + self.rank * self.batch_size,
            steps,
            self.batch_size,
            self.stride,
        )
