"""Where a dataset's documents end: from its index, or by a separator if it has none."""

from collections.abc import Iterator

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..errors import ArgumentError, DataError
from ..formats import Boundaries, Shard
from .source import Source

BY_INDEX = -1
BEGINS = 2**62  # added to a separator that comes before its document
_WINDOW = 2**18  # entries or tokens that a scan holds at a time


def separator(source: Source) -> int:
    """The id after which documents end, BEGINS plus the id with which they begin, or BY_INDEX."""
    if source.num_documents is not None:
        return BY_INDEX
    if source.layout.eos is not None:
        return source.layout.eos
    if source.layout.bos is not None:
        return BEGINS + source.layout.bos
    raise ArgumentError(
        f"{source} does not record where documents end, which packing, mask_boundaries and fields such as "
        "position_ids need. Pass open_dataset the id that ends each document as eos=, or the id that begins each as "
        "bos=."
    )


def ends_within(source: Source, start: int, stop: int) -> NDArray[np.int64]:
    """Search a range of tokens for the separator, and return the ends of the documents whose last token lies in it."""
    begins, marker = divmod(separator(source), BEGINS)
    tokens = source.read_stored(min(start + begins, source.num_tokens), min(stop + begins, source.num_tokens))
    return np.flatnonzero(tokens == marker) + (start + 1)


def boundaries(shard: Shard) -> Boundaries:
    """A shard's document boundaries, as contiguous arrays whose addresses compiled code can use."""
    assert shard.documents is not None
    table = shard.documents.boundaries()
    lengths = None if table.lengths is None else np.ascontiguousarray(table.lengths, np.int32)
    return table._replace(places=np.ascontiguousarray(table.places, np.int64), lengths=lengths)


def damaged(table: Boundaries) -> DataError:
    return DataError(
        f"{table.path} is damaged or was truncated: its documents do not fit the shard. "
        "Restore it, or write the dataset again."
    )


def identity(source: Source) -> str:
    """A key for caching that changes whenever the documents do, and sometimes when they do not. It reads no index."""
    shards = source.layout.shards
    columns = np.stack([shards.files.table[:, 2], shards.documents, shards.index_times])
    remote = [shard.status.st_ctime_ns for shard in shards.unusual.values() if shard.is_remote]
    return repr((source.fingerprint, separator(source), xxhash.xxh3_128_hexdigest(columns.tobytes()), *remote))


def ends(source: Source) -> Iterator[NDArray[np.int64]]:
    """The ends of all documents, in parts of bounded size. They never fall, but may repeat or be 0."""
    total = source.num_tokens
    if separator(source) == BY_INDEX:
        for number in np.flatnonzero(np.diff(source.tokens.count_before(source.shard_starts))).tolist():
            for part in _ends_in(source.layout.shards[number]):
                yield source.tokens.count_before(part + source.shard_starts[number])
    else:
        for start in range(0, total, _WINDOW):
            yield ends_within(source, start, start + _WINDOW)
    yield np.array([total], np.int64)


def are_known(source: Source) -> bool:
    return source.num_documents is not None or (source.layout.eos, source.layout.bos) != (None, None)


def lengths(source: Source) -> Iterator[NDArray[np.int64]]:
    """The length of every document, empty ones too, in parts of bounded size. No part is empty."""
    if source.num_documents is None:
        done = 0
        for part in ends(source):
            if len(part) and part[-1] > done:
                yield np.diff(part, prepend=done)
                done = int(part[-1])
        return
    for number in np.flatnonzero(np.diff(source.documents.count_before(source.shard_documents))).tolist():
        at = source.shard_documents[number]
        for part in lengths_in(source.layout.shards[number]):
            if len(wanted := part[source.documents.has(np.arange(at, at + len(part)))]):
                yield wanted
            at += len(part)


def lengths_in(shard: Shard) -> Iterator[NDArray[np.int64]]:
    """Like `lengths`, for one shard that has an index. The whole index is checked first."""
    assert shard.documents is not None
    for _ in _ends_in(shard):
        pass
    table, done = boundaries(shard), 0
    for at in range(len(table.places) - shard.documents.count, len(table.places), _WINDOW):
        if table.lengths is None:  # the last places are the documents' ends
            part = np.diff(table.places[at : at + _WINDOW] // table.unit, prepend=done)
        else:
            part = table.copy(table.lengths[at : at + _WINDOW]).astype(np.int64)
        done += int(part.sum())
        yield part
    if done != shard.tokens:
        raise damaged(table)


def _ends_in(shard: Shard) -> Iterator[NDArray[np.int64]]:
    table = boundaries(shard)
    size, count = shard.tokens * table.unit, len(table.places)
    for at in range(0, count, _WINDOW):
        places = table.copy(table.places[at : at + _WINDOW + 1])
        if at + _WINDOW >= count:
            places = np.append(places, size)
        tokens = places // table.unit
        steps = np.diff(tokens)
        lengths = None if table.lengths is None else table.copy(table.lengths[at : at + _WINDOW])
        if (
            not 0 <= places.min() <= places.max() <= size
            or steps.min() < 0
            or (tokens * table.unit != places).any()
            or (lengths is not None and ((places[0] and not at) or (steps != lengths).any()))
        ):
            raise damaged(table)
        yield tokens
    yield np.array([shard.tokens], np.int64)
