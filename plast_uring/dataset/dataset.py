"""`Dataset` and `open_dataset`: the tokens of many shards, seen as one sequence."""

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
    """The tokens of all shards of a dataset, as one sequence. Get one from `open_dataset` or `pretokenize`.

        data = open_dataset("tokens/")
        data.document(0)  # the token ids of the first document
        train, validation = data.split(99, 1, seed=0)
        loader = Loader(train, seq_len=2048, batch_size=32)

    A dataset holds no file open, so it needs no closing. Its methods copy no shards and change none.
    """

    def __init__(self, source: Source) -> None:
        self._source = source

    @property
    def num_tokens(self) -> int:
        """The number of tokens, including each document's BOS and EOS."""
        return self._source.num_tokens

    @property
    def num_documents(self) -> int | None:
        """The number of documents, or None if the format does not record where they end."""
        return self._source.num_documents

    @property
    def dtype(self) -> np.dtype[Any]:
        """The integer type in which the tokens are stored."""
        return self._source.dtype

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Return the tokens from `start` up to but not including `stop`, as a new NumPy array."""
        start, stop = (arguments.integer(name, value, -(2**62)) for name, value in (("start", start), ("stop", stop)))
        if not 0 <= start <= stop <= self.num_tokens:
            raise RangeError(
                f"cannot read tokens {start} to {stop}: they must be a rising range within the {self.num_tokens} "
                f"tokens of {self}"
            )
        return self._source.read(start, stop)

    def document(self, i: int) -> NDArray[Any]:
        """Return the tokens of document `i`, with its BOS and EOS. Documents count from 0."""
        return self.read(*self._source.span(self._number(i)))

    def mask(self, i: int) -> NDArray[np.bool_]:
        """Return a bool for each token of document `i`: whether it is trained on. Without loss masks, all are."""
        return self._source.mask(*self._source.span(self._number(i)))

    def origin(self, i: int) -> dict[str, Any]:
        """Return where document `i` came from, as `{"file": ..., "row": ...}`.

        These are the input file of `pretokenize` and the row in it, counted from 1 as in bad_rows.jsonl. For another
        tool's data they are the shard and the document's place in it.
        """
        if (found := self._source.origin(self._number(i))) is None:
            raise DataError(
                f"{self} does not record where document {i} came from: its shard was converted, or written by release "
                "0.1.0, or copied without its .origins file. Copy that too, or pretokenize again."
            )
        return found

    def split(self, *fractions: float, seed: int | None = None) -> tuple["Dataset", ...]:
        """Divide the dataset into parts, as in `train, validation = data.split(99, 1, seed=0)`.

        Documents stay whole, provided that it is known where they end.

        Args:
            fractions: Each part's share of the tokens: whole numbers, or fractions that add up to 1.
            seed: With a seed, each part gets documents from all over the dataset, and keeps them when more data is
                appended. A share may then be 0. Without a seed, the parts follow one another.
        """
        return tuple(map(Dataset, cuts.parts(self._source, fractions, seed)))

    def slice(self, start: int, stop: int) -> "Dataset":
        """The documents from number `start` up to `stop`, as a dataset of their own. Nothing is copied."""
        self._count_documents("Use split, which goes by tokens.")
        return Dataset(cuts.between(self._source, start, stop))

    def take(self, tokens: int | str, *, seed: int = 0) -> "Dataset":
        """Return a random subset of whole documents with about this many tokens, as in `data.take("10B")`.

        With the same seed, a smaller subset lies inside a larger one. Appending data changes which documents are drawn.
        """
        return Dataset(cuts.taken(self._source, tokens, seed))

    def without(self, documents: Iterable[int]) -> "Dataset":
        """Return the same dataset, except that a loader replaces the documents with these numbers by padding.

        The padding gets no loss. The order of the samples stays the same, so a loader's state fits both datasets. The
        state does not record which documents are left out, so pass them again at every resume. The documents keep their
        numbers, and `read` and `document` still return their tokens.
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
        """Check that `i` is the number of a document."""
        number = arguments.integer("the document's number", i, -(2**62))
        count = self._count_documents("Use read(start, stop).")
        if not 0 <= number < count:
            raise RangeError(f"there is no document {i}: {self} has documents 0 to {count - 1}")
        return number


class OnTheFly:
    """The base of `TextStream`: data that has no shards, whose tokens are made as a loader asks for them."""

    def _producer(self, settings: Any) -> Any:
        """What makes the batches of a loader with these settings."""
        raise NotImplementedError


def is_recipe(data: Any) -> bool:
    """Whether `data` is the path of a mixture's TOML file."""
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
    """Open token shards, ours or another tool's, and return a `Dataset`. Nothing is converted or written beside them.

        open_dataset("tokens/")
        open_dataset("train.bin", format="raw", dtype="uint16", eos=50256)

    Most data needs only `source`. The size of every shard is checked. docs/formats.md lists the formats.

    Args:
        source: A folder, file, glob or URL, or a list of them. The shards of a list are read in its order.
        format: The format's name, such as "megatron" or "raw". By default it is detected from the files.
        dtype: The integer type of the tokens, such as "uint16", if the files do not record it.
        column: The column that holds the tokens, if a table has several that could.
        split: The split to open, such as "train" or "val", if the folder has several.
        eos: The id that ends each document, if the format does not record where documents end.
        bos: The id that begins each document, for data such as llm.c's that has this in place of an EOS.
        mask: The column or file with the loss mask, which says which tokens are trained on. "auto" uses the one that
            the data has. None ignores it, and ignores any `attention_mask` too.
        config: Settings for the cache and for downloads: a `Config`, or the path of a TOML file.
        storage_options: For a URL: fsspec's options, such as credentials, or an fsspec filesystem.
    """
    if is_recipe(source):
        raise ArgumentError(
            f"{source} is a TOML file, so it describes a mixture and not a dataset. Pass it to Mixture.from_file."
        )
    _refuse_data_in_memory(source)
    options = {"format": format, "dtype": dtype, "column": column, "split": split, "storage_options": storage_options}
    layout = formats.describe(source, resolve(config, None), mask=mask, **options)
    markers: dict[str, Any] = {name: value for name, value in (("eos", eos), ("bos", bos)) if value is not None}
    for name, value in markers.items():
        markers[name] = arguments.integer(name, value, 0, layout.highest_id or int(np.iinfo(layout.dtype).max))
        if (recorded := getattr(layout, name)) not in (None, value):
            raise ArgumentError(f"{name} is {value}, but the manifest says {recorded}. Leave {name} out.")
    if eos is not None and eos == bos and (layout.shards.documents < 0).any():
        raise ArgumentError(
            f"eos and bos are both {eos}. Pass only eos if that id ends each document, or only bos if it begins each."
        )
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
            "a TextStream cannot be a source of a Mixture. Pass it straight to a Loader, or pretokenize the text."
        )
    if not isinstance(data, Dataset):
        data = open_dataset(data, config=config, storage_options=storage_options)
    source: Source = data._source
    return source
