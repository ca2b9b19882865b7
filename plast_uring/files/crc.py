"""A CRC-32C for each block of 512 bytes, masked by its place and a salt. Sidecars and the cache both store these."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._checksum import BLOCK, crcs, masked


def size_for(file_size: Any) -> Any:
    """The bytes that a file's checksums take. For one size, or an array of them."""
    return -(-file_size // BLOCK) * 4


def whole_blocks(start: int, stop: int, file_size: int) -> tuple[int, int]:
    return start - start % BLOCK, min(file_size, stop + -stop % BLOCK)


def wrong_blocks(content: Any, start: int, stored: Any, salt: int) -> NDArray[np.intp]:
    """`content` is whole blocks from byte `start` of a file on, and `stored` has the bytes of their checksums."""
    return np.flatnonzero(masked(crcs(content), salt, start // BLOCK) != np.frombuffer(stored, "<u4"))


class BlockCrcs:
    """The CRCs of content that comes in parts of any size."""

    def __init__(self) -> None:
        self._begun = b""  # of the next block

    def update(self, part: Any) -> NDArray[np.uint32]:
        """Add content, and return the CRCs of the blocks that it completes."""
        content = np.frombuffer(part, np.uint8)
        missing = -len(self._begun) % BLOCK
        begun, rest = self._begun + content[:missing].tobytes(), content[missing:]
        if len(begun) % BLOCK:
            self._begun = begun
            return crcs(b"")
        whole = len(rest) - len(rest) % BLOCK
        self._begun = rest[whole:].tobytes()
        return np.concatenate([crcs(begun), crcs(rest[:whole])])

    def last(self) -> NDArray[np.uint32]:
        """That of the short block at the end, if there is one."""
        return crcs(self._begun)
