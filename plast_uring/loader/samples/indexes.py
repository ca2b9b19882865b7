"""The indexes of documents that one thread has mapped, within limits that count the whole process."""

import weakref
from collections.abc import Collection, Sequence

import numpy as np

from ...dataset import Source, documents
from ...files.remote import Object
from ...formats import Boundaries, Shards

_MAX_MAPPINGS = 32768  # for all threads, of the 65,530 that Linux allows a process
_BYTES_PER_DOCUMENT = 20  # in the largest kind of index
_held: dict[int, int] = {}  # the mappings of each `MappedIndexes`, by its id


class MappedIndexes:
    """One thread's mapped indexes. It takes at most half of the mappings that the other threads leave."""

    def __init__(self, sources: Sequence[Source], shards: Shards, verify: bool) -> None:
        self.tables = np.zeros((len(shards), 8), np.int64)  # rows of `Table` in order/_windows.pyx
        self._shards = shards
        self._verify = verify
        self._mapped: dict[int, Boundaries] = {}
        self._fetched: list[int] = []  # of those, the ones that lie in the cache
        layouts = [source.layout for source in sources]
        self._is_remote = np.repeat([own.is_remote for own in layouts], [len(own.shards) for own in layouts])
        self._caches = [own.cache for own in layouts if own.is_remote and own.cache]
        _held[id(self)] = 0
        weakref.finalize(self, _held.pop, id(self))

    def has_room_for(self, shards: Collection[int]) -> bool:
        others = sum(list(_held.values())) - _held[id(self)]
        if _held[id(self)] + len(shards) > (_MAX_MAPPINGS - others) // 2:
            return False
        if not self._caches:
            return True
        numbers = np.fromiter(shards, np.intp)
        fetched = _BYTES_PER_DOCUMENT * int(self._shards.documents[numbers[self._is_remote[numbers]]].sum())
        return fetched <= min(cache.room for cache in self._caches) // 4

    def map(self, shard: int) -> None:
        self._mapped[shard] = table = documents.boundaries(self._shards[shard])
        _held[id(self)] += _mappings(table)
        if self._is_remote[shard]:
            self._fetched.append(shard)
        lengths = 0 if table.lengths is None else table.lengths.ctypes.data
        self.tables[shard, :4] = table.places.ctypes.data, lengths, len(table.places), table.unit
        if table.mapping is not None and self._verify:
            file, content, stored = table.mapping
            checks = content.ctypes.data, len(content), stored.ctypes.data, file.checksums.salt
            self.tables[shard, 4:] = np.array(checks, np.uint64).view(np.int64)

    def mend(self, shard: int, is_last_try: bool) -> None:
        """Map an index again that has turned out wrong, if the fault may lie in a cache. Otherwise raise."""
        table, index = self._mapped[shard], self._shards[shard].documents
        assert index is not None
        if table.mapping is not None and not is_last_try:
            table.mapping.file.check_afresh()
        elif isinstance(index.status, Object) and not is_last_try:
            index.status.forget(0, index.status.st_size)
        else:
            raise documents.damaged(table)
        self._drop([shard])
        self.map(shard)

    def drop_fetched(self) -> None:
        """A mapping would keep its room on the disk after the cache has evicted the file."""
        self._drop(set(self._fetched))
        self._fetched.clear()

    def drop_all(self) -> None:
        self._drop(list(self._mapped))
        self._fetched.clear()

    def _drop(self, shards: Collection[int]) -> None:
        self.tables[list(shards)] = 0
        _held[id(self)] -= sum(_mappings(self._mapped.pop(shard)) for shard in shards)


def _mappings(table: Boundaries) -> int:
    return 1 if table.mapping is None else table.mapping.mappings
