"""Plans of packed rows, kept in the cache folder. One scan of the document lengths makes one.

A file has the rows' records, then their entries (order/_packing.pyx has both), then a trailer. A row is compared with
a check in its entry whenever it is read, and the trailer has a checksum of its own. A damaged plan is made again.
"""

import contextlib
import os
import shutil
import struct
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ... import order
from ..._memory import mapped_file
from ...dataset import Source, documents
from ...errors import DataError, PlastError, trying_to
from ...files import lock
from .too_long import tokens_left_out

VERSION = 2
_ABANDONED_S = 24 * 3600  # a draft that nobody has written to for so long is from a killed process
_MAGIC = b"plast_uring plan"
_TRAILER = struct.Struct("<16sQQQQ8s")  # magic, version, rows, their tokens, record bytes, XXH3 of the records
_TAIL_BYTES = _TRAILER.size + 8  # with the XXH3 of the trailer and the file's name
_STEP_ROWS = 4096
_TRIES = 3  # the folder may be deleted while a plan is made


class PackingPlan:
    """Maps the plan of a dataset, after making it if the cache has none. A copy in another process does the same."""

    def __init__(self, source: Source, packing: str, seq_len: int, cache_dir: str, too_long: str) -> None:
        self._arguments = source, packing, seq_len, cache_dir, too_long
        identity = documents.identity(source)
        if source.layout.keeps_whole:
            masks = (shard.mask for shard in source.layout.shards)
            identity += repr((too_long, [mask and (mask.checksum or mask.digest or mask.file.stamp) for mask in masks]))
        name = xxhash.xxh3_128_hexdigest(identity.encode())
        self._path = os.path.join(cache_dir, "plans", f"{name}-{packing}-{seq_len}.v{VERSION}")
        self._mappings: list[Any] = []  # another thread may still read an old one
        self.digest = ""
        self._find_or_make()

    def __reduce__(self) -> Any:
        return PackingPlan, self._arguments

    def mend(self, damaged_address: int) -> None:
        """Make the plan again, unless another thread or process already has."""
        if self.address == damaged_address:
            self._find_or_make(thoroughly=True)

    def failure(self) -> DataError:
        return DataError(
            f"the packing plan {self._path} is damaged, and making it again has not given the same plan. Check the "
            "disk (dmesg), and that the dataset has not changed."
        )

    def _find_or_make(self, thoroughly: bool = False) -> None:
        with trying_to(f"keep the packing plan in {self._path} (cache_dir chooses the folder)"):
            for tries in range(1, _TRIES + 1):
                try:
                    if self._load(thoroughly):
                        return
                    os.makedirs(os.path.dirname(self._path), exist_ok=True)
                    with lock.held(f"{self._path}.lock"):  # the other ranks wait here, and then find it made
                        if self._load(thoroughly):
                            return
                        _remove_abandoned_drafts(Path(self._path).parent)
                        self._make()
                    if self._load(thoroughly):
                        return
                except OSError as error:
                    if isinstance(error, PlastError) or error.errno not in lock.GONE or tries == _TRIES:
                        raise
        raise self.failure()

    def _load(self, thoroughly: bool) -> bool:
        """Returns whether the file is sound: by its trailer, or `thoroughly`, by all of its rows."""
        try:
            with open(self._path, "rb", buffering=0) as file:
                if (size := os.fstat(file.fileno()).st_size) < _TAIL_BYTES:
                    return False
                tail = os.pread(file.fileno(), _TAIL_BYTES, size - _TAIL_BYTES)
                content = mapped_file(file.fileno(), size)
        except FileNotFoundError:
            return False
        if tail != self._with_checksum(tail[: _TRAILER.size]):
            return False
        _, _, rows, tokens, record_bytes, digest = _TRAILER.unpack_from(tail)
        if record_bytes + 8 * rows + _TAIL_BYTES != size or self.digest not in ("", digest.hex()):
            return False
        if thoroughly and not self._rows_are_sound(content.ctypes.data):
            return False
        self._mappings.append(content)
        self.address: int = content.ctypes.data
        self.rows: int = rows
        self.tokens: int = tokens
        self.record_bytes: int = record_bytes
        self.digest = digest.hex()
        return True

    def _rows_are_sound(self, address: int) -> bool:
        source, _, seq_len, *_ = self._arguments
        table = np.array([(address, self.record_bytes, self.rows, 0, source.num_tokens, 1)], np.int64)
        parts = (np.arange(row, min(self.rows, row + _STEP_ROWS))[None] for row in range(0, self.rows, _STEP_ROWS))
        return not any(isinstance(order.unpack(table, np.zeros_like(ids), ids, seq_len, 0), int) for ids in parts)

    def _with_checksum(self, trailer: bytes) -> bytes:
        return trailer + xxhash.xxh3_64_digest(trailer + os.fsencode(os.path.basename(self._path)))

    def _make(self) -> None:
        source, packing, seq_len, _, too_long = self._arguments
        left_out = tokens_left_out(source, seq_len, too_long)
        digest, unfinished = xxhash.xxh3_64(), f"{self._path}.{uuid.uuid4().hex}.unfinished"
        try:
            with open(unfinished, "wb") as file, tempfile.TemporaryFile(dir=os.path.dirname(unfinished)) as table:

                def write(records: Any, entries: Any) -> None:
                    digest.update(records)
                    file.write(records)
                    table.write(entries)

                packer = order.Packer(seq_len, packing == "best_fit", write, os.path.dirname(unfinished))
                for ends in documents.ends(source):
                    packer.add(ends)
                packer.flush(left_out.has if left_out.size else None)
                table.seek(0)
                shutil.copyfileobj(table, file)
                tokens = source.num_tokens - left_out.size
                trailer = _TRAILER.pack(_MAGIC, VERSION, packer.rows, tokens, packer.record_bytes, digest.digest())
                file.write(self._with_checksum(trailer))
                file.flush()
                os.fsync(file.fileno())
            os.replace(unfinished, self._path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(unfinished)


def _remove_abandoned_drafts(folder: Path) -> None:
    """Remove old drafts. Age decides, since a lock that is held on another machine may not show here."""
    for draft in folder.glob("*.unfinished"):
        with contextlib.suppress(OSError):
            if draft.stat().st_mtime < time.time() - _ABANDONED_S:
                draft.unlink()
