"""From spans of a token stream to bytes in a slot, wherever the shards keep their tokens."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..config import Config
from ..engine import PAGE, Engine, Files, MmapEngine
from ..files.cache import Cache
from ..formats import Layout
from .blocks.feeder import Feeder
from .blocks.ranges import Grid
from .extents import ExtentMap

# The default order depends on these three, so they can never change.
_MIN_BLOCK_TOKENS = 2**17
_MAX_BLOCK_TOKENS = 2**20  # 2 MiB of uint16, at which a request costs little beside its bytes
_MIN_BLOCKS = 256  # blocks grow only while there are so many
_MIN_FETCH_TOKENS = 1024
_LONG_FETCH_BYTES = 4 * 2**20
_FETCHES_PER_LANE = 5


def default_block_tokens(layout: Layout, tokens: int) -> int:
    """For the block shuffle of a dataset of so many tokens. It must not matter where the dataset lies."""
    return max(_MIN_BLOCK_TOKENS, min(tokens // _MIN_BLOCKS, _MAX_BLOCK_TOKENS), layout.block_tokens)


def grid_for(
    layout: Layout, first: int, tokens: int, config: Config, run_tokens: int | None, overlap: int, shared_lanes: int
) -> Grid:
    """How to cut remote shards for a reader that takes runs of so many tokens from `first` on, or all in order.

    `shared_lanes` are the lanes of all ranks, if there are others. At the end of an epoch each of them begins in the
    middle of a run, and what is fetched there is fetched by two ranks. So that must be a small part of `tokens`.
    """
    if isinstance(config.fetch_size, int):
        shortest = longest = config.fetch_size // layout.dtype.itemsize
    else:
        shortest = _MIN_FETCH_TOKENS
        longest = max(_MIN_BLOCK_TOKENS, min(_LONG_FETCH_BYTES, config.cache_size // 16) // layout.dtype.itemsize)
        if shared_lanes:
            longest = min(longest, max(2 * shortest, tokens // (_FETCHES_PER_LANE * shared_lanes)))
    if run_tokens is None:
        return Grid(longest)
    run_tokens = min(run_tokens, tokens)
    return Grid(run_tokens * max(1, shortest // run_tokens), first, overlap, parts=-(-run_tokens // longest))


class Storage:
    """The shards of one or more datasets, joined into one stream. Each dataset keeps its own width.

    It is shared by threads, each with an engine of its own, and is pickled with its loader.
    """

    def __init__(self, layouts: Sequence[Layout], config: Config, grids: Sequence[Grid] = ()) -> None:
        self._config = config
        self._places = places = ExtentMap(layouts, Cache(config.cache_dir, config.cache_size), grids)
        self.starts = places.starts
        series = () if places.blocks is None else places.blocks.series()
        self.files = Files.from_columns(places.shards.files.paths, places.known_files(), series)
        self._parts = max((grid.parts for grid, own in zip(grids, layouts, strict=False) if own.is_remote), default=1)

    def require_window(self, lanes: int) -> None:
        """Refuse a cache that cannot keep a block for each of the lanes that this process walks side by side."""
        if self._places.blocks is not None:
            self._places.blocks.require(lanes * self._parts, f"one block for each of {lanes} lanes")

    def submit(self, engine: Engine, spans: NDArray[np.int64], slot: NDArray[np.uint8]) -> None:
        """Start to read spans, which are rows of (first token, tokens, byte in the slot)."""
        if self._places.blocks is not None and engine.companion is None:
            engine.companion = Feeder(self._places.blocks, self._config)
        (engine.companion or engine).submit(self._places.extents(spans), slot)

    def wait(self, engine: Engine) -> bool:
        """Finish the oldest `submit`. Returns False if the engine was interrupted."""
        return bool(engine.companion.wait(engine) if engine.companion else engine.wait())

    def best_place(self, token: int) -> int:
        """Where in a slot's first page a span from this token should begin, so that O_DIRECT needs no copy."""
        shard, offset, _ = self._places.find(token)
        return offset % PAGE - offset % int(self._places.widths[shard])

    def viewable(self, token: int) -> int:
        """How many tokens from this one `view` can give."""
        shard, offset, tokens = self._places.find(token)
        own = self._places.shards[shard]
        return 0 if own.blocks or own.is_remote or offset % self._places.widths[shard] else tokens

    def view(self, engine: MmapEngine, token: int, piece: int, stride: int, count: int) -> NDArray[np.uint8]:
        """As `MmapEngine.view`, in tokens."""
        shard, offset, _ = self._places.find(token)
        width = int(self._places.widths[shard])
        return engine.view(shard, offset, piece * width, stride * width, count)
