"""`shard_NNNNN.crc`, which has a checksum for each block of 512 bytes in the shard's other files.

It has a section for each of those files, in the order of `manifest.SHARD_FILES`, and nothing else. A section has a
little-endian uint32 for each block: its CRC-32C, masked by its place and by the file's XXH3 in the manifest.

To give shards another kind of file, add it to `SHARD_FILES` and write it through `ShardWriter._file`. That
alone gives it a section.
"""

import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from ..._checksum import BLOCK, crcs, masked

_HELD_BYTES = 2**22  # of CRCs. More wait on disk, as a shard may hold a whole corpus


def section_size(file_size: Any) -> Any:
    """For one size, or an array of them."""
    return -(-file_size // BLOCK) * 4


class Summer:
    """Takes a file's content in any parts, and gives its XXH3 and then its section."""

    def __init__(self, folder: str | None) -> None:
        self.digest = xxhash.xxh3_64()
        self._crcs = tempfile.SpooledTemporaryFile(_HELD_BYTES, dir=folder)  # noqa: SIM115
        self._begun = b""  # of the next block

    def update(self, content: bytes | memoryview) -> None:
        self.digest.update(content)
        rest = np.frombuffer(content, np.uint8)
        if self._begun:
            missing = BLOCK - len(self._begun)
            self._begun += rest[:missing].tobytes()
            if len(self._begun) < BLOCK:
                return
            self._crcs.write(crcs(self._begun).data)
            rest = rest[missing:]
        whole = len(rest) - len(rest) % BLOCK
        self._crcs.write(crcs(rest[:whole]).data)
        self._begun = rest[whole:].tobytes()

    def section(self) -> Iterator[memoryview]:
        """Once, after the last part."""
        self._crcs.write(crcs(self._begun).data)
        block = self._crcs.seek(0)
        while len(values := np.frombuffer(self._crcs.read(_HELD_BYTES), np.uint32)):
            yield masked(values, self.digest.intdigest(), block).data
            block += len(values)

    def close(self) -> None:
        self._crcs.close()
