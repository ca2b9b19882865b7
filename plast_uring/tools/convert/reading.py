"""The source of a conversion: one checked pass over its tokens, cut into shards and stretches of whole documents."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...dataset import Source, documents
from ...errors import ArgumentError, DataError, damaged
from ...tokenizer import Tokenizer

STEP = 2**21  # tokens that are read at once


@dataclass
class Conversion:
    """What a format's module may ask about the conversion."""

    dataset: Source
    dtype: np.dtype[Any]
    tokenizer: Tokenizer | None
    shard_tokens: int = 0  # a shard ends before the document that would take it past so many
    highest_seen: int = 0  # so far

    @property
    def highest_declared(self) -> int:
        """The highest id according to the tokenizer, the manifest, the BOS and the EOS. 0 if none is known."""
        layout = self.dataset.layout
        return max(
            layout.highest_id or 0, layout.eos or 0, layout.bos or 0, self.tokenizer.highest_id if self.tokenizer else 0
        )


class Stretch(NamedTuple):
    """Consecutive documents with at most `STEP` tokens, or one that is longer."""

    shard: int
    lengths: NDArray[np.int64]
    tokens: Iterator[NDArray[Any]]  # in parts of the output's type, to be used up before the next stretch
    masks: Iterator[NDArray[np.bool_]]  # likewise, for a format that keeps them


class SourcePass:
    def __init__(self, conversion: Conversion, limit: int, advance: Callable[[int], object]) -> None:
        """`limit` is the highest id that the output can hold. `advance` is told the tokens that have been read."""
        self._conversion, self._dataset, self._limit, self._advance = conversion, conversion.dataset, limit, advance
        self._digest: Any = None  # of the shard that is being read, if it has been read from its start
        self.documents = 0

    def stretches(self, window: int, max_document: int) -> Iterator[Stretch]:
        shard_tokens = self._conversion.shard_tokens
        shard = filled = start = 0
        for lengths in self._lengths(min(window, shard_tokens)):
            if lengths.max() > max_document:
                raise DataError(
                    f"document {self.documents + int(lengths.argmax())} of {self._dataset} has {lengths.max():,} "
                    f"tokens, and this format takes {max_document:,}. Check eos, or choose another format."
                )
            ends, first = start + np.cumsum(lengths), 0
            while first < len(lengths):
                if filled and lengths[first] and filled + int(lengths[first]) > shard_tokens:
                    shard, filled = shard + 1, 0
                room = min(STEP, max(0, shard_tokens - filled))
                stop = max(first + 1, int(np.searchsorted(ends, start + room, "right")))
                end = int(ends[stop - 1])
                yield Stretch(shard, lengths[first:stop], self._tokens(start, end), self._masks(start, end))
                filled, start, first = filled + end - start, end, stop
            self.documents += len(lengths)

    def _lengths(self, window: int) -> Iterator[NDArray[np.int64]]:
        if documents.are_known(self._dataset):
            yield from documents.lengths(self._dataset)
            return
        total, step = self._dataset.num_tokens, window * 2**16
        for start in range(0, total, step):
            stop = min(start + step, total)
            yield np.diff(np.arange(start, stop, window), append=stop)

    def _masks(self, start: int, stop: int) -> Iterator[NDArray[np.bool_]]:
        return (self._dataset.mask(at, min(at + STEP, stop)) for at in range(start, stop, STEP))

    def _tokens(self, start: int, stop: int) -> Iterator[NDArray[Any]]:
        conversion = self._conversion
        while start < stop:
            number, within = self._dataset.shard_at(start)
            shard = self._dataset.layout.shards[number]
            tokens = self._dataset.read(start, min(stop, start + STEP, start + shard.tokens - within))
            if shard.checksum and not within:
                self._digest = xxhash.xxh3_64()
            if self._digest is not None:  # or the output's new checksums would vouch for damaged tokens
                self._digest.update(tokens.data)
                if within + len(tokens) == shard.tokens:
                    if self._digest.hexdigest() != shard.checksum:
                        raise damaged(shard.path, "its checksum is not the one in the manifest")
                    self._digest = None
            conversion.highest_seen = max(conversion.highest_seen, int(tokens.max()))
            place = f"{shard.path} has the id {conversion.highest_seen} at token {within + int(tokens.argmax())}"
            if conversion.tokenizer and conversion.highest_seen > conversion.tokenizer.highest_id:
                raise ArgumentError(
                    f"{place}, and the tokenizer's ids end at {conversion.tokenizer.highest_id}. Check --tokenizer and "
                    "--dtype."
                )
            if conversion.highest_seen > self._limit:
                raise ArgumentError(
                    f"{place}, and {conversion.dtype} output holds ids up to {self._limit}. "
                    "Check --dtype and --out-dtype."
                )
            yield tokens.astype(conversion.dtype, copy=False)
            self._advance(len(tokens))
            start += len(tokens)
