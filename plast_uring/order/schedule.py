"""Steps, epochs and ranks over the one global order."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from . import _shuffle


class Cursor(NamedTuple):
    """A place in the global order: `position` samples of `epoch` have been handed out, over all ranks."""

    epoch: int
    position: int


@dataclass(frozen=True)
class Schedule:
    """Which samples one rank takes at each step."""

    num_samples: int
    batch_size: int
    rank: int
    world_size: int
    shuffle: str | bool  # "full", "block" or False
    seed: int
    block_samples: int
    lanes: int
    repeat: bool
    drop_last: bool
    every: int = 1  # this reader takes one step in so many, and leaves the others to readers like it

    @cached_property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @cached_property
    def stride(self) -> int:
        """The positions from one of this reader's steps to its next."""
        return self.global_batch * self.every

    @property
    def in_order(self) -> bool:
        """Whether this rank's steps follow one another in the stream."""
        return self.shuffle is False and self.stride == self.batch_size

    @property
    def steps_per_epoch(self) -> int:
        left = self.num_samples
        return max(1, left // self.global_batch if self.drop_last else -(-left // self.global_batch))

    @property
    def steps_per_turn(self) -> int:
        """The steps in which every lane walks one block. Read together, they make one large read of each block."""
        steps, rest = divmod(self.block_samples * self.lanes, self.stride)
        return steps if self.shuffle == "block" and not rest else 1

    def steps_left(self, cursor: Cursor) -> int:
        """The steps that begin in this epoch. With `repeat` there is always one."""
        left = self.num_samples - cursor.position
        if self.drop_last and not self.repeat:
            left -= left % self.global_batch
        return -(-left // self.stride)

    def has_filler(self, cursor: Cursor) -> bool:
        """Whether this epoch ends in a step that the samples do not fill."""
        return not (self.drop_last or self.repeat) and (self.num_samples - cursor.position) % self.global_batch > 0

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        position = cursor.position + steps * self.stride
        if position < self.num_samples:
            return Cursor(cursor.epoch, position)
        if self.repeat:
            return Cursor(cursor.epoch + position // self.num_samples, position % self.num_samples)
        return Cursor(cursor.epoch, self.num_samples)

    def after(self, cursor: Cursor, steps: int) -> Cursor:
        """Like `advance`, but on through later epochs, in as many loops as the steps take."""
        if not self.repeat and steps > (left := self.steps_left(cursor)):
            epochs, earlier = divmod(steps - left - 1, self.steps_per_epoch)
            cursor, steps = Cursor(cursor.epoch + 1 + epochs, 0), earlier + 1
        return self.advance(cursor, steps)

    def next_step(self, cursor: Cursor) -> Cursor:
        """Where the next step begins: here, or at the start of the next epoch if this one is used up."""
        return cursor if self.steps_left(cursor) else Cursor(cursor.epoch + 1, 0)

    @property
    def known_from(self) -> int:
        """The first position whose samples can be told. A mixture's earlier ones were drawn under other weights."""
        return 0

    @property
    def weights_digest(self) -> str | None:
        return None

    def drawn(self, position: int) -> list[int]:
        """The rows that each source has given before a position."""
        return [position]

    def going_on_from(self, position: int, drawn: Sequence[int]) -> Self:
        """The same weights, for sources that have given these rows so far."""
        return self

    def draw(self, cursor: Cursor, steps: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The sources and the samples of this rank's rows."""
        sample_ids = self.sample_ids(cursor, steps)
        return np.zeros_like(sample_ids) if sample_ids[-1, -1] >= 0 else np.minimum(sample_ids, 0), sample_ids

    def sample_ids(self, cursor: Cursor, steps: int) -> NDArray[np.int64]:
        """This rank's samples, as [steps, batch_size]. A filler row has -1."""
        return _shuffle.sample_ids(
            self.shuffle,
            self.num_samples,
            self.seed,
            self.block_samples,
            self.lanes,
            cursor.epoch,
            cursor.position + self.rank * self.batch_size,
            steps,
            self.batch_size,
            self.stride,
            self.repeat,
        )
