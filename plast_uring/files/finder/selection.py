"""One part of what the user named, and quick ways to ask about its files."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import paths
from ..file import File, Folder

OFFLINE_INDEX = "plast_uring.index"


@dataclass(frozen=True)
class Selection:
    """One folder with the files in it, or some files."""

    folder: Folder | None
    files: Sequence[str]
    split: str | None = None
    by_name: bool = False  # the user named each file, and no folder or glob found them

    @property
    def place(self) -> str:
        return self.folder.path if self.folder else self.files[0]

    def has(self, name: str) -> bool:
        return self.folder is not None and self.folder / name in self.files

    def with_suffix(self, suffixes: tuple[str, ...]) -> list[str]:
        """Hidden files do not count."""
        if not any(f"{suffix}\0" in self.text for suffix in suffixes):
            return []
        found = [path for path in self.files if path.endswith(suffixes)]
        return [path for path in found if path[path.rfind("/") + 1] != "."] if self._has_hidden else found

    def candidates(self, suffixes: tuple[str, ...], sidecars: tuple[str, ...] = ()) -> list[str]:
        """A folder's files with the suffixes, in natural order; or the files as the user named them."""
        if self.folder:
            return paths.natural_order(self.with_suffix(suffixes))
        return [path for path in self.files if not path.endswith((*sidecars, f"/{OFFLINE_INDEX}"))]

    def begins_with(self, suffixes: tuple[str, ...], magics: tuple[bytes, ...]) -> bool:
        """Looks at the two ends of the list only, so that telling the format does not read each of 100,000 files."""
        files = self.with_suffix(suffixes) if self.folder else self.files
        ends = {min(files), max(files)} if files else ()
        return any(File.at(path).read(0, max(map(len, magics))).startswith(magics) for path in ends)

    def is_named(self, suffixes: tuple[str, ...], magics: tuple[bytes, ...]) -> bool:
        """Whether a file has one of the suffixes. Where no folder was named, its first bytes may match instead."""
        return bool(self.with_suffix(suffixes)) or (not self.folder and self.begins_with((), magics))

    @functools.cached_property
    def text(self) -> str:
        """All paths, each ended by a zero byte. One search in it is much quicker than one in each."""
        return "\0".join(self.files) + "\0"

    @functools.cached_property
    def _has_hidden(self) -> bool:
        return re.search(r"/\.[^/\0]*\0", self.text) is not None

    @functools.cached_property
    def index_json(self) -> dict[str, Any]:
        """The folder's `index.json`, a name that three tools use. Empty if there is none."""
        content = self.folder.file("index.json").read_json() if self.folder and self.has("index.json") else {}
        return content if isinstance(content, dict) else {}
