"""`Dataset.origin`. Each text here spells the file and the row that it is written to."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import TESTS, pretokenize, raises, texts_of, write_jsonl
from inline import inline_jobs  # noqa: F401

import plast_uring as pu
from plast_uring.cli import main
from plast_uring.prepare import shuffle, units


def json_lines(name, count):
    """With blank lines, bad rows and empty documents among them."""
    odd = {0: "", 1: "{broken", 2: '{"text": ""}'}
    return "".join(odd.get(row % 11, json.dumps({"text": f"{name} {row}"})) + "\n" for row in range(3, count + 3))


def write_corpus(folder):
    (folder / "deep").mkdir(parents=True)
    (folder / "a.jsonl").write_text('{"text": "a.jsonl 1"}\n\n' + json_lines("a.jsonl", 900))
    packed = '{"text": "deep/b.jsonl.gz 1"}\n\n' + json_lines("deep/b.jsonl.gz", 50)
    (folder / "deep/b.jsonl.gz").write_bytes(gzip.compress(packed.encode()))
    texts = [None if row % 7 == 0 else f"c.parquet {row}" for row in range(1, 400)]
    pq.write_table(pa.table({"text": texts}), folder / "c.parquet", row_group_size=50)
    (folder / "d.csv").write_text('id,text\n1,d.csv 2\n\n2,"d.csv 4\nand on"\n3,d.csv 6\n')
    (folder / "e.json").write_text('[{"text": "e.json 1"},\n {"text": 5},\n {"text": "e.json 3"}]')
    (folder / "f.txt").write_text("\nf.txt 2\nand on\n\n\nf.txt 6\n")
    return folder


def check(data, count=None):
    spelled = [text.split() for text in texts_of(data)]
    assert [data.origin(i) for i in range(len(spelled))] == [{"file": own[0], "row": int(own[1])} for own in spelled]
    assert count in (None, len(spelled))


@pytest.mark.parametrize("seed", [None, 3])
def test_every_document_knows_its_row(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(units, "unit_bytes", lambda total: 4000)  # so that units begin in the middle of files
    monkeypatch.setattr(shuffle, "held_bytes", lambda total: 30_000)
    options = {"on_error": "skip", "document_per": "paragraph", "shard_size": 3000, "shuffle_documents": seed}
    data = pretokenize(write_corpus(tmp_path / "in"), tmp_path / "out", **options)
    check(data, 657 + 39 + 342 + 3 + 2 + 2)
    more = write_jsonl(tmp_path / "g.jsonl", ["g.jsonl 1", "", "g.jsonl 3"])
    grown = pretokenize(more, tmp_path / "out", append=True, **options | {"shuffle_documents": None})
    check(grown, data.num_documents + 2)
    check(grown.split(3, 1, seed=0)[1])
    assert main(["verify", str(tmp_path / "out")]) == 0


def test_an_iterable_counts_its_items(tmp_path):
    data = pretokenize(iter(["a", "", "b"]), tmp_path)
    assert [data.origin(i) for i in (0, 1)] == [{"file": "the iterable", "row": row} for row in (1, 3)]


def test_a_step_shows_it_also_at_a_url(tmp_path, site, capsys):
    pretokenize(write_jsonl(tmp_path / "a.jsonl", ["", "a.jsonl 2"]), tmp_path / "out")
    check(pu.open_dataset(url := site.put(tmp_path / "out")))
    assert main(["inspect", url, "--step=0", "--seq-len=4", "--batch-size=1"]) == 0
    assert "from row 2 of a.jsonl" in capsys.readouterr().out


def test_it_is_never_guessed(tmp_path):
    for name in "ab":
        data = pretokenize(write_jsonl(tmp_path / f"{name}.jsonl", [name]), tmp_path / name)
    path = tmp_path / "b/shard_00000.origins"
    path.write_bytes(path.read_bytes().replace(b"b.jsonl", b"cc.jsonl"))
    with raises(ValueError, path, "damaged"):
        data.origin(0)
    path.write_bytes((tmp_path / "a/shard_00000.origins").read_bytes())
    with raises(ValueError, path, "another shard"):
        data.origin(0)
    with raises(ValueError, "0.1.0", "pretokenize again"):
        pu.open_dataset(TESTS / "releases/0.1.0/tokens").origin(0)
    assert pu.open_dataset(TESTS / "releases/0.1.0/table").origin(31) == {"file": "part-1.parquet", "row": 2}
