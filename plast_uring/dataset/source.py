"""`Source`: what a `Dataset` wraps, and what the rest of the package works with."""

import copy
import dataclasses
import functools
import os
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..errors import DataError, StateError
from ..files import parallel
from ..formats import Layout, native
from ..formats.native import origins
from .extents import ExtentMap
from .masks import MaskMap
from .selection import Selection

_FINGERPRINT_WINDOWS = 64
_FINGERPRINT_WINDOW_TOKENS = 2048


class Cut(NamedTuple):
    """How a part was cut from another source, in that one's numbers."""

    whole: "Source"
    tokens: Selection
    documents: Selection
    how: str

    @property
    def start(self) -> int:
        return int(self.tokens.outer[0])


class Source:
    """Tokens in some shards: all of them, or a part from `split` or `take`.

    Tokens and documents count through the part, and the caller checks that they lie within it. `tokens` and `documents`
    turn such numbers into those of the shards.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.dtype = layout.dtype
        self.highest_id = int(np.iinfo(layout.dtype).max) if layout.highest_id is None else layout.highest_id
        self.shard_starts = layout.shards.starts
        self.shard_documents = np.append(0, np.cumsum(layout.shards.documents))
        self._has_index = bool((layout.shards.documents >= 0).all())
        self.tokens = Selection([0], self.shard_starts[-1:])
        self.documents = Selection([0], [self.shard_documents[-1] if self._has_index else 0])
        self.left_out = Selection([], [])  # tokens of the shards that a loader turns into padding
        self._cut: Cut | None = None

    @property
    def num_tokens(self) -> int:
        return self.tokens.size

    @property
    def num_documents(self) -> int | None:
        return self.documents.size if self._has_index else None

    def part(self, tokens: Selection, documents: Selection, how: str) -> Self:
        """`how` is "range" for one run of tokens, "split" for a part that is stable under append, or "take"."""
        part = copy.copy(self)
        vars(part).pop("fingerprint", None)
        part.tokens = self.tokens.pick(tokens)
        part.documents = self.documents.pick(documents) if self._has_index else self.documents
        part._cut = Cut(self, tokens, documents, how)
        return part

    def without(self, tokens: Selection) -> Self:
        """A copy in which these tokens, numbered as in the shards, are left out. Its fingerprint stays the same."""
        same = copy.copy(self)
        same.left_out = self.left_out.union(tokens)
        return same

    def first_shards(self, count: int) -> "Source":
        """This source as it was before an append, when its layout had only so many shards."""
        if self._cut is None:
            earlier = Source(dataclasses.replace(self.layout, shards=self.layout.shards.first(count)))
        else:
            whole, tokens, documents, how = self._cut
            whole = whole.first_shards(count)
            earlier = whole.part(tokens.below(whole.num_tokens), documents.below(whole.num_documents or 0), how)
        earlier.left_out = self.left_out
        return earlier

    def before_append(self, num_tokens: int) -> list["Source"]:
        """The earlier versions of this source that had this many tokens. Compare fingerprints to find the right one."""
        cut = self._cut
        while cut and cut.how == "split":
            cut = cut.whole._cut
        if cut:
            raise StateError(
                "If shards were appended, this cannot be resumed: a take, or a split without a seed, now selects "
                "other documents, so the run would repeat some data and train on what was held out. Resume on a copy "
                "of the dataset from before the append, or start a new run on split(..., seed=0), whose parts keep "
                "their documents."
            )
        sizes = self.tokens.count_before(self.shard_starts[1:-1])
        counts = np.flatnonzero(sizes == num_tokens) + 1  # several, if some shards give it nothing
        return [self.first_shards(count) for count in counts.tolist()]

    def __str__(self) -> str:
        if self._cut and self._cut.how == "range":
            return f"<tokens {self._cut.start:,} to {self._cut.start + self.num_tokens:,} of {self._cut.whole}>"
        if self._cut:
            return f"<{self.num_tokens:,} tokens from all over {self._cut.whole}>"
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
        for place, first, count in self.tokens.ranges(start, stop):
            self._extents.read(first, first + count, tokens[place : place + count].view(np.uint8))
        return tokens

    def mask(self, start: int, stop: int) -> NDArray[np.bool_]:
        """For each of the tokens, whether it is trained on."""
        trained = np.ones(stop - start, np.bool_)
        for place, first, count in self.tokens.ranges(start, stop):
            if self.layout.masks:
                trained[place : place + count] = self._masks.read(first, first + count)
            for _, token, length in self.left_out.ranges(*self.left_out.count_before(np.array([first, first + count]))):
                trained[place + token - first :][:length] = False
        return trained

    def span(self, document: int) -> tuple[int, int]:
        """A document's first token and its end, from the index."""
        shard, within = _find(self.shard_documents, int(self.documents.outer_of(document)))
        index = self.layout.shards[shard].documents
        assert index is not None
        start, stop = index.span(within)
        first = int(self.tokens.count_before(int(self.shard_starts[shard]) + start))
        return first, first + stop - start

    def origin(self, document: int) -> dict[str, Any] | None:
        """The file and the row that it came from. Another tool's shard is itself that file."""
        number, within = _find(self.shard_documents, int(self.documents.outer_of(document)))
        shard = self.layout.shards[number]
        if self.layout.format == native.NAME:
            return origins.find(shard, within)
        return {"file": os.path.basename(shard.path), "row": within + 1}

    def shard_at(self, token: int) -> tuple[int, int]:
        """The number of the shard that has a token, and the token's number within it."""
        return _find(self.shard_starts, int(self.tokens.outer_of(token)))

    def bad_token(self, token: int, value: int, out_dtype: np.dtype[Any] | None = None) -> DataError:
        number, within = self.shard_at(token)
        shard = self.layout.shards[number]
        place = f"{shard.path} has the id {value} at token {within}"
        if shard.blocks is None:
            place += f" (byte {self._extents.find(int(self.tokens.outer_of(token)))[1]})"
        if 0 <= value <= self.highest_id:
            return DataError(f"{place}, which does not fit dtype {out_dtype}. Use dtype='int64', or check the file.")
        return DataError(
            f"{place}, outside 0 to {self.highest_id}. The shard is damaged: restore it, or pretokenize again."
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        """Tells this data from other data, wherever its files lie. Saved states hold it, so it must never change."""
        if (cut := self._cut) and cut.how == "range":
            return f"{cut.whole.fingerprint}[{cut.start}:{cut.start + self.num_tokens}]"
        if cut:
            ranges = np.stack([cut.tokens.outer, cut.tokens.lengths]).astype("<i8")
            return f"{cut.whole.fingerprint}[{cut.how} {xxhash.xxh3_64_hexdigest(ranges.tobytes())}]"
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
        return self._cut.whole._extents if self._cut else ExtentMap([self.layout], self.layout.cache)

    @functools.cached_property
    def _masks(self) -> MaskMap:
        return self._cut.whole._masks if self._cut else MaskMap([self.layout])


def _find(starts: NDArray[np.int64], value: int) -> tuple[int, int]:
    number = int(np.searchsorted(starts, value, "right")) - 1
    return number, value - int(starts[number])
