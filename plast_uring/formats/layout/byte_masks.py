"""Loss masks that other tools keep in a file beside each shard, with a byte for each token."""

import dataclasses
from collections.abc import Sequence

from ...errors import DataError
from ...files import File
from . import Layout, Masks
from .shards import Shard, Shards


def beside(layout: Layout, files: Sequence[File | None], masks: Masks) -> Layout:
    """The layout with these masks, one for each shard. A shard whose file is None is all trained on."""
    if all(file is None for file in files):
        return layout
    shards = []
    for shard, file in zip(layout.shards, files, strict=True):
        if file is not None and shard.tokens:
            if file.size != shard.tokens:
                raise DataError(
                    f"the mask {file.path} has {file.size} bytes, and {shard.path} has {shard.tokens} tokens. Copy "
                    "both again, or pass mask=None to ignore the masks."
                )
            shard = shard._replace(mask=Shard(*file, file.size))
        shards.append(shard)
    return dataclasses.replace(layout, shards=Shards.of(shards), masks=masks)
