"""Which tokens a step of a training run had, by the loader's own order and packing."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ... import arguments
from ...dataset import Sources
from ...errors import ArgumentError, ArgumentTypeError, StateError
from ...loader import Loader
from ...loader.settings import Settings
from ...loader.state import VERSION, check_version
from ...loader.steps import Steps
from ...order import Cursor

_IN_STATE = ("seq_len", "packing", "seed", "shuffle", "repeat", "block_samples", "lanes")
_DELIVERY = ("framework", "device", "dtype", "copy", "backend", "max_segments")  # none of them changes a row


class Row(NamedTuple):
    rank: int
    number: int  # in its rank's batch
    source: int  # this and the next are -1 for filler
    sample: int
    spans: list[tuple[int, int]]  # of the source's tokens


def steps_of(data: Sources, state: Any, given: dict[str, Any]) -> tuple[Steps, Cursor]:
    """Those of a run with these arguments, and where the state stands among them."""
    known = {"seq_len": None, "batch_size": None, **(Loader.__init__.__kwdefaults__ or {})}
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
    options = known | {"world_size": 1} | options | {"rank": 0}
    if state is None:
        return Steps.of(data, Settings.check(options)), Cursor(0, 0)
    errors = []
    # A state does not name the output, but refuses one that makes another number of samples.
    for output in ("pairs", ["input_ids"]) if given.get("output") is None else (given["output"],):
        try:
            return Steps.of(data, Settings.check(options | {"output": output})).load(state)
        except StateError as error:
            errors.append(error)
    raise errors[0]


def cursor_of(steps: Steps, saved: Cursor | None, step: int | None, after: int | None, epoch: int | None) -> Cursor:
    """Where the wanted step begins. `saved` is where the state stands, if there is one."""
    schedule = steps.schedule
    most = arguments.MAX_INT // 2 // schedule.global_batch
    if step is None:
        if saved is None or epoch is not None:
            raise ArgumentError("name the step (--step), or pass a state (--state), from which after counts.")
        return schedule.next_step(schedule.after(saved, arguments.integer("after", after or 0, 0, most)))
    if after is not None:
        raise ArgumentError("step counts from the start of the run, and after from the state. Pass only one of them.")
    if steps.names and epoch:
        raise ArgumentError("a mixture has no epochs. Leave epoch out.")
    saved = saved or Cursor(0, 0)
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
    epoch = arguments.integer("epoch", epoch or 0, 0, 2**31)
    return schedule.next_step(steps.numbered(epoch, arguments.integer("step", step, 0, most)))


def rows(steps: Steps, cursor: Cursor, rank: int | None) -> Iterator[Row]:
    """Those of one rank, or of all."""
    samples, world_size = steps.samples, steps.schedule.world_size
    for own in range(world_size) if rank is None else [arguments.integer("rank", rank, 0, world_size - 1)]:
        source_ids, sample_ids = dataclasses.replace(steps.schedule, rank=own).draw(cursor, 1)
        for number, (source, sample) in enumerate(zip(source_ids[0].tolist(), sample_ids[0].tolist(), strict=True)):
            spans = []
            if sample >= 0:
                spans = samples.spans_of(source, sample)
            yield Row(own, number, source, sample, spans)
