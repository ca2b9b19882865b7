"""Datasets with loss masks."""

import numpy as np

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


def write_native(folder, documents, masks, dtype="uint16", shard_size=200, eos=0):
    out, record = LocalDestination(folder), dict.fromkeys(("file", "sha256", "vocabulary_sha256"))
    with out.claim() as work:
        shards = write_shards(work, documents, masks, dtype, shard_size)
        native.install(out, native.Manifest(dtype, 60_000, None, eos, record, {}, 0, shards), None)
    return folder
