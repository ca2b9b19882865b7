"""What is asked of a server. Each kind of server has a module with a subclass."""

import abc
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ...config import Config
from . import urls
from .retrying import attempt

T = TypeVar("T")
CHUNK_BYTES = 4 * 2**20
PROGRESS_BYTES = 2**14  # a server that sends less before a failure, or within fetch_timeout, counts as silent


class Entry(NamedTuple):
    size: int
    version: str  # changes with the content; empty if the server tells nothing
    modified_s: float = 0.0
    nonce: str = ""  # where the version may miss a change, this keeps other runs from sharing what is cached


Listing = dict[str, Entry | str]  # by the path below a folder: an entry, FOLDER, or UNSEEN
FOLDER = "folder"
UNSEEN = "unseen"  # a file that has to be asked about


class Range(NamedTuple):
    start: int
    stop: int
    part_bytes: int = CHUNK_BYTES  # in which it is best given
    skip: bool = False  # if the server sends the whole file, pass over what comes before


class RangeIgnored(Exception):
    """The server has begun to send the whole file."""


class Store(abc.ABC):
    """Access to all files of one origin. Threads share a store, and each process makes its own connections."""

    immutable = False  # whether what it answers can never change
    lists_versions = True  # whether a listing spares the requests for its files
    in_process = False  # whether its files exist for this process alone
    is_known = False  # whether it has answered, or a file of it is open. Only then is silence taken for an outage
    files_at_once = 0  # how many files `write` can change in one step, which is seen whole or not at all
    files_in_folder: int | None = None  # the most that it takes

    def __init__(self, origin: str, config: Config) -> None:
        self.origin = origin
        self.config = config
        self._own: dict[int, dict[str, Any]] = {}  # by process

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_own": {}}

    @abc.abstractmethod
    def identity(self, url: str) -> Any:
        """Plain values that tell this place from any other, with no credentials."""

    @abc.abstractmethod
    def probe(self, url: str) -> Entry | None:
        """None if no file is there."""

    @abc.abstractmethod
    def listing(self, folder: str, deep: bool) -> Listing | None:
        """Empty if nothing is there, and None if the server does not tell."""

    @abc.abstractmethod
    def read(self, url: str, entry: Entry, wanted: Range) -> tuple[Iterator[bytes], Entry]:
        """Exactly these bytes, and the file that they are from. One try: the call or a part may raise a `Failure`."""

    @abc.abstractmethod
    def write(self, folder: str, first_remove: Sequence[str], files: Sequence[Path], last: Path | None) -> None:
        """Remove some of a folder's files, then upload others. `last` must not be seen before the rest."""

    def admit(self, parts: urls.Parts, spelled: str) -> None:  # noqa: B027
        """Hear of a URL that the user named, with its credentials, and with its path as it was spelled."""

    def attempt(self, action: str, request: Callable[[], T]) -> T:
        result = attempt(action, self.config.fetch_retries, request, self.is_known)
        self.is_known = True
        return result

    def own(self, name: str, make: Callable[[], T]) -> T:
        """What must not cross a fork, made once in each process."""
        made = self._own.setdefault(os.getpid(), {})
        if name not in made:
            with made.setdefault("lock", threading.RLock()):
                if name not in made:
                    made[name] = make()
        found: T = made[name]
        return found

    def below(self, url: str) -> str:
        return url[len(self.origin) :].lstrip("/")


def nonce() -> str:
    return os.urandom(8).hex()
