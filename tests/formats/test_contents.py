"""What is taken for tokens and documents: ordinary data opens, and nothing else passes for it."""

import bz2
import gzip
import io
import itertools
import lzma
import pickle
import struct
import tarfile
import zipfile

import foreign
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import raises
from reading import read
from variants import VARIANTS

import plast_uring as pu
from plast_uring.cli import main
from plast_uring.formats.layout import made

IDS = np.random.default_rng(0).integers(0, 50_000, 600)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"ab" * 32 + b"\nsize 200000000\n"


def documents_of(data):
    return [data.document(i).tolist() for i in range(data.num_documents)]


def assert_loads(data, documents, seq_len=7, **options):
    """Each shuffled row has the tokens, positions and masked targets that these documents call for."""
    tokens = np.concatenate(documents)
    starts = np.concatenate([np.arange(len(document)) == 0 for document in documents])
    fields, seen = ["sample_ids", "input_ids", "position_ids"], []
    with pu.Loader(data, seq_len=seq_len, batch_size=1, output=fields, **options) as loader:
        for batch in loader:
            seen.append(first := int(batch["sample_ids"][0]) * seq_len)
            assert batch["input_ids"][0].tolist() == tokens[first : first + seq_len].tolist()
            columns = np.arange(seq_len)
            positions = columns - np.maximum.accumulate(columns * starts[first : first + seq_len])
            assert batch["position_ids"][0].tolist() == positions.tolist()
    assert sorted(seen) == list(range(0, len(tokens) - seq_len + 1, seq_len))


def archived(kind, content):
    if kind == "zip":
        with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
            archive.writestr("a.bin", content)
    else:
        with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
            archive.addfile(tarfile.TarInfo("a.bin"), io.BytesIO())
    return out.getvalue()


NO_TOKENS = {
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zstd": foreign.zstd,
    "zip": lambda content: archived("zip", content),
    "tar": lambda content: archived("tar", content),
    "pickle": pickle.dumps,
    "git lfs pull": lambda content: POINTER,
    "web page": lambda content: b"<!DOCTYPE html><title>404</title>",
    "Arrow stream": lambda content: foreign.ipc_bytes(pa.table({"a": [1]}), False),
    "safetensors": lambda content: struct.pack("<Q", 8) + b'{"a": 1}' + content,
    "lit-gpt": lambda content: b"LITPKDS" + struct.pack("<QBQ", 1, 8, 600) + content,
}


class TestBareTokens:
    @pytest.mark.parametrize("kind", NO_TOKENS)
    @pytest.mark.parametrize("name", ["{}.bin", "pretokenized_shard_{}.bin", "{}.npy", "{}.ds"])
    def test_what_begins_as_something_else_is_refused(self, tmp_path, name, kind):
        content = IDS.astype("u4").tobytes()
        for number in range(20):
            (tmp_path / name.format(number)).write_bytes(NO_TOKENS[kind](content) if number == 10 else content)
        with raises(ValueError, name.format(10), kind):
            pu.open_dataset(tmp_path, dtype="uint32")
        (tmp_path / name.format(10)).write_bytes(content)
        assert pu.open_dataset(tmp_path, dtype="uint32").num_tokens == 20 * len(IDS)

    def test_a_pointer_is_found_among_many_files_and_in_any_format(self, tmp_path):
        for number in range(300):
            (tmp_path / f"{number}.bin").write_bytes(POINTER if number == 150 else IDS.astype("u2").tobytes())
        with raises(ValueError, "150.bin", "git lfs pull"):
            pu.open_dataset(tmp_path, dtype="uint16")
        for name, pattern in (("megatron u2", "*1.bin"), ("megatron u2", "*1.idx"), ("parquet", "*1.*"), ("npy", "1*")):
            VARIANTS[name].make(folder := tmp_path / f"{name}{len(pattern)}{pattern[-1] == 'x'}")
            next(folder.glob(pattern)).write_bytes(POINTER)
            with raises(ValueError, "git lfs pull"):
                pu.open_dataset(folder)

    def test_ids_that_resemble_a_signature(self, tmp_path):
        np.array([0x8B1F, 262, 13], "u2").tofile(path := tmp_path / "a.bin")
        assert pu.open_dataset(path, dtype="uint16").read(0, 3).tolist() == [0x8B1F, 262, 13]
        np.array([0x8B1F, 8, 13], "u2").tofile(path)
        with raises(ValueError, "gzip", "format='raw'"):
            pu.open_dataset(path, dtype="uint16")
        assert pu.open_dataset(path, dtype="uint16", format="raw").read(0, 3).tolist() == [0x8B1F, 8, 13]

    @pytest.mark.parametrize(("stored", "given"), list(itertools.permutations(["uint16", "uint32", "int64"], 2)))
    @pytest.mark.parametrize("name", ["a.bin", "a.npy", "a.ds", "mds"])
    def test_a_wrong_width_gives_a_warning_with_the_right_one(self, tmp_path, name, stored, given):
        if name == "mds":
            foreign.mds(tmp_path, [[IDS.astype(stored)]], encoding="bytes")
        else:
            IDS.astype(stored).tofile(tmp_path / name)
        for _ in ("scanned", "from the cache"):
            with pytest.warns(RuntimeWarning, match=f"Pass dtype='{stored}'"):
                pu.open_dataset(tmp_path, dtype=given)
        assert pu.open_dataset(tmp_path, dtype=stored).read(0, len(IDS)).tolist() == IDS.tolist()


def test_the_chunks_of_lit_gpt(tmp_path):
    for number, part in enumerate(np.split(IDS.astype("u2"), 2)):
        head = b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(part))
        (path := tmp_path / f"train_slim_0_{number:010d}.bin").write_bytes(head + part.tobytes())
    for options in ({}, {"dtype": "uint16"}):
        data = pu.open_dataset(tmp_path, **options)
        assert data.read(0, data.num_tokens).tolist() == IDS.tolist()
    path.write_bytes(path.read_bytes()[:-2])
    with raises(ValueError, path.name, "300 uint16 tokens"):
        pu.open_dataset(tmp_path)


def test_the_merged_index_of_gpt_neox(tmp_path):
    foreign.megatron(tmp_path, [documents := foreign.documents(9)])
    index = (path := tmp_path / "v1.2_0.idx").read_bytes()
    path.write_bytes(index[:26] + struct.pack("<Q", 1) + index[34 : -8 * 9])
    data = pu.open_dataset(tmp_path)
    assert documents_of(data) == [document.tolist() for document in documents]
    assert_loads(data, documents)


def test_the_labels_of_gpt_neox_are_no_tokens(tmp_path):
    for key, ids in (("text", [5, 6, 7, 8]), ("label", [-100, -100, 7, 8])):
        foreign.megatron(tmp_path, [[np.array(ids, "i4")]])
        for path in list(tmp_path.glob("v1.2_0.*")):
            path.rename(tmp_path / f"sft_{key}_document{path.suffix}")
    with pytest.warns(RuntimeWarning, match="sft_label_document"):
        data = pu.open_dataset(tmp_path)
    assert documents_of(data) == [[5, 6, 7, 8]]


class TestParts:
    @staticmethod
    def write(folder, cuts, pieces=1):
        foreign.megatron(folder, [documents := foreign.documents(12, "u2")], pieces)
        whole = (folder / "v1.2_0.bin").read_bytes()
        (folder / "v1.2_0.bin").unlink()
        for n, (start, stop) in enumerate(itertools.pairwise([0, *cuts, len(whole)])):
            (folder / f"v1.2_0-{n:05d}-of-{len(cuts):05d}.bin").write_bytes(whole[start:stop])
        return documents

    @pytest.mark.parametrize("cuts", [[600], [100, 200, 200, 681], [2, 1301]])
    @pytest.mark.parametrize("pieces", [1, 2])
    def test_documents_stay_whole_wherever_the_cuts_fall(self, tmp_path, config, cuts, pieces):
        documents = self.write(tmp_path, cuts, pieces)
        for source in (tmp_path, tmp_path / "v1.2_0", tmp_path / "*"):
            data = pu.open_dataset(source)
            assert documents_of(data) == [document.tolist() for document in documents]
        assert_loads(pickle.loads(pickle.dumps(data)), documents, config=config)

    def test_the_order_is_that_of_the_whole_file(self, tmp_path):
        foreign.megatron(tmp_path, [foreign.documents(12, "u2")])
        orders = []
        for _ in ("whole", "in parts"):
            with pu.Loader(tmp_path, seq_len=4, batch_size=2, output=["sample_ids"]) as loader:
                orders.append(([batch["sample_ids"].tolist() for batch in loader], loader.state_dict()["shuffle"]))
            self.write(tmp_path, [100, 301])
        assert orders[0] == orders[1]

    @pytest.mark.parametrize(("lost", "error"), [(0, "calls for"), (1, "part 1 of"), (2, "calls for")])
    def test_a_lost_part(self, tmp_path, lost, error):
        self.write(tmp_path, [100, 200])
        (tmp_path / f"v1.2_0-{lost:05d}-of-00002.bin").unlink()
        with raises(pu.PlastError, "v1.2_0.bin", error):
            pu.open_dataset(tmp_path)


@pytest.mark.parametrize("name", ["parquet", "arrow stream", "arrow zstd", "mds any type", "mds regular"])
def test_columns_of_different_widths(tmp_path, monkeypatch, name):
    monkeypatch.setattr(made, "_BLOCK_TOKENS", 50)
    documents = foreign.documents(18, length=12 if name == "mds regular" else None)
    documents[-1] = documents[-1] + 100_000
    types = ["u2", "i8", "i4"]
    shards = [
        [own.astype(dtype) for own in part] for part, dtype in zip(foreign.in_shards(documents), types, strict=True)
    ]
    variant = VARIANTS.get(name) or VARIANTS["mds any type"]._replace(options={"encoding": "ndarray", "others": False})
    variant.write(tmp_path, shards, **variant.options)
    folders = [tmp_path / f".{dtype}" for dtype in types]
    for folder, shard in zip(folders, shards, strict=True):
        folder.mkdir()
        variant.write(folder, [shard], **variant.options)
    for source in (tmp_path, folders):
        data = pu.open_dataset(source)
        assert data.dtype == "int64"
        assert documents_of(data) == [document.tolist() for document in documents]
    assert_loads(pickle.loads(pickle.dumps(data)), documents)


@pytest.mark.parametrize("empty", ['{"version": 2, "shards": []}', '{"chunks": [], "config": null}'])
def test_a_part_whose_writer_got_no_rows(tmp_path, empty):
    for name in ("0", "1", "2"):
        (tmp_path / name).mkdir()
    (tmp_path / "1/index.json").write_text(empty)
    for name in ("0", "2"):
        if "shards" in empty:
            rows = [{"text": name.encode(), "ids": foreign.mds_array(np.array([7], "i4"), "ndarray:int32")}]
            foreign.mds_rows(tmp_path / name, [rows], {"text": "str", "ids": "ndarray:int32"})
        else:
            rows = [{"text": name.encode(), "ids": np.array([7], "i4").tobytes()}]
            foreign.litdata_rows(tmp_path / name, [rows], {"text": "str", "ids": "no_header_tensor:16"})
    for source in (tmp_path, tmp_path / "*"):
        assert (read(source), documents_of(pu.open_dataset(source))) == (["0", "2"], [[7], [7]])
    assert pu.Inspector(tmp_path).summary()["tokens"] == 2
    with raises(ValueError, "1/index.json lists no shards"):
        pu.open_dataset(tmp_path / "1")


def test_rows_that_trl_has_packed(tmp_path):
    def write(lengths):
        rows = {"input_ids": [[1, 2, 3, 4, 5], [], [6, 7, 8]], "seq_lengths": lengths}
        pq.write_table(pa.table(rows), tmp_path / "train.parquet", row_group_size=2)

    write([[3, 2], [], [1, 2]])
    data, documents = pu.open_dataset(tmp_path), [[1, 2, 3], [4, 5], [6], [7, 8]]
    assert documents_of(data) == documents
    assert_loads(data, documents, seq_len=4)
    main(["index", str(tmp_path)])
    assert documents_of(pu.open_dataset(tmp_path, column="input_ids")) == documents
    (tmp_path / "plast_uring.index").unlink()
    for lengths, row in (([[3, 2], [], [1, 1]], 2), ([[6, -1], [], [3]], 0)):
        write(lengths)
        with raises(ValueError, "seq_lengths", f"row {row}", "train.parquet"):
            pu.open_dataset(tmp_path)


class TestSeparatorFirst:
    @pytest.fixture
    def documents(self, tmp_path):
        documents = [np.append(50256, own).astype("u2") for own in foreign.documents(25)]
        foreign.llmc(tmp_path, [[part] for part in np.array_split(np.concatenate(documents), 3)])
        return documents

    @pytest.mark.parametrize("seq_len", [1, 7, 200])
    def test_positions_restart_on_it(self, tmp_path, documents, seq_len):
        assert_loads(pu.open_dataset(tmp_path, bos=50256), documents, seq_len)

    @pytest.mark.parametrize("packing", ["concat", "best_fit"])
    def test_all_fields_are_as_with_an_index(self, tmp_path, documents, packing):
        (indexed := tmp_path / ".indexed").mkdir()
        foreign.megatron(indexed, [documents])
        options = {"output": ["inputs", "targets", "position_ids"], "mask_boundaries": True, "packing": packing}
        batches = []
        for data in (pu.open_dataset(tmp_path, bos=50256), pu.open_dataset(indexed)):
            with pu.Loader(data, seq_len=5, batch_size=2, pad_id=0, **options) as loader:
                batches.append([{name: own.tolist() for name, own in batch.items()} for batch in loader])
        assert batches[0] == batches[1]

    def test_splits_and_tools_cut_before_it(self, tmp_path, documents):
        data = pu.open_dataset(tmp_path, bos=50256)
        for part in (*data.split(0.5, 0.5), *data.split(0.5, 0.5, seed=0)):
            assert part.read(0, 1)[0] == 50256
        assert pu.Inspector(tmp_path, bos=50256).document(3)["ids"] == documents[3].tolist()
        main(["convert", str(tmp_path), str(tmp_path / ".out"), "--bos", "50256", "--to", "plast_uring"])
        assert documents_of(pu.open_dataset(tmp_path / ".out")) == [document.tolist() for document in documents]
        with raises(ValueError, "both 50256"):
            pu.open_dataset(tmp_path, bos=50256, eos=50256)
