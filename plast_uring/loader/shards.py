"""How a loader's order is best read: where remote shards are cut, how large the ring is, and by which backend."""

import dataclasses

from ..config import DEFAULT_RING_BYTES, Config
from ..dataset.storage import Storage, grid_for
from ..deliver import Output, Target
from ..engine import PAGE, Backend
from ..order import Schedule
from .chunks import Reader
from .read_ahead import steps_read_together
from .samples import Samples

_MAX_RING_GROWTH = 8


def wire(
    samples: Samples, schedule: Schedule, output: Output, target: Target, config: Config, *, views: bool
) -> tuple[Reader, Backend]:
    datasets, seq_len = samples.datasets, output.seq_len
    views &= all(dataset._layout.in_place for dataset in datasets)
    alone, by_blocks = schedule.world_size == 1, schedule.shuffle == "block"
    run_tokens = None if alone and not schedule.shuffle else schedule.block_samples * seq_len
    overlap, shared_lanes = output.row_tokens - seq_len, schedule.lanes if by_blocks and not alone else 0
    grids = [grid_for(d._layout, d._first, d.num_tokens, config, run_tokens, overlap, shared_lanes) for d in datasets]
    config = dataclasses.replace(config, ring_size=_ring_size(samples, schedule, output, target, config))
    storage = Storage([dataset._layout for dataset in datasets], config, grids)
    if by_blocks:
        storage.require_window(min(schedule.lanes, schedule.batch_size))
    return Reader(samples, storage, output, views=views), Backend(storage.files, config, prefer_mmap=views)


def _ring_size(samples: Samples, schedule: Schedule, output: Output, target: Target, config: Config) -> int:
    layouts = [dataset._layout for dataset in samples.datasets]
    if any(layout.is_remote for layout in layouts):  # what is fetched ahead follows what is planned
        return max(config.ring_size, config.fetch_ahead)
    if config.ring_size < DEFAULT_RING_BYTES or not any(layout.in_place for layout in layouts):
        return config.ring_size  # whoever lowered it wants a limit
    step_bytes = schedule.batch_size * samples.row_bytes
    # A block is one read only if its turn fits a slot. There are two of those, and an eighth of the ring is staging.
    needed = 2 * (steps_read_together(schedule) * step_bytes + 4 * PAGE) * 8 // 7
    return needed if config.ring_size < needed <= _MAX_RING_GROWTH * config.ring_size else config.ring_size
