import hashlib
import json
import os
import pickle
import random
import re
import shutil
import struct

import numpy as np
import pytest
import xxhash
from helpers import FIXTURES, contents, pretokenize, raises, texts_of, write_bare, write_documents, write_jsonl
from tools import overwrite

import plast_uring as pu
from plast_uring.files import file_list, paths
from plast_uring.formats import layout
from plast_uring.tools.convert import convert

TEXTS = ["one", "three", "a longer document", "é", "last"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours")
    pretokenize(write_jsonl(folder / "in.jsonl", TEXTS), folder / "out", shard_size=24)
    return folder / "out"


@pytest.fixture
def ours(original, tmp_path):
    return shutil.copytree(original, tmp_path / "ours")


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["manifest_xxh3"]
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("name", ["plast_u32", "nanogpt_uint16"])
def test_other_tools_shards(name, config):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    dataset = pu.open_dataset(FIXTURES / name / "data", **expected["open_hints"])
    assert (dataset.num_tokens, dataset.num_documents, dataset.dtype) == (expected["tokens"], None, expected["dtype"])
    (streamed,) = pu.Loader(dataset, seq_len=dataset.num_tokens, batch_size=1, output="tokens", config=config)
    for tokens in (dataset.read(0, dataset.num_tokens), streamed):
        assert hashlib.sha256(tokens.astype("<u4").tobytes()).hexdigest() == expected["sha256_u32"]
    with raises(ValueError, "documents end"):
        dataset.document(0)


@pytest.mark.parametrize(("dtype", "code"), [("uint16", 8), ("uint32", 4)])
def test_our_files_are_bare_tokens_and_megatrons_index(tmp_path, dtype, code):
    pretokenize(write_jsonl(tmp_path / "in.jsonl", ["ab", "cde"]), tmp_path / "out", dtype=dtype)
    files, width = contents(tmp_path / "out"), np.dtype(dtype).itemsize
    assert sorted(files) == ["manifest.json", *(f"shard_00000.{kind}" for kind in ("bin", "crc", "idx", "origins"))]
    assert np.frombuffer(files["shard_00000.bin"], dtype).tolist() == [97, 98, 256, 99, 100, 101, 256]
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, code, 2, 3, 3, 4, 0, 3 * width, 0, 1, 2)
    assert files["shard_00000.idx"] == index
    manifest = json.loads(files["manifest.json"])
    assert [manifest[key] for key in ("version", "dtype", "highest_id", "bos", "eos")] == [1, dtype, 256, None, 256]
    digests = dict(xxh3=xxhash.xxh3_64_hexdigest(files["shard_00000.bin"]), index_xxh3=xxhash.xxh3_64_hexdigest(index))
    digests |= {f"{kind}_xxh3": xxhash.xxh3_64_hexdigest(files[f"shard_00000.{kind}"]) for kind in ("crc", "origins")}
    assert manifest["shards"] == [dict(name="shard_00000", tokens=7, documents=2, **digests)]
    assert str(tmp_path).encode() not in files["manifest.json"]
    assert manifest["manifest_xxh3"] == xxhash.xxh3_64_hexdigest(files["manifest.json"].split(b'"manifest_xxh3"')[0])


def test_read_and_document_cross_shards_and_refuse_what_is_outside(ours):
    dataset = pu.open_dataset(ours)
    documents = [[*text.encode(), 256] for text in TEXTS]
    assert [dataset.document(i).tolist() for i in range(dataset.num_documents)] == documents
    stream = [token for document in documents for token in document]
    for start in range(len(stream) + 1):
        assert dataset.read(start, len(stream)).tolist() == stream[start:]
    for start, stop in ((-1, 3), (5, 4), (0, len(stream) + 1)):
        with raises(IndexError, len(stream)):
            dataset.read(start, stop)
    for i in (-1, 5):
        with raises(IndexError, "0 to 4"):
            dataset.document(i)


def test_reading_writes_nothing_and_survives_a_change_of_directory(ours, monkeypatch, config):
    before = contents(ours)
    monkeypatch.chdir(ours.parent)
    loader = pu.Loader("ours", seq_len=4, batch_size=2, config=config)
    monkeypatch.chdir("/")
    assert len(list(loader)) == 4 and contents(ours) == before


def test_a_list_joins_datasets_that_fit(ours, original, tmp_path):
    assert texts_of(pu.open_dataset([ours / "manifest.json", original])) == TEXTS * 2
    pretokenize(write_jsonl(tmp_path / "in.jsonl", TEXTS), tmp_path / "wide", dtype="uint32")
    with raises(ValueError, "wide", "dtype"):
        pu.open_dataset([ours, tmp_path / "wide"])


@pytest.mark.parametrize("name", ["shard_00001.bin", "shard_00002.idx"])
def test_a_missing_or_resized_file_is_found_at_once(ours, name):
    size = (ours / name).stat().st_size
    for new_size, words in ((size - 2, "truncated"), (size + 2, "too long")):
        os.truncate(ours / name, new_size)
        with raises(ValueError, name, words):
            pu.open_dataset(ours)
    (ours / name).unlink()
    with raises(FileNotFoundError, name):
        pu.open_dataset(ours)


@pytest.mark.parametrize("dtype", [None, "uint16"])
def test_shards_without_their_manifest_are_unfinished(ours, dtype):
    (ours / "manifest.json").unlink()
    with raises(ValueError, ours, "unfinished"):
        pu.open_dataset(ours, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m.update(version=3), "Upgrade"),
        (lambda m: m.pop("format"), "not written by"),
        (lambda m: m.pop("dtype"), "lacks 'dtype'"),
        (lambda m: m.update(highest_id=70_000), "highest_id"),
        (lambda m: m["shards"].pop(), "add up"),
        (lambda m: m["shards"][0].update(name="../ours/shard_00000"), "not the name"),
        (lambda m: m["shards"][0].update(name="shard_00001"), "twice"),
    ],
)
def test_a_wrong_manifest_is_named(ours, change, words):
    edit_manifest(ours, change)
    with raises(ValueError, "manifest.json", words):
        pu.open_dataset(ours)


def test_any_changed_byte_of_a_manifest_is_found(ours):
    good = (ours / "manifest.json").read_bytes()
    with open(ours / "manifest.json", "r+b", buffering=0) as file:
        for at, byte in enumerate(good):
            os.pwrite(file.fileno(), bytes([byte ^ 1]), at)
            with raises(ValueError, "manifest.json"):
                pu.open_dataset(ours)
            os.pwrite(file.fileno(), bytes([byte]), at)
    assert texts_of(pu.open_dataset(ours)) == TEXTS


def test_an_edited_manifest_opens_only_without_its_checksum(tmp_path):
    pretokenize(write_jsonl(tmp_path / "in.jsonl", ["ab", "cd"]), out := tmp_path / "out", shard_size=6)
    content = json.loads((out / "manifest.json").read_text())
    for change, words in (
        ({"shards": content["shards"][::-1]}, "edited"),
        ({"boundaries": False}, "edited"),
        ({"version": 3}, "Upgrade"),
    ):
        (out / "manifest.json").write_text(json.dumps(content | change, indent=1) + "\n")
        with raises(ValueError, "manifest.json", words):
            pu.open_dataset(out)
    edit_manifest(out, lambda manifest: manifest.update(version=1, shards=manifest["shards"][::-1]))
    assert texts_of(pu.open_dataset(out)) == ["cd", "ab"]


def test_a_mutated_index_gives_our_error_or_the_right_documents(ours):
    path = ours / "shard_00000.idx"
    good, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(300):
        bad = bytearray(good)
        bad[rng.randrange(len(bad))] = rng.choice([*b'019"-.{[\0', 255])
        overwrite(path, bad)
        try:
            dataset = pu.open_dataset(ours)
            assert [dataset.document(i).tolist() for i in range(5)] == [[*text.encode(), 256] for text in TEXTS]
        except pu.PlastError:
            refused += 1
    assert refused > 100


def test_conversions_that_met_different_highest_ids_join(tmp_path):
    for name, ids in (("a", [1, 2]), ("b", [900])):
        convert(write_bare(tmp_path / "bare", np.array(ids, "u2")), tmp_path / name, "plast_uring")
    assert pu.open_dataset([tmp_path / "a", tmp_path / "b"]).read(0, 3).tolist() == [1, 2, 900]


class TestManyShards:
    """Enough of them for several threads."""

    DOCUMENTS = tuple([n, n] if n % 2 else [n] for n in range(140))

    @pytest.fixture
    def folder(self, tmp_path):
        write_documents(tmp_path / "a", self.DOCUMENTS, range(2, 140, 2))
        return tmp_path / "a"

    @pytest.mark.parametrize("options", [{}, {"format": "megatron"}, {"format": "raw", "dtype": "u2"}])
    def test_a_loader_needs_no_object_for_each(self, folder, monkeypatch, options):
        with monkeypatch.context() as patch:
            patch.setattr(layout, "Shard", None)
            loader = pu.Loader(
                pu.open_dataset(folder, **options), seq_len=210, batch_size=1, output="tokens", backend="mmap"
            )
        assert pickle.loads(pickle.dumps(loader)).batch_at(0).tolist() == [[n for own in self.DOCUMENTS for n in own]]

    @pytest.mark.parametrize("format", [None, "megatron"])
    def test_each_is_checked_at_opening(self, folder, format):
        for path in sorted(folder.glob("shard*"))[::9]:
            good = path.read_bytes()
            overwrite(path, good + bytes(4))
            with raises(ValueError, path.name):
                pu.open_dataset(folder, format=format)
            overwrite(path, good)

    def test_any_changed_byte_in_one_of_megatrons_indexes_is_found_at_opening(self, folder):
        good = (path := folder / "shard_00041.idx").read_bytes()
        for at in range(len(good)):
            overwrite(path, good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :])
            with raises(ValueError, path.name):
                pu.open_dataset(folder, format="megatron")

    def test_a_file_that_is_replaced_between_a_look_and_a_read(self, folder):
        files = file_list.find(sorted(map(str, folder.glob("*.bin"))))
        assert files.heads(8).view("u2").tolist() == [[n, n + 1, n + 1, 0] for n in range(0, 140, 2)]
        (folder / "other").write_bytes(bytes(6))
        os.utime(folder / "other", (1, 1))
        (folder / "other").replace(folder / "shard_00050.bin")
        with raises(ValueError, "shard_00050.bin", "replaced"):
            files.heads(8)


def test_natural_order():
    def key(part):
        return [int(run) if run.isdigit() else run for run in re.split("([0-9]+)", part)], part

    rng = random.Random(0)
    for _ in range(300):
        for names in (
            ["".join(rng.choices("019a./-é", k=rng.randrange(7))) for _ in range(5)],
            [f"{rng.randrange(2)}/a{rng.randrange(12):02d}{rng.choice(['.bin', '.idx', ''])}" for _ in range(5)],
            [f"a{rng.randrange(12)}.bin" for _ in range(3)],
        ):
            assert paths.natural_order(names) == sorted(names, key=lambda name: list(map(key, name.split("/"))))


def test_what_is_not_there(tmp_path):
    for source, words in (
        (tmp_path / "none", "none"),
        (tmp_path / "*.bin", "no file matches"),
        (tmp_path, "no dataset"),
    ):
        with raises(FileNotFoundError, words):
            pu.open_dataset(source)
    for source, builtin in (([], ValueError), (5, TypeError), ("", ValueError)):
        with raises(builtin, "source"):
            pu.open_dataset(source)
    os.mkfifo(tmp_path / "pipe.bin")
    with raises(ValueError, "pipe.bin", "regular"):
        pu.open_dataset(tmp_path, dtype="u2")


def test_plast_shards_go_in_numeric_order_and_none_may_lack(tmp_path):
    for number in range(12):
        np.array([number], "u4").tofile(tmp_path / f"pretokenized_shard_{number}.bin")
    for source in (tmp_path, tmp_path / "pretokenized_*"):
        assert pu.open_dataset(source).read(0, 12).tolist() == list(range(12))
    with raises(ValueError, "uint32"):
        pu.open_dataset(tmp_path, dtype="uint16")
    (tmp_path / "pretokenized_shard_5.bin").unlink()
    with raises(FileNotFoundError, "pretokenized_shard_5.bin"):
        pu.open_dataset(tmp_path)


class TestBareFiles:
    def test_the_width_is_never_guessed(self, tmp_path):
        write_bare(tmp_path, np.arange(100, 401, dtype="u4"))
        with raises(ValueError, "part_0.bin", "dtype='uint16'"):
            pu.open_dataset(tmp_path)
        with raises(ValueError, "part_0.bin", "1204 bytes"):
            pu.open_dataset(tmp_path, dtype="int64")
        with pytest.warns(RuntimeWarning, match="32-bit"):
            pu.open_dataset(tmp_path, dtype="uint16")

    def test_splits_do_not_merge(self, tmp_path):
        for value, name in enumerate(["train.bin", "val.bin"]):
            np.array([value], "u2").tofile(tmp_path / name)
        with raises(ValueError, "split="):
            pu.open_dataset(tmp_path, dtype="u2")
        with raises(ValueError, "'test'"):
            pu.open_dataset(tmp_path, dtype="u2", split="test")
        assert pu.open_dataset(tmp_path, dtype="u2", split="validation").read(0, 1).tolist() == [1]
        assert pu.open_dataset([tmp_path / "val.bin", tmp_path / "train.bin"], dtype="u2").read(0, 2).tolist() == [1, 0]

    @pytest.mark.parametrize(
        "names",
        [
            ("training_data_train", "training_data_val"),
            ("training_data_0", "training_data_val"),
            ("train_of_test_run", "val_of_test_run"),
            ("WebTrain", "WebVal"),
            ("trainset", "valset"),
        ],
    )
    def test_splits_by_other_names(self, tmp_path, names):
        for value, name in enumerate(names):
            np.array([value], "u2").tofile(tmp_path / f"{name}.bin")
        with raises(ValueError, "('train', 'val')", "split="):
            pu.open_dataset(tmp_path, dtype="u2")
        for value, split in enumerate(("train", "val")):
            data = pu.open_dataset(tmp_path, dtype="u2", split=split)
            assert data.read(0, data.num_tokens).tolist() == [value]

    def test_a_name_with_two_splits_is_in_neither(self, tmp_path):
        for name in ("train_0", "train_val", "test"):
            np.array([1], "u2").tofile(tmp_path / f"{name}.bin")
        with raises(ValueError, "train_val.bin", "more than one split"):
            pu.open_dataset(tmp_path, dtype="u2", split="train")

    @pytest.mark.parametrize(("other", "words"), [("meta.pkl", "suffix"), ("loss_mask_0.bin", "not like tokens")])
    def test_what_lies_beside_tokens_is_not_taken_for_them(self, tmp_path, other, words):
        write_bare(tmp_path, np.arange(4, dtype="u2"))
        (tmp_path / other).write_bytes(bytes(8))
        with raises(ValueError, other, words):
            pu.open_dataset(tmp_path / "*", dtype="u2")
        assert pu.open_dataset(sorted(tmp_path.iterdir()), dtype="u2").num_tokens == 8

    @pytest.mark.parametrize("head", [b"\x93NUMPY", struct.pack("<ii", 20240520, 1), b"PAR1"])
    def test_a_header_is_not_taken_for_tokens(self, tmp_path, head):
        (tmp_path / "a.bin").write_bytes(head + bytes(100))
        with raises(ValueError, "a.bin", "header"):
            pu.open_dataset(tmp_path, dtype="u2")

    def test_no_tokens(self, tmp_path):
        with raises(ValueError, "no tokens"):
            write_bare(tmp_path, np.empty(0, "u2"))
