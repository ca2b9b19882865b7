"""Other tools' formats: every variant, what must not be guessed, and damage."""

import functools
import hashlib
import json
import pickle
import random
import shutil
import struct
import sys
import tracemalloc

import foreign
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from effort import cases
from helpers import FIXTURES, contents, raises, run_quietly
from tools import EXPECTED, overwrite, small_ring
from variants import VARIANTS

import plast_uring as pu
from plast_uring.formats import raw
from plast_uring.formats.tables import token_scan


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(token_scan, "BLOCK_BYTES", 100)
    monkeypatch.setattr("plast_uring.formats.npy._BLOCK_BYTES", 104)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A variant's folder and documents, for tests that change nothing. They share its scan and its blocks too."""

    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp("variant")
        return folder, VARIANTS[name].make(folder)

    return write


def sha256(values):
    return hashlib.sha256(np.asarray(values).astype("<u4").tobytes()).hexdigest()


def all_documents(dataset):
    return [dataset.document(i).tolist() for i in range(dataset.num_documents)]


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index)
    (folder / "index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("name", [name for name, expected in EXPECTED.items() if expected["kind"] == "tokens"])
def test_what_the_real_writers_wrote(name, config):
    expected = EXPECTED[name]
    dataset = pu.open_dataset(FIXTURES / name / "data", **expected["open_hints"])
    found = (dataset._source.layout.format, dataset.dtype, dataset.num_tokens, dataset.num_documents)
    assert found == tuple(expected[key] for key in ("format", "dtype", "tokens", "documents"))
    (streamed,) = pu.Loader(
        dataset, seq_len=dataset.num_tokens, batch_size=1, output="tokens", config=small_ring(config)
    )
    assert sha256(streamed) == sha256(dataset.read(0, dataset.num_tokens)) == expected["sha256_u32"]
    if expected["documents"]:
        assert sha256([len(doc) for doc in all_documents(dataset)]) == expected["doc_lengths_sha256_u32"]


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_gives_its_tokens_and_documents(name, tmp_path):
    case = VARIANTS[name]
    docs = case.make(tmp_path)
    tokens, before = foreign.joined(docs), contents(tmp_path)
    dataset = pickle.loads(pickle.dumps(pu.open_dataset(tmp_path, **case.hints)))
    layout = dataset._source.layout
    assert (layout.format, layout.in_place, dataset.dtype) == (name.split()[0], case.in_place, tokens.dtype)
    assert np.array_equal(dataset.read(3, len(tokens)), tokens[3:])
    if case.indexed:
        assert all_documents(dataset) == [doc.tolist() for doc in docs]
        places = set()
        for start, shard in zip(dataset._source.shard_starts, layout.shards, strict=False):
            table = shard.documents.boundaries()
            places |= {start, start + shard.tokens, *(start + table.places // table.unit)}
        assert places == {0, *np.cumsum([len(doc) for doc in docs])}
    else:
        assert dataset.num_documents is None
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_gives_the_batches_of_its_tokens(name, written, config):
    folder, docs = written(name)
    tokens, dataset = foreign.joined(docs), pu.open_dataset(folder, **VARIANTS[name].hints)
    fields, config = ["inputs", "targets", "sample_ids"], small_ring(config)
    for options in ({"shuffle": "full"}, {"shuffle": False, "copy": False, "dtype": "stored"}):
        with pu.Loader(dataset, seq_len=29, batch_size=3, output=fields, config=config, **options) as loader:
            batches = [loader.batch_at(2), *loader]
        rows = np.concatenate([batch["sample_ids"] for batch in batches])[:, None] * 29 + np.arange(29)
        assert len(rows) == 3 + (len(tokens) - 1) // 87 * 3
        assert np.array_equal(np.concatenate([batch["inputs"] for batch in batches]), tokens[rows])
        assert np.array_equal(np.concatenate([batch["targets"] for batch in batches]), tokens[rows + 1])


@pytest.mark.parametrize("name", ["megatron i4", "megatron sentences", "datatrove", "olmo", "mds", "arrow zstd"])
def test_positions_packing_and_splits_follow_a_formats_documents(name, tmp_path):
    docs = VARIANTS[name].make(tmp_path)
    dataset, tokens = pu.open_dataset(tmp_path), foreign.joined(docs)
    options = {"batch_size": 1, "shuffle": False, "backend": "mmap", "output": ["input_ids", "position_ids", "labels"]}
    (batch,) = pu.Loader(dataset, seq_len=len(tokens), **options)
    assert batch["position_ids"][0].tolist() == [i for doc in docs for i in range(len(doc))]
    rows = [batch["input_ids"][0] for batch in pu.Loader(dataset, seq_len=300, packing="pad", pad_id=9999, **options)]
    assert [row[row != 9999].tolist() for row in rows] == [doc.tolist() for doc in docs if len(doc)]
    parts = [doc for part in dataset.split(0.5, 0.5) for doc in all_documents(part) if doc]
    assert parts == [doc.tolist() for doc in docs if len(doc)]


@pytest.mark.parametrize("name", ["megatron i4", "datatrove", "olmo", "mds", "litdata tree", "arrow stream", "parquet"])
def test_a_glob_or_a_list_of_all_files_names_the_dataset_once(name, tmp_path):
    docs = [doc.tolist() for doc in VARIANTS[name].make(tmp_path)]
    assert all_documents(pu.open_dataset(tmp_path / "*")) == all_documents(pu.open_dataset(tmp_path / "**")) == docs
    files = [path for path in sorted(tmp_path.iterdir()) if path.name != "index.json"]
    assert all_documents(pu.open_dataset(files)) == docs


def test_megatron_is_named_by_a_prefix_or_by_either_file(tmp_path):
    docs = VARIANTS["megatron i4"].make(tmp_path)
    for suffix in ("", ".bin", ".idx"):
        assert all_documents(pu.open_dataset(tmp_path / f"v1.2_1{suffix}")) == [doc.tolist() for doc in docs[10:20]]


@pytest.mark.parametrize("remote", [False, True])
def test_a_prefix_is_not_taken_for_the_folder_that_megatron_has_made_of_it(tmp_path, site, remote):
    docs = VARIANTS["megatron i4"].make(tmp_path)
    (cache := tmp_path / "v1.2_1/cache/GPTDataset_indices").mkdir(parents=True)
    np.save(cache / "0a1b-GPTDataset-train-shuffle_index.npy", np.arange(50, dtype="u4"))
    folder = site.put(tmp_path) if remote else tmp_path
    assert all_documents(pu.open_dataset(f"{folder}/v1.2_1")) == [doc.tolist() for doc in docs[10:20]]
    assert all_documents(pu.open_dataset(folder)) == [doc.tolist() for doc in docs]


def test_an_unpacked_mds_shard_is_read_in_place_and_is_the_same_data(tmp_path):
    VARIANTS["mds zstd:7"].make(tmp_path)
    packed = pu.open_dataset(tmp_path)
    index = (tmp_path / "index.json").read_text()
    VARIANTS["mds"].make(tmp_path)
    (tmp_path / "index.json").write_text(index)
    for source in (tmp_path, tmp_path / "shard*"):
        both = pu.open_dataset(source)
        assert (both._source.layout.in_place, both._source.fingerprint) == (True, packed._source.fingerprint)


def test_scanned_data_is_told_from_other_data_and_its_fingerprint_is_pinned(tmp_path):
    docs = VARIANTS["parquet"].make(tmp_path)
    pinned = "065752f441100a5cf276b2cdfadf7ce7"
    assert pu.open_dataset(tmp_path)._source.fingerprint == pinned
    foreign.parquet(tmp_path, foreign.in_shards([doc + 1 for doc in docs]))
    assert pu.open_dataset(tmp_path)._source.fingerprint != pinned


@pytest.mark.parametrize("name", ["mds zstd:7", "litdata framed", "litdata arrow", "arrow zstd", "parquet", "vortex"])
def test_a_table_gives_its_schema_and_any_row(name, tmp_path):
    docs = VARIANTS[name].make(tmp_path)
    ((module, request),) = pu.formats.identify(tmp_path, pu.Config())
    table = module.tables(request)[0]
    column = next(name for name, column in table.columns().items() if column.holds == "tokens")
    assert [list(table.row(i)[column]) for i in range(table.count())] == [list(doc) for doc in docs[: len(docs) // 3]]
    assert list(table.row(1)) == list(table.columns())
    with raises(IndexError, table.file.path):
        table.row(table.count())


@pytest.mark.parametrize("name", ["litdata tokens", "mds fixed"])
def test_remote_shards_whose_heads_tell_all_are_not_fetched_at_opening(site, tmp_path, name):
    docs = foreign.documents(64, "i4", length=2**15)
    options = {"bare": True} if name == "litdata tokens" else {"encoding": "ndarray:int32:32768", "others": False}
    VARIANTS[name].write(tmp_path, [docs], **options)
    remote = pu.open_dataset(site.put(tmp_path))
    assert 0 < sum(request.bytes for request in site.proxy.take()) < foreign.joined(docs).nbytes // 8
    assert remote._source.fingerprint == pu.open_dataset(tmp_path)._source.fingerprint
    assert (remote.num_documents, remote.document(63).tolist()) == (64, docs[63].tolist())


def test_a_forked_child_decodes_too(tmp_path):
    VARIANTS["vortex"].make(tmp_path / "a")
    VARIANTS["parquet"].make(tmp_path / "b")
    code = """
        import os, shutil, signal, sys, plast_uring as pu
        loaders = [pu.Loader(path, seq_len=9, batch_size=3, output="tokens", backend="mmap") for path in sys.argv[1:]]
        first = [[batch.tolist() for batch in loader] for loader in loaders]
        for loader in loaders:
            loader.set_epoch(0)
        shutil.rmtree(pu.Config().cache_dir, ignore_errors=True)  # a thread that read ahead may still write there
        if not os.fork():
            signal.alarm(100)
            os._exit(first != [[batch.tolist() for batch in loader] for loader in loaders])
        print(os.wait()[1])
    """
    environment = {"PLAST_URING_CACHE_DIR": str(tmp_path / "cache"), "PYTHONWARNINGS": "ignore"}
    assert run_quietly(code, tmp_path / "a", tmp_path / "b", env=environment) == "0\n"


class TestNothingIsGuessed:
    @pytest.mark.parametrize("name", [name for name, case in VARIANTS.items() if case.hints])
    def test_an_unknown_width(self, tmp_path, name):
        VARIANTS[name].make(tmp_path)
        with raises(ValueError, tmp_path, "dtype="):
            pu.open_dataset(tmp_path)

    @pytest.mark.parametrize(
        "name", ["megatron i4", "llmc llama-3", "datatrove", "olmo", "npy rows", "mds", "parquet large"]
    )
    def test_a_wrong_width(self, tmp_path, name):
        VARIANTS[name].make(tmp_path)
        with raises(ValueError, "not uint16", "Leave dtype out"):
            pu.open_dataset(tmp_path, dtype="u2")

    def test_the_column(self, tmp_path):
        pq.write_table(pa.table({"input_ids": [[1, 2]], "others": [[3]], "text": ["a"]}), tmp_path / "a.parquet")
        for column, words in ((None, "several columns"), ("text", "integers"), ("other", "is not there")):
            with raises(ValueError, "a.parquet", words, "column=", "'others' (list"):
                pu.open_dataset(tmp_path, column=column)
        assert all_documents(pu.open_dataset(tmp_path, column="others")) == [[3]]
        pq.write_table(pa.table({"input_ids": [[1, 2]]}), tmp_path / "a.parquet")
        pq.write_table(pa.table({"labels": [[1, 2]]}), tmp_path / "b.parquet")
        with raises(ValueError, "b.parquet", "column="):
            pu.open_dataset(tmp_path)
        with raises(ValueError, "Leave column out"):
            pu.open_dataset(FIXTURES / "npy_uint16/data", column="a")

    @pytest.mark.parametrize("name", ["mds_text", "litdata_text_arrow", "vortex_text", "parquet_text_zephon_index"])
    def test_text_is_not_tokens(self, name):
        with raises(ValueError, "'text'", "pretokenize"):
            pu.open_dataset(FIXTURES / name / "data")

    @pytest.mark.parametrize(
        ("write", "names"),
        [(foreign.llmc, ("web_train", "web_val")), (foreign.parquet, ("train-{}.parquet", "validation-{}.parquet"))],
    )
    def test_splits_in_one_folder(self, tmp_path, write, names):
        for value, name in enumerate(names):
            write(tmp_path, [[np.array([value], "u2")]], name)
        for source in (tmp_path, tmp_path / "*"):
            with raises(ValueError, "'train', 'val'", "split="):
                pu.open_dataset(source)
            assert [pu.open_dataset(source, split=s).read(0, 1)[0] for s in ("train", "validation")] == [0, 1]

    def test_the_hubs_splits_have_any_name_and_all_their_files(self, tmp_path):
        for value, name in enumerate(("train_sft", "train_gen")):
            foreign.parquet(tmp_path, [[np.array([value])]] * 2, name + "-{:05d}-of-00002.parquet")
        for split in (None, "train"):
            with raises(ValueError, "'train_gen', 'train_sft'"):
                pu.open_dataset(tmp_path, split=split)
        assert all_documents(pu.open_dataset(tmp_path, split="train_gen")) == [[1], [1]]
        (tmp_path / "train_gen-00000-of-00002.parquet").unlink()
        with raises(FileNotFoundError, "1 of the 2"):
            pu.open_dataset(tmp_path, split="train_gen")

    def test_splits_in_folders(self, tmp_path):
        for value, name in enumerate(("train", "val")):
            (tmp_path / name).mkdir()
            foreign.mds(tmp_path / name, [[np.array([value], "i4")]])
        for source in (tmp_path, tmp_path / "*", tmp_path / "*/*.mds"):
            with raises(ValueError, "'train', 'val'", "split="):
                pu.open_dataset(source)
            assert all_documents(pu.open_dataset(source, split="validation")) == [[1]]

    def test_splits_further_up_and_beside_other_folders(self, tmp_path):
        for value, name in enumerate(("train", "val")):
            (tmp_path / name / "tokens").mkdir(parents=True)
            np.array([value], "u4").tofile(tmp_path / name / "tokens/pretokenized_shard_0.bin")
        for source in (tmp_path / "*/tokens", tmp_path / "*/tokens/*.bin"):
            with raises(ValueError, "'train', 'val'", "split="):
                pu.open_dataset(source)
            assert pu.open_dataset(source, split="val").read(0, 1).tolist() == [1]
        (tmp_path / "train").rename(tmp_path / "web")
        with raises(ValueError, "'val', 'web'", "split="):
            pu.open_dataset(tmp_path)

    def test_a_glob_that_finds_a_shard_twice(self, tmp_path):
        foreign.mds(tmp_path, foreign.in_shards(foreign.documents()), nested=True)
        foreign.mds(tmp_path / "9", foreign.in_shards(foreign.documents())[:1])  # the index from before the merge
        with raises(ValueError, "9/shard.00000.mds 2 times"):
            pu.open_dataset(tmp_path / "**/index.json")

    def test_a_saved_dataset_dict_follows_its_state_and_leaves_out_cache_files(self, tmp_path):
        (tmp_path / "dataset_dict.json").write_text('{"splits": ["a", "b"]}')
        for name in "ab":
            (tmp_path / name).mkdir()
            foreign.arrow(tmp_path / name, [[np.array([value])] for value in range(3)])
            files = [{"filename": "2.arrow"}, {"filename": "0.arrow"}]
            (tmp_path / name / "state.json").write_text(json.dumps({"_data_files": files}))
        with raises(ValueError, "'a', 'b'", "split="):
            pu.open_dataset(tmp_path)
        assert all_documents(pu.open_dataset(tmp_path, split="b")) == [[2], [0]]

    def test_two_formats_in_one_folder(self, tmp_path):
        docs = VARIANTS["parquet"].make(tmp_path)
        VARIANTS["npy"].make(tmp_path)
        with raises(ValueError, "format="):
            pu.open_dataset(tmp_path)
        assert pu.open_dataset(tmp_path, format="parquet").num_documents == len(docs)

    def test_a_loss_mask_is_not_passed_over_in_silence(self, tmp_path):
        VARIANTS["datatrove"].make(tmp_path)
        (tmp_path / "000_merged.ds.loss").touch()
        with raises(ValueError, "000_merged.ds.loss has 0 bytes", "mask=None"):
            pu.open_dataset(tmp_path)


class TestRefusals:
    @pytest.mark.parametrize(
        ("name", "file", "at", "content", "words"),
        [
            ("megatron i4", "v1.2_1.idx", 0, b"TNTIDX\0\0", "TNTIDX"),
            ("megatron i4", "v1.2_1.idx", 17, b"\7", "integer type"),
            ("megatron i4", "v1.2_1.idx", 18, struct.pack("<Q", 2**60), "size does not fit"),
            ("megatron i4", "v1.2_1.idx", 34 + 40 + 16, struct.pack("<q", 2**40), "sequence 2"),
            ("llmc gpt-2", "web_train_000001.bin", 0, foreign.u32(20240328), "a tokenizer"),
            ("llmc gpt-2", "web_train_000001.bin", 8, foreign.u32(2**30), "calls for"),
            ("datatrove", "001_merged.ds.index", 8, struct.pack("<Q", 2**63), "out of order"),
            ("mds", "shard.00001.mds", 0, foreign.u32(2**31), "index.json says 10"),
            ("mds", "shard.00001.mds", 12, foreign.u32(2**31), "ends before it starts"),
            ("litdata tokens", "chunk-0-1.bin", 4, foreign.u32(0), "offsets"),
        ],
    )
    def test_a_lying_header(self, tmp_path, name, file, at, content, words):
        VARIANTS[name].make(tmp_path)
        with open(tmp_path / file, "r+b") as opened:
            opened.seek(at)
            opened.write(content)
        with raises(ValueError, file, words):
            pu.open_dataset(tmp_path)

    @pytest.mark.parametrize("name", ["megatron i4", "datatrove"])
    def test_a_large_index_is_checked_on_first_use(self, tmp_path, monkeypatch, name):
        monkeypatch.setattr(raw, "CHECKED_AT_OPEN", 0)
        docs = VARIANTS[name].make(tmp_path)
        assert all_documents(pu.open_dataset(tmp_path)) == [doc.tolist() for doc in docs]
        index = min(tmp_path.glob("*.i*x"))
        content = bytearray(index.read_bytes())
        content[47] = 1
        index.write_bytes(content)
        dataset = pu.open_dataset(tmp_path)
        with raises(ValueError, index.name):
            dataset.document(0)

    @pytest.mark.parametrize("name", [name for name, case in VARIANTS.items() if not case.hints or "mds" in name])
    def test_a_shard_that_is_cut_or_lost(self, tmp_path, name):
        VARIANTS[name].make(tmp_path)
        shard = max(
            (p for p in tmp_path.rglob("*.*") if p.suffix not in (".json", ".idx", ".gz") or "mds." in p.name),
            key=lambda p: p.stat().st_size,
        )
        shard.write_bytes(shard.read_bytes()[:-8])
        with raises(ValueError, shard.name):
            pu.open_dataset(tmp_path, **VARIANTS[name].hints)
        shard.unlink()
        if name.startswith(("megatron", "mds", "litdata", "olmo")) or name in ("datatrove", "datatrove index"):
            with raises(FileNotFoundError, shard.name):
                pu.open_dataset(tmp_path, **VARIANTS[name].hints)

    @pytest.mark.parametrize("name", ["mds", "litdata tokens"])
    def test_shards_without_their_index_are_not_taken_for_bare_tokens(self, tmp_path, name):
        VARIANTS[name].make(tmp_path)
        (tmp_path / "index.json").unlink()
        for source in (tmp_path, tmp_path / "*", max(tmp_path.iterdir())):
            with raises(FileNotFoundError, "index.json"):
                pu.open_dataset(source, dtype="i4")

    @pytest.mark.parametrize("path", ["../outside/{}", "{root}/outside/{}", "a/../../outside/{}", "", 5])
    @pytest.mark.parametrize("fixture", ["mds_ndarray_int32", "litdata_tokens_int32", "arrow_hf_save_to_disk"])
    def test_a_path_that_leaves_the_dataset(self, tmp_path, fixture, path):
        for name in ("inside", "outside"):
            shutil.copytree(FIXTURES / fixture / "data", tmp_path / name)
        index = max((tmp_path / "inside").glob("*.json"))
        first = min(file.name for file in (tmp_path / "inside").iterdir() if file.suffix != ".json")
        named = path.format(first, root=tmp_path) if isinstance(path, str) else path
        index.write_text(index.read_text().replace(json.dumps(first), json.dumps(named)))
        with raises(ValueError, index, "inside the dataset's folder"):
            pu.open_dataset(tmp_path / "inside")

    def test_a_pickle_is_never_loaded(self, tmp_path):
        class Trap:
            def __reduce__(self):
                return open, (str(tmp_path / "loaded"), "w")

        rows = [[{"tokens": pickle.dumps(Trap())}]]
        for number, write in enumerate(
            (
                lambda folder: foreign.mds_rows(folder, rows, {"tokens": "pkl"}),
                lambda folder: foreign.litdata_rows(folder, rows, {"tokens": "pickle"}),
                lambda folder: np.save(folder / "a.npy", np.array([Trap()])),
            )
        ):
            (folder := tmp_path / str(number)).mkdir()
            write(folder)
            with raises(ValueError, "pickle is never loaded"):
                pu.open_dataset(folder)
        assert not (tmp_path / "loaded").exists()

    def test_encrypted_chunks_and_items_of_another_type(self, tmp_path):
        foreign.litdata(tmp_path, [[np.arange(3, dtype="i4"), np.arange(3, dtype="i8")]], bare=True)
        with raises(ValueError, "chunk-0-0.bin", "9 tokens", "counts 6"):
            pu.open_dataset(tmp_path)
        edit_index(tmp_path, lambda index: index["config"].update(encryption={"level": "chunk"}))
        with raises(ValueError, "encrypted"):
            pu.open_dataset(tmp_path)

    @pytest.mark.parametrize("name", ["mds zstd:7", "mds snappy"])
    def test_a_lying_size_allocates_nothing(self, tmp_path, name):
        VARIANTS[name].make(tmp_path)
        edit_index(tmp_path, lambda index: index["shards"][0]["raw_data"].update(bytes=2**32 - 1))
        pool = pa.default_memory_pool()
        before = pool.total_bytes_allocated()
        tracemalloc.start()
        try:
            with raises(ValueError, "shard.00000.mds", "does not unpack"):
                pu.open_dataset(tmp_path)
            assert tracemalloc.get_traced_memory()[1] + pool.total_bytes_allocated() - before < 2**25
        finally:
            tracemalloc.stop()

    @pytest.mark.parametrize("row", [None, [1, None]])
    def test_a_null(self, tmp_path, row):
        pq.write_table(pa.table({"t": [[1], [2], row]}), tmp_path / "a.parquet", row_group_size=2)
        with raises(ValueError, "a.parquet", "null", "row 2"):
            pu.open_dataset(tmp_path)

    def test_a_negative_id(self, tmp_path):
        foreign.mds(tmp_path, [[np.array([1, 2], "i4"), np.array([3, -100], "i4")]])
        at = (tmp_path / "shard.00000.mds").read_bytes().index(struct.pack("<i", -100))
        with raises(ValueError, "shard.00000.mds", f"-100 at token 3 (byte {at})"):
            list(pu.Loader(tmp_path, seq_len=3, batch_size=1, backend="mmap"))

    def test_vortex_without_its_library(self, tmp_path, monkeypatch):
        shutil.copy(FIXTURES / "vortex_list_int32/data/part-0.vortex", tmp_path)
        monkeypatch.setitem(sys.modules, "vortex", None)
        with raises(ImportError, "part-0.vortex", "vortex-data"):
            pu.open_dataset(tmp_path)


FUZZED = ["megatron sentences", "llmc gpt-2", "datatrove", "olmo", "npy rows", "mds", "mds any type", "mds snappy"]
FUZZED += ["litdata tokens", "litdata tensor", "litdata framed", "litdata items", "litdata arrow", "arrow zstd"]


@pytest.mark.parametrize("name", FUZZED)
def test_mutations_give_our_error_or_data_that_agrees_with_itself(tmp_path, name):
    """A changed token cannot be noticed, so what opens is compared with itself: documents, reads and an engine."""
    case, rng, refused = VARIANTS[name], random.Random(name), 0
    case._replace(length=12, empty=False).make(tmp_path, 6)
    files, config = contents(tmp_path), small_ring(pu.Config(backend="mmap"))
    for _ in range(count := cases(100, quick=50)):
        file = rng.choice(sorted(name for name in files if files[name]))
        bad, at = bytearray(files[file]), rng.randrange(rng.choice([min(64, len(files[file])), len(files[file])]))
        new = rng.choice(
            [bytes([bad[at] ^ 1 << rng.randrange(8)]), b"\xff" * 4, b"\0", b"9", b"-", b"\xff\xff\xff\x7f"]
        )
        bad[at : at + len(new)] = new
        overwrite(tmp_path / file, bad[:at] if rng.random() < 0.1 else bad)
        try:
            dataset = pu.open_dataset(tmp_path)
            tokens = dataset.read(0, dataset.num_tokens).tolist()
            if dataset.num_documents is not None:
                assert [token for doc in all_documents(dataset) for token in doc] == tokens
            with pu.Loader(dataset, seq_len=len(tokens), batch_size=1, output="tokens", config=config) as loader:
                assert loader.batch_at(0).tolist() == [tokens]
        except pu.PlastError:
            refused += 1
        overwrite(tmp_path / file, files[file])
    assert refused > 0.15 * count
