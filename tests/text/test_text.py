"""Finding the files of a corpus, and reading JSON Lines, Parquet and Arrow."""

import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import pretokenize, raises, texts_of, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from inline import inline_jobs  # noqa: F401
from reading import read, read_skipping

from plast_uring.text import corpus, parquet

TEXTS = ["première", "two\nlines \u2028 and\r\nmore", "😀"]


def lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows).encode()


def write_rows(path, rows, new=pa.ipc.new_file):
    table = pa.Table.from_pylist(rows)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix == ".arrow":
        with new(str(path), table.schema) as writer:
            writer.write_table(table, 2)
    else:
        path.write_bytes(lines(rows))
    return path


ROWS = [{"text": text} for text in TEXTS]


@given(
    st.lists(st.text(max_size=30), max_size=12),
    st.integers(1, 60),
    st.sampled_from(["\n", "\r\n", "\n \n"]),
    st.booleans(),
)
def test_every_line_is_read_once_wherever_the_cuts_fall(tmp_path_factory, texts, piece_bytes, end, final_newline):
    path = tmp_path_factory.mktemp("cuts") / "a.jsonl"
    content = lines([{"text": text} for text in texts], end)
    path.write_bytes(content if final_newline else content.rstrip())
    assert read(path, piece_bytes=piece_bytes) == texts


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + lines(ROWS[:1]) + b"\xef\xbb\xbf" + lines(ROWS[1:]),
        b"\n\n" + lines(ROWS),
        lines({"id": "x", " Text ": text} for text in TEXTS),
        lines({name: text} for name, text in zip(["text", "TEXT", "Text"], TEXTS, strict=True)),
        lines({"n": 1, "content": text} for text in TEXTS),
        lines({"meta": meta, "text": text} for meta, text in zip([float("nan"), [10**30], "x"], TEXTS, strict=True)),
    ],
    ids=["marks", "blank", "name", "cases", "only-string", "other-fields"],
)
def test_json_lines_as_people_save_them(tmp_path, content):
    (tmp_path / "a.jsonl").write_bytes(content)
    assert read(tmp_path) == TEXTS


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"text": null}', "null"),
        (b'{"text": 5}', "not a string"),
        (b'{"body": "x"}', "no field 'text'"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud800"}', "lone surrogate"),
        (b'{"text": "cut', "not valid JSON"),
        (b'{"text": "a"}{"text": "b"}', "not valid JSON"),
        (b'["text"]', "not a JSON object"),
        (b"[" * 100_000, "not valid JSON"),
    ],
    ids=range(9),
)
def test_a_bad_line_is_named(tmp_path, line, reason):
    (tmp_path / "a.jsonl").write_bytes(lines(ROWS * 100) + b"\n" + line + b"\n" + lines(ROWS))
    with raises(ValueError, "a.jsonl, line 302", reason):
        read(tmp_path, piece_bytes=1000)
    assert read_skipping(tmp_path) == (TEXTS * 101, [302])
    if len(line) < 100:
        (tmp_path / "a.jsonl").write_bytes(line + b"\n" + lines(ROWS))
        assert read_skipping(tmp_path) == (TEXTS, [1])


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "arrow"])
def test_a_nested_column(tmp_path, suffix):
    rows = [{"text": "no", "a": {"n": 1, "B": text}} for text in TEXTS] + [{"text": "no", "a": None}]
    path = write_rows(tmp_path / f"a.{suffix}", rows)
    assert read_skipping(path, "a.b") == (TEXTS, [4])
    with raises(ValueError, "no column 'a.c'", "'a.B'"):
        read(path, "a.c")


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "arrow"])
def test_the_column_is_never_guessed(tmp_path, suffix):
    path = write_rows(tmp_path / f"a.{suffix}", [{"id": "1", "body": None}, {"id": "2", "body": "x"}])
    for column in (None, "text"):
        with raises(ValueError, path, "'id', 'body'", "text_column"):
            read(path, column)
    assert read(path, "ID") == ["1", "2"]
    with raises(ValueError, path, "1: ", "null"):
        read(path, "body")


@pytest.mark.parametrize(
    ("name", "content", "remedy"),
    [
        ("a.gz", gzip.compress(b"PAR1 and more"), "decompress it"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.txt", lines(ROWS), "text_format"),
        ("a.log", b"plain text", "leave it out"),
        ("a.parquet", b"", "damaged"),
        ("a.parquet", b"PAR1 and no more", "damaged"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_read_is_never_passed_over(tmp_path, name, content, remedy):
    write_jsonl(tmp_path / "good.jsonl", TEXTS)
    (tmp_path / name).write_bytes(content)
    with raises(ValueError, name, remedy):
        read(tmp_path)


@pytest.mark.parametrize(
    "kind",
    [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string()), pa.binary()],
    ids=str,
)
@pytest.mark.parametrize("group_rows", [70, 5000])
def test_parquet_rows_are_read_once_in_any_order_of_pieces(tmp_path, monkeypatch, kind, group_rows):
    monkeypatch.setattr(parquet, "BATCH_BYTES", 1000)
    texts = [f"é{i}" * (i % 9) for i in range(3000)]
    table = pa.table({"meta": [{"text": 1}] * 3000, "Text": pa.array(texts).cast(kind)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=group_rows)
    pieces, cursor = (
        corpus.pieces(corpus.examine(str(tmp_path / "a.parquet"), corpus.Reading()), 5000),
        corpus.PieceReader(),
    )
    assert len(pieces) > 8 and read(tmp_path, piece_bytes=5000) == texts
    for piece in pieces[::3] + random.Random(0).sample(pieces, 8):
        assert [text for batch in cursor.read(piece) for text in batch.texts] == texts[piece.start : piece.stop]
    cursor.close()


def test_parquet_with_bad_text(tmp_path):
    pq.write_table(pa.table({"text": pa.array([b"ok", b"ok", b"caf\xe9"]).view(pa.string())}), tmp_path / "a.parquet")
    with raises(ValueError, "a.parquet, row 3", "UTF-8"):
        read(tmp_path / "a.parquet")
    pq.write_table(pa.table({"text": [1]}), tmp_path / "b.parquet")
    with raises(ValueError, "b.parquet", "int64"):
        read(tmp_path / "b.parquet")


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_is_read_whole_or_not_at_all(tmp_path, new):
    path = write_rows(tmp_path / "a.arrow", ROWS * 3, new)
    assert read(path) == read(path, piece_bytes=20) == TEXTS * 3
    content = path.read_bytes()
    for size in range(0, len(content), 4):
        path.write_bytes(content[:size])
        with raises(ValueError, "a.arrow"):
            read(path)


def test_an_arrow_file_is_read_by_its_footer(tmp_path):
    path = write_rows(tmp_path / "a.arrow", ROWS, pa.ipc.new_file)
    before, marker, after = path.read_bytes().rpartition(b"\xff\xff\xff\xff\0\0\0\0")
    path.write_bytes(before + after)  # some writers do not end the stream in it
    assert marker and read(path) == TEXTS


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "arrow"])
def test_a_value_keeps_what_looks_like_a_byte_order_mark(tmp_path, suffix):
    assert read(write_rows(tmp_path / f"a.{suffix}", [{"text": "\ufeffa"}])) == ["\ufeffa"]


@pytest.mark.parametrize("new", [pa.ipc.new_file, pq.ParquetWriter])
def test_only_the_column_of_text_must_have_a_name_of_its_own(tmp_path, new):
    table = pa.table([[1], [2], ["a"], ["b"], ["c"]], ["n", "n", "text", "twice", "twice"])
    with new(str(path := tmp_path / "data"), table.schema) as writer:
        writer.write_table(table)
    assert read(path) == ["a"]
    with raises(ValueError, "several columns named 'twice'"):
        read(path, "twice")


def test_a_saved_dataset_is_read_in_the_order_of_its_state(tmp_path):
    folder = tmp_path / "train"
    folder.mkdir()
    for name in ("a", "b", "cache-0"):
        write_rows(folder / f"{name}.arrow", [{"text": name}], pa.ipc.new_stream)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": "b.arrow"}, {"filename": "a.arrow"}]}))
    assert read(tmp_path) == ["b", "a"]
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    with raises(ValueError, "several splits", "'test'"):
        read(tmp_path)
    (folder / "a.arrow").unlink()
    with raises(FileNotFoundError, "lacks a.arrow"):
        read(folder)


def test_found_files_go_in_natural_order_and_a_list_keeps_its_own(tmp_path):
    names = ["1.jsonl", "2/9.jsonl", "2/10.jsonl", "2.jsonl", "10.jsonl"]
    for name in reversed(names):
        write_jsonl(tmp_path / name, [name])
    (tmp_path / "2/loop").symlink_to(tmp_path)
    assert read(tmp_path) == names
    (tmp_path / "2/loop").unlink()
    assert read(tmp_path / "**/*.jsonl") == read(tmp_path / "**") == names
    assert read([tmp_path / "10.jsonl", tmp_path / "2", tmp_path / "1.jsonl"]) == [names[i] for i in (4, 1, 2, 0)]


def test_a_column_that_was_inferred_is_named_in_the_summary(tmp_path, capsys):
    files = [write_rows(tmp_path / f"{name}.jsonl", [{name: name}]) for name in ("Text", "url")]
    pretokenize(files, tmp_path / "out", progress=True)
    summary = capsys.readouterr().err
    assert "1 file(s) have no column 'text', so 'url' was used" in summary and "'Text'" not in summary


def test_what_is_no_corpus_is_passed_over_and_listed(tmp_path, capsys):
    write_jsonl(tmp_path / "a[1].jsonl", TEXTS)
    (tmp_path / "empty.jsonl").touch()
    for name in ("README.md", "_SUCCESS", ".cache/b.jsonl", ".\x1b[2J"):
        write_jsonl(tmp_path / name, ["no corpus"])
    for _ in range(2):  # the second time, the output lies in the folder too
        assert texts_of(pretokenize(tmp_path, tmp_path / "tokens", progress=True)) == TEXTS
    summary = capsys.readouterr().err
    assert all(word in summary for word in ("README.md", "_SUCCESS", ".cache", "\\x1b[2J", "Already done"))
    assert "\x1b[2J" not in summary and read(tmp_path / "a[1].jsonl") == TEXTS


def test_no_text_comes_twice_in_silence(tmp_path):
    write_jsonl(tmp_path / "in/v1/a.jsonl", ["one"])
    (tmp_path / "in/latest").symlink_to("v1")
    for name in ("LICENSE-CC-BY-4.0.md", "README_data.md", "metadata.json", "license_plates.txt"):
        (tmp_path / "in" / name).write_text(name)
    assert texts_of(pretokenize(tmp_path / "in", tmp_path / "out")) == ["one", "license_plates.txt"]
    with pytest.warns(RuntimeWarning, match="b.jsonl looks like a.jsonl"):
        pretokenize(write_jsonl(tmp_path / "b.jsonl", ["one"]), tmp_path / "out", append=True)
