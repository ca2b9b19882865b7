"""Which samples each step of a run has. Nothing here reads a batch, so the inspector uses it with no loader."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from .. import arguments
from ..dataset import Source, Sources
from ..dataset.block_sizes import default_block_tokens
from ..deliver import Output
from ..errors import ArgumentError, RangeError
from ..order import Blend, Cursor, Edition, History, MixedSchedule, Recipe, Schedule
from . import state
from .samples import Samples, samples_of
from .settings import Ids, Settings

START = Cursor(0, 0)


@dataclass(frozen=True)
class Steps:
    """A run's data, settings and order. `of` builds them for a new run, and resume.py for one that has a state."""

    data: Sources
    settings: Settings  # as they were given
    output: Output
    samples: Samples  # of each edition: today's sources, and then those from before appends
    schedule: Schedule
    order: int
    first_seq_len: int
    max_seq_len: int | None
    history: History
    is_resumed: bool = False
    reweighted_at: int = 0  # the row from which today's weights are known to hold

    @classmethod
    def of(cls, data: Sources, settings: Settings) -> Self:
        sources, shuffle, seq_len = data.sources, settings.shuffle, settings.seq_len
        if shuffle in (False, "full") and (settings.block_samples or settings.lanes):
            raise ArgumentError("block_samples and lanes need shuffle='block'. Pass that, or leave them out.")
        if shuffle is True:
            shuffle = "full" if all(source.layout.is_quick_anywhere for source in sources) else "block"
        ids = [
            Ids(str(s), s.dtype, s.layout.highest_id, s.layout.eos, s.layout.masks, s.left_out.size > 0)
            for s in sources
        ]
        output = settings.output_for(ids)
        order, window = settings.order or data.order, settings.max_seq_len or seq_len
        samples = samples_for(sources, data, settings, output, order)
        block_samples = settings.block_samples or max(1, max(map(default_block_tokens, sources)) // window)
        schedule = dataclasses.replace(
            settings.schedule(shuffle, block_samples, repeat=settings.repeat or bool(data.phases)),
            editions=[[edition_of(samples, number, window // seq_len, 0)] for number in range(len(sources))],
            names=data.names or [state.LONE],
            parts=window // seq_len,
        )
        if data.phases:
            schedule = mixed(schedule, [data.recipe(seq_len, window)], {}, order)
        history = History.begun(schedule, START)
        steps = cls(data, settings, output, samples, schedule, order, seq_len, settings.max_seq_len, history)
        steps.check_size()
        steps.check_padding(START)
        return steps

    @property
    def names(self) -> list[str]:
        """The names of a mixture's sources. Empty for a single dataset."""
        return self.data.names

    @property
    def packing(self) -> str:
        """The packing that all sources have, or "auto" if they differ."""
        one, *others = {self.settings.packing_for(source.layout.masks) for source in self.data.sources}
        return "auto" if others else one

    @property
    def masked(self) -> list[str]:
        """The sources whose samples would be different under `mask=None`."""
        named = zip(self.schedule.names, self.data.sources, strict=True)
        return sorted(name for name, source in named if source.layout.keeps_whole or source.layout.padding)

    @property
    def blend(self) -> Blend | None:
        """How the sources take turns, for a mixture with weights. Otherwise None."""
        return self.schedule.blend if isinstance(self.schedule, MixedSchedule) else None

    def position(self, cursor: Cursor) -> int:
        """A cursor as a value of `Loader.position`."""
        return self.schedule.epochs.total(cursor) * self.settings.seq_len // self.first_seq_len

    def at_position(self, samples: int) -> Cursor:
        """The reverse of `position`. If `samples` falls inside a row, the cursor is at the start of the next row."""
        samples = arguments.integer("samples", samples, 0, arguments.MAX_INT // 2 // self.schedule.parts)
        if self.schedule.shuffle == "block" and not (self.settings.lanes or self.is_resumed):
            raise ArgumentError(
                "under block shuffle the order depends on lanes, whose default changes with the world size, so "
                "seek(samples=) could repeat or skip data. Load a state first, or pass lanes= to the loader. If the "
                "run never passed lanes, use the global batch size that it began with."
            )
        return self.known(self.schedule.at(-(-samples * self.first_seq_len // self.settings.seq_len)))

    def within_epoch(self, epoch: int, step: int, last: int) -> Cursor:
        """Where a step of today's size begins. Only an endless stream has steps after `last`."""
        step = arguments.integer("step", step, -arguments.MAX_INT)
        if self.schedule.repeat:
            last = arguments.MAX_INT // self.schedule.global_batch
        if not 0 <= step <= last:
            raise RangeError(f"step must be from 0 to {last}, not {step}. Steps count within the current epoch.")
        cursor = self.known(self.schedule.after(Cursor(epoch, 0), step))
        if cursor.position < self.reweighted_at:
            raise RangeError(
                f"step {step} came before the loaded state, when the mixture had other weights. Use seek(samples=) to "
                "go back there, or `plast-uring inspect --state` to look at that step."
            )
        return cursor

    def known(self, cursor: Cursor) -> Cursor:
        """Return the cursor, unless it lies so far back that the weights there were never recorded."""
        if cursor.position < self.schedule.known_from:
            raise RangeError(
                "cannot go back that far: the run was resumed with other weights from a state of release 0.1.0, "
                "which did not record the earlier ones. Load an earlier state, with the weights that it had."
            )
        return cursor

    def save(self, cursor: Cursor) -> dict[str, object]:
        schedule, blend = self.schedule, self.blend
        block = schedule.shuffle == "block"
        saved = state.State(
            is_mixture=bool(self.names),
            sizes=self.sizes,
            drawn=dict(zip(self.names, schedule.drawn(cursor), strict=True)) if blend else {},
            seq_len=self.settings.seq_len,
            first_seq_len=self.first_seq_len,
            max_seq_len=self.max_seq_len,
            packing=self.packing,
            too_long=self.settings.too_long,
            masked=self.masked,
            seed=schedule.seed,
            shuffle=schedule.shuffle,
            repeat=schedule.repeat,
            order=self.order,
            block_samples=schedule.block_samples if block else None,
            lanes=schedule.lanes if block else None,
            cursor=cursor,
            recipes=list(blend.recipes) if blend else None,
            drawn_before=dict(blend.drawn_before) if blend else {},
            history=self.history,
        )
        return state.write(saved)

    @cached_property
    def sizes(self) -> dict[str, list[state.Size]]:
        def size(edition: Edition) -> state.Size:
            source, plan = self.samples.sources[edition.number], self.samples.plans[edition.number]
            return state.Size(edition.first_epoch, source.fingerprint, source.num_tokens, edition.windows, plan)

        return {
            name: list(map(size, own)) for name, own in zip(self.schedule.names, self.schedule.editions, strict=True)
        }

    def check_size(self) -> None:
        schedule, output = self.schedule, self.output
        for source, (*_, today) in zip(self.data.sources, schedule.editions, strict=True):
            if today.windows < 1:
                tokens = output.row_tokens + (schedule.parts - 1) * output.seq_len
                remedy = "max_seq_len" if schedule.parts > 1 else "seq_len"
                raise ArgumentError(
                    f"{source} is too small for one sample of {tokens} tokens. Lower {remedy}, or give it more data."
                )
            if "sample_ids" in output.fields and today.rows > np.iinfo(output.id_dtype).max:
                raise ArgumentError(f"the sample_ids of {source} need 64 bits. Set jax_enable_x64.")
        if not schedule.steps_in(arguments.MAX_INT):
            raise ArgumentError(
                f"{'the mixture' if self.names else self.data.sources[0]} has "
                f"{schedule.epochs.size(arguments.MAX_INT)} samples, fewer than one global batch of "
                f"{schedule.batch_size} x {schedule.world_size}. Lower batch_size or seq_len, or pass drop_last=False."
            )

    def check_padding(self, cursor: Cursor) -> None:
        """Refuse an output that could not mark the padding rows or the short rows that lie ahead."""
        editions = [edition for own in self.schedule.editions for edition in own]
        if self.samples.has_short_rows or any(own.rows < own.windows * self.schedule.parts for own in editions):
            self.output.check_padding("with drop_last=False the last row of the data is short and padded")
        if self.schedule.has_padding_rows(cursor):
            self.output.check_padding()


def keeps_short_rows(data: Sources, settings: Settings, order: int) -> bool:
    return order > 1 and not (settings.drop_last or settings.repeat or data.phases)


def samples_for(sources: Sequence[Source], data: Sources, settings: Settings, output: Output, order: int) -> Samples:
    short_rows = keeps_short_rows(data, settings, order)
    packings = [settings.packing_for(source.layout.masks) for source in sources]
    return samples_of(sources, output, packings, settings.too_long, settings.config, short_rows=short_rows)


def edition_of(samples: Samples, number: int, parts: int, first_epoch: int) -> Edition:
    rows = samples.counts[number]
    return Edition(first_epoch, -(-rows // parts) if samples.keeps_short_rows else rows // parts, rows, number)


def mixed(schedule: Schedule, recipes: Sequence[Recipe], drawn_before: Mapping[str, int], order: int) -> MixedSchedule:
    lanes = schedule.lanes if schedule.shuffle == "block" else None
    return MixedSchedule.like(schedule, Blend(schedule.names, recipes, drawn_before, order, schedule.seed, lanes))
