"""Text and token shards to measure with."""

import itertools
import os
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from ...errors import DataError, trying_to
from ...files import publish
from ...files.durable import sync
from ...formats import native
from ...text import corpus, finding, opening
from ...tokenizer import load

SHARDS = 3
_GROUP_ROWS = 1000  # as in FineWeb


def standard_library() -> Iterator[str]:
    """The source of Python's standard library: about 12 MB of text that every machine has."""
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = sorted(set(subfolders) - {"site-packages", "dist-packages", "test"})
        for name in sorted(names):
            if name.endswith(".py") and (text := Path(folder, name).read_text("utf-8", "replace")):
                yield text


def sample_texts(source: str | None, limit_chars: int) -> list[str]:
    """The first documents of a corpus, or of the standard library if there is none."""
    documents = standard_library()
    if source is not None:
        files = (corpus.examine(path, corpus.Reading()) for path in finding.find(source, os.devnull)[0])
        documents = (text for file in files for text in corpus.documents(file) if text)
    if not (texts := first(documents, limit_chars)):
        raise DataError(f"there is no text in {source or 'the standard library'}. Name another corpus.")
    return texts


def first(documents: Iterable[str], limit_chars: int) -> list[str]:
    texts = []
    for text in documents:
        texts.append(text)
        if (limit_chars := limit_chars - len(text)) <= 0:
            break
    return texts


def write_corpus(path: Path, texts: Sequence[str]) -> None:
    """As Parquet, JSON Lines or zstd, by the name, and with each library's defaults."""
    with trying_to(f"write {path}"):
        if path.suffix == ".parquet":
            import pyarrow as pa
            import pyarrow.parquet as pq

            with pq.ParquetWriter(path, pa.schema({"text": pa.string()})) as writer:
                for start in range(0, len(texts), _GROUP_ROWS):
                    writer.write_table(pa.table({"text": texts[start : start + _GROUP_ROWS]}))
        else:
            with (opening.zstd_module().open if path.suffix == ".zst" else open)(path, "wb") as file:
                file.writelines(orjson.dumps({"text": text}, option=orjson.OPT_APPEND_NEWLINE) for text in texts)
    sync(path)


def write_shards(folder: Path, texts: Sequence[str], size: int) -> None:
    """A dataset in our format of `size` bytes in equal shards: the texts' bytes, over and over, really written."""
    bytes_tokenizer = load("bytes", "auto", "auto")
    dtype = np.dtype("uint16")
    tokens, _ = bytes_tokenizer.documents(list(texts), dtype)
    shard_tokens = size // SHARDS // dtype.itemsize
    tokens = np.resize(tokens, min(shard_tokens, 2**24))
    starts = itertools.product(range(SHARDS), range(0, shard_tokens, len(tokens)))
    documents = (tokens[: shard_tokens - start] for _, start in starts)
    _write(folder, ((one, np.array([len(one)])) for one in documents), shard_tokens, bytes_tokenizer.record, 256)


def write_documents(
    folder: Path,
    tokens: NDArray[np.uint16],
    lengths: NDArray[np.int64],
    shards: int,
    highest_id: int = 256,
    mask: NDArray[np.bool_] | None = None,
) -> None:
    """A dataset in our format whose shards all hold these documents."""
    _write(folder, [(tokens, lengths, mask)] * shards, len(tokens), {"file": None, "vocabulary_sha256": ""}, highest_id)


def _write(
    folder: Path, documents: Iterable[tuple[Any, ...]], shard_tokens: int, record: dict[str, Any], highest_id: int
) -> None:
    out, dtype = publish.LocalDestination(folder), np.dtype("uint16")
    with out.claim() as work, native.ShardWriter(str(work), "bench", dtype, shard_tokens * dtype.itemsize) as writer:
        for some in documents:
            writer.add(*some)
        content = native.Manifest(dtype.name, highest_id, None, 256, record, {}, 0, writer.finish())
        for name in writer.sizes():
            sync(work / name)
        native.install(out, content, None)
