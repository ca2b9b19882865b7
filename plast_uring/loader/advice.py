"""Warnings about settings that give correct batches, but probably not what the user wants."""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from ..order import Cursor, Schedule
from .steps import Steps

_RANKS = 4  # how many ranks `on_order` tries
_ROWS = 8192  # how many rows it draws for each of them
_FEW_ROWS = 16  # a source that is due fewer rows than this is not judged


def on_arguments(steps: Steps) -> list[str]:
    found, output = [], steps.output
    if steps.blend is not None and not steps.settings.drop_last:
        found.append(
            "a mixture with weights never ends, so drop_last=False does nothing. To evaluate on every sample once, "
            "leave the weights out: Mixture(sources)."
        )
    return found + [
        f"{source} has loss masks, but this output or dtype has no way to mark masked tokens, so the loss will count "
        "all tokens. Use output='pairs' with a signed dtype, or open the data with mask=None."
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
        f"this run's block shuffle has {lanes} lanes, which a global batch of {schedule.global_batch} does not "
        f"divide. The batches are right, but up to {schedule.ranks_per_lane} ranks now read each block, and each "
        f"downloads or decodes all of it. Global batch sizes that fit: {', '.join(map(str, sorted(sizes[:6])))}."
    ]


def on_order(steps: Steps, cursor: Cursor) -> list[str]:
    """Draw a few ranks' next steps of a mixture in order 1, and look for the faults that order 2 avoids."""
    schedule = steps.schedule
    if steps.blend is None or steps.order > 1 or schedule.world_size == 1:
        return []
    schedule, count = dataclasses.replace(schedule, every=1), max(_FEW_ROWS, _ROWS // schedule.batch_size)
    due = np.subtract(schedule.drawn(schedule.advance(cursor, count)), schedule.drawn(cursor)) / schedule.world_size
    remedy = "Pass order=2 when you start a new run. A run that has already begun cannot change its order."
    ranks = sorted({schedule.world_size * i // _RANKS for i in range(_RANKS)} | {1})
    for rank in ranks:
        sources = schedule.sources[dataclasses.replace(schedule, rank=rank).draw(cursor, count)[0]]
        got = np.bincount(sources.ravel(), minlength=len(due))
        for source in np.flatnonzero((due >= _FEW_ROWS) & (2 * got < due)).tolist():
            return [
                f"this mixture's sources are spread unevenly over the ranks: rank {rank} gets "
                f"{got[source] / sources.size:.0%} of its rows from {steps.names[source]!r}, whose share is "
                f"{due[source] / sources.size:.0%}. {remedy}"
            ]
    fetched = np.array([not source.layout.in_place for source in steps.data.sources])
    if schedule.shuffle == "block" and fetched.any() and (times := _overfetch(schedule, cursor, count, fetched)) > 2:
        return [f"in this mixture each rank fetches or decodes about {times:.0f} times its share of the data. {remedy}"]
    return []


def _overfetch(schedule: Schedule, cursor: Cursor, steps: int, fetched: NDArray[np.bool_]) -> float:
    """How many times its share of the data a rank has to fetch.

    It fetches the blocks of every lane that it takes a row from, and its share would be `lanes / world_size` lanes.
    """
    editions, samples = dataclasses.replace(schedule, rank=0, shuffle=False).draw(cursor, steps)
    sources, lanes = schedule.sources[editions], samples // schedule.parts % schedule.lanes
    rows = schedule.block_samples * schedule.parts * schedule.lanes // schedule.world_size  # while its blocks last
    met = [len(np.unique(lanes[sources == source][:rows])) for source in range(len(fetched))]
    return float((np.array(met) * fetched)[sources].mean() / max(1, schedule.lanes / schedule.world_size))
