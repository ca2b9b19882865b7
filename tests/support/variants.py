"""Every variant of every foreign format, each with the way to write it."""

import functools
from typing import Any, NamedTuple

import foreign
import numpy as np
import pyarrow as pa


class Variant(NamedTuple):
    write: Any
    options: dict
    dtype: str
    in_place: bool
    length: int | None  # of every document
    indexed: bool
    empty: bool  # whether it can hold an empty document
    hints: dict

    def make(self, folder, count=30):
        docs = foreign.documents(count, self.dtype, length=self.length)
        for at in (0, 11, count + 2) if self.empty else ():
            docs.insert(at, docs[0][:0])
        folder.mkdir(exist_ok=True)
        self.write(folder, foreign.in_shards(docs), **self.options)
        return docs


def variant(write, dtype="i4", in_place=True, length=None, indexed=True, empty=True, hints=None, **options):
    return Variant(write, options, dtype, in_place, length, indexed, empty and not length, hints or {})


mds = functools.partial(variant, foreign.mds, empty=False)
litdata = functools.partial(variant, foreign.litdata)
npy = functools.partial(variant, foreign.npy, indexed=False)
fixed_size = functools.partial(pa.list_, list_size=12)
VARIANTS = {
    **{f"megatron {t}": variant(foreign.megatron, t, empty=False) for t in ("u1", "i1", "i2", "u2", "i4", "i8")},
    "megatron sentences": variant(foreign.megatron, pieces=3),
    "megatron multimodal": variant(foreign.megatron, multimodal=True),
    "llmc gpt-2": variant(foreign.llmc, "u2", indexed=False),
    "llmc llama-3": variant(foreign.llmc, "u4", indexed=False),
    "datatrove": variant(foreign.datatrove, "u4"),
    "datatrove index": variant(foreign.datatrove, "u2", metadata=False),
    "datatrove metadata": variant(foreign.datatrove, "u4", indexed=False, index=False),
    "datatrove bare": variant(
        foreign.datatrove, "u2", indexed=False, hints={"dtype": "u2"}, index=False, metadata=False
    ),
    "olmo": variant(foreign.olmo, "u4"),
    "olmo bare": variant(foreign.olmo, "u2", indexed=False, hints={"dtype": "u2"}, sidecar=False),
    "npy": npy("u2"),
    "npy version 2": npy("i8", version=(2, 0)),
    "npy rows": npy(length=12, version=(3, 0), change=lambda a: a.reshape(-1, 12)),
    "npy fortran": npy(in_place=False, length=12, change=lambda a: np.asfortranarray(a.reshape(-1, 3, 4))),
    "npy big-endian": npy(in_place=False, change=lambda a: a.astype(">i4")),
    "mds": mds(),
    "mds windows": mds(length=12, others=False),
    "mds any type": mds("u2", encoding="ndarray"),
    "mds matrices": mds("i8", length=600, encoding="ndarray", shape=(2, 300)),
    "mds fixed": mds("u2", length=12, encoding="ndarray:uint16:3,4", others=False),
    "mds bytes": mds("i8", hints={"dtype": "int64"}, encoding="bytes", empty=True),
    "mds merged": mds(nested=True),
    **{f"mds {c}": mds(in_place=False, compression=c) for c in ("zstd:7", "gz", "bz2", "br", "snappy")},
    "litdata tokens": litdata(bare=True),
    "litdata tokens int64": litdata("i8", serializer="no_header_numpy:3", bare=True),
    "litdata tokens zstd": litdata(in_place=False, layout="whole", bare=True),
    "litdata tree": litdata("u4", serializer="no_header_numpy:6"),
    "litdata tensor": litdata(serializer="tensor"),
    "litdata numpy": litdata(serializer="numpy"),
    "litdata arrow": litdata(layout="arrow"),
    **{f"litdata {name}": litdata(in_place=False, layout=name) for name in ("whole", "framed", "items", "arrow zstd")},
    "arrow stream": variant(foreign.arrow),
    "arrow file": variant(foreign.arrow, "i8", as_file=True, kind=pa.large_list),
    "arrow fixed": variant(foreign.arrow, "u2", length=12, kind=fixed_size),
    "arrow nested": variant(foreign.arrow, nested=True),
    "arrow zstd": variant(foreign.arrow, in_place=False, compression="zstd"),
    "arrow lz4 file": variant(foreign.arrow, in_place=False, as_file=True, compression="lz4"),
    "parquet": variant(foreign.parquet, "u2", False),
    "parquet large": variant(foreign.parquet, "i8", False, kind=pa.large_list, nested=True),
    "parquet fixed": variant(foreign.parquet, "u4", False, length=12, kind=fixed_size),
    "vortex": variant(foreign.vortex, in_place=False),
    "vortex fixed": variant(foreign.vortex, "u2", False, length=12, kind=fixed_size),
}
