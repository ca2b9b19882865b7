"""Feeds the Trainer's training loop from a loader, and keeps the loader's state in the checkpoints."""

import copy
import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import transformers
from accelerate.utils import gather_object
from torch.utils.data import DataLoader, IterableDataset

from ...errors import ArgumentError, ArgumentTypeError, StateError
from ...loader import Loader
from .batches import Inputs, as_inputs, has_boundaries

_STATE_KEY = "plast_uring"  # in `stateful_callbacks` of trainer_state.json


class Preview(IterableDataset):  # type: ignore[misc]
    """The batches to come, read from a copy of the loader, so that a look at them takes none away from the run."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        # Fixed, since the Trainer plans all epochs by the first. An endless loader has none.
        self.length = None if loader.settings["repeat"] else len(loader)

    def __len__(self) -> int:
        if self.length is None:
            raise ArgumentTypeError("the loader is endless, so it has no length")
        return self.length

    def __iter__(self) -> Iterator[Inputs]:
        with copy.copy(self.loader) as loader:
            yield from (as_inputs(batch, has_boundaries(loader)) for batch in loader)


class Feed(transformers.TrainerCallback):  # type: ignore[misc]
    """Hands out a loader's batches as one stream, which the Trainer's epochs only cut into lengths.

    To resume, the Trainer would read and drop the batches that it has seen. So it plans with a `Preview`, but takes its
    batches from here, where the loader's state has put them in place.
    """

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self._first_state: Any = None
        self._before_step: tuple[int, Any] | None = None  # the step that was last fetched, and the state before it

    def dataloader(self) -> Any:
        return DataLoader(Preview(self.loader), batch_size=None)

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        preview = getattr(train_dataloader, "dataset", None)
        if not isinstance(preview, Preview):
            raise ArgumentError(
                "get_train_dataloader was overridden, but the batches come straight from the loader. To change them, "
                "override get_batch_samples or compute_loss."
            )
        self._length, self._before_step = preview.length, None
        self._done_in_epoch = 0
        if self._first_state is None:
            self._first_state = self._of_all_ranks(self.loader.state_dict())
        if not state.global_step:
            self._start(args)
        elif args.ignore_data_skip:
            warnings.warn("ignore_data_skip is set, so the loader's saved state is not loaded", stacklevel=1)
        else:
            self._resume(args, state)
        boundaries = has_boundaries(self.loader)
        self._stream = (as_inputs(batch, boundaries) for loop in itertools.repeat(self.loader) for batch in loop)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        left = None if self._length is None else self._length - self._done_in_epoch
        self._epoch, self._done_in_epoch = itertools.islice(self._stream, left), 0

    def batches_for(self, state: Any) -> Iterator[Inputs]:
        """What is left of the Trainer's epoch, as it begins to fetch a step."""
        self._before_step = state.global_step, self.loader.state_dict()
        # Resumed from its last checkpoint, a finished run would otherwise take one step more.
        return self._epoch if state.global_step < state.max_steps else iter(())

    def save(self, state: Any) -> None:
        """A checkpoint in the middle of a step, as on SIGTERM, must not count the batches fetched for that step."""
        step, before = self._before_step or (None, None)
        own = before if step == state.global_step else self.loader.state_dict()
        state.stateful_callbacks[_STATE_KEY] = {"step": state.global_step, "loader": self._of_all_ranks(own)}

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.save(state)  # for `Trainer.save_state`

    def _of_all_ranks(self, own: Any) -> Any:
        return gather_object([own]) if self.loader.backend == "text" else own  # only a TextStream's differ

    def _start(self, args: Any) -> None:
        if self.loader.stats()["batches"]:  # each run of a search, or second call of `train`, gets the same batches
            self.loader.load_state_dict(self._first_state)
        if self.loader.position and args.max_steps <= 0:
            warnings.warn(
                f"training begins {self.loader.position} samples into the loader's data, so the Trainer's epochs are "
                "not the loader's. Call loader.seek(0) first, or set max_steps.",
                stacklevel=1,
            )

    def _resume(self, args: Any, state: Any) -> None:
        saved = state.stateful_callbacks.get(_STATE_KEY, {})
        if saved.get("step") != state.global_step:  # `save_state` during training writes that of an earlier checkpoint
            raise StateError(
                f"the checkpoint has no state of a loader for its step {state.global_step}, so it is not known which "
                "data it has seen. Resume from a checkpoint that this Trainer saved by itself. Or, to go on from where "
                "the loader stands now, set ignore_data_skip=True."
            )
        self.loader.load_state_dict(saved["loader"])
        if self._length is None:
            return
        steps_in_epoch = math.ceil(self._length / args.gradient_accumulation_steps)
        epoch, step = divmod(state.global_step, steps_in_epoch)  # as the Trainer has worked it out
        self._done_in_epoch = step * args.gradient_accumulation_steps
        # Another split of the same global batch can round each epoch to one step more or less.
        is_misplaced = abs(state.epoch * steps_in_epoch - state.global_step) > epoch + 1
        has_grown = len(self.loader) != self._length  # appended data waits for the next epoch
        if args.max_steps <= 0 and (is_misplaced or has_grown):
            raise StateError(
                "the data, or batch size x ranks x gradient_accumulation_steps, has another size than at the "
                "checkpoint. The Trainer would miscount its epochs, and end at the wrong place. Set max_steps in place "
                "of num_train_epochs, or undo the change."
            )
