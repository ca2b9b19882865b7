"""URLs as the input and the output of pretokenize."""

import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import FIXTURES, contents, pretokenize, raises, texts_of, write_jsonl
from servers import on

import plast_uring as pu
from plast_uring import cli
from plast_uring.text import corpus, finding
from plast_uring.tools.convert import convert


def some_texts(count, length=40, seed=0):
    return [random.Random(seed * count + i).randbytes(length).hex() for i in range(count)]


@on("s3", "hub", "http", "memory")
def test_a_remote_corpus_gives_the_dataset_of_its_local_copy(site, tmp_path):
    folder, texts = tmp_path / "corpus", some_texts(900, 2000)
    write_jsonl(folder / "part 2.jsonl", texts[:600])
    packed = write_jsonl(tmp_path / "plain", texts[600:700]).read_bytes()
    (folder / "part 10.jsonl.gz").write_bytes(gzip.compress(packed, 1))
    (folder / "sub").mkdir()
    pq.write_table(pa.table({"text": texts[700:800]}), folder / "sub/a.parquet", row_group_size=30)
    with pa.ipc.new_stream(folder / "sub/b.arrow", (table := pa.table({"text": texts[800:]})).schema) as writer:
        writer.write_table(table)
    (folder / "README.md").write_text("no part of it")
    data = pretokenize(site.put(folder), tmp_path / "remote", storage_options=site.options, workers=2)
    assert texts_of(data) == texts
    pretokenize(folder, tmp_path / "local")
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")


@pytest.mark.parametrize("name", ["mds_text", "litdata_text_arrow", "jsonl_zephon_index", "parquet_text_zephon_index"])
def test_indexed_text_is_read_from_a_url(site, tmp_path, name):
    remote = pretokenize(site.put(FIXTURES / name / "data"), tmp_path / "remote")
    assert texts_of(remote) == texts_of(pretokenize(FIXTURES / name / "data", tmp_path / "local"))


@on()
def test_globs_match_as_they_do_on_disk(site, tmp_path):
    for name in ("a/2.jsonl", "a/10.jsonl", "a/.hidden.jsonl", "a/deep/1.jsonl", "b/1.jsonl", "b/1.txt", "top.jsonl"):
        write_jsonl(tmp_path / name, [name])
    url = site.put(tmp_path)
    for pattern in ("*.jsonl", "*/*.jsonl", "**/*.jsonl", "a/**", "[b]/1.*"):
        local = [path[len(str(tmp_path)) :] for path in finding.find(f"{tmp_path}/{pattern}", "/none")[0]]
        assert [path[len(url) :] for path in finding.find(f"{url}/{pattern}", "/none", site.options)[0]] == local
    with raises(FileNotFoundError, "no file matches", f"{url}/*.csv"):
        finding.find(f"{url}/*.csv", "/none", site.options)


def test_only_the_text_column_of_parquet_is_fetched(site, tmp_path):
    texts = some_texts(400, 2000)
    table = pa.table({"other": some_texts(400, 16000, 1), "text": texts})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=100, compression="none")
    (path,) = finding.find(site.put(tmp_path / "a.parquet", "a.parquet"), "/none")[0]
    assert list(corpus.documents(corpus.examine(path, corpus.Reading()))) == texts
    assert sum(request.bytes for request in site.proxy.take()) < (tmp_path / "a.parquet").stat().st_size / 4


@on("s3", "http")
def test_text_that_is_replaced_while_it_is_read_is_an_error(site, tmp_path):
    url = site.put(write_jsonl(tmp_path / "a", some_texts(1000, 1000)), "a.jsonl")
    file = corpus.examine(finding.find(url, "/none", site.options)[0][0], corpus.Reading())
    site.put(write_jsonl(tmp_path / "a", some_texts(1000, 1000, 1)), "a.jsonl")
    with raises(ValueError, url, "replaced"):
        list(corpus.documents(file))


@on("s3", "hub", "memory")
def test_a_url_takes_a_dataset_as_a_folder_does(site, tmp_path):
    one, two = write_jsonl(tmp_path / "one.jsonl", some_texts(30)), write_jsonl(tmp_path / "two.jsonl", ["more"])
    for inputs, options in [(one, {"shard_size": 2000}), ([one, two], {"append": True}), (two, {"overwrite": True})]:
        remote = pretokenize(inputs, f"{site.url}/out", storage_options=site.options, **options)
        assert texts_of(remote) == texts_of(pretokenize(inputs, tmp_path / "out", **options))
        assert site.contents("out") == contents(tmp_path / "out")
    site.proxy and site.proxy.take()
    pretokenize(two, f"{site.url}/out", storage_options=site.options)
    assert not site.proxy or {request.method for request in site.proxy.take()} <= {"GET", "HEAD"}
    with raises(FileExistsError, f"{site.url}/out", "overwrite"):
        pretokenize(one, f"{site.url}/out", storage_options=site.options)
    site.put(one, "theirs/train.bin")
    with raises(FileExistsError, f"{site.url}/theirs", "train.bin"):
        pretokenize(one, f"{site.url}/theirs", storage_options=site.options)


@on("s3")
def test_the_manifest_comes_last_and_a_failed_upload_goes_on(site, tmp_path, monkeypatch):
    monkeypatch.setenv("PLAST_URING_FETCH_RETRIES", "0")
    old, texts = write_jsonl(tmp_path / "old.jsonl", ["old"]), some_texts(30)
    new, url = write_jsonl(tmp_path / "new.jsonl", texts), f"{site.url}/out"
    options = {"storage_options": site.options, "shard_size": 2000}
    pretokenize(old, url, **options)
    site.proxy.fault = lambda request: 503 if request.method == "PUT" and "00001.bin" in request.target else None
    with raises(OSError, f"{url}/shard_00001.bin", "503"):
        pretokenize(new, url, overwrite=True, **options)
    with raises(ValueError, "unfinished"):
        pu.open_dataset(url, storage_options=site.options)
    site.proxy.fault = lambda request: None
    assert texts_of(pretokenize(new, url, **options)) == texts
    assert [request.target for request in site.proxy.take() if request.method == "PUT"][-1].endswith("manifest.json")
    assert json.loads(site.contents("out")["manifest.json"])["documents"] == 30


def test_destinations_that_cannot_work_are_refused(site, tmp_path):
    text = write_jsonl(tmp_path / "a.jsonl", ["a"])
    with raises(ValueError, "cannot write to", site.url):
        pretokenize(text, site.url)
    with raises(ValueError, "task", "URL"):
        pretokenize(text, "memory://out", task="0/2")


@on("s3", "hub")
def test_the_commands_read_from_a_url_and_convert_to_one(site, tmp_path, capsys):
    def run(*args):
        assert cli.main([*map(str, args), "--json", "--storage-options", json.dumps(site.options)]) == 0
        return json.loads(capsys.readouterr().out)

    texts, own, other = some_texts(30), f"{site.url}/own", f"{site.url}/other"
    run("pretokenize", write_jsonl(tmp_path / "a.jsonl", texts), "--out", own, "--tokenizer", "bytes")
    assert run("verify", own)["ok"] and texts[3] in json.dumps(run("inspect", own, "--document", 3))
    assert "30" in json.dumps(run("inspect", own))
    for to in ("parquet", "plast_uring"):
        assert run("convert", own, other, "--to", to, "--shard-size", 2000, "--overwrite")["out"] == other
        assert texts_of(pu.open_dataset(other, storage_options=site.options)) == texts
    assert not [name for name in site.contents("other") if name.endswith((".parquet", ".unfinished"))]


@on("s3")
def test_a_conversion_that_is_cut_short_does_not_open(site, tmp_path, monkeypatch):
    monkeypatch.setenv("PLAST_URING_FETCH_RETRIES", "0")
    data = pretokenize(write_jsonl(tmp_path / "a.jsonl", some_texts(30)), tmp_path / "own")
    options = {"shard_size": 2000, "storage_options": site.options}
    site.proxy.fault = lambda request: 503 if request.method == "PUT" and "shard_2" in request.target else None
    with raises(OSError, "503"):
        convert(data, site.url, "plast", **options)
    with raises(ValueError, "unfinished"):
        pu.open_dataset(site.url, storage_options=site.options)
    with raises(FileExistsError, site.url, "overwrite"):
        convert(data, site.url, "plast", **options)


@on()
def test_a_snapshot_at_a_url_is_sifted_as_on_disk(site, tmp_path):
    for number, split in enumerate(("train", "test")):
        write_jsonl(tmp_path / f"text/data/{split}.jsonl", [split])
        (folder := tmp_path / f"ids/data/{split}").mkdir(parents=True)
        pq.write_table(pa.table({"input_ids": [[number]]}), folder / "0.parquet")
    (tmp_path / "text/urls.txt").write_text("https://example.invalid/a\n")
    url = site.put(tmp_path)
    with raises(ValueError, "split="):
        finding.find(f"{url}/text", "/none", site.options)
    files, passed_over = finding.find(f"{url}/text", "/none", site.options, split="train")
    assert (files, passed_over.in_order()) == ([f"{url}/text/data/train.jsonl"], [f"{url}/text/urls.txt"])
    assert pu.open_dataset(f"{url}/ids", split="test", storage_options=site.options).read(0, 1).tolist() == [1]
