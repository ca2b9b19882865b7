"""The output folder: claiming it, and putting a finished dataset in place.

A job writes into a work folder, so a dataset that is being overwritten stays whole until its successor is complete.
"""

import contextlib
import dataclasses
import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from ..errors import DataError, ExistsError, trying_to
from ..formats.native import manifest
from ..formats.native import reader as native

JOB_FILE = "job.json"  # while the work folder has it, the folder's content is worth keeping
_LOCK = "lock"  # the names of all lock files begin so
_MOVES = "moves.json"  # once it is there, the dataset is complete, and only has to be moved
_DATASET_SUFFIXES = (".bin", ".idx", ".npy", ".ds", ".mds")


def sync(path: str | Path) -> None:
    """Flush a file, or a folder's list of names, to disk."""
    with trying_to(f"write {path}"):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            # A corpus would push everything else out of the page cache, and reusing the pages is faster too.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # some mounts have no such call
                raise
        finally:
            os.close(descriptor)


def write_whole(path: Path, parts: Iterable[bytes], *, flush: bool = True) -> None:
    """No other process sees a part of the file. With `flush`, neither does this machine after a power cut."""
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
    with trying_to(f"write {path}"):
        with open(draft, "wb") as file:
            file.writelines(parts)
        if flush:
            sync(draft)
        draft.replace(path)


def refuse_other_data(out: Path, definition: bytes | None) -> None:
    """Raise if a folder holds another dataset, or a file that the job would replace."""
    with trying_to(f"list {out}"):
        for name in sorted(os.listdir(out)) if out.exists() else []:
            if name == native.TOKENIZER_FILE and definition in (None, (out / name).read_bytes()):
                continue
            if is_data_file(name):
                raise exists(out, f"it has {name}")


def is_data_file(name: str) -> bool:
    return native.is_own_file(name) or name.endswith(_DATASET_SUFFIXES)


def exists(out: Path | str, reason: str) -> ExistsError:
    return ExistsError(
        f"{out} already holds other data: {reason}. Choose another folder, or pass overwrite=True (--overwrite)."
    )


def _lock(file: IO[bytes], how: int) -> bool:
    try:
        fcntl.flock(file, how)
    except BlockingIOError:
        return False
    except OSError:  # Lustre without the flock option has no locks
        pass
    return True


@contextlib.contextmanager
def turn(out: Path) -> Iterator[None]:
    """Wait until no other process sets up, completes or removes the work folder."""
    path = out / native.WORK_FOLDER / f"{_LOCK}-turn"
    with contextlib.ExitStack() as stack:
        with trying_to(f"write to {out}"):
            while True:
                out.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    os.mkdir(path.parent)
                try:
                    file = stack.enter_context(open(path, "ab"))
                    _lock(file, fcntl.LOCK_EX)
                    if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                        break
                except OSError as error:  # else the last holder has removed it meanwhile
                    if error.errno not in (errno.ENOENT, errno.ESTALE) or path.parent.is_symlink():
                        raise
        yield


@contextlib.contextmanager
def claim(out: Path, share: int | None = None) -> Iterator[Path]:
    """Lock the folder against other jobs, and give its work folder. The shares of one job hold it together."""
    work = out / native.WORK_FOLDER
    created = not os.path.exists(out)
    wanted = {_LOCK: fcntl.LOCK_EX} if share is None else {_LOCK: fcntl.LOCK_SH, f"{_LOCK}-{share}": fcntl.LOCK_EX}
    with contextlib.ExitStack() as locks:
        with turn(out), trying_to(f"write to {out}"):
            files = {name: locks.enter_context(open(work / name, "a+b")) for name in wanted}
            if not all(_lock(files[name], how | fcntl.LOCK_NB) for name, how in wanted.items()):
                raise ExistsError(f"another job is writing to {out}. Wait for it, or choose another folder.")
            if is_installing(out):
                _move(out)
        try:
            yield work
        finally:
            with contextlib.suppress(OSError), turn(out):
                is_last = _lock(files[_LOCK], fcntl.LOCK_EX | fcntl.LOCK_NB)
                locks.close()
                if is_last and not (work / JOB_FILE).exists() and not is_installing(out):
                    shutil.rmtree(work, ignore_errors=True)
            with contextlib.suppress(OSError):
                work.rmdir()  # NFS keeps a removed file, and so its folder, until the file is closed
            if created:
                with contextlib.suppress(OSError):
                    out.rmdir()  # succeeds only if the job left nothing


def has_other_shares(out: Path, share: int) -> bool:
    """Whether one is running now. Ask during a `turn`."""
    for path in (out / native.WORK_FOLDER).glob(f"{_LOCK}-[0-9]*"):
        with trying_to(f"open {path}"), open(path, "ab") as file:
            if path.name != f"{_LOCK}-{share}" and not _lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB):
                return True
    return False


def clear(work: Path, keep: Iterable[str] = ()) -> None:
    with trying_to(f"write to {work}"):
        for name in set(os.listdir(work)).difference(keep):
            if not name.startswith((_LOCK, ".nfs")):
                (work / name).unlink(missing_ok=True)


def is_installing(out: Path) -> bool:
    return os.path.exists(out / native.WORK_FOLDER / _MOVES)


def install(
    out: Path, content: manifest.Manifest, definition: bytes | None, base: manifest.Manifest | None = None
) -> None:
    """Move the shards and the report, which are on disk already, out of the work folder. The manifest comes last.

    `base` is the dataset in `out`, if the shards are to follow its own and not to replace them.
    """
    work = out / native.WORK_FOLDER
    shards = list(base.shards if base else ())
    moves: dict[str, str] = {}
    taken = {shard.name for shard in shards}
    names = (name for number in range(2**62) if (name := native.shard_name(number)) not in taken)
    for shard, name in zip(content.shards, names, strict=False):
        shards.append(dataclasses.replace(shard, name=name))
        moves |= {shard.name + suffix: name + suffix for suffix in (".bin", ".idx")}
    if definition is not None and not base:
        write_whole(work / native.TOKENIZER_FILE, [definition])
        moves[native.TOKENIZER_FILE] = native.TOKENIZER_FILE
    if content.bad_rows > (base.bad_rows if base else 0):
        moves[manifest.REPORT] = manifest.REPORT
    write_whole(work / manifest.NAME, [dataclasses.replace(content, shards=shards).encode()])
    sync(work)
    write_whole(work / _MOVES, [json.dumps({"replaces": base is None, "moves": moves}).encode()])
    sync(work)
    _move(out)


def _move(out: Path) -> None:
    """Each step may be done again, so that the next job on the folder completes what a killed one has begun."""
    work = out / native.WORK_FOLDER
    with trying_to(f"write to {out}"):
        if (work / manifest.NAME).exists():
            plan, keep = json.loads((work / _MOVES).read_bytes()), manifest.read(str(work)).files()
            if plan["replaces"]:
                (out / manifest.NAME).unlink(missing_ok=True)
                sync(out)
                for name in set(os.listdir(out)) - {*keep, manifest.NAME, native.TOKENIZER_FILE}:
                    if native.is_own_file(name):
                        (out / name).unlink(missing_ok=True)
            for old, new in plan["moves"].items():
                try:
                    (work / old).replace(out / new)
                except FileNotFoundError:
                    if not (out / new).exists():
                        raise DataError(f"{work} has lost {old}. Remove the folder, and run the job again.") from None
            sync(out)
            (work / manifest.NAME).replace(out / manifest.NAME)
            sync(out)
        (work / JOB_FILE).unlink(missing_ok=True)
        (work / _MOVES).unlink(missing_ok=True)
