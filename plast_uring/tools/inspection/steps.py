"""Which tokens a step of a training run had, by the loader's own order and packing."""

import dataclasses
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from ... import arguments
from ...dataset import Sources
from ...errors import ArgumentError, ArgumentTypeError, StateError
from ...loader import Loader
from ...loader.resume import resumed
from ...loader.settings import Settings
from ...loader.state import State, read
from ...loader.steps import START, Steps
from ...order import Cursor, History, Leg

_IN_STATE = (
    "seq_len",
    "packing",
    "seed",
    "shuffle",
    "repeat",
    "block_samples",
    "lanes",
    "max_seq_len",
    "order",
    "too_long",
)
_DEFAULTS = {"seq_len": None, "batch_size": None, **(Loader.__init__.__kwdefaults__ or {})}
_DELIVERY = ("framework", "device", "dtype", "copy", "backend", "max_segments")  # none of them changes a row


class Row(NamedTuple):
    rank: int
    number: int  # in its rank's batch
    source: int  # this and `sample` are -1 for a padding row that fills up the last batch
    sample: int
    spans: list[tuple[int, int]]  # of the source's tokens


def find(
    data: Sources, state: Any, given: dict[str, Any], step: int | None, after: int | None, epoch: int | None
) -> tuple[Steps, Cursor]:
    """The run as it was at the wanted step, and where that step begins."""
    for name in given:
        arguments.choice("a loader's argument", name, _DEFAULTS)
    given = {name: value for name, value in given.items() if name not in _DELIVERY and value is not None}
    if "rank" in given and "world_size" not in given:
        raise ArgumentError("the rows of a rank depend on the run's world_size. Pass it (--world-size).")
    if step is not None and after is not None:
        raise ArgumentError(
            "`step` counts from the start of the run, and `after` from the saved state. Pass only one of them."
        )
    if step is None and (state is None or epoch is not None):
        raise ArgumentError("pass the number of a step (--step), or a saved state (--state) to show its next batch.")
    saved = None if state is None else _read(state)
    if saved is not None and saved.recipes and not data.phases:  # placeholders: the state has the real weights
        data = data._replace(phases=[(0, [Fraction(1)] * len(data.names))])
    world_size = arguments.integer("world_size", given.get("world_size", 1), 1)
    last = {} if saved is None or saved.history is None else _settings_in(saved, saved.history.legs[-1], world_size)
    run, cursor = _run(data, saved, last | given)
    schedule = run.schedule
    most = arguments.MAX_INT // 2 // schedule.global_batch
    if step is None:
        return run, schedule.next_step(schedule.after(cursor, arguments.integer("after", after or 0, 0, most)))
    step = arguments.integer("step", step, 0, most)
    if epoch is not None:
        if data.phases and epoch:
            raise ArgumentError("a mixture with weights has no epochs. Leave epoch out.")
        start = Cursor(arguments.integer("epoch", epoch, 0, 2**31), 0)
        return run, run.known(schedule.next_step(schedule.after(start, step)))
    history = run.history if saved is None or saved.history is None else saved.history
    if not history.is_whole:
        history = _made_whole(history, run, "batch_size" in given)
    leg, start = history.find(schedule, step)
    if saved is not None and saved.history is not None:
        if step >= history.step_at(schedule, saved.cursor) and leg.global_batch != schedule.global_batch:
            raise _other_batch(f"the run went on in global batches of {leg.global_batch} rows")
        run, _ = _run(data, saved, given | _settings_in(saved, leg, world_size))
    return run, run.known(start)


def _read(state: Any) -> State:
    if not (isinstance(state, Mapping) and "version" in state):
        raise StateError("this is not a loader's state. Pass what state_dict() returned, and not a whole checkpoint.")
    if "text" in state:
        raise StateError("the state comes from a TextStream, whose steps cannot be inspected. Pretokenize the text.")
    return read(state)


def _settings_in(saved: State, leg: Leg, world_size: int) -> dict[str, Any]:
    """The settings of one leg of the run. If `world_size` does not divide its global batch, one rank gets it all."""
    ranks = 1 if leg.global_batch % world_size else world_size
    seq_len = (saved.max_seq_len or saved.seq_len) // leg.parts
    return {
        "seq_len": seq_len,
        "batch_size": leg.global_batch // ranks,
        "world_size": ranks,
        "drop_last": leg.drop_last,
    }


def _run(data: Sources, saved: State | None, given: dict[str, Any]) -> tuple[Steps, Cursor]:
    options = {name: value for name in _IN_STATE if (value := getattr(saved, name, None)) is not None} | given
    for name in ("seq_len", "batch_size"):
        if name not in options:
            flag = name.replace("_", "-")
            raise ArgumentTypeError(f"the rows of a step depend on the run's {name}. Pass it (--{flag}).")
    options = _DEFAULTS | {"world_size": 1} | options | {"rank": 0}
    if saved is None:
        return Steps.of(data, Settings.check(options)), START
    errors = []
    # A state does not name the output, but refuses one that makes another number of samples.
    for output in (given["output"],) if "output" in given else ("pairs", ["labels"]):
        try:
            return resumed(Steps.of(data, Settings.check(options | {"output": output})), saved, same_weights=True)
        except StateError as error:
            errors.append(error)
    raise errors[0]


def _made_whole(history: History, run: Steps, has_batch_size: bool) -> History:
    """The steps before a state of release 0.1.0 are taken to have had the batch size that the caller names."""
    if not has_batch_size:
        raise ArgumentTypeError(
            "this run began under release 0.1.0, which did not count steps. Pass the batch_size and world_size that "
            "it had then (--batch-size, --world-size), or count steps from the state with `after` (--after)."
        )
    first = history.legs[0]
    before = History((first._replace(epoch=0, position=0, global_batch=run.schedule.global_batch),))
    count = before.step_at(run.schedule, first.start)
    if before.find(run.schedule, count)[1] != before.legs[0].walker(run.schedule).next_step(first.start):
        raise _other_batch(f"the state's position is not a whole number of steps of {run.schedule.global_batch} rows")
    return History((*before.legs, *(leg._replace(step=leg.step + count) for leg in history.legs)))


def _other_batch(reason: str) -> ArgumentError:
    return ArgumentError(
        f"{reason}, so the run had a different batch size. Check batch_size and world_size, or count steps from the "
        "state with `after` (--after)."
    )


def rows(steps: Steps, cursor: Cursor, rank: int | None) -> Iterator[Row]:
    """The rows of the step at `cursor`: those of one rank, or of all."""
    samples, world_size = steps.samples, steps.schedule.world_size
    for own in range(world_size) if rank is None else [arguments.integer("rank", rank, 0, world_size - 1)]:
        source_ids, sample_ids = dataclasses.replace(steps.schedule, rank=own).draw(cursor, 1)
        for number, (source, sample) in enumerate(zip(source_ids[0].tolist(), sample_ids[0].tolist(), strict=True)):
            spans = []
            if sample >= 0:
                spans = samples.spans_of(source, sample)
            yield Row(own, number, int(steps.schedule.sources[source]), sample, spans)
