"""One stream of tokens over many shards."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from .. import arguments, formats
from ..config import Config, resolve
from ..errors import ArgumentError, ArgumentTypeError, DataError, RangeError
from ..files import parallel
from ..files.remote import StorageOptions
from . import cuts
from .extents import ExtentMap

_FINGERPRINT_WINDOWS = 64
_FINGERPRINT_WINDOW_TOKENS = 2048


class Dataset:
    """The tokens of all shards, in order. `open_dataset` and `pretokenize` return one. It holds no file open."""

    _first = 0  # of its tokens, among those of its shards
    _first_document = 0  # likewise

    def __init__(self, layout: formats.Layout) -> None:
        self._layout = layout
        self._starts = layout.shards.starts
        self._has_index = bool((layout.shards.documents >= 0).all())
        self._first_documents = np.append(0, np.cumsum(layout.shards.documents))

    @property
    def num_tokens(self) -> int:
        return int(self._starts[-1])

    @property
    def num_documents(self) -> int | None:
        """None where the format does not record where documents end."""
        return int(self._first_documents[-1]) if self._has_index else None

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of a token as it is stored."""
        return self._layout.dtype

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """The tokens from `start` up to `stop`, as a new array."""
        start, stop = (arguments.integer(name, value, -(2**62)) for name, value in (("start", start), ("stop", stop)))
        if not 0 <= start <= stop <= self.num_tokens:
            raise RangeError(f"tokens {start} to {stop} are no range within the {self.num_tokens} tokens of {self}")
        tokens = self._read(start, stop)
        ids = tokens.view(f"u{self.dtype.itemsize}")
        if ids.max(initial=0) > self._highest_id:
            at = int(np.argmax(ids > self._highest_id))
            raise self._bad_token(start + at, int(tokens[at]))
        return tokens

    def document(self, i: int) -> NDArray[Any]:
        """The tokens of document `i`, with its BOS and EOS."""
        i = arguments.integer("the document's number", i, -(2**62))
        if self.num_documents is None:
            raise DataError(f"{self} does not record where documents end. Use read(start, stop).")
        if not 0 <= i < self.num_documents:
            raise RangeError(f"there is no document {i}: {self} has documents 0 to {self.num_documents - 1}")
        return self.read(*self._span(i))

    def split(self, *fractions: float) -> tuple["Dataset", ...]:
        """Consecutive views with these shares of the tokens, cut at the ends of documents where those are known."""
        return tuple(
            View(self, tokens, documents) for tokens, documents in cuts.parts(self, fractions, self._layout.eos)
        )

    def __repr__(self) -> str:
        paths = self._layout.shards.files.paths
        return f"<Dataset of {self.num_tokens:,} {self.dtype} tokens in {len(paths):,} shard(s) from {paths[0]!r}>"

    def _read(self, start: int, stop: int) -> NDArray[Any]:
        tokens = np.empty(stop - start, self.dtype)
        self._places.read(start, stop, tokens.view(np.uint8))
        return tokens

    @functools.cached_property
    def _places(self) -> ExtentMap:
        return ExtentMap([self._layout], self._layout.cache)

    def _span(self, document: int) -> tuple[int, int]:
        shard = _containing(self._first_documents, document)
        index = self._layout.shards[shard].documents
        assert index is not None
        start, stop = index.span(document - int(self._first_documents[shard]))
        return int(self._starts[shard]) + start, int(self._starts[shard]) + stop

    def _shard_at(self, token: int) -> tuple[int, int]:
        """The number of the shard with this token of the stream, and the token's number within it."""
        number = _containing(self._starts, token)
        return number, token - int(self._starts[number])

    @property
    def _highest_id(self) -> int:
        return int(np.iinfo(self.dtype).max) if self._layout.highest_id is None else self._layout.highest_id

    def _bad_token(self, token: int, value: int, out_dtype: np.dtype[Any] | None = None) -> DataError:
        file, number = self._shard_at(token)
        shard = self._layout.shards[file]
        place = f"{shard.path} has the id {value} at token {number}"
        if shard.blocks is None:
            place += f" (byte {self._places.find(token)[1]})"
        if 0 <= value <= self._highest_id:
            return DataError(f"{place}, which does not fit dtype {out_dtype}. Use dtype='int64', or check the file.")
        return DataError(
            f"{place}, outside 0 to {self._highest_id}. The shard is damaged: restore it, or pretokenize again."
        )

    @functools.cached_property
    def _fingerprint(self) -> str:
        """Tells this data from other data, wherever its files lie. Saved states hold it, so it must never change."""
        digests = self._layout.shards.digests
        digest = xxhash.xxh3_128(self.dtype.name.encode() + self._starts.astype("<i8").tobytes())
        if all(digests):
            digest.update(" ".join(filter(None, digests)).encode())
        else:  # reading all would take hours, so evenly spread windows stand in
            last_start = max(0, self.num_tokens - _FINGERPRINT_WINDOW_TOKENS)

            def window(start: int) -> bytes:
                return self._read(start, min(start + _FINGERPRINT_WINDOW_TOKENS, self.num_tokens)).tobytes()

            starts = [last_start * i // (_FINGERPRINT_WINDOWS - 1) for i in range(_FINGERPRINT_WINDOWS)]
            for part in parallel.in_order(window, starts, True) if self._layout.is_remote else map(window, starts):
                digest.update(part)
        return digest.hexdigest()


class View(Dataset):
    """A run of another dataset's tokens, and of its documents if it has an index."""

    def __init__(self, whole: Dataset, tokens: range, documents: range) -> None:
        self._whole, self._tokens, self._documents = whole, tokens, documents
        self._layout, self._starts, self._first = whole._layout, whole._starts, whole._first + tokens.start
        self._first_document = whole._first_document + documents.start

    @property
    def num_tokens(self) -> int:
        return len(self._tokens)

    @property
    def num_documents(self) -> int | None:
        return None if self._whole.num_documents is None else len(self._documents)

    def __repr__(self) -> str:
        return f"<tokens {self._tokens.start:,} to {self._tokens.stop:,} of {self._whole}>"

    def _read(self, start: int, stop: int) -> NDArray[Any]:
        return self._whole._read(self._tokens.start + start, self._tokens.start + stop)

    def _span(self, document: int) -> tuple[int, int]:
        start, stop = self._whole._span(self._documents[document])
        return start - self._tokens.start, stop - self._tokens.start

    def _bad_token(self, token: int, value: int, out_dtype: np.dtype[Any] | None = None) -> DataError:
        return self._whole._bad_token(self._tokens.start + token, value, out_dtype)

    @functools.cached_property
    def _fingerprint(self) -> str:
        return f"{self._whole._fingerprint}[{self._tokens.start}:{self._tokens.stop}]"


def _containing(starts: NDArray[np.int64], value: int) -> int:
    return int(np.searchsorted(starts, value, "right")) - 1


def open_dataset(
    source: arguments.PathLike | Sequence[arguments.PathLike],
    *,
    format: str | None = None,
    dtype: DTypeLike | None = None,
    column: str | None = None,
    split: str | None = None,
    eos: int | None = None,
    config: Config | arguments.PathLike | None = None,
    storage_options: StorageOptions | None = None,
) -> Dataset:
    """Open token shards where they lie. The size of every shard is checked; nothing is written beside them.

    Args:
        source: A folder, file, glob or URL, or a list of them. A list keeps its order.
        format: A name from docs/formats.md, such as "megatron" or "raw". By default it is told from the files.
        dtype: The type of the tokens where the files do not record it, such as "uint16".
        column: The column with the tokens, where several could hold them.
        split: Such as "train" or "val", for a folder that has several.
        eos: The id that ends a document, for formats that do not record it.
        config: A `Config` or the path of a TOML file, for the cache and for requests.
        storage_options: For a URL: fsspec's options, such as credentials, or an fsspec filesystem.
    """
    options = {"format": format, "dtype": dtype, "column": column, "split": split, "storage_options": storage_options}
    layout = formats.describe(source, resolve(config, None), **options)
    if eos is not None:
        eos = arguments.integer("eos", eos, 0, layout.highest_id or int(np.iinfo(layout.dtype).max))
        if layout.eos not in (None, eos):
            raise ArgumentError(f"eos is {eos}, but the manifest says {layout.eos}. Leave eos out.")
        layout = dataclasses.replace(layout, eos=eos)
    dataset = Dataset(layout)
    if not dataset.num_tokens:
        raise DataError(f"the dataset at {layout.shards[0].path} holds no tokens. Check the path, or write it again.")
    return dataset


def as_dataset(data: Any, config: Config | None = None, storage_options: StorageOptions | None = None) -> Dataset:
    if any(kind.__name__ == "TextStream" for kind in type(data).__mro__):  # its module imports this one
        raise ArgumentTypeError(
            "a TextStream goes straight into plast_uring.Loader: not into a Mixture, nor into a subclass of Loader. "
            "For those, pretokenize the text."
        )
    return data if isinstance(data, Dataset) else open_dataset(data, config=config, storage_options=storage_options)
