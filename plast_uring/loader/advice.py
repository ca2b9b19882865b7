"""Warnings about a run that gives the right batches, but hardly does what its user wants."""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from ..order import Cursor, Schedule
from .steps import Steps

_RANKS = 4  # that are tried
_ROWS = 8192  # of each
_FEW_ROWS = 16  # so few prove nothing


def on_arguments(steps: Steps) -> list[str]:
    found, output = [], steps.output
    if steps.blend is not None and not steps.settings.drop_last:
        found.append(
            "a mixture with weights never ends, so drop_last=False does nothing. To evaluate on every sample once, "
            "leave the weights out: Mixture(sources)."
        )
    return found + [
        f"{source} has loss masks, which this output or dtype cannot show, so the loss will count all tokens. Use "
        "output='pairs' with a signed dtype, or open the data with mask=None."
        for source in steps.data.sources
        if source.layout.masks and not output.masked
    ]


def on_resume(steps: Steps) -> list[str]:
    schedule = steps.schedule
    if schedule.shuffle != "block" or schedule.ranks_per_lane == 1:
        return []
    lanes = schedule.lanes
    small = [size for size in range(1, min(math.isqrt(lanes), 2**16) + 1) if lanes % size == 0]
    sizes = sorted({*small, *(lanes // size for size in small)}, key=lambda n: abs(math.log(n / schedule.global_batch)))
    return [
        f"the state has {lanes} lanes, which a global batch of {schedule.global_batch} does not divide. The order is "
        f"right, but up to {schedule.ranks_per_lane} ranks now read each block, and each fetches or decodes all of it. "
        f"Global batch sizes that fit: {', '.join(map(str, sorted(sizes[:6])))}."
    ]


def on_order(steps: Steps, cursor: Cursor) -> list[str]:
    """Tries the next steps of a mixture in order 1 on a few ranks."""
    schedule = steps.schedule
    if steps.blend is None or steps.order > 1 or schedule.world_size == 1:
        return []
    schedule, count = dataclasses.replace(schedule, every=1), max(_FEW_ROWS, _ROWS // schedule.batch_size)
    due = np.subtract(schedule.drawn(schedule.advance(cursor, count)), schedule.drawn(cursor)) / schedule.world_size
    remedy = "Pass order=2 when you start a run; one that has begun keeps its order."
    ranks = sorted({schedule.world_size * i // _RANKS for i in range(_RANKS)} | {1})
    for rank in ranks:
        sources = schedule.sources[dataclasses.replace(schedule, rank=rank).draw(cursor, count)[0]]
        got = np.bincount(sources.ravel(), minlength=len(due))
        for source in np.flatnonzero((due >= _FEW_ROWS) & (2 * got < due)).tolist():
            return [
                f"these weights lock ranks to sources: rank {rank} gets {got[source] / sources.size:.0%} of its rows "
                f"from {steps.names[source]!r}, whose share is {due[source] / sources.size:.0%}. {remedy}"
            ]
    fetched = np.array([not source.layout.in_place for source in steps.data.sources])
    if schedule.shuffle == "block" and fetched.any() and (times := _overfetch(schedule, cursor, count, fetched)) > 2:
        return [f"in this mixture each rank fetches or decodes about {times:.0f} times its share of the data. {remedy}"]
    return []


def _overfetch(schedule: Schedule, cursor: Cursor, steps: int, fetched: NDArray[np.bool_]) -> float:
    """A rank needs the blocks of every lane that it meets while they last, and its share is a part of the lanes."""
    editions, samples = dataclasses.replace(schedule, rank=0, shuffle=False).draw(cursor, steps)
    sources, lanes = schedule.sources[editions], samples // schedule.parts % schedule.lanes
    rows = schedule.block_samples * schedule.parts * schedule.lanes // schedule.world_size  # while its blocks last
    met = [len(np.unique(lanes[sources == source][:rows])) for source in range(len(fetched))]
    return float((np.array(met) * fetched)[sources].mean() / max(1, schedule.lanes / schedule.world_size))
