"""For a DataLoader's workers: each has a copy of the loader, and the copies take the steps in turn."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import ArgumentError
from .loader import Loader
from .shards import ShardProducer
from .steps import Steps


class TurnTakingLoader(Loader):
    @property
    def world_size(self) -> int:
        return self._producer.settings.world_size

    @property
    def steps(self) -> Steps:
        return self._shards.steps

    def steps_left(self) -> int:
        """The steps that this copy still has to take in this epoch."""
        return self._shards.steps_left()

    def finish_epoch(self) -> None:
        """Count the rest of this epoch as taken, as it was by the copies."""
        with self._locked():
            self._shards.finish_epoch()

    def load_turn(self, state_dict: Mapping[str, Any], copies: int) -> None:
        """Go on from the state of one of so many copies."""
        with self._locked():
            self._shards.load_state_dict(state_dict, spread=copies - 1)

    def check_turns(self) -> None:
        """Raise if this loader's work cannot be shared among workers."""
        if self._shards.settings.target.gpu is not None:
            raise ArgumentError(
                "a DataLoader's workers cannot put batches on a GPU. Pass num_workers=0: the loader reads ahead itself."
            )

    def take_turns(self, first: int, every: int) -> Iterator[Any]:
        """A loop over one step in `every`, which begins `first` steps from here and stays in this epoch."""
        self.set_epoch(self.epoch)
        loop = iter(self)
        with self._locked():
            self._shards.take_turns(first, every)
        return loop

    @property
    def _shards(self) -> ShardProducer:
        if not isinstance(self._producer, ShardProducer):
            raise ArgumentError(
                "each of a DataLoader's workers would have to tokenize the whole TextStream. Pass num_workers=0: the "
                "loader reads and tokenizes ahead in threads of its own."
            )
        return self._producer
