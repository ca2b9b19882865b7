"""Writing the `.crc` files (sidecars) of a dataset in our format, where they are missing or damaged."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import NamedTuple

import xxhash

from .. import progress
from ..errors import DataError, ExistsError, damaged, trying_to
from ..files import File, Folder, durable, parallel, publish
from ..formats.native import ShardEntry, manifest
from ..formats.native.sidecar import Summer

_STEP = 2**22


class Added(NamedTuple):
    sidecars: int  # that were written
    dataset: manifest.Manifest


def add_checksums(place: str) -> Added:
    """The tokens and their hashes stay as they are, so saved states still load. Any wrong hash stops it."""
    folder, out = Folder.at(place), publish.destination(place, None)
    with out.claim() as work:
        if (work / publish.JOB_FILE).exists():
            raise ExistsError(f"{place} has the unfinished work of a pretokenize job. Finish that job first.")
        content, made = manifest.read(folder), folder.file(manifest.NAME).status

        def completed(shard: ShardEntry) -> ShardEntry | None:
            return None if _has_sidecar(folder, shard) else _with_sidecar(folder, shard, work)

        shards, moves = [], {}
        with progress.bar("Adding checksums", len(content.shards), "shards") as bar:
            for old, new in zip(content.shards, parallel.in_order(completed, content.shards), strict=True):
                shards.append(new or old)
                if new:
                    moves[new.name + manifest.CHECKSUMS] = new.name + manifest.CHECKSUMS
                bar.update()
        if moves:
            content = dataclasses.replace(content, shards=shards)
            durable.write_whole(work / manifest.NAME, [content.encode()])
            with contextlib.suppress(OSError):  # pretokenize takes an input that is newer than the manifest as changed
                os.utime(work / manifest.NAME, ns=(made.st_mtime_ns, made.st_mtime_ns))
            out.install(moves | {manifest.NAME: manifest.NAME}, [])
        return Added(len(moves), content)


def _has_sidecar(folder: Folder, shard: ShardEntry) -> bool:
    if shard.crc_xxh3 is None or not folder.has(name := shard.name + manifest.CHECKSUMS):
        return False
    with contextlib.suppress(DataError), contextlib.closing(Summer(None)) as sums:
        _read(folder.file(name), shard.crc_xxh3, sums)
        return True
    return False


def _with_sidecar(folder: Folder, shard: ShardEntry, work: Path) -> ShardEntry:
    path, digest, files = work / (shard.name + manifest.CHECKSUMS), xxhash.xxh3_64(), shard.files()
    with trying_to(f"write {path}"), open(path, "wb") as sidecar:
        for name in [name for kind in manifest.CHECKED_FILES if (name := shard.name + kind) in files]:
            with contextlib.closing(Summer(str(work))) as sums:
                _read(folder.file(name), files[name], sums)
                for part in sums.section():
                    digest.update(part)
                    sidecar.write(part)
    durable.sync(path)
    return dataclasses.replace(shard, crc_xxh3=digest.hexdigest())


def _read(file: File, xxh3: str, sums: Summer) -> None:
    """Feed a file to `sums`, and compare its stored hash: new checksums must not make damaged data look right."""
    for start in range(0, file.size, _STEP):
        sums.update(file.read(start, _STEP))
    if sums.digest.hexdigest() != xxh3:
        raise damaged(file.path, f"its xxh3_64 is {sums.digest.hexdigest()}, and {xxh3} was stored")
