"""Which tokens a step of a training run had, by the order and the packing of a real loader."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ... import arguments
from ...dataset.dataset import Dataset
from ...dataset.mixture import Mixture
from ...errors import ArgumentError, ArgumentTypeError, RangeError, StateError
from ...loader.loader import Loader
from ...loader.state import VERSION, check_version
from ...order import Cursor, MixedSchedule, Schedule

_IN_STATE = ("seq_len", "packing", "seed", "shuffle", "repeat", "block_samples", "lanes")
_DELIVERY = ("framework", "device", "dtype", "copy", "backend", "max_segments")  # none of them changes a row


class Row(NamedTuple):
    rank: int
    number: int  # in its rank's batch
    source: int  # this and the next are -1 for filler
    sample: int
    spans: list[tuple[int, int]]  # of the source's tokens


def open_loader(data: Dataset | Mixture, state: Any, given: dict[str, Any]) -> Loader:
    """Rank 0's loader, at the state if there is one. It reads nothing until it is asked for a batch."""
    known = [name for name in inspect.signature(Loader.__init__).parameters if name not in ("self", "data")]
    for name in given:
        arguments.choice("a loader's argument", name, known)
    if state is not None and not (isinstance(state, Mapping) and "version" in state):
        raise StateError("this is not a loader's state. Pass what state_dict() returned, and not a whole checkpoint.")
    if state is not None:
        check_version(state, VERSION)
        if "text" in state:
            raise StateError(
                "the state comes from a TextStream, whose steps cannot be inspected. Pretokenize the text."
            )
    saved = {name: state[name] for name in _IN_STATE if state and state.get(name) is not None}
    options = saved | {name: value for name, value in given.items() if name not in _DELIVERY and value is not None}
    for name in ("seq_len", "batch_size"):
        if name not in options:
            flag = name.replace("_", "-")
            raise ArgumentTypeError(f"the rows of a step depend on the run's {name}. Pass it (--{flag}).")
    if "rank" in options and "world_size" not in options:
        raise ArgumentError("the rows of a rank depend on the run's world_size. Pass it (--world-size).")
    options = {"world_size": 1} | options | {"rank": 0, "backend": "mmap"}
    if state is None:
        return Loader(data, **options)
    errors = []
    # A state does not name the output, but refuses one that makes another number of samples.
    for output in (options["output"],) if "output" in options else ("pairs", ["input_ids"]):
        options["output"] = output
        loader = Loader(data, **options)
        try:
            loader.load_state_dict(state)
            return loader
        except StateError as error:
            loader.close()
            errors.append(error)
    raise errors[0]


def cursor_of(loader: Loader, step: int | None, after: int | None, epoch: int | None, has_state: bool) -> Cursor:
    schedule, saved = loader._schedule, loader._cursor
    if step is None:
        if not has_state or epoch is not None:
            raise ArgumentError("name the step (--step), or pass a state (--state), from which after counts.")
        return _ahead(schedule, saved, "after", after or 0)
    if after is not None:
        raise ArgumentError("step counts from the start of the run, and after from the state. Pass only one of them.")
    if isinstance(schedule, MixedSchedule) and epoch:
        raise ArgumentError("a mixture has no epochs. Leave epoch out.")
    start = Cursor(arguments.integer("epoch", epoch or 0, 0, 2**31), 0)
    if schedule.repeat:  # its steps run on across the ends of epochs
        handed_out = saved.epoch * schedule.num_samples + saved.position if epoch is None else 0
    else:
        handed_out = saved.position % schedule.num_samples
    if handed_out % schedule.global_batch:
        raise ArgumentError(
            f"the state does not stand at a whole number of steps of {schedule.batch_size} x {schedule.world_size} "
            "rows, so the run had another batch size. Check batch_size and world_size, or count from the state with "
            "after (--after)."
        )
    cursor = _ahead(schedule, start, "step", step)
    if isinstance(schedule, MixedSchedule) and cursor.position < schedule.blend.known_from:
        raise RangeError(f"step {step} came before the state, under other weights. Pass those, or an earlier state.")
    return cursor


def _ahead(schedule: Schedule, cursor: Cursor, name: str, steps: int) -> Cursor:
    """Where a loader stands after so many more batches, in as many loops as they take."""
    steps = arguments.integer(name, steps, 0, arguments.MAX_INT // 2 // schedule.global_batch)
    if not schedule.repeat and steps >= (left := schedule.steps_left(cursor)):
        epochs, steps = divmod(steps - left, schedule.steps_per_epoch)
        cursor = Cursor(cursor.epoch + 1 + epochs, 0)
    return schedule.advance(cursor, steps)


def rows(loader: Loader, cursor: Cursor, rank: int | None) -> Iterator[Row]:
    """Those of one rank, or of all."""
    samples, world_size = loader._samples, loader._schedule.world_size
    for own in range(world_size) if rank is None else [arguments.integer("rank", rank, 0, world_size - 1)]:
        source_ids, sample_ids = dataclasses.replace(loader._schedule, rank=own).draw(cursor, 1)
        for number, (source, sample) in enumerate(zip(source_ids[0].tolist(), sample_ids[0].tolist(), strict=True)):
            spans = []
            if sample >= 0:
                first = int(samples.first_tokens[source])
                placed = samples.place(np.array([[source]], np.int64), np.array([[sample]], np.int64)).spans
                spans = [(start - first, start - first + length) for start, length, _ in placed.tolist()]
            yield Row(own, number, source, sample, spans)
