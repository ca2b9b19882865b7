"""Plans of packed rows, kept in the cache folder. One scan of the document lengths makes one.

A file has the rows' records, then their entries (order/_packing.pyx has both), then a trailer.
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

import xxhash

from ... import order
from ..._memory import mapped_file
from ...dataset import Source, documents
from ...errors import DataError, trying_to
from ...files import lock

VERSION = 1
_ABANDONED_S = 24 * 3600  # a draft that nobody has written to for so long is from a killed process
_MAGIC = b"plast_uring plan"
_TRAILER = struct.Struct("<16sQQQ8s")  # magic, version, rows, record bytes, XXH3 of the records


class PackingPlan:
    """Maps the plan of a dataset, after making it if the cache has none. A copy in another process does the same."""

    def __init__(self, source: Source, packing: str, seq_len: int, cache_dir: str) -> None:
        self._arguments = source, packing, seq_len, cache_dir
        name = xxhash.xxh3_128_hexdigest(documents.identity(source).encode())
        self._path = os.path.join(cache_dir, "plans", f"{name}-{packing}-{seq_len}.v{VERSION}")
        with trying_to(f"keep the plan of packed rows in {self._path} (cache_dir chooses the folder)"):
            if self._load():
                return
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            with lock.held(f"{self._path}.lock"):  # the other ranks wait here, and then find it made
                if not self._load():
                    _remove_abandoned_drafts(Path(self._path).parent)
                    self._make(source, packing, seq_len)
                    if not self._load():
                        raise self.discard()

    def __reduce__(self) -> Any:
        return PackingPlan, self._arguments

    def discard(self) -> DataError:
        """Remove a plan that turned out damaged, and say so."""
        with contextlib.suppress(OSError):
            os.unlink(self._path)
        return DataError(f"the plan of packed rows in {self._path} is damaged. Make a new loader, which plans again.")

    def _load(self) -> bool:
        try:
            with open(self._path, "rb", buffering=0) as file:
                if (size := os.fstat(file.fileno()).st_size) < _TRAILER.size:
                    return False
                self._content = mapped_file(file.fileno(), size)
        except FileNotFoundError:
            return False
        magic, version, rows, record_bytes, digest = _TRAILER.unpack(self._content[-_TRAILER.size :].tobytes())
        self.address: int = self._content.ctypes.data
        self.rows: int = rows
        self.record_bytes: int = record_bytes
        self.digest: str = digest.hex()
        return (magic, version, record_bytes + 8 * rows + _TRAILER.size) == (_MAGIC, VERSION, size)

    def _make(self, source: Source, packing: str, seq_len: int) -> None:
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
                packer.flush()
                table.seek(0)
                shutil.copyfileobj(table, file)
                file.write(_TRAILER.pack(_MAGIC, VERSION, packer.rows, packer.record_bytes, digest.digest()))
                file.flush()
                os.fsync(file.fileno())
            os.replace(unfinished, self._path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(unfinished)


def _remove_abandoned_drafts(folder: Path) -> None:
    """By age, since the lock of a process on another machine may not show here."""
    for draft in folder.glob("*.unfinished"):
        with contextlib.suppress(OSError):
            if draft.stat().st_mtime < time.time() - _ABANDONED_S:
                draft.unlink()
