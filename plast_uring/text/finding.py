"""The files of a corpus: the finder's walk, told what it needs to know of formats."""

import errno
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import formats
from ..config import Config
from ..errors import MissingError, StorageError
from ..files import File, Folder, finder, paths, remote
from ..formats import native
from ..formats.tables import offline_index
from . import tables


def find(
    inputs: Any, out: str, storage_options: remote.StorageOptions | None = None, config: Config | None = None
) -> tuple[list[str], list[str]]:
    """The files in order, and what else a folder or a glob held. Any process that gets a path can open it."""
    try:
        matches = finder.expand("inputs", inputs, remote.Opener(storage_options, config))
    except StorageError as error:
        if isinstance(inputs, list | tuple) and (isinstance(error, MissingError) or error.errno == errno.ENAMETOOLONG):
            raise MissingError(f"{str(error)[:1000]} If the list holds documents, pass iter(documents).") from None
        raise
    files, passed_over = finder.walk(matches, _Formats(paths.real(out)))
    if not files:
        raise MissingError(f"{matches[0][0]} holds no text files. Name the files of a corpus, or their folder.")
    return [_for_workers(File.at(path)) if remote.is_url(path) else path for path in files], passed_over


def _for_workers(file: File) -> str:
    if (server := file.folder.server) and server.store.in_process:
        file.mapped()  # they find it in the cache
    return file.path


@dataclass(frozen=True)
class _Formats:
    out: str

    def listed_in(self, folder: Folder) -> list[str]:
        return [table.file.path for table in formats.listed_tables(folder) or ()]

    def stored_as(self, path: str) -> str:
        return table.file.path if (table := tables.table_at(path)) else path

    def check_offline_index(self, files: Sequence[str]) -> None:
        offline_index.check([File.at(path) for path in files])

    def is_output(self, path: str) -> bool:
        folder, name = os.path.split(path)
        return native.is_own_file(name) and paths.real(folder) == self.out
