"""Which samples each step of a run has. Nothing here reads a batch, so the inspector uses it with no loader."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .. import arguments
from ..dataset import Sources
from ..dataset.block_sizes import default_block_tokens
from ..deliver import Output
from ..errors import ArgumentError, RangeError
from ..order import Blend, Cursor, MixedSchedule, Schedule
from . import state
from .samples import Samples, samples_of
from .settings import Ids, Settings


@dataclass(frozen=True)
class Steps:
    settings: Settings
    names: list[str]  # of a mixture's sources. A lone dataset has none
    output: Output
    samples: Samples
    schedule: Schedule

    @classmethod
    def of(cls, data: Sources, settings: Settings) -> Self:
        sources, shuffle = data.sources, settings.shuffle
        if shuffle in (False, "full") and (settings.block_samples or settings.lanes):
            raise ArgumentError("block_samples and lanes belong to shuffle='block'. Pass that, or leave them out.")
        if shuffle is True:
            shuffle = "full" if all(source.layout.in_place for source in sources) else "block"
        output = settings.output_for([Ids(str(s), s.dtype, s.layout.highest_id, s.layout.eos) for s in sources])
        samples = samples_of(sources, output, settings.packing, settings.config.cache_dir)
        block_samples = settings.block_samples or max(1, max(map(default_block_tokens, sources)) // settings.seq_len)
        repeat = settings.repeat or bool(data.names)
        schedule = settings.schedule(sum(samples.counts), shuffle, block_samples, repeat=repeat)
        _check_size(samples, schedule, output)
        if data.names:
            schedule = MixedSchedule.like(
                schedule, Blend(data.names, samples.counts, data.phases_for(settings.seq_len))
            )
        return cls(settings, data.names, output, samples, schedule)

    def within_epoch(self, epoch: int, step: int, last: int) -> Cursor:
        """Where a step begins. Only an endless stream has steps after `last`."""
        step = arguments.integer("step", step, -arguments.MAX_INT)
        if self.schedule.repeat:
            last = arguments.MAX_INT // self.schedule.global_batch
        if not 0 <= step <= last:
            raise RangeError(f"step must be from 0 to {last}, not {step}. Steps count within the current epoch.")
        return self.numbered(epoch, step)

    def numbered(self, epoch: int, step: int) -> Cursor:
        """Where a loader stands after so many steps from the start of an epoch, in as many loops as they take."""
        cursor = self.schedule.after(Cursor(epoch, 0), step)
        if cursor.position < self.schedule.known_from:
            raise RangeError(
                f"step {step} came before the loaded state, under other weights. Load an earlier state, with the "
                "weights that it had."
            )
        return cursor

    def save(self, cursor: Cursor) -> dict[str, Any]:
        return state.save(cursor, self.schedule, self._identity())

    def load(self, state_dict: Mapping[str, Any]) -> tuple[Self, Cursor]:
        """The steps that a state goes on with, and where it stands among them."""
        any_shuffle = self.settings.shuffle is True
        cursor, schedule = state.load(state_dict, self.schedule, self._identity(), any_shuffle=any_shuffle)
        if schedule.has_filler(cursor):
            self.output.check_padding()
        return dataclasses.replace(self, schedule=schedule), cursor

    def _identity(self) -> state.Identity:
        samples = self.samples
        sources = [
            state.SourceIdentity(source.fingerprint, source.num_tokens, count, plan)
            for source, count, plan in zip(samples.sources, samples.counts, samples.plans, strict=True)
        ]
        return state.Identity(self.settings.seq_len, self.settings.packing, sources, self.names)


def _check_size(samples: Samples, schedule: Schedule, output: Output) -> None:
    for source, count in zip(samples.sources, samples.counts, strict=True):
        if count < 1:
            raise ArgumentError(f"{source} is too small for one sample of {output.row_tokens} tokens. Lower seq_len.")
        if "sample_ids" in output.fields and count > np.iinfo(output.id_dtype).max:
            raise ArgumentError(f"the sample_ids of {source} need 64 bits. Set jax_enable_x64.")
    if not schedule.steps_left(Cursor(0, 0)):
        raise ArgumentError(
            f"{samples.sources[0]} has {schedule.num_samples} samples, fewer than one global batch of "
            f"{schedule.batch_size} x {schedule.world_size}. Lower batch_size or seq_len, or pass drop_last=False."
        )
    if schedule.has_filler(Cursor(0, 0)):
        output.check_padding()
