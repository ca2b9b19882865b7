"""Divides the pieces of a corpus into groups, and packs each group by itself. Saved states depend on the result.

A piece is a document or, of a document that is longer than a row, one row's worth or the rest.
"""

import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _packing

_GROUP_PIECES = 2**16
_GROUP_ROWS = 256  # a group also has the tokens of this many rows, so that its last one wastes little
_RUN_PIECES = 256
_IN_MEMORY_BYTES = 16 * 2**20


class Packer:
    """Takes the ends of documents in order. `flush` then calls `write(records, entries)` for each group.

    Where pieces share rows, runs of them are dealt to the groups in turn. So every group is a sample of the whole
    corpus, and the short documents of one part fill the rows of another. The pieces wait in a temporary file.
    """

    def __init__(
        self, seq_len: int, share_rows: bool, write: Callable[[Any, Any], object], folder: str | None = None
    ) -> None:
        self._seq_len = seq_len
        self._share_rows = share_rows
        self._write = write
        self._spool = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=folder)  # noqa: SIM115
        self._spool.write(bytes(8))  # it holds 0, and then the end of each piece
        self._buffer = np.empty(_GROUP_PIECES, np.int64)
        self._pieces = self._tokens = 0
        self.rows = self.record_bytes = 0

    def __del__(self) -> None:
        self._spool.close()

    def add(self, ends: NDArray[np.int64]) -> None:
        """An end that does not lie after the last one adds nothing."""
        while len(ends):
            done, count = _packing.cut(ends, self._tokens, self._seq_len, self._buffer)
            ends = ends[done:]
            if count:
                self._spool.write(self._buffer[:count].data)
                self._pieces, self._tokens = self._pieces + count, int(self._buffer[count - 1])

    def flush(self, is_left_out: Callable[[NDArray[np.int64]], NDArray[np.bool_]] | None = None) -> None:
        """`is_left_out` is given the first tokens of pieces, and says which of those get no row."""
        groups = -(-self._pieces // _GROUP_PIECES)
        if self._share_rows:
            groups = min(groups, max(1, self._tokens // (_GROUP_ROWS * self._seq_len)))
        run = _RUN_PIECES if self._share_rows else _GROUP_PIECES
        for group in range(groups):
            runs = [self._read(first, run) for first in range(group * run, self._pieces, groups * run)]
            starts, ends = np.concatenate([cuts[:-1] for cuts in runs]), np.concatenate([cuts[1:] for cuts in runs])
            if is_left_out is not None:
                if not (kept := ~is_left_out(starts)).any():
                    continue
                starts, ends = starts[kept], ends[kept]
            lengths = (ends - starts).astype(np.int32)
            records, entries = _packing.pack(
                starts, lengths, self._seq_len, self._share_rows, self.rows, self.record_bytes
            )
            self._write(records, entries)
            self.rows += len(entries)
            self.record_bytes += len(records)

    def _read(self, first: int, count: int) -> NDArray[np.int64]:
        self._spool.seek(8 * first)
        return np.frombuffer(self._spool.read(8 * (count + 1)), np.int64)
