"""The names below one origin, as one opening sees them. Each is asked about at most once."""

import os
import threading
import time
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...errors import AccessError, DataError, MissingError
from ..cache import Cache
from .answers import Answers
from .objects import Object
from .retrying import changed
from .store import FOLDER, UNSEEN, Entry, Listing, Store

MANIFEST = "manifest.json"
_INDEXES = (MANIFEST, "index.json", "state.json")  # all that is looked for in a folder that cannot be listed
_alive: weakref.WeakValueDictionary[str, "Tree"] = weakref.WeakValueDictionary()
_last_restored: dict[str, "Tree"] = {}  # by origin, so that a worker keeps its connections from one task to the next


class Tree:
    def __init__(self, store: Store, cache: Cache, answers: Answers, token: str | None = None) -> None:
        self.store = store
        self.cache = cache
        self.answers = answers
        self._token = token or os.urandom(16).hex()
        self._folders: dict[str, Listing | None] = {}  # None where the server does not tell
        self._probed: dict[str, Entry | None] = {}
        self.denials: dict[str, str] = {}
        self._confirmed_at: dict[str, float] = {}
        _alive[self._token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.store, self.cache, self.answers, self._token)

    def exists(self, url: str) -> bool:
        return self._kind(url) is not None

    def is_folder(self, url: str) -> bool:
        return self._kind(url) == FOLDER

    def find(self, url: str) -> Object:
        kind = self._kind(url)
        if kind == FOLDER:
            raise DataError(f"{url} is a folder. Name a file.")
        if url in self.denials:
            raise AccessError(self.denials[url])
        if not isinstance(entry := self._probe(url) if kind == UNSEEN else kind, Entry):
            raise MissingError(f"cannot open {url}: nothing is there. Check the URL, or restore the file.")
        return Object(self, url, entry)

    def promised(self, url: str, size: int) -> Object:
        """A file that its folder's manifest lists. If it would take a request to look at it, that waits for a read."""
        folder, _, name = url.rpartition("/")
        listing = self._folders.get(folder)
        if listing is not None and listing.get(name) != UNSEEN:
            return self.find(url)
        witness = self.find(f"{folder}/{MANIFEST}")
        return Object(self, url, witness.entry._replace(size=size), witness)

    def confirm(self, witness: Object) -> None:
        """Raise if a file has changed by now. Threads that ask together share a request."""
        now = time.monotonic()
        with self.store.own("confirming", threading.Lock):
            if self._confirmed_at.get(witness.url, 0.0) < now:
                started, entry = time.monotonic(), self.store.probe(witness.url)
                if entry is None or entry[:2] != witness.entry[:2]:
                    raise changed(witness.url)
                self._confirmed_at[witness.url] = started

    def names(self, folder: str) -> list[str]:
        if (listing := self.listing(folder)) is not None:
            return list(listing)
        return next(([name] for name in _INDEXES if self._file(f"{folder}/{name}")), [])

    def listing(self, folder: str) -> Listing | None:
        if folder not in self._folders:
            self._folders[folder] = self._list(folder, deep=False)
        return self._folders[folder]

    def list_all(self, top: str) -> None:
        """Learn all below a folder at once, which costs fewer requests than a walk."""
        if top in self._folders and FOLDER not in (self._folders[top] or {}).values():
            return
        if not (found := self._list(top, deep=True)):
            return
        folders: dict[str, Listing] = {top: {}}
        for path, kind in found.items():
            folder, (*way, name) = top, path.split("/")
            for step in way:
                folders[folder][step] = FOLDER
                folders.setdefault(folder := f"{folder}/{step}", {})
            folders[folder].setdefault(name, kind)
        self._folders |= folders

    def look_at(self, urls: Iterable[str]) -> None:
        """Ask about many files at once, where no listing has told of them."""
        unseen = []
        for url in urls:
            folder, _, name = url.rpartition("/")
            if (listing := self._folders.get(folder)) is None or listing.get(name) == UNSEEN:
                unseen.append(url)
        if len(unseen) > 1 and not self.store.immutable:
            with ThreadPoolExecutor(self.store.config.fetch_concurrency) as threads:
                list(threads.map(self._probe, unseen))

    def _kind(self, url: str) -> Entry | str | None:
        if len(url) <= len(self.store.origin) or not url.startswith(self.store.origin):
            return FOLDER if url == self.store.origin else None
        folder, _, name = url.rpartition("/")
        if self._folders.get(url):
            return FOLDER
        if (listing := self.listing(folder) if self.store.immutable else self._folders.get(folder)) is not None:
            return listing.get(name)
        if "." in name:  # the likelier kind is tried first
            return self._file(url) or (FOLDER if self.names(url) else None)
        return FOLDER if self.names(url) else self._file(url)

    def _file(self, url: str) -> Entry | None:
        """A bucket that may not be listed denies access to what is not there."""
        try:
            return None if url in self.denials else self._probe(url)
        except AccessError as error:
            if self.listing(url.rpartition("/")[0]) is not None:
                raise
            self.denials[url] = str(error)
            return None

    def _probe(self, url: str) -> Entry | None:
        if url not in self._probed:
            found = self.answers.get(["file", self.store.identity(url)], lambda: self.store.probe(url))
            self._probed[url] = found and Entry(*found)
        return self._probed[url]

    def _list(self, folder: str, deep: bool) -> Listing | None:
        question = ["folder", self.store.identity(f"{folder}/"), deep, getattr(self.store, "commit", None)]
        found = self.answers.get(question, lambda: self.store.listing(folder, deep), self.store.immutable)
        return found and {name: kind if isinstance(kind, str) else Entry(*kind) for name, kind in found.items() if name}


class Url(str):
    """A remote path, which takes the way to its server along, to other processes too.

    The path of a `File` also has its `object`: the version that was found, to which it leads from then on.
    """

    tree: Tree
    object: Object | None

    def __new__(cls, address: str, tree: Tree, found: Object | None = None) -> "Url":
        url = super().__new__(cls, address)
        url.tree, url.object = tree, found
        return url

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (str(self), self.tree, self.object)


def _restore(store: Store, cache: Cache, answers: Answers, token: str) -> Tree:
    tree = _last_restored[store.origin] = _alive.get(token) or Tree(store, cache, answers, token)
    return tree
