"""Datasets with loss masks."""

import functools
import gzip
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from plast_uring.files.publish import LocalDestination
from plast_uring.formats import native


def flat(lists):
    return [value for own in lists for value in own]


def conversations(seed, count, longest, highest=999):
    """Documents, and a mask for each. Any bit may be set, so that a shift by one shows."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, longest, count, endpoint=True)
    return [rng.integers(1, highest, n).tolist() for n in lengths], [(rng.random(n) < 0.6).tolist() for n in lengths]


def write_shards(folder, documents, masks, dtype="uint16", shard_size=200):
    with native.ShardWriter(str(folder), "draft", np.dtype(dtype), shard_size) as writer:
        for at in range(0, len(documents), 5):
            some = documents[at : at + 5]
            mask = None if masks is None else np.concatenate(masks[at : at + 5]).astype(bool)
            writer.add(np.concatenate(some).astype(dtype), np.array([*map(len, some)]), mask)
        return writer.finish()


def write_native(folder, documents, masks, dtype="uint16", shard_size=200, eos=3):
    out, record = LocalDestination(folder), dict.fromkeys(("file", "sha256", "vocabulary_sha256"))
    with out.claim() as work:
        shards = write_shards(work, documents, masks, dtype, shard_size)
        native.install(out, native.Manifest(dtype, 60_000, None, eos, record, {}, 0, shards), None)
    return folder


def _halves(documents, masks):
    cut = (len(documents) + 1) // 2
    return [(documents[own], masks[own]) for own in (slice(cut), slice(cut, None)) if documents[own]]


def columns_of(documents, masks, name, padded):
    """As TRL or a tokenizer leaves them. Rows are padded with the id 9, on the left, the right, both sides or none."""

    def pad(rows, value):
        return [[value] * (i % 2 * 3) + row + [value] * (i % 3) for i, row in enumerate(rows)] if padded else rows

    values = {
        "labels": pad([np.where(mask, ids, -100).tolist() for ids, mask in zip(documents, masks, strict=True)], -100),
        "assistant_masks": pad([list(map(int, mask)) for mask in masks], 0),
        "completion_mask": pad([list(map(bool, mask)) for mask in masks], True),
        "loss_mask": pad([list(map(float, mask)) for mask in masks], 0.0),
    }
    attention = pad([[1] * len(ids) for ids in documents], 0)
    return {"input_ids": pad(documents, 9), "attention_mask": attention, name: values[name]}


def write_table(folder, documents, masks, *, suffix, name, padded):
    folder.mkdir(exist_ok=True)
    for number, half in enumerate(_halves(documents, masks)):
        table, path = pa.table(columns_of(*half, name, padded)), folder / f"{number}.{suffix}"
        if suffix == "parquet":
            pq.write_table(table, path, row_group_size=3)
        else:
            with pa.ipc.new_stream(path, table.schema) as writer:
                writer.write_table(table, 4)
    return folder


def write_olmo(folder, documents, masks):
    folder.mkdir(exist_ok=True)
    for number, (own, bits) in enumerate(_halves(documents, masks)):
        np.array(flat(own), "u4").tofile(folder / f"token_ids_part_{number:04d}.npy")
        np.array(flat(bits), bool).tofile(folder / f"labels_mask_part_{number:04d}.npy")
        spans = itertools.pairwise([0, *itertools.accumulate(map(len, own))])
        text = "".join(f"{start},{end}\n" for start, end in spans)
        (folder / f"token_ids_part_{number:04d}.csv.gz").write_bytes(gzip.compress(text.encode()))
    return folder


def write_datatrove(folder, documents, masks):
    folder.mkdir(exist_ok=True)
    for number, (own, bits) in enumerate(_halves(documents, masks)):
        np.array(flat(own), "u2").tofile(folder / f"{number}.ds")
        np.cumsum([*map(len, own)], dtype="u8").tofile(folder / f"{number}.ds.index")
        np.array(flat(bits), bool).tofile(folder / f"{number}.ds.loss")
    return folder


WRITERS = {  # each name begins with the format
    "plast_uring u2": write_native,
    "plast_uring u4": functools.partial(write_native, dtype="uint32"),
    "olmo": write_olmo,
    "datatrove": write_datatrove,
    **{
        f"{suffix} {name}{' padded' * padded}": functools.partial(write_table, suffix=suffix, name=name, padded=padded)
        for suffix, name, padded in [
            ("parquet", "labels", True),
            ("parquet", "completion_mask", False),
            ("parquet", "loss_mask", True),
            ("arrow", "labels", False),
            ("arrow", "assistant_masks", True),
        ]
    },
}
