"""Other tools' formats, written from their layouts with none of our code. A document is an array of tokens."""

import bz2
import gzip
import hashlib
import json
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def u32(*values):
    return struct.pack(f"<{len(values)}I", *values)


def joined(documents, dtype=None):
    return np.concatenate([np.empty(0, "u1"), *documents]).astype(dtype or documents[0].dtype)


def documents(count=30, dtype="i4", seed=0, length=None):
    """Tokens that count up, so that a wrong place shows as a wrong number. Some documents need 2 bytes for a length."""
    lengths = (
        np.random.default_rng(seed).choice([1, 2, 7, 40, 300], count) if length is None else np.full(count, length)
    )
    return np.split((np.arange(lengths.sum()) % min(np.iinfo(dtype).max, 2**31)).astype(dtype), np.cumsum(lengths)[:-1])


def in_shards(rows, count=3):
    return [rows[len(rows) * i // count : len(rows) * (i + 1) // count] for i in range(count)]


def megatron(folder, shards, pieces=1, multimodal=False):
    for number, docs in enumerate(shards):
        parts = [np.array_split(doc, pieces) if len(doc) else [] for doc in docs]
        sequences = [sequence for own in parts for sequence in own]
        code = {"u1": 1, "i1": 2, "i2": 3, "i4": 4, "i8": 5, "u2": 8}[docs[0].dtype.str[1:]]
        index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(docs) + 1)
        index += np.array([len(s) for s in sequences], "<i4").tobytes()
        index += np.cumsum([0, *(s.nbytes for s in sequences)])[:-1].tobytes()
        index += np.cumsum([0, *map(len, parts)]).tobytes() + bytes(multimodal * len(sequences))
        (folder / f"v1.2_{number}.idx").write_bytes(index)
        joined(docs).tofile(folder / f"v1.2_{number}.bin")


def llmc(folder, shards, name="web_train"):
    for number, docs in enumerate(shards):
        magic = (20240520, 1) if docs[0].itemsize == 2 else (20240801, 7)
        header = u32(*magic, sum(map(len, docs))).ljust(1024, b"\0")
        (folder / f"{name}_{number:06d}.bin").write_bytes(header + joined(docs).tobytes())


def datatrove(folder, shards, index=True, metadata=True):
    for number, docs in enumerate([*shards, []]):  # a limit on a file's tokens can leave an empty last one
        path = folder / f"{number:03d}_merged.ds"
        joined(docs, shards[0][0].dtype).tofile(path)
        if index:
            np.cumsum([len(doc) for doc in docs], dtype="<u8").tofile(f"{path}.index")
        if metadata:
            Path(f"{path}.metadata").write_text(f"a|b|{shards[0][0].itemsize}\n{sum(map(len, docs))}\n1 kT")
    (folder / "merged.ds.metadata").write_text("a|2\n1\n1 T")


def olmo(folder, shards, sidecar=True):
    for number, docs in enumerate(shards):
        joined(docs).tofile(folder / f"part-0-{number:05d}.npy")
        ends = np.cumsum([0, *map(len, docs)])
        lines = [f'{ends[i]},{ends[i + 1]},"an id,\n""{i}""",a.gz,{i}\r\n' for i in range(len(docs))]
        if sidecar:
            (folder / f"part-0-{number:05d}.csv.gz").write_bytes(gzip.compress("".join(lines).encode(), mtime=0))
    if sidecar:  # a writer that got no documents
        (folder / "part-1-00000.npy").write_bytes(bytes(1000))
        (folder / "part-1-00000.csv.gz").write_bytes(gzip.compress(b"", mtime=0))


def npy(folder, shards, version=(1, 0), change=lambda array: array):
    for number, docs in enumerate(shards):
        with open(folder / f"{number}.npy", "wb") as file:
            np.lib.format.write_array(file, change(joined(docs)), version)


def mds_array(array, encoding):
    details = encoding.split(":")[1:]
    head = b"" if details else bytes([8 * array.itemsize + "uif".index(array.dtype.kind)])
    if len(details) < 2:
        k = 0 if max(array.shape) < 2**8 else 1 if max(array.shape) < 2**16 else 2
        head += bytes([4 * array.ndim + k]) + np.array(array.shape, f"<u{2**k}").tobytes()
    return head + array.tobytes()


def mds_rows(folder, shards, encodings, compression=None, nested=False):
    """Rows are dicts of encoded values."""
    names, entries = sorted(encodings), []
    for number, rows in enumerate(shards):
        sizes = [len(rows[0][n]) if encodings[n] == "int" or encodings[n].count(":") == 2 else None for n in names]
        columns = {"column_names": names, "column_encodings": [encodings[n] for n in names], "column_sizes": sizes}
        parts = [json.dumps(columns).encode()]
        for row in rows:
            head = u32(*(len(row[name]) for name, size in zip(names, sizes, strict=True) if size is None))
            parts.append(head + b"".join(row[name] for name in names))
        content = u32(len(rows), *(4 * (len(rows) + 2) + np.cumsum([len(p) for p in parts]))) + b"".join(parts)
        name = f"{9 - number}/shard.00000.mds" if nested else f"shard.{number:05d}.mds"
        entry = {**columns, "format": "mds", "samples": len(rows), "compression": compression, "zip_data": None}
        entry["raw_data"] = {
            "basename": name,
            "bytes": len(content),
            "hashes": {"sha1": hashlib.sha1(content).hexdigest()},
        }
        if compression:
            kind = compression.partition(":")[0]
            pack = {"gz": lambda c: gzip.compress(c, mtime=0), "bz2": bz2.compress}.get(kind)
            content = pack(content) if pack else pa.compress(content, {"br": "brotli"}.get(kind, kind), asbytes=True)
            name += f".{kind}"
            entry["zip_data"] = {"basename": name, "bytes": len(content), "hashes": {}}
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
        entries.append(entry)
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": entries}))


def mds(folder, shards, encoding="ndarray:int32", others=True, shape=(-1,), **options):
    def row(doc):
        tokens = doc.tobytes() if encoding == "bytes" else mds_array(doc.reshape(shape), encoding)
        return {"tokens": tokens, "a": b"x" * (len(doc) % 3), "n": struct.pack("<q", len(doc)), "z": b"\x80no pickle"}

    encodings = {"tokens": encoding} | ({"a": "str", "n": "int", "z": "pkl"} if others else {})
    mds_rows(folder, [[row(doc) for doc in docs] for docs in shards], encodings, **options)


def classic_chunk(items):
    return u32(len(items), *(4 * (len(items) + 2) + np.cumsum([0, *map(len, items)]))) + b"".join(items)


def framed_chunk(items, step=4):
    groups = [items[i : i + step] for i in range(0, len(items), step)]
    frames = [zstd(b"".join(group)) for group in groups]
    content = b"LDFZ01\0\0" + struct.pack("<HHIII", 1, 0, len(items), step, len(frames))
    content += u32(*np.cumsum([0, *map(len, items)]))
    at = len(content) + 24 * len(frames)
    for i, (group, frame) in enumerate(zip(groups, frames, strict=True)):
        content += struct.pack("<IIQII", i * step, len(group), at, len(frame), sum(map(len, group)))
        at += len(frame)
    return content + b"".join(frames)


def litdata_rows(folder, shards, serializers, layout="classic", bare=False, dims=None):
    """Rows are dicts of encoded leaves, or for the Arrow layouts, of values."""
    chunks = []
    for number, rows in enumerate(shards):
        if layout.startswith("arrow"):
            ipc = ipc_bytes(pa.Table.from_pylist(rows), True, "zstd" if layout == "arrow zstd" else None)
            content = classic_chunk([b""] * len(rows)) + ipc + u32(len(ipc)) + b"LDARW01\0"
        else:
            items = [(b"" if bare else u32(*map(len, row.values()))) + b"".join(row.values()) for row in rows]
            items = [zstd(item) for item in items] if layout == "items" else items
            content = framed_chunk(items) if layout == "framed" else classic_chunk(items)
        name = f"chunk-0-{number}{'.zstd' * (layout == 'whole')}.bin"
        (folder / name).write_bytes(zstd(content) if layout == "whole" else content)
        chunks.append(
            {"filename": name, "chunk_size": len(rows), "chunk_bytes": len(content), "dim": dims and dims[number]}
        )
    leaf = {"type": None, "context": None, "children_spec": []}
    spec = {
        "type": "builtins.dict",
        "context": json.dumps(list(serializers)),
        "children_spec": [leaf] * len(serializers),
    }
    config = {
        "item_loader": "TokensLoader" if bare else "PyTreeLoader",
        "compression": "zstd" if layout in ("whole", "framed", "items") else None,
        "data_format": list(serializers.values()),
        "data_spec": json.dumps([1, leaf if bare else spec]),
        "encryption": None,
    }
    (folder / "index.json").write_text(json.dumps({"chunks": chunks, "config": config}))


def litdata(folder, shards, serializer="no_header_tensor:16", layout="classic", bare=False):
    def row(doc):
        if layout.startswith("arrow"):
            return {"name": "x", "tokens": doc}
        head = {"tensor": struct.pack(">4I", 16, 2, 1, len(doc)), "numpy": u32(2, 3, 1, len(doc), 1)}.get(
            serializer, b""
        )
        return ({} if bare else {"name": b"x" * (len(doc) % 3)}) | {"tokens": head + doc.tobytes()}

    dims = [sum(map(len, docs)) if len(docs[0]) else None for docs in shards] if bare else None
    serializers = ({} if bare else {"name": "str"}) | {"tokens": serializer}
    litdata_rows(folder, [[row(doc) for doc in docs] for docs in shards], serializers, layout, bare, dims)


def table(docs, kind=pa.list_, nested=False):
    values = pa.from_numpy_dtype(docs[0].dtype)
    tokens = pa.array([doc.tolist() for doc in docs], kind(values))
    columns = {"source": pa.array(["web"] * len(docs)).dictionary_encode()}
    columns["input_ids"] = pa.StructArray.from_arrays([tokens], ["inner"]) if nested else tokens
    return pa.table(columns | {"attention_mask": pa.array([[1] * len(doc) for doc in docs], pa.list_(pa.int8()))})


def ipc_bytes(rows, as_file, compression=None):
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with (pa.ipc.new_file if as_file else pa.ipc.new_stream)(sink, rows.schema, options=options) as writer:
        writer.write_table(rows, 4)
    return sink.getvalue().to_pybytes()


def arrow(folder, shards, as_file=False, compression=None, **options):
    for number, docs in enumerate(shards):
        (folder / f"{number}.arrow").write_bytes(ipc_bytes(table(docs, **options), as_file, compression))


def parquet(folder, shards, name="part-{}.parquet", row_group_size=4, **options):
    for number, docs in enumerate(shards):
        pq.write_table(table(docs, **options), folder / name.format(number), row_group_size=row_group_size)


def vortex(folder, shards, **options):
    import vortex

    for number, docs in enumerate(shards):
        vortex.io.write(table(docs, **options).drop_columns("source"), str(folder / f"{number}.vortex"))
