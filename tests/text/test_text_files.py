"""Text files as people save them: compressed, in other encodings, as JSON arrays, tables and plain text."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random

import pyarrow as pa
import pytest
from effort import cases
from helpers import pretokenize, raises
from hypothesis import example, given, settings
from hypothesis import strategies as st
from inline import inline_jobs  # noqa: F401
from reading import read, read_skipping

from plast_uring.text import base, json_array, lines

TEXTS = ["première, ou; pas", 'two "lines"\n\u2028 and \x85 more', "😀"]
LINES = ["première", "a \u2028 b \x0c \x85 c", "😀"]
COMPRESSORS = {
    "gzip": gzip.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bz2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
}


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def jsonl(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)


FILES = {
    "a.jsonl": (jsonl(TEXTS), TEXTS, {}),
    "array.json": (
        json.dumps([{"n": float("nan"), "text": t} for t in TEXTS], ensure_ascii=False, indent=1),
        TEXTS,
        {},
    ),
    "strings.json": (json.dumps(TEXTS), TEXTS, {}),
    "a.csv": (table([("id", "text"), *enumerate(LINES)]), LINES, {}),
    "a.tsv": (table([("id", "text"), *enumerate(LINES)], delimiter="\t"), LINES, {}),
    "file.txt": ("\n\n".join(LINES) + "\n", ["\n\n".join(LINES)], {}),
    "line.txt": ("\n".join(LINES) + "\n", LINES, {"document_per": "line"}),
    "paragraph.txt": ("a\n b\n \n\nc\n", ["a\n b", "c"], {"document_per": "paragraph"}),
}
WAYS = {
    "clean": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank-lines": lambda text: f"\n\n{text}\n\n".encode(),
    "no-final-newline": lambda text: text.rstrip("\n").encode(),
    "utf-16-gzip": lambda text: gzip.compress(text.encode("utf-16")),
    **{name: lambda text, pack=pack: pack(text.encode()) for name, pack in COMPRESSORS.items()},
}


@pytest.fixture
def write(tmp_path):
    def run(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return run


@pytest.mark.parametrize("name", FILES)
def test_each_format_however_it_was_saved(write, name):
    content, expected, options = FILES[name]
    assert {way: read(write(name, save(content)), **options) for way, save in WAYS.items()} == dict.fromkeys(
        WAYS, expected
    )


@pytest.mark.parametrize("name", ["a.jsonl", "line.txt", "paragraph.txt"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_with_a_mark_may_be_joined_and_the_mark_beats_the_encoding(write, name, encoding):
    content, expected, options = FILES[name]
    path = write(name, f"{content}\n".encode(encoding) * 2 + "\n".encode(encoding))
    assert read(path, encoding="cp1252", **options) == expected * 2


@pytest.mark.parametrize("name", ["a.json.gz", "a.zst", "a.jsonl.xz", "data"])
def test_the_content_counts_and_not_the_name(write, name):
    assert read(write(name, jsonl(TEXTS))) == read(write(name, bz2.compress(jsonl(TEXTS).encode()))) == TEXTS


@pytest.mark.parametrize("kind", COMPRESSORS)
@pytest.mark.parametrize("reader", [read, read_skipping])
def test_joined_members_are_all_read_and_a_cut_is_always_an_error(write, kind, reader):
    first, second = (COMPRESSORS[kind](jsonl(texts).encode()) for texts in (TEXTS, ["x" * 70_000, "y"]))
    assert read(write("a.jsonl.gz", first + second)) == [*TEXTS, "x" * 70_000, "y"]
    for size in set(range(len(first + second))) - {len(first)}:
        with raises(ValueError, "a.jsonl.gz"):
            reader(write("a.jsonl.gz", (first + second)[:size]))
    with raises(ValueError, "damaged"):
        reader(write("a.jsonl.gz", first + b"\x01" * 20 + second))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.json", "a.txt"])
def test_a_stream_is_read_once_wherever_the_cuts_fall(write, name):
    rng = random.Random(0)
    texts = [f"é{i} " + "x" * rng.choice([1, 100, 3000, 300_000 * (i % 50 == 0)]) + "." for i in range(1500)]
    content = {
        "a.jsonl": jsonl(texts),
        "a.csv": table([["text"], *zip(texts)]),
        "a.json": json.dumps(texts),
        "a.txt": "\n\n".join(texts),
    }
    path = write(name, gzip.compress(content[name].encode(), 1))
    for piece_bytes in (10_000, 256 * 1024, 2**30):
        assert read(path, piece_bytes=piece_bytes, document_per="paragraph") == texts


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_a_legacy_encoding_has_to_be_named(write, name):
    text = "café €5"
    content = {"a.jsonl": jsonl([text]), "a.json": f'["{text}"]', "a.csv": f"text\n{text}\n", "a.txt": text}
    path = write(name, content[name].encode("cp1252"))
    with raises(ValueError, name, "not UTF-8", "--encoding"):
        read(path)
    assert read(path, encoding="cp1252") == [text]


@pytest.mark.parametrize(
    ("name", "content", "options", "can_skip"),
    [
        ("a.jsonl", jsonl(["a", "x" * 2000, "b"]), {}, True),
        ("a.json", json.dumps(["a", "x" * 2000, "b"]), {}, False),
        ("a.csv", f"text\n{'x' * 2000}\nb", {}, False),
        ("a.csv", 'text\n"' + "x\n" * 2000, {}, False),
        ("a.txt", f"a\n{'x' * 2000}\nb", {"document_per": "line"}, True),
        ("a.txt", "a\n\n" + "x\n" * 2000 + "\nb", {"document_per": "paragraph"}, True),
        ("a.txt", "x\n" * 2000, {}, False),
    ],
    ids=range(7),
)
def test_a_document_past_the_limit_is_refused(write, monkeypatch, name, content, options, can_skip):
    monkeypatch.setattr(base, "MAX_DOCUMENT_BYTES", 1000)
    monkeypatch.setattr(lines, "BATCH_BYTES", 100)
    with raises(ValueError, name, "the limit for one document"):
        read(write(name, content), **options)
    if can_skip:
        assert read_skipping(write(name, content), **options)[0] == ["a", "b"]


@given(st.lists(st.text(max_size=20), max_size=8), st.sampled_from([None, 1]), st.booleans(), st.integers(1, 40))
def test_a_json_array_gives_what_the_standard_library_wrote(tmp_path_factory, texts, indent, ascii, batch_bytes):
    path = tmp_path_factory.mktemp("array") / "a.json"
    rows = [{"n": 12345.678e9, "m": [None, "]"], "text": text} for text in texts]
    path.write_bytes(json.dumps(rows, indent=indent, ensure_ascii=ascii).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_array, "BATCH_BYTES", batch_bytes)
        assert read(path) == texts


def test_a_broken_json_array(write):
    assert read_skipping(write("a.json", '[{"text": "a"}, {"text": null}, 5, "b"]')) == (["a", "b"], [2, 3])
    content = json.dumps([{"text": "a"}, {"text": "b"}], indent=1)
    for broken in [content[:size] for size in range(1, len(content))] + [content + "[]"]:
        with raises(ValueError, "a.json, line", "not valid JSON"):
            read_skipping(write("a.json", broken))


@settings(max_examples=cases(150, quick=50))
@given(
    st.lists(st.text(" \t\r\n\"',;|aé\u2028", max_size=12).filter(str.strip), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "My export\r\n", "Made by me, today; all rows\r\n\r\n"]),
    st.permutations(range(3)),
    st.sampled_from(["text", " Text ", "TEXT"]),
)
@example([" a"], ",", csv.QUOTE_MINIMAL, "", [0, 1, 2], "text")
def test_a_table_gives_what_the_standard_library_wrote(tmp_path_factory, texts, separator, quoting, title, order, name):
    path = tmp_path_factory.mktemp("table") / "a.csv"
    rows = [[row[i] for i in order] for row in [("id", name, "score"), *(("x", text, "NaN") for text in texts)]]
    path.write_bytes((title + table(rows, delimiter=separator, quoting=quoting, lineterminator="\r\n")).encode())
    assert read(path) == texts


def test_a_doubtful_table_is_never_guessed_at(write):
    assert read(write("a.csv", "id;body\n1;one, two\n2;three\n")) == ["one, two", "three"]
    assert read_skipping(write("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n3\n4,e\n')) == (["a\nb", "e"], [4, 5])
    with raises(ValueError, "a.csv", "text_column"):
        read(write("a.csv", "id,day,time,score\n1,2024-03-10,2024-03-10T12:00:00Z,-1.5e-3\n"))
    with raises(ValueError, "a.csv", "add a header"):
        read(write("a.csv", "1,first row\n2,second row\n"))
    with raises(ValueError, "a.csv, line 3", "quotes"):
        read(write("a.csv", 'id,text\n1,a\n2,"cut off'))
    with raises(ValueError, "a.tsv, line 2", "unquoted-tsv"):
        read(path := write("a.tsv", 'id\ttext\n1\t"Hi," he said\n'))
    assert read(path, text_format="unquoted-tsv") == ['"Hi," he said']


@pytest.mark.parametrize(
    "content",
    [",type,content\n0,text,One\n1,text,Two\n2,code,Three\n", 'id,content\n1,"a\n\nText\nmore"\n2,b c\n3,d e\n'],
)
def test_a_data_row_that_says_text_is_no_header(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    texts = [row["content"] for row in csv.DictReader(io.StringIO(content))]
    assert read(tmp_path / "a.csv") == texts


@pytest.mark.parametrize("row", ['"never closed\nlater', '"she said "no" and\n he left"'])
def test_skipping_does_not_guess_where_a_broken_row_ends(tmp_path, row):
    (tmp_path / "a.csv").write_text(f"text\nfirst\n{row}\nlast\n")
    with raises(ValueError, "a.csv, line 3", "quotes"):
        pretokenize(tmp_path / "a.csv", tmp_path / "out", on_error="skip")
