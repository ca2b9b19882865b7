"""Loss masks on disk: ours, and those of other tools."""

import json

import masked
import numpy as np
import pytest

from plast_uring.prepare import shuffle
from plast_uring.prepare.encode import JobSettings


def stored(folder, shards, dtype):
    """The tokens and their bits, by plain NumPy."""
    tokens = [np.fromfile(folder / f"{name}.bin", dtype) for name in shards]
    bits = [np.unpackbits(np.fromfile(folder / f"{name}.mask", np.uint8), bitorder="little") for name in shards]
    assert [len(own) for own in bits] == [-(-len(own) // 8) * 8 for own in tokens]
    return np.concatenate(tokens).tolist(), [bit for b, t in zip(bits, tokens, strict=True) for bit in b[: len(t)]]


def test_only_data_with_masks_has_the_new_version(tmp_path):
    documents, masks = masked.conversations(0, 40, 30)
    content = json.loads((masked.write_native(tmp_path / "chat", documents, masks) / "manifest.json").read_text())
    names = [shard["name"] for shard in content["shards"]]
    assert content["version"] == 2 and len(names) > 3
    assert stored(tmp_path / "chat", names, "uint16") == (masked.flat(documents), masked.flat(masks))
    text = (masked.write_native(tmp_path / "text", documents, None) / "manifest.json").read_text()
    assert json.loads(text)["version"] == 1 and "mask" not in text


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_masks_follow_their_documents_through_the_shuffle(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(shuffle, "held_bytes", lambda total: total // 3)
    documents, masks = masked.conversations(1, 60, 30, highest=min(np.iinfo(dtype).max, 2**31 - 1))
    settings = JobSettings(None, None, np.dtype(dtype), 300, False, str(tmp_path), "")
    deals = shuffle.deals(settings, masked.write_shards(tmp_path, documents, masks, dtype), 5)
    gathers = shuffle.gathers(deals, [deal.run(None, deal.name, print) for deal in deals])
    names = [shard.name for gather in gathers for shard in gather.run(None, gather.name, print).shards]
    order = np.argsort(shuffle.keys(5, 0, len(documents)))
    assert stored(tmp_path, names, dtype) == tuple(masked.flat(own[i] for i in order) for own in (documents, masks))
