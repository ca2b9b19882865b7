"""What servers said about their files, kept in the cache for the other ranks, for later runs and for work offline.

An answer is a listing, or a file's size and version. A cached one is reused if another process got it after this
process started, and after this process last used it. So the ranks of a run share one request, while a new run, or
opening the data again, asks the server anew.
"""

import json
import os
import time
import warnings
from collections.abc import Callable
from typing import Any

from ...errors import printable
from .. import cache
from ..cache import CacheError
from . import retrying

VERSION = 1
_SHARED_S = 120.0  # ranks that start together have all opened their data by then
_used_at: dict[str, float] = {}


class Answers:
    """The answers that one opening of a dataset has used."""

    def __init__(self, store: cache.Cache, anew: bool) -> None:
        self._anew = anew
        self._cache = store
        self._names: set[str] = set()
        self._pid = os.getpid()
        self.opened_at = self._oldest = time.time()
        self._offline = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_names": set(), "_pid": 0}

    def get(self, question: Any, ask: Callable[[], Any], lasting: bool = False) -> Any:
        """`ask` gives plain JSON."""
        if self._anew:
            return ask()
        name = f"{cache.key(VERSION, question)}.answer"
        found: dict[str, Any] = {}

        def stands(content: cache.Content) -> bool:
            found.update(json.loads(content.tobytes()))
            return lasting or self._offline or self._is_current(name, found)

        def make() -> tuple[int, list[bytes]]:
            new = {"at": time.time(), "by": [os.getpid(), os.getppid()], "trouble": None}
            token = retrying.has_fallback.set(bool(found))
            try:
                new["answer"] = json.loads(json.dumps(ask()))
            except retrying.UnreachableError as error:
                if not found:
                    raise
                new["trouble"] = str(error).partition(". ")[0]
            finally:
                retrying.has_fallback.reset(token)
            found.update(new, made=True)
            text = json.dumps({key: value for key, value in found.items() if key != "made"}).encode()
            return len(text), [text]

        try:
            self._cache.fetch(name, make, stands)
        except CacheError:  # text can be read with no cache
            if not found.get("made"):
                make()
        self._names.add(name)
        self._oldest = min(self._oldest, self._oldest if lasting else found["at"])
        _used_at[name] = time.time()
        if found["trouble"] and not self._offline:
            self._offline = True
            message = f"{found['trouble']}. Continuing offline, with the last known list of files and the cached data."
            warnings.warn(printable(message), RuntimeWarning, stacklevel=2)
        return found["answer"]

    def discard(self) -> None:
        """Remove these answers from the cache, because they have turned out to be stale."""
        for name in list(self._names):
            self._cache.discard(name)

    def _is_current(self, name: str, found: dict[str, Any]) -> bool:
        if self._pid != os.getpid():  # a worker should see what its parent saw
            return bool(found["at"] >= self._oldest)
        since = max(_used_at.get(name, 0.0), _started_at(), time.time() - _SHARED_S)
        return since < found["at"] <= time.time() and os.getpid() not in found["by"]


def _started_at() -> float:
    try:
        with open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19])
    except (OSError, ValueError, IndexError):
        return time.time()
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
