"""One stream of tokens over many shards."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import arguments, formats
from ..config import Config, resolve
from ..errors import ArgumentError, ArgumentTypeError, DataError, RangeError
from ..files.remote import StorageOptions
from . import cuts, leaving_out
from .source import Source


class Dataset:
    """The tokens of all shards, in order. `open_dataset` and `pretokenize` return one. It holds no file open."""

    def __init__(self, source: Source) -> None:
        self._source = source

    @property
    def num_tokens(self) -> int:
        return self._source.num_tokens

    @property
    def num_documents(self) -> int | None:
        """None where the format does not record where documents end."""
        return self._source.num_documents

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of a token as it is stored."""
        return self._source.dtype

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """The tokens from `start` up to `stop`, as a new array."""
        start, stop = (arguments.integer(name, value, -(2**62)) for name, value in (("start", start), ("stop", stop)))
        if not 0 <= start <= stop <= self.num_tokens:
            raise RangeError(f"tokens {start} to {stop} are no range within the {self.num_tokens} tokens of {self}")
        return self._source.read(start, stop)

    def document(self, i: int) -> NDArray[Any]:
        """The tokens of document `i`, with its BOS and EOS."""
        return self.read(*self._source.span(self._number(i)))

    def mask(self, i: int) -> NDArray[np.bool_]:
        """For each token of document `i`, whether it is trained on. Without loss masks, all are."""
        return self._source.mask(*self._source.span(self._number(i)))

    def origin(self, i: int) -> dict[str, Any]:
        """The input `file` that document `i` came from, and its `row` there, counted from 1 as in bad_rows.jsonl."""
        if (found := self._source.origin(self._number(i))) is None:
            raise DataError(
                f"{self} does not record where document {i} came from: its shard was converted, or written by release "
                "0.1.0, or copied without its .origins file. Copy that too, or pretokenize again."
            )
        return found

    def split(self, *fractions: float, seed: int | None = None) -> tuple["Dataset", ...]:
        """Parts with these shares of the tokens. No document is cut, if it is known where documents end.

        With a `seed`, each part gets documents from all over the dataset, and keeps them when more are appended. A
        share may then be 0. Without a seed, the parts follow one another.
        """
        return tuple(map(Dataset, cuts.parts(self._source, fractions, seed)))

    def take(self, tokens: int | str, *, seed: int = 0) -> "Dataset":
        """About so many tokens, such as "10B", as whole documents from all over the dataset.

        Under one seed, a smaller take lies inside a larger one.
        """
        return Dataset(cuts.taken(self._source, tokens, seed))

    def without(self, documents: Iterable[int]) -> "Dataset":
        """The same data in the same order, in which a loader gives these documents as padding with no loss.

        They keep their numbers, and `read` and `document` still show them. A loader's state fits both datasets, and
        does not record which documents are left out.
        """
        self._count_documents("Convert it to our format first, with eos= or bos=.")
        return Dataset(leaving_out.without(self._source, documents))

    def __repr__(self) -> str:
        return str(self._source)

    def _count_documents(self, remedy: str) -> int:
        if self.num_documents is None:
            raise DataError(f"{self} does not record where documents end. {remedy}")
        return self.num_documents

    def _number(self, i: Any) -> int:
        """Of a document that exists."""
        number = arguments.integer("the document's number", i, -(2**62))
        count = self._count_documents("Use read(start, stop).")
        if not 0 <= number < count:
            raise RangeError(f"there is no document {i}: {self} has documents 0 to {count - 1}")
        return number


class OnTheFly:
    """Data that has no shards: its tokens are made as a loader asks for them."""

    def _producer(self, settings: Any) -> Any:
        """What makes the batches of a loader with these settings."""
        raise NotImplementedError


def is_recipe(data: Any) -> bool:
    """Whether an argument that may name data names a mixture's file."""
    return isinstance(data, str | os.PathLike) and os.fsdecode(data).endswith(".toml")


def open_dataset(
    source: arguments.PathLike | Sequence[arguments.PathLike],
    *,
    format: str | None = None,
    dtype: DTypeLike | None = None,
    column: str | None = None,
    split: str | None = None,
    eos: int | None = None,
    mask: str | None = "auto",
    bos: int | None = None,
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
        bos: In its place, the id that begins a document, as in llm.c's shards.
        mask: The column or file that says which tokens are trained on. "auto": the one that is there. None ignores it,
            and an `attention_mask` too.
        config: A `Config` or the path of a TOML file, for the cache and for requests.
        storage_options: For a URL: fsspec's options, such as credentials, or an fsspec filesystem.
    """
    if is_recipe(source):
        raise ArgumentError(f"{source} would be the file of a mixture, not a dataset. Pass it to Mixture.from_file.")
    _refuse_data_in_memory(source)
    options = {"format": format, "dtype": dtype, "column": column, "split": split, "storage_options": storage_options}
    layout = formats.describe(source, resolve(config, None), mask=mask, **options)
    markers: dict[str, Any] = {name: value for name, value in (("eos", eos), ("bos", bos)) if value is not None}
    for name, value in markers.items():
        markers[name] = arguments.integer(name, value, 0, layout.highest_id or int(np.iinfo(layout.dtype).max))
        if (recorded := getattr(layout, name)) not in (None, value):
            raise ArgumentError(f"{name} is {value}, but the manifest says {recorded}. Leave {name} out.")
    if eos is not None and eos == bos and (layout.shards.documents < 0).any():
        raise ArgumentError(f"eos and bos are both {eos}. Pass eos if it follows each document, or bos if it leads.")
    layout = dataclasses.replace(layout, **markers)
    dataset = Dataset(Source(layout))
    if not dataset.num_tokens:
        raise DataError(f"the dataset at {layout.shards[0].path} holds no tokens. Check the path, or write it again.")
    return dataset


def _refuse_data_in_memory(source: Any) -> None:
    """Such as a `datasets.Dataset`, an array, or a list of rows."""
    item = source[0] if isinstance(source, list | tuple) and source else source
    is_row = item is not source and isinstance(item, list | tuple)
    if is_row or isinstance(item, Mapping) or hasattr(item, "features") or hasattr(item, "__array__"):
        kind = f"{type(source).__module__.partition('.')[0]}.{type(source).__name__}".removeprefix("builtins.")
        raise ArgumentTypeError(
            f"the data must be a path to token files, not a {kind}. "
            "Write its rows to a folder once, and pass that folder. For rows of token ids, call "
            "pretokenize(rows, 'tokens/', tokenizer=None, eos=EOS_ID), with eos=None if they already end in one. "
            "For text, call pretokenize(rows, 'tokens/', tokenizer=NAME)."
        )


def source_of(data: Any, config: Config | None = None, storage_options: StorageOptions | None = None) -> Source:
    """The inside of a `Dataset`, or of whatever `open_dataset` takes."""
    if isinstance(data, OnTheFly):
        raise ArgumentTypeError(
            "a TextStream goes straight into a Loader, and not into a Mixture. For that, pretokenize the text."
        )
    if not isinstance(data, Dataset):
        data = open_dataset(data, config=config, storage_options=storage_options)
    source: Source = data._source
    return source
