"""Where the tokens and the documents of each shard lie."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ...files import File, Status, file_list
from ...files.checksums import CheckedFile, CheckedMapping, Checksums
from ...files.file_list import FileList
from ...files.remote import Object


class Boundaries(NamedTuple):
    """The places in a shard where one document ends and the next begins. The shard's own ends always count.

    The arrays may be unaligned mappings of a file. Whoever uses an entry checks it, so nothing need scan them.
    """

    path: str  # of the index, for messages
    places: NDArray[np.int64]  # in rising order; they may repeat, and may include the shard's ends
    unit: int = 1  # what one token counts in `places`
    lengths: NDArray[np.int32] | None = None  # if stored too: the tokens from each place to the next, or to the end
    mapping: CheckedMapping | None = None  # that the arrays lie in, if the index has checksums

    def copy(self, part: NDArray[Any]) -> NDArray[Any]:
        """Copy a slice of `places` or `lengths`, and compare it with the index's checksums if it has any."""
        return part.copy() if self.mapping is None else self.mapping.copy(part)


class DocumentIndex(Protocol):
    """Where the documents of one shard lie."""

    @property
    def count(self) -> int: ...

    @property
    def status(self) -> Status:
        """The status of the file that records the documents."""

    def span(self, document: int) -> tuple[int, int]:
        """The document's first token and its end, counted from the start of the shard."""

    def boundaries(self) -> Boundaries:
        """Quick, and holds no file open: a shuffle over many shards asks again and again."""


class Runs(Protocol):
    """Where the tokens of a shard lie, if other bytes stand between them."""

    @property
    def regular(self) -> tuple[int, int] | None:
        """The tokens in each run and the bytes from one run's start to the next, if those are all alike."""

    def table(self) -> NDArray[np.int64]:
        """Otherwise two checked rows: each run's first token, and its first byte. A last column has the ends."""


class Blocks(Protocol):
    """For a shard that cannot be read in place, such as a compressed one. Its blocks are decoded into the cache."""

    @property
    def key(self) -> str:
        """A name for the content, from `cache.key`. In any process, equal keys mean equal bytes."""

    @property
    def starts(self) -> NDArray[np.int64]:
        """The first byte of each block, then the end. No block is empty."""

    def make(self, block: int) -> Iterable[NDArray[Any]]:
        """A block's bytes, in parts. Many threads call it at once."""


class Shard(NamedTuple):
    """The tokens of one file. `offset` and `runs` count in the file, or in the bytes of `blocks` if there are any."""

    path: str
    status: Status  # when the dataset was opened
    tokens: int
    offset: int = 0  # in bytes
    documents: DocumentIndex | None = None
    checksum: str | None = None  # the XXH3-64 of the file, as its writer stored it
    runs: Runs | None = None  # None: one run
    blocks: Blocks | None = None
    digest: str | None = None  # of a sample of the tokens, taken by a scan. Saved states depend on it
    block_checksums: Checksums | None = None
    # Which tokens are trained on, as a shard of bytes that `Layout.masks` describes. None: all.
    mask: "Shard | None" = None

    @property
    def file(self) -> File:
        file = File(self.path, self.status)
        return file if self.block_checksums is None else CheckedFile.of(file, self.block_checksums)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.status, Object)


@dataclass(frozen=True, eq=False)
class Shards:
    """All shards in order, as columns: opening a dataset and making a loader need no `Shard` of a plain local file."""

    files: FileList
    tokens: NDArray[np.int64]
    offsets: NDArray[np.int64]
    documents: NDArray[np.int64]  # -1 without an index
    index_times: NDArray[np.int64]  # of modification
    digests: Sequence[str | None]  # each one's checksum, else its digest
    unusual: dict[int, Shard]  # those that are remote, or have runs or blocks
    make: Callable[[int], Shard]  # it can be pickled

    @staticmethod
    def of(shards: Sequence[Shard]) -> "Shards":
        indexes = [shard.documents for shard in shards]
        return Shards(
            FileList.of([shard.file for shard in shards]),
            np.array([shard.tokens for shard in shards], np.int64),
            np.array([shard.offset for shard in shards], np.int64),
            np.array([-1 if index is None else index.count for index in indexes], np.int64),
            np.array([0 if index is None else file_list.row(index.status)[2] for index in indexes], np.int64),
            [shard.checksum or shard.digest for shard in shards],
            {n: s for n, s in enumerate(shards) if s.is_remote or s.runs is not None or s.blocks is not None},
            shards.__getitem__,
        )

    @staticmethod
    def plain(
        files: FileList,
        tokens: NDArray[np.int64],
        offset: int = 0,
        indexes: "Indexes | None" = None,
        checksums: Sequence[str | None] = (),
    ) -> "Shards":
        """Shards whose tokens lie back to back in their files, from byte `offset` on."""
        count, checksums = len(files), checksums or [None] * len(files)
        make = functools.partial(_plain_shard, files, tokens, offset, indexes, checksums)
        if files.is_remote:
            return Shards.of([make(number) for number in range(count)])
        none = np.full(count, -1)
        counts, times = (none, none) if indexes is None else (indexes.counts, indexes.files.table[:, 2])
        return Shards(files, tokens, np.full(count, offset), counts, times, checksums, {}, make)

    @staticmethod
    def joined(parts: "Sequence[Shards]") -> "Shards":
        if len(parts) == 1:
            return parts[0]
        firsts = [0, *itertools.accumulate(map(len, parts))]
        return Shards(
            FileList.joined([part.files for part in parts]),
            np.concatenate([part.tokens for part in parts]),
            np.concatenate([part.offsets for part in parts]),
            np.concatenate([part.documents for part in parts]),
            np.concatenate([part.index_times for part in parts]),
            [digest for part in parts for digest in part.digests],
            {first + n: shard for first, part in zip(firsts, parts, strict=False) for n, shard in part.unusual.items()},
            functools.partial(_shard_among, parts, firsts),
        )

    def first(self, count: int) -> "Shards":
        return Shards(
            self.files.first(count),
            self.tokens[:count],
            self.offsets[:count],
            self.documents[:count],
            self.index_times[:count],
            self.digests[:count],
            {number: shard for number, shard in self.unusual.items() if number < count},
            self.make,
        )

    @property
    def starts(self) -> NDArray[np.int64]:
        """Each one's first token, then the end."""
        return np.append(0, np.cumsum(self.tokens))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, number: int) -> Shard:
        return self.make(range(len(self))[number])

    def __iter__(self) -> Iterator[Shard]:
        return map(self.make, range(len(self)))


class Indexes(Protocol):
    """A file with the documents of each of some shards."""

    @property
    def files(self) -> FileList: ...

    @property
    def counts(self) -> NDArray[np.int64]: ...

    def __getitem__(self, number: int) -> DocumentIndex: ...


def _plain_shard(
    files: FileList,
    tokens: NDArray[np.int64],
    offset: int,
    indexes: Indexes | None,
    checksums: Sequence[str | None],
    number: int,
) -> Shard:
    index = None if indexes is None else indexes[number]
    of_blocks = file.checksums if isinstance(file := files[number], CheckedFile) else None
    return Shard(*file, int(tokens[number]), offset, index, checksums[number], block_checksums=of_blocks)


def _shard_among(parts: Sequence[Shards], firsts: list[int], number: int) -> Shard:
    part = bisect.bisect_right(firsts, number) - 1
    return parts[part][number - firsts[part]]
