"""All the text at and below what the user named, each file once."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Protocol

from ...errors import MissingError
from .. import paths
from ..file import Folder
from . import copies, indexes, numbering, roles, splits
from .decisions import PassedOver, warn
from .selection import OFFLINE_INDEX, Selection
from .sources import Match

_CARD = "README.md"
_CARD_BYTES = 2**16


class Formats(roles.Texts, Protocol):
    """What a walk has to ask of those who know the formats."""

    def listed_in(self, folder: Folder) -> list[str]:
        """The shards that the folder's `index.json` lists, if it has one, in its order."""

    def named_in(self, folder: Folder) -> list[str]:
        """Like `listed_in`, with both the compressed and the plain path of each shard, even if one is missing."""

    def stored_as(self, path: str) -> str:
        """The file to read for this one. A glob may find a shard both packed and unpacked."""

    def check_offline_index(self, files: Sequence[str]) -> None:
        """Warn if the one in their folder is stale."""

    def is_output(self, path: str) -> bool:
        """Whether this job, or another like it, writes this file."""

    def head(self, path: str) -> bytes:
        """Its first bytes, unpacked."""

    def documents(self, path: str, count: int) -> list[str]:
        """Its first documents. There are none if it cannot be read."""


def walk(sources: Sequence[list[Match]], formats: Formats, split: str | None) -> tuple[list[str], PassedOver]:
    """The files of data in order, and what else a folder or a glob held. `sources` has the matches of each item.

    A file that is named outright is always taken. One that is found is taken once, however many ways lead to it.
    """
    state = _Walk(formats, split)
    found = [state.candidates(matches) for matches in sources]
    # Each item was asked for, so two may be different splits. A split that is named is taken from all of them.
    if split is not None and (everything := [path for files in found for path in files]):
        chosen = set(state.one_split(everything, sources[0] if len(sources) == 1 else None))
        found = [[path for path in files if path in chosen] for files in found]
    data = [path for matches, files in zip(sources, found, strict=True) for path in state.take(files, matches)]
    return data, state.passed_over


def _is_one_file(matches: list[Match]) -> bool:
    place, globbed = matches[0]
    return not globbed and not paths.is_folder(place)


class _Walk:
    def __init__(self, formats: Formats, split: str | None) -> None:
        self._formats, self._split = formats, split
        self.passed_over = PassedOver()
        self._listed: set[str] = set()  # by an index, which is not questioned
        self._seen: set[str] = set()

    def candidates(self, matches: list[Match]) -> list[str]:
        """The files that hold text, of any split."""
        if _is_one_file(matches):
            return [matches[0][0]]
        folders = {place for place, _ in matches if paths.is_folder(place)}
        # ** finds a folder, and then all that is in it.
        places = [place for place, _ in matches if os.path.dirname(place) not in folders]
        loose = [place for place in places if place not in folders and not roles.is_side_file(place)]
        wanted = set(indexes.only_listed(loose, self._formats.named_in, self.passed_over))
        found: list[str] = []
        for place in places:
            if place in folders:
                if server := paths.server_of(place):
                    server.list_all(str(place))
                found += self._below(Folder.at(place), ())
            elif place in wanted:
                found.append(self._formats.stored_as(place))
            elif roles.is_side_file(place):
                self.passed_over.add(place)
        found = list(dict.fromkeys(found))
        found = self.passed_over.without(found, list(filter(self._formats.is_output, found)))
        if not (unlisted := [path for path in found if path not in self._listed]):
            return found
        kept = roles.only_text(copies.without_leftovers(unlisted, self.passed_over), self._formats, self.passed_over)
        return self._with_listed(found, kept)

    def one_split(self, files: list[str], matches: list[Match] | None) -> list[str]:
        folder = Folder.at(matches[0][0]) if matches and not matches[0][1] and not _is_one_file(matches) else None
        return splits.one_split(files, Selection(folder, files, self._split), self.passed_over, text=True)

    def take(self, files: list[str], matches: list[Match]) -> list[str]:
        """The candidates of one item, without copies."""
        if not files or _is_one_file(matches):
            self._seen.update(map(paths.real, files))
            return files
        if self._split is None:
            files = self.one_split(files, matches)
        new = []
        for path in files:
            if (real := paths.real(path)) not in self._seen:
                self._seen.add(real)
                new.append(path)
        if not (kept := [path for path in new if path not in self._listed]):
            return new
        place, globbed = matches[0]
        kept = copies.without_packed_twins(kept, self._formats.head, self.passed_over)
        kept = copies.without_conversions(kept, self._formats.documents, self.passed_over)
        kept = numbering.check(kept, self.passed_over, globbed=globbed, subset_is_usual=True)
        if not globbed and len(set(map(os.path.dirname, kept))) > 1 and not numbering.note_configurations(kept):
            _note_card(Folder.at(place))
        return self._with_listed(new, kept)

    def _with_listed(self, files: list[str], kept: list[str]) -> list[str]:
        wanted = set(kept)
        return [path for path in files if path in wanted or path in self._listed]

    def _below(self, folder: Folder, above: tuple[str, ...]) -> Iterator[str]:
        if (real := paths.real(folder.path)) in above:  # links are followed, but not in a circle
            return
        names = paths.natural_order(folder.names())
        indexes.refuse_versioned_table(folder, names)
        if snapshot := indexes.current_snapshot(folder, names):
            yield from self._below(snapshot, (*above, real))
        elif listed := self._listed_in(folder, names):
            self._listed.update(files := folder.paths_of(listed))
            yield from files
            tops = {name.partition("/")[0] for name in listed}
            forms = tops.union(os.path.splitext(name)[0] for name in listed)  # a shard may be there packed too
            for name in (name for name in names if name not in tops):
                is_expected = roles.is_side_file(name) or name in forms or os.path.splitext(name)[0] in forms
                self.passed_over.add(folder / name, None if is_expected else indexes.UNLISTED)
        else:
            inner = folder.subfolders()
            for name, path in zip(names, folder.paths_of(names), strict=True):
                if name in inner and name[0] != ".":
                    yield from self._below(Folder.at(path), (*above, real))
                elif roles.is_side_file(name):
                    self.passed_over.add(path)
                else:
                    yield path

    def _listed_in(self, folder: Folder, names: list[str]) -> list[str]:
        """The names of a folder's data, if an index lists them. A stale index is reported."""
        if "dataset_dict.json" in names and self._split is None:
            indexes.refuse_saved_splits(folder)
        if "state.json" in names and (saved := indexes.saved_names(folder)) is not None:
            for name in sorted(set(map(str, saved)).difference(names)):
                raise MissingError(
                    f"{folder} lacks {name}, which its state.json lists. Copy or save the dataset again."
                )
            return saved
        if not {OFFLINE_INDEX, *indexes.ZEPHON_NAMES}.intersection(names):
            return []
        if not (listed := self._formats.listed_in(folder)):
            inner = folder.subfolders()
            files = folder.paths_of(name for name in names if not roles.is_side_file(name) and name not in inner)
            if files and OFFLINE_INDEX in names:
                self._formats.check_offline_index(files)
            sizes = indexes.zephon_sizes(folder)[1]
            listed = [path for path in indexes.in_zephon_order(folder, files) if path in sizes]
        return [os.path.relpath(path, folder.path) for path in listed]


def _note_card(folder: Folder) -> None:
    """A Hub dataset's card names its configurations, of which one is often a sample of another."""
    card = folder.file(_CARD).read(0, _CARD_BYTES) if folder.has(_CARD) else b""
    if card.startswith(b"---") and len(set(re.findall(rb"(?m)^[- ]+config_name: *(\S+)", card))) > 1:
        warn(
            f"{folder / _CARD} lists several configurations, which may share documents. All are read. Name the folder "
            "of each that you want."
        )
