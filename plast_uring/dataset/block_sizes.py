"""How large blocks are: those that a block shuffle moves, and those in which remote shards are fetched."""

from ..config import Config
from ..order import Schedule
from .blocks.ranges import Grid
from .source import Source

# The default order depends on these three, so they can never change.
_MIN_BLOCK_TOKENS = 2**17
_MAX_BLOCK_TOKENS = 2**20  # 2 MiB of uint16, at which a request costs little beside its bytes
_MIN_BLOCKS = 256  # blocks grow only while there are so many
_MIN_FETCH_TOKENS = 1024
_LONG_FETCH_BYTES = 4 * 2**20
_FETCHES_PER_LANE = 5


def default_block_tokens(source: Source) -> int:
    """The default size of a shuffle block. It decides the order, so it must not depend on where the data is stored."""
    return max(_MIN_BLOCK_TOKENS, min(source.num_tokens // _MIN_BLOCKS, _MAX_BLOCK_TOKENS), source.layout.block_tokens)


def grid_for(
    source: Source, first_window: int, schedule: Schedule, seq_len: int, row_tokens: int, config: Config
) -> Grid:
    """How to cut remote shards, so that a rank fetches the runs of tokens that it reads and little else.

    The source begins at `first_window` of what the shuffle cuts into blocks.
    """
    width, alone = source.dtype.itemsize, schedule.world_size == 1
    if isinstance(config.fetch_size, int):
        shortest = longest = config.fetch_size // width
    else:
        shortest = _MIN_FETCH_TOKENS
        longest = max(_MIN_BLOCK_TOKENS, min(_LONG_FETCH_BYTES, config.cache_size // 16) // width)
        if schedule.shuffle == "block" and not alone:
            # At the end of an epoch each lane begins in the middle of a run, and what is fetched there is fetched by
            # two ranks. So that must be a small part of the data.
            longest = min(longest, max(2 * shortest, source.num_tokens // (_FETCHES_PER_LANE * schedule.lanes)))
    part = None if source.num_tokens == source.shard_starts[-1] else source.tokens
    if alone and not schedule.shuffle:
        return Grid(longest, part)
    window = schedule.parts * seq_len
    run_tokens = min(schedule.block_samples * window, source.num_tokens)
    tokens = run_tokens * max(1, shortest // run_tokens)
    shift = first_window % schedule.block_samples * window
    return Grid(tokens, part, row_tokens - seq_len, parts=-(-run_tokens // longest), shift=shift)
