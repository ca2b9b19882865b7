"""The sidecar, `shard_NNNNN.crc`, which holds the block checksums (see files/checksums.py) of a shard's files.

It has a section for each of `manifest.CHECKED_FILES` that the shard has, in that order, and nothing else. A file's
salt is its XXH3 in the manifest.

To give shards another kind of file that is checked:

1. Add it to `SHARD_FILES` just before CHECKSUMS, and write it through `ShardWriter._file`. That gives it a section.
2. Add its sizes to `file_sizes` in reader.py. `shard_files` then has its `FileList`.
3. Read it through a `File` of that list, or through an `ExtentMap` of `Shards` that are made from the list.
"""

import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from ..._checksum import masked
from ...files.crc import BlockCrcs

_HELD_BYTES = 2**22  # of CRCs. More wait on disk, as a shard may hold a whole corpus


class Summer:
    """Takes a file's content in any parts, and gives its XXH3 and then its section."""

    def __init__(self, folder: str | None) -> None:
        self.digest = xxhash.xxh3_64()
        self._blocks = BlockCrcs()
        self._crcs = tempfile.SpooledTemporaryFile(_HELD_BYTES, dir=folder)  # noqa: SIM115

    def update(self, content: Any) -> None:
        self.digest.update(content)
        self._crcs.write(self._blocks.update(content).data)

    def section(self) -> Iterator[memoryview]:
        """The file's section of the sidecar. Call this once, after the last `update`."""
        self._crcs.write(self._blocks.last().data)
        block = self._crcs.seek(0)
        while len(values := np.frombuffer(self._crcs.read(_HELD_BYTES), np.uint32)):
            yield masked(values, self.digest.intdigest(), block).data
            block += len(values)

    def close(self) -> None:
        self._crcs.close()
