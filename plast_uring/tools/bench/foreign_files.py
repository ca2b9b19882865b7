"""The same uint16 tokens, as other tools lay them out."""

import json
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...formats.native import megatron_index
from . import data
from .job import SEQ_LEN

Tokens = NDArray[np.uint16]
Lengths = NDArray[np.int64]
_SHARD_TOKENS = 2**25  # 64 MiB, the default of MDS and litData
_MDS_COLUMNS = {"column_names": ["tokens"], "column_encodings": ["ndarray:uint16"], "column_sizes": [None]}
_LITDATA_CONFIG = {
    **dict.fromkeys(("chunk_bytes", "compression", "encryption")),
    "chunk_size": 2**25,
    "data_format": ["no_header_numpy:5"],
    "data_spec": json.dumps([1, {"type": None, "context": None, "children_spec": []}]),
    "item_loader": "TokensLoader",
}


def _megatron(folder: Path, number: int, tokens: Tokens, lengths: Lengths) -> None:
    tokens.tofile(folder / f"{number}.bin")
    (folder / f"{number}.idx").write_bytes(b"".join(megatron_index.encode(lengths, 2)))


def _datatrove(folder: Path, number: int, tokens: Tokens, lengths: Lengths) -> None:
    tokens.tofile(folder / f"{number}.ds")
    np.cumsum(lengths).tofile(folder / f"{number}.ds.index")


def _litdata(folder: Path, number: int, tokens: Tokens, lengths: Lengths) -> dict[str, Any]:
    offsets = 4 * (len(lengths) + 2) + 2 * np.cumsum([0, *lengths])
    name = f"chunk-0-{number}.bin"
    size = (folder / name).write_bytes(np.array([len(lengths), *offsets], "<u4").tobytes() + tokens.tobytes())
    return {"filename": name, "chunk_bytes": size, "chunk_size": len(lengths), "dim": len(tokens)}


def _mds(folder: Path, number: int, tokens: Tokens, lengths: Lengths) -> dict[str, Any]:
    shared = {**_MDS_COLUMNS, "compression": None, "format": "mds", "hashes": [], "size_limit": None, "version": 2}
    parts = [json.dumps(shared).encode()]
    for row in np.split(tokens, np.cumsum(lengths)[:-1]):
        parts.append(struct.pack("<IBH", 3 + row.nbytes, 5, len(row)) + row.tobytes())
    offsets = 4 * (len(lengths) + 2) + np.cumsum([len(part) for part in parts])
    name = f"shard.{number:05d}.mds"
    size = (folder / name).write_bytes(b"".join([np.array([len(lengths), *offsets], "<u4").tobytes(), *parts]))
    return shared | {
        "samples": len(lengths),
        "raw_data": {"basename": name, "bytes": size, "hashes": {}},
        "zip_data": None,
    }


def _arrow(folder: Path, number: int, tokens: Tokens, lengths: Lengths) -> None:
    import pyarrow as pa

    table = _table(tokens, lengths)
    with pa.ipc.new_stream(str(folder / f"{number}.arrow"), table.schema) as writer:
        writer.write_table(table, 1000)


def _parquet(folder: Path, number: int, tokens: Tokens, lengths: Lengths) -> None:
    import pyarrow.parquet as pq

    pq.write_table(_table(tokens, lengths), folder / f"{number}.parquet", row_group_size=1000)


def _table(tokens: Tokens, lengths: Lengths) -> Any:
    import pyarrow as pa

    return pa.table({"input_ids": pa.ListArray.from_arrays(np.cumsum([0, *lengths], dtype=np.int32), tokens)})


# Each writes one shard, and returns its entry in the index.
_WRITERS: dict[str, Callable[[Path, int, Tokens, Lengths], Any]] = {
    "megatron": _megatron,
    "datatrove": _datatrove,
    "litdata": _litdata,
    "mds": _mds,
    "arrow": _arrow,
    "parquet": _parquet,
}
FORMATS = tuple(_WRITERS)


def write(folder: Path, format: str, texts: Sequence[str], size: int, *, windows: bool = False) -> None:
    """`size` bytes in one of the formats, or "native". A row is a text, or a window for a loader that cannot cut."""
    encoded = [text.encode() for text in texts]
    count = min(_SHARD_TOKENS, size // 2) // (SEQ_LEN + 1) * (SEQ_LEN + 1)
    tokens = np.resize(np.frombuffer(b"".join(encoded), np.uint8), count).astype(np.uint16)
    ends = np.cumsum(np.resize([SEQ_LEN + 1] if windows else [len(text) for text in encoded], count // 64))
    lengths = np.diff([0, *ends[ends < count], count])
    shards = size // tokens.nbytes
    folder.mkdir(parents=True)
    if format == "native":
        data.write_documents(folder, tokens, lengths, shards)
        return
    entries = [_WRITERS[format](folder, number, tokens, lengths) for number in range(shards)]
    if entries[0] is not None and "filename" in entries[0]:
        (folder / "index.json").write_text(json.dumps({"chunks": entries, "config": _LITDATA_CONFIG}))
    elif entries[0] is not None:
        (folder / "index.json").write_text(json.dumps({"shards": entries, "version": 2}))
