"""`plast-uring index`, and Zephon's index."""

import gzip
import io
import json
import os
import random
import shutil

import foreign
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from effort import cases
from helpers import FIXTURES, contents, pretokenize, raises, texts_of, write_jsonl
from tools import overwrite

import plast_uring as pu
from plast_uring import cli
from plast_uring.files import File
from plast_uring.formats.tables import offline_index, scan_file, token_scan
from plast_uring.tools import json_lines

DOCUMENTS = foreign.documents(30)
WRITERS = {"parquet": foreign.parquet, "arrow": foreign.arrow, "vortex": foreign.vortex}


def index(capsys, folder, *flags):
    assert cli.main(["index", str(folder), "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)["indexes"]


def indexed(capsys, folder, format="parquet", documents=DOCUMENTS):
    folder.mkdir(exist_ok=True)
    WRITERS[format](folder, foreign.in_shards(documents))
    return index(capsys, folder)


def documents_of(source, **options):
    dataset = pu.open_dataset(source, **options)
    return [dataset.document(i).tolist() for i in range(dataset.num_documents)]


def lists(documents):
    return [doc.tolist() for doc in documents]


def zephon(folder, names):
    shards = [{"basename": name, "bytes": (folder / name).stat().st_size, "num_rows": 1} for name in names]
    (folder / "index.json").write_text(json.dumps({"format_version": 1, "shards": shards}))


@pytest.mark.parametrize("format", WRITERS)
def test_opening_reads_the_index_alone(tmp_path, capsys, monkeypatch, format):
    (summary,) = indexed(capsys, tmp_path, format)
    counts = {"files": 3, "rows": 30, "tokens": sum(map(len, DOCUMENTS))}
    assert summary == {"index": f"{tmp_path}/plast_uring.index", "format": format, "column": "input_ids", **counts}
    opened = []
    with monkeypatch.context() as patch:
        for name in ("read", "mapped", "for_arrow", "local_path"):
            method = getattr(File, name)
            patch.setattr(File, name, lambda f, *a, method=method: opened.append(f.path) or method(f, *a))
        assert pu.open_dataset(tmp_path).num_documents == 30
    assert opened == [summary["index"]]
    monkeypatch.setattr(token_scan, "scan", lambda *a: pytest.fail("scanned"))
    assert documents_of(tmp_path) == lists(DOCUMENTS)
    assert documents_of(tmp_path / "*[12].*") == lists(DOCUMENTS[10:])


@pytest.mark.parametrize("format", WRITERS)
def test_a_copy_with_its_index_is_the_same_data(tmp_path, capsys, monkeypatch, format):
    indexed(capsys, tmp_path / "a", format)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    (tmp_path / "a" / offline_index.NAME).unlink()
    fingerprint = pu.open_dataset(tmp_path / "a")._source.fingerprint
    if format != "arrow":
        monkeypatch.setattr(token_scan, "scan", lambda *a: pytest.fail("scanned"))
    assert pu.open_dataset(tmp_path / "b")._source.fingerprint == fingerprint
    assert documents_of(tmp_path / "b") == lists(DOCUMENTS)


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("change", ["rewritten", "same size", "added", "removed"])
def test_a_stale_index_is_noticed(tmp_path, capsys, format, change):
    indexed(capsys, tmp_path, format)
    shards, first = foreign.in_shards(DOCUMENTS), min(tmp_path.glob(f"*.{format}"))
    status = first.stat()
    if change == "removed":
        first.unlink()
        del shards[0]
    else:
        edits = {"rewritten": [shards[1], *shards[1:]], "added": [*shards, shards[0]]}
        WRITERS[format](tmp_path, shards := edits.get(change, [shards[0][::-1], *shards[1:]]))
        os.utime(first, ns=(status.st_atime_ns, status.st_mtime_ns))
    expected = [doc for shard in shards for doc in lists(shard)]
    with pytest.warns(RuntimeWarning, match="plast_uring.index is stale"):
        assert documents_of(tmp_path) == expected
    index(capsys, tmp_path)
    assert documents_of(tmp_path) == expected


def test_a_change_that_the_samples_miss_gives_no_wrong_token(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(offline_index, "_SAMPLE_BYTES", 4)
    before, after = [np.array([1, 2]), np.array([3])], [np.array([1]), np.array([2, 3])]
    for format in ("parquet", "arrow"):
        indexed(capsys, tmp_path / format, format, before * 3)
        WRITERS[format](tmp_path / format, [after])
    assert documents_of(tmp_path / "arrow")[:2] == lists(after)
    with raises(ValueError, "part-0.parquet", "plast-uring index"):
        documents_of(tmp_path / "parquet")


def test_a_mutated_index_gives_our_error_or_the_right_documents(tmp_path, capsys):
    indexed(capsys, tmp_path, "arrow")
    path, rng = tmp_path / offline_index.NAME, random.Random(0)
    good = path.read_bytes()
    for _ in range(150):
        bad = bytearray(good)
        bad[rng.randrange(len(bad))] ^= 1 << rng.randrange(8)
        overwrite(path, bad[: rng.choice([None] * 9 + [rng.randrange(len(bad))])])
        with raises(ValueError, path, "plast-uring index"):
            documents_of(tmp_path)


def test_a_newer_index_is_refused(tmp_path, capsys):
    indexed(capsys, tmp_path)
    (tmp_path / offline_index.NAME).write_bytes(b"PLASTIDX\2" + bytes(40))
    with raises(ValueError, "plast_uring.index", "version 2", "Upgrade"):
        pu.open_dataset(tmp_path)


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_an_index_that_lies_under_right_checksums(tmp_path, capsys, format):
    indexed(capsys, tmp_path, format)
    path, rng, refused = tmp_path / offline_index.NAME, random.Random(0), 0
    content = np.frombuffer(path.read_bytes(), np.uint8)
    about = scan_file.parse(content)
    for _ in range(count := cases(150, quick=75)):
        results = [
            scan_file.Scan(dict(e), {name: scan_file.array(content, e, name, True) for name in e["arrays"]})
            for e in about["files"]
        ]
        facts, arrays = rng.choice(results)
        if rng.random() < 0.5:
            facts[rng.choice(sorted(facts.keys() - {"sample", "stamp"}))] = rng.choice(
                [-1, 2**47, 2**63, "../a", None, [3]]
            )
        else:
            array = arrays[rng.choice(sorted(arrays))]
            array[rng.randrange(len(array))] = rng.choice([-1, 2**40, 2**63 - 1, -(2**63)])
        scan_file.write(file := io.BytesIO(), about, results)
        overwrite(path, file.getvalue())
        try:
            assert documents_of(tmp_path) == lists(DOCUMENTS)
        except pu.PlastError:
            refused += 1
    assert refused > count * 2 / 3


def test_splits_and_columns(tmp_path, capsys):
    for value, name in enumerate(("train", "test")):
        pq.write_table(pa.table({"a": [[value]], "b": [[value + 5]]}), tmp_path / f"{name}.parquet")
    assert cli.main(["index", str(tmp_path)]) == 1 and "several columns" in capsys.readouterr().err
    assert sorted(contents(tmp_path)) == ["test.parquet", "train.parquet"]
    assert index(capsys, tmp_path, "--column", "b")[0]["files"] == 2
    assert [documents_of(tmp_path, split="test", column=column) for column in "ab"] == [[[1]], [[6]]]
    with raises(ValueError, "column="):
        pu.open_dataset(tmp_path, split="test")


def test_each_splits_folder_gets_an_index(tmp_path, capsys):
    for name in ("train", "test"):
        shutil.copytree(FIXTURES / "arrow_hf_save_to_disk/data", tmp_path / name)
    assert cli.main(["index", str(tmp_path)]) == 0
    assert capsys.readouterr().out.count("3 arrow file(s), 60 rows, 4,806 tokens in column 'input_ids'") == 2


@pytest.mark.parametrize("name", ["jsonl_zephon_index", "parquet_text_zephon_index", "vortex_text"])
def test_text_is_indexed_by_rows_beside_zephons_index(tmp_path, capsys, name):
    folder = shutil.copytree(FIXTURES / name / "data", tmp_path / "in")
    before = contents(folder)
    (summary,) = index(capsys, folder)
    assert (summary["files"], summary["rows"], summary["tokens"]) == (3, 60, None)
    assert before.items() < contents(folder).items()
    assert pretokenize(folder, tmp_path / "out").num_documents == 59


def test_the_index_of_json_lines_has_their_rows(tmp_path, capsys, monkeypatch):
    text = b'\xef\xbb\xbf{"text": "a"}\r\n\r\n \n{"text": "b"}\n{"text": "c"}'
    (folder := tmp_path / "in").mkdir()
    (folder / "a.jsonl").write_bytes(text)
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(text + b"\n"))
    index(capsys, folder)
    with monkeypatch.context() as patch:
        patch.setattr(json_lines.LinesTable, "_lines", None)
        assert pu.Inspector(folder).summary()["rows"] == 6
        about = scan_file.parse(np.fromfile(path := folder / offline_index.NAME, np.uint8))
        with path.open("wb") as file:  # as 0.1.0 wrote it, with the place of each row
            scan_file.write(file, about, [scan_file.Scan(e, {"rows": np.array([0, 22, 36])}) for e in about["files"]])
        assert pu.Inspector(folder).summary()["rows"] == 6
    write_jsonl(folder / "c.jsonl", ["d"])
    with pytest.warns(RuntimeWarning, match="c.jsonl is not in it"):
        assert texts_of(pretokenize(folder, tmp_path / "out")) == [*"abcabcd"]


@pytest.mark.parametrize(
    ("place", "words"),
    [("mds_text/data", "needs no index"), ("megatron_int32/data", "needs no index"), (".", "no files"), ("x", "Check")],
)
def test_what_takes_no_index(capsys, place, words):
    assert cli.main(["index", str(FIXTURES / place)]) == 1
    assert words in capsys.readouterr().err


def test_zephons_index_gives_the_order_and_must_fit(tmp_path):
    (tokens := tmp_path / "tokens").mkdir()
    foreign.parquet(tokens, [[np.array([value])] for value in range(11)])
    zephon(tokens, sorted(os.listdir(tokens)))
    assert documents_of(tokens)[:4] == [[0], [1], [10], [2]]
    for number in (2, 10):
        write_jsonl(tmp_path / f"text/{number}.jsonl", [str(number)])
    zephon(tmp_path / "text", ["10.jsonl", "2.jsonl"])
    assert texts_of(pretokenize(tmp_path / "text", tmp_path / "out")) == ["10", "2"]
    write_jsonl(tmp_path / "text/2.jsonl", ["longer"])
    with raises(ValueError, "index.json is stale", "2.jsonl has another size"):
        pretokenize(tmp_path / "text", tmp_path / "other")
    (tokens / "part-3.parquet").rename(tokens / "new.parquet")
    with raises(ValueError, "index.json is stale", "new.parquet is not in it"):
        pu.open_dataset(tokens)
    (tokens / "new.parquet").unlink()
    with raises(ValueError, "index.json is stale", "part-3.parquet is gone"):
        pu.open_dataset(tokens)
