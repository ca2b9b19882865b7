"""Publishing a dataset: claim its destination, write drafts in the work folder, and install them, the manifest last.

So a dataset that is being overwritten stays whole until its successor is complete.
"""

import contextlib
import errno
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from .. import arguments
from ..errors import ArgumentError, DataError, ExistsError, trying_to
from . import cache, lock, paths, remote
from .durable import sync, write_whole
from .file import Folder

WORK_FOLDER = ".unfinished"  # exists from the start of a job until its last file is in place
JOB_FILE = "job.json"  # while the work folder has it, the folder's content is worth keeping
_LOCK = "lock"  # the names of all lock files begin so
_MOVES = "moves.json"  # once it is there, the dataset is complete, and only has to be moved
_UPLOADS = "uploads-v1"


def destination(
    out: arguments.PathLike, storage_options: remote.StorageOptions | None
) -> "LocalDestination | RemoteDestination":
    return RemoteDestination(out, storage_options) if remote.is_remote(out) else LocalDestination(out)


def exists(out: Path | str, reason: str) -> ExistsError:
    return ExistsError(
        f"{out} already holds other data: {reason}. Choose another folder, or pass overwrite=True (--overwrite)."
    )


def clear(work: Path, keep: Iterable[str] = ()) -> None:
    with trying_to(f"write to {work}"):
        for name in set(os.listdir(work)).difference(keep):
            if not name.startswith((_LOCK, ".nfs")):
                (work / name).unlink(missing_ok=True)


class LocalDestination:
    def __init__(self, out: arguments.PathLike) -> None:
        self.place = Path(paths.absolute(arguments.path("out", out)))
        self.work = self.place / WORK_FOLDER

    def names(self) -> list[str]:
        with trying_to(f"list {self.place}"):
            return sorted(os.listdir(self.place)) if self.place.exists() else []

    def read(self, name: str) -> bytes:
        with trying_to(f"read {self.place / name}"):
            return (self.place / name).read_bytes()

    def holds(self, path: str) -> bool:
        """Whether a file, or the one that it links to, lies here."""
        folders = filter(os.path.isdir, map(os.path.dirname, (path, os.path.realpath(path))))
        return self.place.is_dir() and any(map(self.place.samefile, folders))

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Wait until no other process sets up, completes or removes the work folder."""
        with contextlib.ExitStack() as stack:
            with trying_to(f"write to {self.place}"):
                while True:
                    self.place.mkdir(parents=True, exist_ok=True)
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(self.work)
                    try:
                        stack.enter_context(lock.held(self.work / f"{_LOCK}-turn"))
                        break
                    except OSError as error:  # else the last holder has removed the folder meanwhile
                        if error.errno not in (errno.ENOENT, errno.ESTALE) or self.work.is_symlink():
                            raise
            yield

    @contextlib.contextmanager
    def claim(self, part: int | None = None) -> Iterator[Path]:
        """Lock the folder against other jobs, and give its work folder. The parts of one job hold it together."""
        work, created = self.work, not os.path.exists(self.place)
        with contextlib.ExitStack() as locks:
            with self.turn(), trying_to(f"write to {self.place}"):
                held = locks.enter_context(_claimed(work / _LOCK, self.place, shared=part is not None))
                if part is not None:
                    locks.enter_context(_claimed(work / f"{_LOCK}-{part}", self.place))
                if self.is_installing():
                    self._move()
            try:
                yield work
            finally:
                with contextlib.suppress(OSError), self.turn():
                    is_last = lock.take(held, wait=False)
                    locks.close()
                    if is_last and not (work / JOB_FILE).exists() and not self.is_installing():
                        shutil.rmtree(work, ignore_errors=True)
                with contextlib.suppress(OSError):
                    work.rmdir()  # NFS keeps a removed file, and so its folder, until the file is closed
                if created:
                    with contextlib.suppress(OSError):
                        self.place.rmdir()  # succeeds only if the job left nothing

    def has_other_parts(self, part: int) -> bool:
        """Whether another part of the job is running now. Call this during a `turn`."""
        for path in self.work.glob(f"{_LOCK}-[0-9]*"):
            with trying_to(f"open {path}"), open(path, "ab") as file:
                if path.name != f"{_LOCK}-{part}" and not lock.take(file.fileno(), wait=False):
                    return True
        return False

    def is_installing(self) -> bool:
        return os.path.exists(self.work / _MOVES)

    def install(self, moves: Mapping[str, str], remove: Sequence[str]) -> None:
        """Remove files, an old manifest first. Then move drafts, which must be flushed, to their names, in order."""
        sync(self.work)
        write_whole(self.work / _MOVES, [json.dumps({"remove": remove, "moves": moves}).encode()])
        sync(self.work)
        self._move()

    def _move(self) -> None:
        """Each step may be done again, so that the next job on the folder completes what a killed one has begun."""
        out, work = self.place, self.work
        with trying_to(f"write to {out}"):
            moves, remove = self._read_moves()
            moved = {name for draft, name in moves.items() if not (work / draft).exists()}
            for name in remove:
                if name not in moved:
                    (out / name).unlink(missing_ok=True)
                if name in (remove[0], remove[-1]):
                    sync(out)
            for number, (draft, name) in enumerate(moves.items(), 1):
                if number == len(moves):
                    sync(out)
                try:
                    (work / draft).replace(out / name)
                except FileNotFoundError:
                    if not (out / name).exists():
                        raise DataError(
                            f"{work} has lost {draft}. Remove that folder, and run the job again."
                        ) from None
            sync(out)
            (work / JOB_FILE).unlink(missing_ok=True)
            (work / _MOVES).unlink(missing_ok=True)

    def _read_moves(self) -> tuple[dict[str, str], list[str]]:
        content = json.loads((self.work / _MOVES).read_bytes())
        if "remove" in content:
            return content["moves"], content["remove"]
        # Release 0.1.0 lists neither its manifest nor the files that it replaces.
        own = filter(re.compile(r"shard_[0-9]{5,}\.(bin|idx)|bad_rows\.jsonl").fullmatch, self.names())
        remove = ["manifest.json", *set(own).difference(content["moves"].values())]
        return content["moves"] | {"manifest.json": "manifest.json"}, remove if content["replaces"] else []


class RemoteDestination:
    """A folder in a store, as it is at this moment. Its files are written in the cache's folder, and then uploaded."""

    def __init__(self, out: arguments.PathLike, storage_options: remote.StorageOptions | None) -> None:
        url = remote.Opener(storage_options, anew=True).address("out", out)
        if url.startswith(("http://", "https://")) or remote.urls.glob_pattern(url):
            raise ArgumentError(f"cannot write to {url}. Name a folder in a store, such as s3://bucket/tokens.")
        self.place, self._folder = str(url), Folder.at(url)  # without credentials
        self._store = store = url.tree.store
        self.home = Path(store.config.cache_dir, _UPLOADS, cache.key(store.identity(url), store.origin))
        self.work = self.home / "drafts"  # it ends with the claim, and the rest of `home` may outlast that

    def names(self) -> list[str]:
        return sorted(self._folder.names())

    def read(self, name: str) -> bytes:
        return self._folder.file(name).read()

    def modified_s(self, name: str) -> float | None:
        status = self._folder.file(name).status
        return status.entry.modified_s if isinstance(status, remote.Object) else None

    def holds(self, path: str) -> bool:
        return os.path.dirname(path) == self.place

    @contextlib.contextmanager
    def claim(self) -> Iterator[Path]:
        """Lock the URL against other jobs with the same cache, and give its work folder."""
        with contextlib.ExitStack() as stack:
            with trying_to(f"write to {self.home}"):
                self.home.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_claimed(Path(f"{self.home}.lock"), self.place))
                self.work.mkdir(parents=True, exist_ok=True)
                stack.callback(shutil.rmtree, self.work, ignore_errors=True)
            yield self.work

    def is_installing(self) -> bool:
        return False  # no other job completes an upload of drafts

    def install(self, moves: Mapping[str, str], remove: Sequence[str]) -> None:
        """Upload the drafts. Meanwhile a file `.unfinished` keeps readers out, since few formats have a manifest."""
        with trying_to(f"write to {self.work}"):
            files = [(self.work / draft).replace(self.work / name) for draft, name in moves.items()]
            (marker := self.work / WORK_FOLDER).touch()
        if len(files) + len(remove) <= self._store.files_at_once and not self._folder.has(WORK_FOLDER):
            return self.upload(files, remove)
        self._require_room(files, remove)
        self.upload([marker])
        self.upload(files, remove)
        self._store.write(self.place, [WORK_FOLDER], [], None)

    def upload(self, files: Sequence[Path], remove: Sequence[str] = ()) -> None:
        """Remove files in order, then upload others. The last is not seen before the rest."""
        self._require_room(files, remove)
        self._store.write(self.place, remove, files[:-1], files[-1])

    def _require_room(self, files: Sequence[Path], remove: Sequence[str]) -> None:
        if (most := self._store.files_in_folder) is not None:
            count = len(set(self.names()).difference(remove).union(path.name for path in files))
            if count > most:
                raise ArgumentError(
                    f"{self.place} would hold {count:,} files, and its server allows {most:,} in a folder. "
                    "Nothing was uploaded. Raise shard_size, or write parts of the corpus to several folders."
                )


@contextlib.contextmanager
def _claimed(path: Path, place: Path | str, shared: bool = False) -> Iterator[int]:
    with contextlib.ExitStack() as stack:
        try:
            descriptor = stack.enter_context(lock.held(path, shared=shared, wait=False))
        except BlockingIOError:
            raise ExistsError(f"another job is writing to {place}. Wait for it, or choose another folder.") from None
        yield descriptor
