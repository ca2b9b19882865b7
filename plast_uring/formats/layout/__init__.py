"""What a format is asked, and what it tells the rest of the program about a dataset."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...errors import DataError
from ...files.cache import Cache
from ...files.finder import Selection
from .made import Seam
from .shards import Blocks, Boundaries, DocumentIndex, Runs, Shard, Shards

__all__ = ["AUTO", "Blocks", "Boundaries", "DocumentIndex", "Layout", "Masks", "Request", "Runs", "Shard", "Shards"]


AUTO = "auto"  # for `mask`: the one that is there


class Masks(NamedTuple):
    """What the loss masks of a dataset's shards have in common."""

    name: str
    bits: int = 1  # for each token: 1, or 8 where each has a byte
    keep_whole: bool = True  # the documents are conversations, and a part of one makes no sense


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
    tokenizer: Mapping[str, Any] | None = None  # what our manifest says about it
    masks: Masks | None = None  # None: all tokens are trained on
    padding: str | None = None  # the column that marks padding which was left out of the shards' tokens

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
    def is_checked(self) -> bool:
        """Whether all shards have checksums, and were opened with them."""
        return bool(self.shards.files.are_checked.all())

    def require_checksums(self) -> None:
        """Raise unless every shard has checksums, as `verify=True` demands."""
        for number in np.flatnonzero(~self.shards.files.are_checked)[:1]:
            remedy = "Write a copy that has them with `plast-uring convert`"
            if self.format == "plast_uring":
                remedy = "Add them with `plast-uring index`"
            raise DataError(
                f"verify is True, but {self.shards.files.paths[number]} has no checksums, or was opened with "
                f"verify=False. {remedy}, or set verify to 'auto'."
            )

    @property
    def keeps_whole(self) -> bool:
        return self.masks is not None and self.masks.keep_whole

    @property
    def block_tokens(self) -> int:
        """The mean tokens in a decoded block, or 0 if there are none. A block shuffle's blocks should be no smaller."""
        made = [(s.tokens, len(s.blocks.starts) - 1) for s in self.shards.unusual.values() if s.blocks is not None]
        return sum(tokens for tokens, _ in made) // max(1, sum(blocks for _, blocks in made))


@dataclass(frozen=True, kw_only=True)
class Request(Selection):
    """What a format is asked to open, with the user's arguments."""

    cache: Cache
    dtype: np.dtype[Any] | None = None
    format: str | None = None
    verify: bool = True  # False: checksums are not looked for
    column: str | None = None
    mask: str | None = AUTO
