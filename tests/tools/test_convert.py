"""What convert writes is read back with NumPy, pyarrow, `datasets` and megatron-core."""

import hashlib
import json
import signal
import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import (
    contents,
    counting_documents,
    needs,
    pretokenize,
    raises,
    run_python,
    write_bare,
    write_documents,
    write_jsonl,
)
from tools import EXPECTED, TOKEN_FIXTURES, error, fixture_arguments, flags, flip, output, result
from variants import VARIANTS
from word_tokenizer import write_tokenizer

import plast_uring as pu
from plast_uring.dataset import documents
from plast_uring.files.paths import natural_order
from plast_uring.formats.native import megatron_index
from plast_uring.tools import verifying
from plast_uring.tools.convert import FORMATS, convert, reading, to_llmc, to_parquet

DOCUMENTS = counting_documents([0, 30, 0, 0, 1, 7, 8, 9, 0, 25, 3, 3, 3, 0])


def read_back(folder, to, dtype):
    """The tokens of each shard, with none of our readers."""
    paths = natural_order(str(path) for path in folder.glob("*.parquet" if to == "parquet" else "*.bin"))
    if to == "parquet":
        return [pq.read_table(path)["input_ids"].combine_chunks().flatten().to_numpy() for path in paths]
    shards = [np.fromfile(path, dtype, offset=1024 * (to == "llmc")) for path in paths]
    for path, tokens in zip(paths, shards, strict=True) if to == "llmc" else ():
        magic = (20240520, 1) if dtype == "uint16" else (20240801, 7)
        assert np.fromfile(path, "<i4", 256).tolist() == [*magic, len(tokens), *[0] * 253]
    return shards


def documents_of(data):
    return [data.document(i).tolist() for i in range(data.num_documents)]


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("name", TOKEN_FIXTURES)
def test_each_format_to_each(capsys, tmp_path, name, to):
    expected, (source, *hints) = EXPECTED[name], fixture_arguments(name)
    summary = result(capsys, "convert", source, tmp_path, *hints, "--to", to, "--shard-size=4KiB")
    shards = read_back(tmp_path, to, summary["dtype"])
    assert hashlib.sha256(np.concatenate(shards).astype("<u4")).hexdigest() == expected["sha256_u32"]
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(summary["files"])
    assert len(shards) == summary["shards"] > 1 and summary["documents"] == expected["documents"]
    report = verifying.verify(tmp_path)
    assert (report.format, report.tokens, report.problems) == (to, expected["tokens"], [])
    if to == "plast_uring":
        assert pu.open_dataset(tmp_path).num_documents == expected["documents"]
        assert summary["files"][-1] == "manifest.json" and (summary["dtype"] == "uint16") == (report.highest_id < 2**16)


@pytest.mark.parametrize("to", ["plast_uring", "parquet"])
@pytest.mark.parametrize("name", ["megatron sentences", "datatrove", "olmo", "litdata tokens", "mds zstd:7"])
def test_documents_keep_their_numbers(capsys, tmp_path, monkeypatch, name, to):
    for module, constant in ((reading, "STEP"), (to_parquet, "GROUP_TOKENS"), (documents, "_WINDOW")):
        monkeypatch.setattr(module, constant, 3 if module is documents else 16)
    monkeypatch.setattr(megatron_index, "_STEP", 2)
    docs = [doc.tolist() for doc in VARIANTS[name].make(tmp_path / "a")]
    hints = flags(VARIANTS[name].hints)
    output(capsys, "convert", tmp_path / "a", tmp_path / "b", *hints, "--to", to, "--shard-size=700")
    data = pu.open_dataset(tmp_path / "b")
    assert documents_of(data) == docs
    with pu.Loader(data, seq_len=300, batch_size=1, packing="pad", shuffle=False, backend="mmap") as loader:
        assert [inputs[0, 0] for inputs, _ in loader] == [doc[0] for doc in docs if doc]


def test_shards_are_cut_between_documents(tmp_path):
    data = write_documents(tmp_path / "a", DOCUMENTS, [5])
    convert(data, tmp_path / "b", "plast", shard_size=4 * 16)
    assert list(map(len, read_back(tmp_path / "b", "plast", "uint32"))) == [30, 16, 9, 25, 9]
    first, second = data.split(0.5, 0.5)
    convert(second, tmp_path / "c", "plast_uring", shard_size=None)
    assert documents_of(pu.open_dataset(tmp_path / "c")) == DOCUMENTS[first.num_documents :]


def test_one_file_keeps_the_tokenizer_and_the_markers(capsys, tmp_path):
    corpus, tokenizer = write_jsonl(tmp_path / "a.jsonl", ["a b", "b"] * 9), write_tokenizer(tmp_path / "t")
    pretokenize(corpus, tmp_path / "many", tokenizer=tokenizer, shard_size=16)
    pretokenize(corpus, tmp_path / "one", tokenizer=tokenizer)
    output(capsys, "convert", tmp_path / "many", tmp_path / "out", "--to=plast_uring", "--one-file")
    expected, found = contents(tmp_path / "one"), contents(tmp_path / "out")
    manifests = [json.loads(files.pop("manifest.json")) for files in (expected, found)]
    del expected["shard_00000.origins"], manifests[0]["shards"][0]["origins_xxh3"]
    assert found == expected
    assert {key for key, value in manifests[0].items() if manifests[1][key] != value} == {"job", "manifest_xxh3"}


def test_a_separator_makes_documents(capsys, tmp_path):
    write_bare(tmp_path / "a", np.array([97, 98, 256, 256, 99, 256, 100], "i8"), [1, 4])
    command = ["convert", tmp_path / "a", tmp_path / "b", "--dtype=int64", "--to=plast_uring"]
    assert "does not record documents" in output(capsys, *command)
    with raises(ValueError, "eos="):
        pu.Loader(tmp_path / "b", seq_len=2, batch_size=1, packing="pad")
    output(capsys, *command, "--eos=256", "--tokenizer=bytes", "--overwrite")
    assert [pu.Inspector(tmp_path / "b").document(i)["text"] for i in range(4)] == ["ab<eos>", "<eos>", "c<eos>", "d"]


@pytest.mark.parametrize("to", ["plast_uring", "llmc"])
def test_ids_never_wrap(tmp_path, to):
    data = write_bare(tmp_path / "a", np.array([1, 65_535, 65_536], "u4"))
    assert convert(data, tmp_path / "b", to).dtype == "uint32"
    assert read_back(tmp_path / "b", to, "uint32")[0].tolist() == [1, 65_535, 65_536]
    with raises(ValueError, "part_0.bin has the id 65536 at token 2"):
        convert(data, tmp_path / "c", to, out_dtype="uint16")
    with raises(ValueError, "tokenizer's ids end at 256"):
        convert(data, tmp_path / "c", to, tokenizer="bytes")
    for value in (-1, 2**32):
        with raises(ValueError, f"the id {value}"):
            convert(write_bare(tmp_path / "a", np.array([1, value], "i8")), tmp_path / "c", to)
    assert not (tmp_path / "c").exists()


def test_limits_of_a_format(tmp_path, monkeypatch):
    data = write_documents(tmp_path / "a", DOCUMENTS)
    monkeypatch.setattr(to_llmc, "MAX_SHARD", 50)
    with raises(ValueError, "at most 50"):
        convert(data, tmp_path / "b", "llmc", shard_size=None)
    monkeypatch.setattr(to_parquet, "MAX_DOCUMENT", 29)
    with raises(ValueError, "document 1 of", "30 tokens"):
        convert(data, tmp_path / "b", "parquet")


def test_nothing_is_lost(capsys, tmp_path):
    source, out = tmp_path / "a", tmp_path / "b"
    write_documents(source, DOCUMENTS, [5])
    (tmp_path / "link").symlink_to(source)
    before = contents(source)
    for same in (source, tmp_path / "link"):
        assert "holds the source" in error(capsys, "convert", source, same, "--to=parquet", "--overwrite")
    output(capsys, "convert", source, out, "--to=plast_uring", "--shard-size=8")
    (out / "README.md").write_text("mine")
    earlier = contents(out)
    assert "--overwrite" in error(capsys, "convert", source, out, "--to=llmc")
    flip(source / "shard_00001.bin", 0)
    assert "shard_00001.bin is damaged" in error(capsys, "convert", source, out, "--to=llmc", "--overwrite")
    flip(source / "shard_00001.bin", 0)
    assert contents(out) == earlier
    output(capsys, "convert", source, out, "--to=llmc", "--overwrite")
    assert sorted(contents(out)) == ["README.md", "data_000000.bin"]
    (out / "train.bin").write_bytes(b"mine")
    assert "train.bin" in error(capsys, "convert", source, out, "--to=llmc", "--overwrite")
    assert contents(source) == before and len(contents(out)) == 3


@pytest.mark.parametrize(
    ("to", "function"), [("plast_uring", "replace"), ("llmc", "replace"), ("plast", "fsync"), ("parquet", "replace")]
)
def test_a_killed_conversion_does_not_open(capsys, tmp_path, to, function):
    code = """
        import itertools, os, signal, sys, plast_uring.cli
        real, calls = getattr(os, sys.argv[1]), itertools.count()
        setattr(os, sys.argv[1], lambda *args: real(*args) if next(calls) < 3 else signal.raise_signal(signal.SIGKILL))
        plast_uring.cli.main(sys.argv[2:])
    """
    data = write_documents(tmp_path / "a", DOCUMENTS)
    command = ["convert", tmp_path / "a", tmp_path / "b", "--to", to, "--shard-size=32"]
    assert run_python(code, function, *command, forked=True).returncode == -signal.SIGKILL
    with raises(ValueError, "unfinished"):
        pu.open_dataset(tmp_path / "b")
    output(capsys, *command, *["--overwrite"] * (function == "replace"))
    convert(data, tmp_path / "clean", to, shard_size=32)
    assert contents(tmp_path / "b") == contents(tmp_path / "clean")


def test_memory_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "STEP", 2**16)
    monkeypatch.setattr(megatron_index, "_STEP", 2**14)
    monkeypatch.setattr(documents, "_WINDOW", 2**14)
    write_bare(tmp_path / "a", np.concatenate([np.ones(2**22, "u2"), np.zeros(2**21, "u2")]))
    data = pu.open_dataset(tmp_path / "a", dtype="uint16", eos=0)
    convert(data.split(0.9, 0.1)[1], tmp_path / "warm", "plast_uring")
    tracemalloc.start()
    try:
        assert convert(data, tmp_path / "b", "plast_uring", shard_size=None).documents == 2**21
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore")
def test_datasets_reads_the_parquet(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # first, so that the undoing is complete
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
        monkeypatch.setenv(name, "1")
    datasets, data = needs("datasets"), write_documents(tmp_path / "a", DOCUMENTS)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert convert(data, tmp_path / "b", "parquet", shard_size=99).shards > 2
    loaded = datasets.load_dataset(str(tmp_path / "b"), split="train", cache_dir=str(tmp_path / "cache"))
    assert list(loaded["input_ids"]) == DOCUMENTS


def test_megatron_reads_our_shards(tmp_path):
    needs("megatron")
    wide = counting_documents([3, 0, 40, 1], first=70_000)
    convert(write_documents(tmp_path / "a", DOCUMENTS), tmp_path / "1", "plast_uring", shard_size=40)
    convert(write_documents(tmp_path / "b", wide, [2], "uint32"), tmp_path / "2", "plast_uring", shard_size=None)
    pretokenize(write_jsonl(tmp_path / "a.jsonl", ["ab", "c"]), tmp_path / "3")
    code = """
        import glob, json, sys
        from megatron.core.datasets.indexed_dataset import IndexedDataset
        shards = [IndexedDataset(path[:-4]) for folder in sys.argv[1:] for path in sorted(glob.glob(folder + "/*.idx"))]
        assert all(shard.document_indices.tolist() == list(range(len(shard) + 1)) for shard in shards)
        print(json.dumps([shard[i].tolist() for shard in shards for i in range(len(shard))]))
    """
    done = run_python(code, *(tmp_path / name for name in "123"))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [*DOCUMENTS, *wide, [97, 98, 256], [99, 256]]


def thrift_struct(file):
    """The integers of a struct in Thrift's compact protocol, by field. A page's header needs no more than this."""

    def number():
        value = shift = 0
        while (byte := file.read(1)[0]) > 127:
            value, shift = value | (byte & 127) << shift, shift + 7
        return value | byte << shift

    fields, field = {}, 0
    while head := file.read(1)[0]:
        field, kind = field + (head >> 4), head & 15
        if kind in (5, 6):
            fields[field] = number() >> 1
        elif kind == 8:
            file.read(number())
        elif kind == 12:
            thrift_struct(file)
    return fields


def pages(path):
    """The stored bytes of each page."""
    metadata, found = pq.read_metadata(path), []
    with open(path, "rb") as file:
        for column in (metadata.row_group(i).column(0) for i in range(metadata.num_row_groups)):
            assert column.has_offset_index and column.has_column_index
            end = file.seek(column.data_page_offset) + column.total_compressed_size
            while file.tell() < end:
                found.append(file.read(thrift_struct(file)[3]))
            assert file.tell() == end
    return found


def test_an_edited_copy_shares_most_pages(tmp_path):
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, 600, 6_000_000, "u2")
    edited = np.concatenate([rng.integers(0, 50_000, 777, "u2"), np.delete(tokens, np.s_[3_000_000:3_001_234])])
    found = []
    for name, own in (("a", tokens), ("b", edited)):
        own.tofile(tmp_path / f"{name}.bin")
        data = pu.open_dataset(tmp_path / f"{name}.bin", dtype="uint16", eos=0)
        (file,) = convert(data, tmp_path / name, "parquet").files
        assert pq.read_metadata(tmp_path / name / file).num_row_groups > 1
        found.append(pages(tmp_path / name / file))
    assert len(found[1]) > 50 and 2 <= len(set(found[1]) - set(found[0])) <= 6
