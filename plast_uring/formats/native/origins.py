"""`shard_NNNNN.origins`: the input file and the row that each of a shard's documents came from.

It has the number of its runs as a uint64, the runs, and then JSON with the files' names and the shard's checksum. It
ends in the XXH3 of all that. A run is some documents that came from consecutive rows of one file.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...errors import DataError, damaged
from ...files import File, paths
from ..layout import Shard
from .manifest import ORIGINS, TOKENS

_RUN = np.dtype([("document", "<u4"), ("file", "<u4"), ("row", "<u8")])


def run_starts(files: NDArray[np.int64], rows: NDArray[np.int64]) -> NDArray[np.intp]:
    """Which of some documents begin a run."""
    return np.flatnonzero((np.diff(files, prepend=-1) != 0) | (np.diff(rows, prepend=0) != 1))


def encode(files: NDArray[np.int64], rows: NDArray[np.int64], names: Sequence[str], shard_checksum: str) -> bytes:
    """The file's content, from each document's row and the number of its input file among `names`."""
    starts = run_starts(files, rows)
    used, own = np.unique(files[starts], return_inverse=True)
    runs = np.empty(len(starts), _RUN)
    runs["document"], runs["file"], runs["row"] = starts, own, rows[starts]
    rest = json.dumps({"shard": shard_checksum, "files": [names[file] for file in used.tolist()]})
    content = len(runs).to_bytes(8, "little") + runs.tobytes() + rest.encode()
    return content + xxhash.xxh3_64_digest(content)


def find(shard: Shard, document: int) -> dict[str, Any] | None:
    """None if the shard has no such file."""
    if not paths.exists(path := paths.swap_suffix(shard.path, TOKENS, ORIGINS)):
        return None
    runs, names, checksum = _read(path, tuple(File.at(path).stamp))
    if checksum != shard.checksum:
        raise DataError(f"{path} belongs to another shard. Copy the dataset again.")
    first, file, row = runs[runs["document"].searchsorted(document, "right") - 1].tolist()
    return {"file": names[file], "row": row + document - first}


@functools.lru_cache(4)
def _read(path: str, stamp: tuple[int, ...]) -> tuple[NDArray[Any], list[str], str]:
    content = File.at(path).read()
    if content[-8:] != xxhash.xxh3_64_digest(content[:-8]):
        raise damaged(path, "it does not match its checksum")
    runs = np.frombuffer(content, _RUN, int.from_bytes(content[:8], "little"), 8)
    rest = json.loads(content[8 + runs.nbytes : -8])
    return runs, rest["files"], rest["shard"]
