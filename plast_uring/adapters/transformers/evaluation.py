"""Feeds the Trainer's evaluation loop from a loader, so that each sample and each token counts once."""

import copy
import math
from collections.abc import Iterator

from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import gather_object

from ...errors import ArgumentError
from ...loader import Loader
from .batches import Inputs, as_inputs, has_boundaries


def check_whole(loader: Loader, name: str) -> None:
    """Refuse a loader whose epoch is not all of its data, once."""
    settings = loader.settings
    if settings["repeat"]:
        raise ArgumentError(
            f"{name} is endless, so an evaluation would never end. Make it from token shards, without repeat=True or a "
            "mixture's weights. For a loss on each of several datasets, pass a dict of loaders."
        )
    drops_short_row = settings["order"] == 1 and settings["packing"] in ("concat", "auto")
    if settings["drop_last"] or drops_short_row:
        raise ArgumentError(f"{name} would leave out the end of its data. Make it with drop_last=False and order=2.")


class Evaluation(DataLoaderStateMixin):  # type: ignore[misc]
    """A whole epoch of a loader, read from a copy, so that it is the same each time.

    The last global batch ends in padding rows. Accelerate's mixin is how `gather_for_metrics` learns to cut them off.
    """

    def __init__(self, loader: Loader) -> None:
        self.gradient_state = GradientState()
        self._loader = loader
        self._drop_last = False
        self._loss, self._targets = 0.0, 0
        self.batch_size = loader.settings["batch_size"]
        self.total_batch_size = self.batch_size * loader.settings["world_size"]
        with copy.copy(loader) as counted:
            counted.seek(0)
            start = counted.position
            counted.seek(len(counted))
            self.dataset = range(counted.position - start)  # only its length is used

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Inputs]:
        self.begin()
        try:
            with copy.copy(self._loader) as loader:
                loader.seek(0)
                boundaries, steps = has_boundaries(loader), len(loader)
                for step, batch in enumerate(loader, 1):
                    self.end_of_dataloader = step == steps
                    yield as_inputs(batch, boundaries)
        finally:
            self.end()

    def add(self, mean_loss: float, targets: int) -> None:
        if targets:  # the mean of a batch with none is NaN
            self._loss += mean_loss * targets
            self._targets += targets

    def mean_loss(self) -> float:
        """Over the tokens of all batches and ranks."""
        loss, targets = map(sum, zip(*gather_object([(self._loss, self._targets)]), strict=True))
        return float(loss / targets) if targets else math.nan
