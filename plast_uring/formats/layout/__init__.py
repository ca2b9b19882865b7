"""What a format is asked, and what it tells the rest of the program about a dataset."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...files.cache import Cache
from ...files.finder import Selection
from .made import Seam
from .shards import Blocks, Boundaries, DocumentIndex, Runs, Shard, Shards

__all__ = ["Blocks", "Boundaries", "DocumentIndex", "Layout", "Request", "Runs", "Shard", "Shards"]


@dataclass(frozen=True)
class Layout:
    format: str
    dtype: np.dtype[Any]
    shards: Shards
    highest_id: int | None = None
    bos: int | None = None
    eos: int | None = None
    vocabulary: str | None = None  # a hash: equal where ids mean the same
    column: str | None = None
    cache: Cache | None = None  # for reading without a loader

    @property
    def in_place(self) -> bool:
        """False if any shard must be decoded or fetched."""
        return not self.is_remote and all(shard.blocks is None for shard in self.shards.unusual.values())

    @property
    def is_quick_anywhere(self) -> bool:
        """Whether a sample costs one read wherever it lies. The few seams between a file's parts do not count."""
        blocks = (shard.blocks for shard in self.shards.unusual.values())
        return not self.is_remote and all(own is None or isinstance(own, Seam) for own in blocks)

    @property
    def is_remote(self) -> bool:
        return any(shard.is_remote for shard in self.shards.unusual.values())

    @property
    def block_tokens(self) -> int:
        """The tokens that are typically made at once, or 0. A block shuffle's blocks should be no smaller."""
        made = [(s.tokens, len(s.blocks.starts) - 1) for s in self.shards.unusual.values() if s.blocks is not None]
        return sum(tokens for tokens, _ in made) // max(1, sum(blocks for _, blocks in made))


@dataclass(frozen=True, kw_only=True)
class Request(Selection):
    """What a format is asked to open, with the user's arguments."""

    cache: Cache
    dtype: np.dtype[Any] | None = None
    format: str | None = None
    column: str | None = None
