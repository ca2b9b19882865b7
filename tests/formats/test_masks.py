"""Loss masks on disk: ours, and those of other tools."""

import json

import masked
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import raises

import plast_uring as pu
from plast_uring.cli import main
from plast_uring.formats.tables import token_scan
from plast_uring.loader.samples import loss
from plast_uring.prepare import shuffle
from plast_uring.prepare.encode import JobSettings
from plast_uring.tools.convert import convert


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


def read_back(data):
    numbers = range(data.num_documents)
    return [data.document(i).tolist() for i in numbers], [data.mask(i).tolist() for i in numbers]


def table(folder, name="0.parquet", **columns):
    pq.write_table(pa.table(columns), folder / name)
    return folder


@pytest.mark.parametrize("name", masked.WRITERS)
def test_masks_are_read_verified_and_converted(tmp_path, name):
    documents, masks = masked.conversations(2, 30, 150)
    folder = masked.WRITERS[name](tmp_path / "data", documents, masks)
    data = pu.open_dataset(folder)
    assert read_back(data) == (documents, masks) and data.mask(0).dtype == bool
    assert main(["verify", str(folder)]) == 0
    for part in (*data.split(1, 2), *data.split(1, 2, seed=1)):
        assert all(pair in zip(documents, masks, strict=True) for pair in zip(*read_back(part), strict=True))
    ignored = read_back(pu.open_dataset(folder, mask=None))
    assert all(masked.flat(ignored[1])) and (ignored[0] == documents) == ("padded" not in name)
    summary = convert(data, tmp_path / "ours", "plast_uring", shard_size=1000)
    if name == "datatrove":
        assert "masks were not written" in summary.notes[0]
    else:
        assert read_back(pu.open_dataset(tmp_path / "ours")) == (documents, masks) and not summary.notes
        with raises(ValueError, "cannot hold", "mask=None"):
            convert(data, tmp_path / "other", "llmc")
        assert main(["convert", str(folder), str(tmp_path / "other"), "--to", "llmc", "--mask", "none"]) == 0


def test_a_column_that_excludes_nothing_changes_nothing(tmp_path):
    ids = [[1, 2, 3, 4, 5], [6, 7, 8]]
    table(tmp_path, input_ids=ids, labels=ids, attention_mask=[[1] * 5, [1] * 3])
    with pu.Loader(tmp_path, seq_len=2, batch_size=1, output="tokens") as loader:
        ignoring = pu.Loader(pu.open_dataset(tmp_path, mask=None), seq_len=2, batch_size=1, output="tokens")
        assert loader.state_dict() == ignoring.state_dict() and len(list(loader)) == 4


def test_several_masks_all_hold_unless_one_is_named(tmp_path):
    columns = {"completion_mask": [[0, 1, 1]], "assistant_masks": [[1, 1, 0]], "own_mask": [[1, 0, 1]]}
    table(tmp_path, input_ids=[[5, 6, 7]], labels=[3], **columns)
    assert pu.open_dataset(tmp_path).mask(0).tolist() == [False, True, False]
    assert pu.open_dataset(tmp_path, mask="own_mask").mask(0).tolist() == [True, False, True]
    with raises(ValueError, "no column 'other'", "own_mask"):
        pu.open_dataset(tmp_path, mask="other")
    table(tmp_path, "1.parquet", input_ids=[[5, 6, 7]])
    with raises(ValueError, "differ in their masks"):
        pu.open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "second_row", "reason"),
    [
        ("labels", [5, 6, -100], "has 5, which is neither -100 nor the token's id"),
        ("labels", [4, 5], "has 2 values"),
        ("loss_mask", [1, 0.5, 1], "has 0.5, which is neither 0 nor 1"),
        ("attention_mask", [1, 0, 1], "has a 0 between two 1s"),
    ],
)
def test_a_mask_that_makes_no_sense_is_refused(tmp_path, name, second_row, reason):
    table(tmp_path, input_ids=[[1], [4, 5, 6]], **{name: [[1], second_row]})
    with raises(ValueError, "row 1 ", "0.parquet", repr(name), reason, "mask=None"):
        pu.open_dataset(tmp_path)
    assert pu.open_dataset(tmp_path, mask=None).num_tokens == 4


@pytest.mark.parametrize("indexed_with", ["auto", "none", "0.1.0"])
def test_no_offline_index_hides_a_mask(tmp_path, monkeypatch, indexed_with):
    documents, masks = masked.conversations(3, 9, 20)
    folder = masked.WRITERS["parquet labels padded"](tmp_path, documents, masks)
    with monkeypatch.context() as patch:
        if indexed_with == "0.1.0":
            patch.setattr(token_scan, "scan", lambda own, *_: token_scan._scan_tokens(own, "input_ids", None, None))
        assert main(["index", str(folder), "--mask", indexed_with]) == 0
    assert read_back(pu.open_dataset(folder)) == (documents, masks)
    assert pu.open_dataset(folder, mask=None).num_tokens > len(masked.flat(documents))


@pytest.mark.parametrize("name", ["plast_uring u2", "olmo", "datatrove"])
@pytest.mark.parametrize("held", [0, 2**20])
def test_a_damaged_mask_is_found(tmp_path, capsys, monkeypatch, name, held):
    monkeypatch.setattr(loss, "HELD_BYTES", held)
    folder = masked.WRITERS[name](tmp_path / "data", *masked.conversations(4, 20, 30))
    path = min(path for path in folder.iterdir() if "mask" in path.name or "loss" in path.name)
    content = path.read_bytes()
    path.write_bytes(bytes([content[0] ^ 4]) + content[1:])
    assert main(["verify", str(folder)]) != 0 and path.name in "".join(capsys.readouterr())
    if name.startswith("plast_uring"):
        with raises(ValueError, path):
            pu.open_dataset(folder).mask(0)
        with raises(ValueError, path), pu.Loader(folder, seq_len=32, batch_size=1) as loader:
            list(loader)
    path.write_bytes(content[:-1])
    with raises(ValueError, path, "bytes"):
        pu.open_dataset(folder)
