"""The output of a conversion at a URL. It is written on local disk first, and opens as unfinished until it is whole."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...dataset import Source
from ...errors import ArgumentError, trying_to
from ...files import Folder, remote
from ...formats.native import manifest
from ...formats.native import reader as native
from ...prepare import upload
from . import folder


class Destination:
    def __init__(self, out: Any, storage_options: remote.StorageOptions | None, dataset: Source) -> None:
        url, self._tree = upload.destination(out, storage_options)
        self.url = str(url)
        for shard in dataset.layout.shards:
            if os.path.dirname(shard.path) == self.url:
                raise ArgumentError(f"{self.url} holds the source ({shard.path}). Choose another URL for the output.")

    def replaced(self, patterns: Sequence[re.Pattern[str]], tokenizer: bytes | None, overwrite: bool) -> list[str]:
        def read(name: str) -> bytes:
            return Folder(self.url, self._tree).file(name).read()

        return folder.replaced_among(self.url, self._tree.names(self.url), read, patterns, tokenizer, overwrite)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        cache_dir = self._tree.store.config.cache_dir
        with trying_to(f"write to {cache_dir}"):
            os.makedirs(cache_dir, exist_ok=True)
            made = tempfile.TemporaryDirectory(prefix="convert-", dir=cache_dir)
        with made as name:
            yield Path(name)

    def install(self, scratch: Path, names: Sequence[str], old: Sequence[str]) -> None:
        store, (*files, last) = self._tree.store, (scratch / name for name in names)
        if not store.immutable:  # most formats have no manifest that could tell a part from the whole
            (marker := scratch / native.WORK_FOLDER).touch()
            store.write(self.url, [], [], marker)
        store.write(self.url, sorted(old, key=lambda name: name != manifest.NAME), files, last)
        if not store.immutable:
            store.write(self.url, [native.WORK_FOLDER], [], None)
