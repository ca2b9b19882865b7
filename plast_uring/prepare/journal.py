"""The record of finished tasks in the work folder, from which a stopped job goes on."""

import collections
import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..errors import trying_to
from ..files import durable, publish
from ..formats.native import ShardEntry
from .tasks import Result

VERSION = 1  # of the work folder. It must rise when the same task would give other bytes
_RECORD_SUFFIX = ".done"
_REFUSED = "refused.jsonl"
_MAX_UNFLUSHED = 256


class Journal:
    def __init__(self, work: Path, *, trusts_fastokens: bool = True) -> None:
        self._work = work
        self._trusts_fastokens = trusts_fastokens
        self.finished: dict[str, Result] = {}

    def job(self) -> dict[str, Any] | None:
        """The settings of the unfinished job. None if there is no such job, and empty if we cannot read its record."""
        path = self._work / publish.JOB_FILE
        with trying_to(f"read {path}"):
            try:
                content = json.loads(path.read_bytes())
                return dict(content["job"]) if content["version"] == VERSION else {}
            except FileNotFoundError:
                return None
            except (ValueError, LookupError, TypeError):
                return {}

    def begin(self, job: dict[str, Any]) -> None:
        durable.write_whole(self._work / publish.JOB_FILE, [json.dumps({"version": VERSION, "job": job}).encode()])
        durable.sync(self._work)

    def discard(self) -> None:
        with trying_to(f"write to {self._work}"):
            (self._work / publish.JOB_FILE).unlink(missing_ok=True)
        publish.clear(self._work)
        self.finished.clear()

    def load(self, with_bad_rows: bool) -> None:
        """Read the records. A task whose record or files are damaged counts as not done."""
        self.finished.clear()
        with trying_to(f"read {self._work}"):
            for path in self._work.glob(f"*{_RECORD_SUFFIX}"):
                with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
                    content = json.loads(path.read_bytes())
                    result = Result(**content | {"shards": [ShardEntry(**shard) for shard in content["shards"]]})
                    whole = all(os.path.getsize(self._work / name) == size for name, size in result.files.items())
                    trusted = self._trusts_fastokens or not result.by_fastokens
                    if whole and trusted and (with_bad_rows or not result.bad_rows):
                        self.finished[result.name] = result

    def sweep(self) -> None:
        """Remove what unfinished tasks have left. No worker may be running."""
        keep = [name for result in self.finished.values() for name in (result.name + _RECORD_SUFFIX, *result.files)]
        publish.clear(self._work, [publish.JOB_FILE, _REFUSED, *keep])

    @contextlib.contextmanager
    def recording(self) -> Iterator["Recorder"]:
        with ThreadPoolExecutor(1) as thread:  # waits for it, so that finished work outlives an error
            recorder = Recorder(self, thread)
            yield recorder
            recorder.wait(0)

    def record(self, result: Result) -> None:
        """The record itself is not flushed: if a power cut takes it, the task only runs again."""
        for name in result.files:
            durable.sync(self._work / name)
        content = json.dumps(dataclasses.asdict(result)).encode()
        durable.write_whole(self._work / (result.name + _RECORD_SUFFIX), [content], flush=False)
        self.finished[result.name] = result

    def release(self, result: Result, names: Iterable[str]) -> None:
        """Remove files that a later task has used up. The task still counts as finished."""
        if gone := result.files.keys() & names:
            self.record(dataclasses.replace(result, files={n: s for n, s in result.files.items() if n not in gone}))
            with trying_to(f"write to {self._work}"):
                for name in gone:
                    (self._work / name).unlink()

    def forget(self, name: str) -> None:
        with trying_to(f"write to {self._work}"):
            (self._work / (name + _RECORD_SUFFIX)).unlink()
        del self.finished[name]

    def refuse(self, names: Iterable[str]) -> None:
        """Note inputs that caused an error. The user will fix them, so they may differ when the job is resumed."""
        with contextlib.suppress(OSError), open(self._work / _REFUSED, "a") as file:
            file.writelines(json.dumps(name) + "\n" for name in names)

    def refused(self) -> set[str]:
        with contextlib.suppress(OSError, ValueError):
            return set(map(json.loads, (self._work / _REFUSED).read_bytes().splitlines()))
        return set()


class Recorder:
    """Records results on a thread, so that no worker waits for the disk."""

    def __init__(self, journal: Journal, thread: ThreadPoolExecutor) -> None:
        self._journal = journal
        self._thread = thread
        self._pending: collections.deque[Future[None]] = collections.deque()

    def add(self, result: Result) -> None:
        self._pending.append(self._thread.submit(self._journal.record, result))
        self.wait(_MAX_UNFLUSHED)

    def wait(self, leave: int) -> None:
        while self._pending and (len(self._pending) > leave or self._pending[0].done()):
            self._pending.popleft().result()
