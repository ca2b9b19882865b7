"""Which files are read, in corpora and token folders as they are downloaded or left by their tools."""

import gzip
import json
import lzma
import re
import struct
import tarfile
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import pretokenize, raises, texts_of, write_documents
from inline import inline_jobs  # noqa: F401

import plast_uring as pu
from plast_uring.cli import main
from plast_uring.formats.native import megatron_index
from plast_uring.text import corpus, finding

JOB = "0f8fad5b-d9cb-469f-a165-70867728950e"
OTHER_JOB = "7c9e6679-7425-40de-944b-e07fc1f90ae7"
PICTURE = b"\x89PNG\r\n\x1a\n" + bytes(range(64))


def lay_out(folder, files):
    """Bytes are stored as they are. A list holds the file's documents: texts, or one id each."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = encoded(path, content)
        pack = {".gz": gzip.compress, ".xz": lzma.compress}.get(path.suffix, bytes)
        path.write_bytes(pack(content))
    return folder


def encoded(path, documents):
    is_text = isinstance(documents[0], str)
    if path.suffix in (".parquet", ".arrow"):
        table = pa.table({"text": documents} if is_text else {"input_ids": [[token] for token in documents]})
        sink = pa.BufferOutputStream()
        with (pq.ParquetWriter if path.suffix == ".parquet" else pa.ipc.new_stream)(sink, table.schema) as writer:
            writer.write_table(table)
        return sink.getvalue().to_pybytes()
    if is_text:
        plain = path.suffix in (".txt", ".md")
        return "".join(text if plain else json.dumps({"text": text}) + "\n" for text in documents).encode()
    if path.name.endswith("_document.bin"):
        path.with_suffix(".idx").write_bytes(b"".join(megatron_index.encode(np.ones(len(documents), np.int64), 2)))
    header = struct.pack("<iii", 20240520, 1, len(documents)).ljust(1024, b"\0") if "fineweb" in path.name else b""
    return header + np.array(documents, "<u2").tobytes()


def texts(source, split=None, **options):
    reading = corpus.Reading(**options)
    files, passed_over = finding.find(source, "/none", reading=reading, split=split)
    passed_over.warn()
    return [text for path in files for text in corpus.documents(corpus.examine(path, reading))]


def tokens(source, **options):
    try:
        data = pu.open_dataset(source, **options)
    except ValueError as error:
        if "Pass dtype=" not in str(error):
            raise
        data = pu.open_dataset(source, dtype="u2", **options)
    return data.read(0, data.num_tokens).tolist()


def reader(documents):
    return texts if isinstance(documents[0], str) else tokens


def told(read, *args, **options):
    """The result, and all warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return read(*args, **options), "\n".join(str(warning.message) for warning in caught)


SPLITS = {  # the names of a training and a validation file, and what lies beside them
    "hub": (
        "data/train-00000-of-00001.parquet",
        "data/validation-00000-of-00001.parquet",
        "data/test-00000-of-00001.parquet",
    ),
    "c4": ("en/c4-train.00000-of-00001.json.gz", "en/c4-validation.00000-of-00001.json.gz"),
    "slimpajama": (
        "train/chunk1/example_train_0.jsonl.xz",
        "validation/chunk1/example_holdout_0.jsonl.xz",
        "test/chunk1/example_holdout_0.jsonl.xz",
    ),
    "pile": ("train/00.jsonl", "val.jsonl", "test.jsonl"),
    "wikitext": ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
    "tinystories": ("TinyStoriesV2-GPT4-train.txt", "TinyStoriesV2-GPT4-valid.txt"),
    "titles": ("train/a/test_notes.txt", "val/a/how_to_train.txt"),
    "deep": ("v1/web/train/0/a.jsonl", "v1/web/valid/0/a.jsonl"),
    "datasets cache": ("x/0.0.0/my_test_set-train.arrow", "x/0.0.0/my_test_set-validation.arrow"),
    "partitions": ("split=train/part-0.parquet", "split=validation/part-0.parquet"),
}


@pytest.mark.parametrize("name", SPLITS)
def test_splits_of_text_never_merge_unasked(tmp_path, name):
    lay_out(tmp_path, {path: [str(number)] for number, path in enumerate(SPLITS[name])} | {"README.md": b"# Card"})
    for source in (tmp_path, tmp_path / "**", tmp_path / "*"):
        with raises(ValueError, "'train'", "'val", "split=", "list"):
            texts(source)
        assert [texts(source, split) for split in ("train", "validation")] == [["0"], ["1"]]
    with raises(ValueError, "no split 'other'", "'train'"):
        texts(tmp_path, "other")
    files = [tmp_path / path for path in SPLITS[name]]
    assert texts(files) == [str(number) for number in range(len(files))]


@pytest.mark.parametrize("name", ["hub", "datasets cache", "partitions"])
def test_splits_of_tokens_at_any_depth(tmp_path, name):
    lay_out(tmp_path, {path: [number] for number, path in enumerate(SPLITS[name])})
    with raises(ValueError, "split="):
        tokens(tmp_path)
    assert [tokens(tmp_path, split=split) for split in ("train", "validation")] == [[0], [1]]


def test_a_split_may_have_any_name_or_be_the_only_one(tmp_path):
    lay_out(tmp_path, {f"a/{stem}-00000-of-00001.parquet": [stem] for stem in ("train", "unsupervised")})
    with raises(ValueError, "'train', 'unsupervised'"):
        texts(tmp_path / "a")
    assert texts(tmp_path / "a", "unsupervised") == ["unsupervised"]
    lay_out(tmp_path, {"b/train/0.jsonl": ["0"], "b/train/1.jsonl": ["1"], "c/x/0.jsonl": ["x"], "c/y/0.jsonl": ["y"]})
    assert texts(tmp_path / "b", "train") == texts(tmp_path / "b/train", "train") == ["0", "1"]
    (tmp_path / "c/dataset_dict.json").write_text('{"splits": ["x", "y"]}')
    with raises(ValueError, "'x', 'y'", "split="):
        texts(tmp_path / "c")
    assert texts(tmp_path / "c", "y") == ["y"]


def test_each_item_of_a_list_was_asked_for(tmp_path):
    lay_out(tmp_path, {"train/a.jsonl": ["t"], "val/a.jsonl": ["v"]})
    folders = [tmp_path / "val", tmp_path / "train"]
    assert (texts(folders), texts(folders, "train")) == (["v", "t"], ["t"])


def test_every_entry_point_takes_a_split_and_tells_what_it_decided(tmp_path, capsys):
    rows = {split: json.dumps({"body": split[0] * 20}).encode() for split in ("train", "validation")}
    source = lay_out(tmp_path / "in", {f"c4-{split}.00000-of-00001.json.gz": row for split, row in rows.items()})
    (source / "urls.txt").write_text("https://example.invalid/a.json.gz\n")
    for call in (lambda: pretokenize(source, tmp_path / "a"), lambda: pu.TextStream(source, tokenizer="bytes")):
        with raises(ValueError, "split="):
            call()
    data, said = told(pretokenize, source, tmp_path / "a", split="train")
    assert texts_of(data) == ["t" * 20] and "urls.txt" in said and "'body'" in said
    stream, said = told(pu.TextStream, source, tokenizer="bytes", split="train")
    assert "urls.txt" in said and "'body'" in said
    with pu.Loader(stream, seq_len=64, batch_size=1, output="tokens") as loader:
        assert set(next(iter(loader)).ravel().tolist()) == {ord("t"), 256}
    assert (
        main(["pretokenize", str(source), "--out", str(tmp_path / "b"), "--tokenizer", "bytes", "--split", "val"]) == 0
    )
    summary, said = capsys.readouterr()
    assert "urls.txt" in summary and "'body'" in summary and "warning" not in said
    assert texts_of(pu.open_dataset(tmp_path / "b")) == ["v" * 20]
    assert "'body'" in told(pretokenize, iter([{"body": "a b"}]), tmp_path / "c")[1]
    assert not told(pretokenize, iter([{"body": "a b"}]), tmp_path / "d", text_column="body")[1]
    with raises(ValueError, "Leave split out"):
        pretokenize(iter(["a"]), tmp_path / "e", split="train")


STATE = json.dumps({"_data_files": [{"filename": "a.arrow"}]}).encode()
ZEPHON = json.dumps({"format_version": 1, "shards": [{"basename": "a.jsonl", "bytes": 14}]}).encode()
READ = {  # files, what is read, and what a warning names; with None there is no warning
    # Nothing is wrong with these.
    "titles": ({"a.md": ["a"], "how_to_train.md": ["b"], "test_notes.md": ["c"]}, ["a", "b", "c"], None),
    "mixed formats": ({"a.jsonl": ["a"], "a.parquet": ["b"], "story.txt": ["c"]}, ["a", "b", "c"], None),
    "roles by chance": ({"a.jsonl": ["a"], "field_report.txt": ["b"], "logs/a.jsonl": ["c"]}, ["a", "b", "c"], None),
    "years": ({"2019.jsonl": ["a"], "2021.jsonl": ["b"]}, ["a", "b"], None),
    "offsets": ({"a_0000.bin": [1], "a_1000.bin": [2], "a_2000.bin": [3]}, [1, 2, 3], None),
    "languages": ({"de-00000-of-00001.parquet": ["a"], "en-00000-of-00001.parquet": ["b"]}, ["a", "b"], None),
    "hub tokens": (
        {"README.md": b"# Card", "x.py": b"", "x.png": PICTURE, "data/train-00000-of-00001.parquet": [1]},
        [1],
        None,
    ),
    "subfolders": ({"web/10/a.bin": [3], "web/2/a.bin": [2], "code/a.bin": [1], ".cache/a.bin": [9]}, [1, 2, 3], None),
    "spark": (
        {f"lang={n}/part-00000-{JOB}.c000.parquet": [n] for n in (1, 2)} | {"_temporary/0/a.parquet": [9]},
        [1, 2],
        None,
    ),
    "hub cache": (
        {"refs/main": b"bb", "blobs/1": b"{", "snapshots/aa/a.jsonl": ["old"], "snapshots/bb/a.jsonl": ["a"]},
        ["a"],
        None,
    ),
    "hub cache of tokens": (
        {"refs/main": b"bb", "snapshots/aa/a.parquet": [9], "snapshots/bb/a.parquet": [1]},
        [1],
        None,
    ),
    # Files are passed over.
    "script and picture": (
        {"data/train.jsonl": ["a"], "corpus.py": b"import os", "banner.png": PICTURE},
        ["a"],
        "corpus.py",
    ),
    "lists": (
        {"part-0.jsonl.gz": ["a"], "urls.txt": b"https://example.invalid/a\n", "checksums.txt": b"0123abcd  a.gz\n"},
        ["a"],
        "urls.txt",
    ),
    "list by any name": ({"a.jsonl": ["a"], "v1_7.txt": b"https://example.invalid/a\n"}, ["a"], "v1_7.txt"),
    "settings": (
        {"a.jsonl": ["a"], "executor.json": b'{"name": "my job"}', "requirements.txt": b"numpy"},
        ["a"],
        "executor.json",
    ),
    "datatrove logs": (
        {"0.jsonl": ["a"], "logs/task_0.log": b"Done", "logs/stats/0.json": b'[{"name": "a step"}]'},
        ["a"],
        "task_0.log",
    ),
    "dolma": (
        {"documents/0.json.gz": ["a"], "attributes/q/0.json.gz": b'{"id": "doc-1", "attributes": {}}'},
        ["a"],
        "attributes",
    ),
    "packed and unpacked": ({"a.jsonl": ["a"], "a.jsonl.gz": ["a"], "a.jsonl.xz": ["a"]}, ["a"], "compressed"),
    "converted": ({"json/a.jsonl": ["a", "b"], "parquet/a.parquet": ["a", "b"]}, ["a", "b"], "a.parquet"),
    "duplicates": ({n: ["a"] for n in ("a.jsonl", "a (1).jsonl", "a.jsonl.1", "backup/a.jsonl")}, ["a"], "a copy"),
    "leftovers": (
        {n: ["a"] for n in ("a.jsonl", "a.jsonl.bak", "a.jsonl~", "a.jsonl.part", "b.jsonl.tmp")},
        ["a"],
        "a temporary file",
    ),
    "datasets cache": ({"json-train.arrow": ["a"], "cache-0123456789abcdef.arrow": ["A"]}, ["a"], "cache-0123"),
    "datasets cache of tokens": (
        {"json-train.arrow": [1], "cache-0123456789abcdef_00000_of_00001.arrow": [9]},
        [1],
        "cache-0123",
    ),
    "partitions": (
        {"w_0_text_document.bin": [1], "w_1_text_document.bin": [2], "w_text_document.bin": [1, 2]},
        [1, 2],
        "w_0_text",
    ),
    "text cut up": ({"w.jsonl": ["a", "b"], "w_0.jsonl": ["a"], "w_1.jsonl": ["b"]}, ["a", "b"], "w_0.jsonl"),
    "merged": ({"a.bin": [1], "b.bin": [2], "merged.bin": [1, 2]}, [1, 2], "a.bin"),
    "roles": ({"input_ids_0.bin": [1], "attention_mask_0.bin": [9], "labels_0.bin": [9]}, [1], "labels_0.bin"),
    "folders of roles": ({"tokens/0.bin": [1], "loss_masks/0.bin": [9]}, [1], "loss_masks"),
    "zephon": ({"a.jsonl": ["a"], "old/b.jsonl": ["b"], "b.txt": ["b"], "index.json": ZEPHON}, ["a"], "index"),
    "shards below shards": ({"a.bin": [1], "more/a.bin": [2]}, [1], "more"),
    # All is read, with a doubt.
    "lone dev": ({"a.md": ["a"], "dev/b.md": ["b"]}, ["a", "b"], "dev/b.md"),
    "part missing": ({f"c4-train.{n:05d}-of-00003.json.gz": [str(n)] for n in (0, 2)}, ["0", "2"], "2 of the 3"),
    "gap": ({f"part-{n}.jsonl": [str(n)] for n in (0, 1, 3)}, ["0", "1", "3"], "part-2.jsonl"),
    "two jobs": ({f"part-00000-{job}-c000.parquet": [1] for job in (JOB, OTHER_JOB)}, [1, 1], "different jobs"),
    "configurations": ({f"{c}/train-00000-of-00001.parquet": [c] for c in "ab"}, ["a", "b"], "configurations"),
    "card": (
        {"README.md": b"---\n- config_name: a\n- config_name: b\n", "a/0.jsonl": ["a"], "b/0.jsonl": ["a"]},
        ["a", "a"],
        "configurations",
    ),
    "unlike its original": ({"a (1).jsonl": ["a"], "a.jsonl": ["b"]}, ["a", "b"], "differs"),
}


@pytest.mark.parametrize("name", READ)
def test_each_document_is_read_once_and_a_surprise_is_told(tmp_path, name):
    files, expected, word = READ[name]
    got, said = told(reader(expected), lay_out(tmp_path, files))
    assert got == expected
    assert word in said.replace(str(tmp_path), "") if word else not said


REFUSED = {  # files, and words of the error
    "two versions": (
        {"t-00000-of-00001.parquet": ["a", "b"], "t-00000-of-00002.parquet": ["a"], "t-00001-of-00002.parquet": ["b"]},
        "two versions",
    ),
    "two hashes": ({f"t-00000-of-00001-{c * 16}.parquet": [1] for c in "ab"}, "two versions"),
    "gap": ({f"fineweb_train_{n:06d}.bin": [n] for n in (1, 2, 4)}, "fineweb_train_000003.bin is missing"),
    "delta": ({"a.parquet": [9], "b.parquet": [1], "_delta_log/0.json": b"{}"}, "Delta"),
    "delta of text": ({"t/x=1/a.parquet": ["a"], "t/x=1/b.parquet": ["b"], "t/_delta_log/0.json": b"{}"}, "Delta"),
    "iceberg": ({"data/a.parquet": [1], "metadata/v1.metadata.json": b"{}"}, "Iceberg"),
    "twins that differ": ({"a.jsonl": ["a"], "a.jsonl.gz": ["b"]}, "differ"),
    "an extract": ({"a.jsonl": ["a", "b"], "a.parquet": ["a", "b", "c"]}, "same documents"),
    "unfinished": ({"a.jsonl": ["a"], "b.jsonl.part": ["b"]}, "not finished"),
    "unfinished tokens": ({"a.bin": [1], "b.bin": [2], "b.bin.aria2": b""}, "not finished"),
    "stages": ({"tmp/00000_unshuffled.bin": [1], "out/000_doc_shuffled.bin": [1]}, "two forms"),
    "fields": ({"w_text_document.bin": [1], "w_title_document.bin": [2]}, "two forms"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_uncertain_is_refused_and_a_list_is_the_way_out(tmp_path, name):
    files, words = REFUSED[name]
    data = {path: content for path, content in files.items() if isinstance(content, list)}
    read = reader(expected := [document for content in data.values() for document in content])
    with raises(pu.PlastError, words, "list"):
        read(lay_out(tmp_path, files))
    assert read([tmp_path / path for path in data]) == expected


def test_a_glob_is_a_choice_but_no_way_around_an_index_or_a_log(tmp_path):
    lay_out(tmp_path, {f"n/a_{n:03d}.bin": [n] for n in range(4)})
    assert tokens(tmp_path / "n/a_00[013].bin") == [0, 1, 3]
    (tmp_path / "n/a_002.bin").unlink()
    assert told(tokens, tmp_path / "n/*.bin")[1].count("a_002.bin is missing")
    lay_out(tmp_path, {"z/a.jsonl": ["a"], "z/b.jsonl": ["b"], "z/index.json": ZEPHON})
    for name, (kept, other) in {"text": (["a"], ["b"]), "ids": ([1], [9])}.items():
        lay_out(tmp_path / name, {"a.arrow": kept, "b.arrow": other, "state.json": STATE})
        assert reader(kept)(tmp_path / name / "b*") == other
    for pattern, expected in {"z/*.jsonl": ["a"], "text/*.arrow": ["a"], "text/**": ["a"], "ids/*.arrow": [1]}.items():
        got, said = told(reader(expected), tmp_path / pattern)
        assert got == expected and re.search(r"/b\.\w+ \(not in its folder's index", said)
    lay_out(tmp_path, {"d/x=1/a.parquet": [1], "d/_delta_log/0.json": b"{}"})
    for read in (texts, tokens):
        for source in ("d/*/*.parquet", "d/x=1", "d/**"):
            with raises(ValueError, "Delta"):
                read(tmp_path / source)


def test_our_manifest_wins_and_our_sidecars_are_never_data(tmp_path):
    write_documents(folder := tmp_path / "ours", [[1], [2]], [1])
    (folder / "shard_00000.mask").write_bytes(b"\1")
    assert tokens(folder / "shard_*") == tokens(sorted(folder.glob("shard_*"))) == tokens(tmp_path) == [1, 2]
    assert texts(lay_out(tmp_path, {"a.jsonl": ["a"]})) == ["a"]
    for suffix in (".bin", ".idx"):
        (folder / f"shard_00002{suffix}").write_bytes((folder / f"shard_00001{suffix}").read_bytes())
    got, said = told(tokens, folder / "*.bin")
    assert got == [1, 2] and "shard_00002.bin" in said


def test_splits_may_share_one_count(tmp_path):
    lay_out(tmp_path, {f"fineweb_{'val' if n == 2 else 'train'}_{n:06d}.bin": [n] for n in range(4)})
    assert tokens(tmp_path, split="train") == [0, 1, 3]


def test_scripts_are_read_as_a_corpus_of_code_and_damage_is_no_role(tmp_path):
    assert texts(lay_out(tmp_path / "a", {"a.py": b"a", "b.md": b"b"}), text_format="text") == ["a", "b"]
    with raises(ValueError, "reports.parquet", "damaged"):
        texts(lay_out(tmp_path / "b", {"a.jsonl": ["a"], "reports.parquet": b"PAR1"}))


def test_conversations_are_data_under_any_name(tmp_path):
    row = json.dumps({"messages": [{"role": "user", "content": "a"}]}).encode()
    lay_out(tmp_path, {"a.jsonl": row, "summary.jsonl": row, "stats.json": b'{"rows": 2}'})
    files, _ = finding.find(tmp_path, "/none", reading=corpus.Reading(fields=("messages",)))
    assert files == [str(tmp_path / "a.jsonl"), str(tmp_path / "summary.jsonl")]


def test_an_archive_of_texts_is_data_under_any_name(tmp_path):
    lay_out(tmp_path, {"in/a.jsonl": ["a"], "b.txt": ["b"]})
    with tarfile.open(tmp_path / "in/files.tar", "w") as archive:
        archive.add(tmp_path / "b.txt", "b.txt")
    assert texts(tmp_path / "in") == ["a", "b"]
