"""The inside of a `Dataset`, for the rest of the package."""

import copy
import dataclasses
import functools
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..errors import DataError, StateError
from ..files import parallel
from ..formats import Layout
from .extents import ExtentMap

_FINGERPRINT_WINDOWS = 64
_FINGERPRINT_WINDOW_TOKENS = 2048


class Source:
    """A run of the tokens in some shards: all of them, or a part from `split`.

    Tokens and documents count from the start of the run. The caller checks that they lie within it.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.dtype = layout.dtype
        self.highest_id = int(np.iinfo(layout.dtype).max) if layout.highest_id is None else layout.highest_id
        self.shard_starts = layout.shards.starts
        self._shard_documents = np.append(0, np.cumsum(layout.shards.documents))
        self.first_token = self.first_document = 0  # among those of the shards
        self.num_tokens = int(self.shard_starts[-1])
        self.num_documents = int(self._shard_documents[-1]) if (layout.shards.documents >= 0).all() else None
        self._cut_from: tuple[Source, range] | None = None

    def part(self, tokens: range, documents: range) -> Self:
        part = copy.copy(self)
        vars(part).pop("fingerprint", None)
        part.first_token += tokens.start
        part.first_document += documents.start
        part.num_tokens = len(tokens)
        part.num_documents = None if self.num_documents is None else len(documents)
        part._cut_from = self, tokens
        return part

    def first_shards(self, count: int) -> "Source":
        """This source as it was before an append, when its layout had only so many shards."""
        return Source(dataclasses.replace(self.layout, shards=self.layout.shards.first(count)))

    def before_append(self, num_tokens: int) -> list["Source"]:
        """What this source may have been when it had so many tokens. Only a fingerprint tells whether it was."""
        if self._cut_from:
            raise StateError(
                f"the state comes from other data than {self}. If shards were appended, this part of a split has "
                "moved, and going on would mix training and validation data. Resume on a copy of the dataset from "
                "before the append, or start a new run on split(..., seed=0), whose parts stay apart as data grows."
            )
        counts = np.flatnonzero(self.shard_starts[1:-1] == num_tokens) + 1  # several, if shards are empty
        return [self.first_shards(count) for count in counts.tolist()]

    def __str__(self) -> str:
        if self._cut_from:
            whole, tokens = self._cut_from
            return f"<tokens {tokens.start:,} to {tokens.stop:,} of {whole}>"
        paths = self.layout.shards.files.paths
        return f"<Dataset of {self.num_tokens:,} {self.dtype} tokens in {len(paths):,} shard(s) from {paths[0]!r}>"

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """The tokens, whose ids are checked."""
        tokens = self.read_stored(start, stop)
        ids = tokens.view(f"u{self.dtype.itemsize}")
        if ids.max(initial=0) > self.highest_id:
            at = int(np.argmax(ids > self.highest_id))
            raise self.bad_token(start + at, int(tokens[at]))
        return tokens

    def read_stored(self, start: int, stop: int) -> NDArray[Any]:
        """The tokens, whatever their ids."""
        tokens = np.empty(stop - start, self.dtype)
        self._extents.read(self.first_token + start, self.first_token + stop, tokens.view(np.uint8))
        return tokens

    def span(self, document: int) -> tuple[int, int]:
        """A document's first token and its end, from the index."""
        shard, within = _find(self._shard_documents, self.first_document + document)
        index = self.layout.shards[shard].documents
        assert index is not None
        start, stop = index.span(within)
        shard_start = int(self.shard_starts[shard]) - self.first_token
        return shard_start + start, shard_start + stop

    def shard_at(self, token: int) -> tuple[int, int]:
        """The number of the shard that has a token, and the token's number within it."""
        return _find(self.shard_starts, self.first_token + token)

    def bad_token(self, token: int, value: int, out_dtype: np.dtype[Any] | None = None) -> DataError:
        number, within = self.shard_at(token)
        shard = self.layout.shards[number]
        place = f"{shard.path} has the id {value} at token {within}"
        if shard.blocks is None:
            place += f" (byte {self._extents.find(self.first_token + token)[1]})"
        if 0 <= value <= self.highest_id:
            return DataError(f"{place}, which does not fit dtype {out_dtype}. Use dtype='int64', or check the file.")
        return DataError(
            f"{place}, outside 0 to {self.highest_id}. The shard is damaged: restore it, or pretokenize again."
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        """Tells this data from other data, wherever its files lie. Saved states hold it, so it must never change."""
        if self._cut_from:
            whole, tokens = self._cut_from
            return f"{whole.fingerprint}[{tokens.start}:{tokens.stop}]"
        digests = self.layout.shards.digests
        digest = xxhash.xxh3_128(self.dtype.name.encode() + self.shard_starts.astype("<i8").tobytes())
        if all(digests):
            digest.update(" ".join(filter(None, digests)).encode())
        else:  # reading all would take hours, so evenly spread windows stand in
            last_start = max(0, self.num_tokens - _FINGERPRINT_WINDOW_TOKENS)

            def window(start: int) -> bytes:
                return self.read_stored(start, min(start + _FINGERPRINT_WINDOW_TOKENS, self.num_tokens)).tobytes()

            starts = [last_start * i // (_FINGERPRINT_WINDOWS - 1) for i in range(_FINGERPRINT_WINDOWS)]
            for part in parallel.in_order(window, starts, True) if self.layout.is_remote else map(window, starts):
                digest.update(part)
        return digest.hexdigest()

    @functools.cached_property
    def _extents(self) -> ExtentMap:
        return self._cut_from[0]._extents if self._cut_from else ExtentMap([self.layout], self.layout.cache)


def _find(starts: NDArray[np.int64], value: int) -> tuple[int, int]:
    number = int(np.searchsorted(starts, value, "right")) - 1
    return number, value - int(starts[number])
