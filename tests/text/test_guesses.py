"""No guess takes the wrong column, or changes or drops text."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import pretokenize, raises, take, texts_of
from hypothesis import given
from hypothesis import strategies as st
from inline import inline_jobs  # noqa: F401
from reading import read, read_skipping

import plast_uring as pu
from plast_uring.cli import main

TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def write(path, content):
    if isinstance(content, list) and path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(content), path)
        return path
    content = "".join(json.dumps(row) + "\n" for row in content) if isinstance(content, list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
class TestTheColumn:
    @pytest.mark.parametrize(
        ("column", "values"),
        [
            ("id", ["one", "two", "three"]),
            ("docId", ["a", "b", "c"]),
            ("source", ["Common Crawl", "Books", "Books"]),
            ("page", ["https://example.invalid/a", "https://example.invalid/b", "https://example.invalid/c"]),
            ("record", ["3f2a", "9b1c", "77aa"]),
            ("crawl", ["spring", "spring", "spring"]),
        ],
    )
    def test_ids_and_tags_are_read_only_when_asked_for(self, tmp_path, name, column, values):
        path = write(tmp_path / name, [{column: value, "scores": [0.5]} for value in values])
        with raises(ValueError, name, "text_column"):
            read(path)
        assert read(path, column) == values

    @pytest.mark.parametrize("field", ["messages", "conversations", "chosen", "turns"])
    def test_no_field_of_chat_rows_is_guessed(self, tmp_path, name, field):
        path = write(tmp_path / name, [{"prompt": "Say hello to me.", field: TURNS}])
        with raises(ValueError, name, field, "chat=True", "text_column"):
            read(path)
        assert read(path, "prompt") == ["Say hello to me."]
        assert read(write(path, [{"text": "Rendered", field: TURNS}])) == ["Rendered"]

    @pytest.mark.parametrize(
        "row",
        [
            {"n": 1, "smiles": "CC(=O)O"},
            {"sequence": "ACGT1", "n": 1},
            {"source": "def f(x):\n    return x + 1  # one more than it was given", "stars": 3},
            {"id": "doc-1", "content": "Real text.", "meta": {"url": "u"}, "created_at": "today"},
        ],
    )
    def test_text_under_another_name(self, tmp_path, name, row):
        text = row.get("content") or next(value for value in row.values() if isinstance(value, str))
        write(tmp_path / "0.csv", "id,text\n1,First\n")
        write(tmp_path / name, [row])
        assert read(tmp_path) == ["First", text]


def test_the_attributes_of_dolma_are_no_documents(tmp_path):
    for name in ("documents", "attributes/quality"):
        (tmp_path / "d" / name).mkdir(parents=True)
    write(tmp_path / "d/documents/0.json", [{"id": "doc-1", "text": "Real text.", "source": "web"}])
    write(path := tmp_path / "d/attributes/quality/0.json", [{"id": "doc-1", "attributes": {"score": [[0, 10, 0.9]]}}])
    with pytest.warns(RuntimeWarning, match="skipped .*attributes"):
        assert texts_of(pretokenize(tmp_path / "d", tmp_path / "out")) == ["Real text."]
    with raises(ValueError, "text_column"):
        read(path)


class TestAnOpenFile:
    @pytest.mark.parametrize("mode", ["rt", "rb"])
    def test_json_lines_gives_its_rows(self, tmp_path, mode):
        path = write(tmp_path / "a.gz", gzip.compress('\ufeff{"text": "é\\n"}\n\nbroken\n{"text": "b"}\n'.encode()))
        with gzip.open(path, mode) as file, raises(ValueError, "row 2", "not valid JSON"):
            pretokenize(file, tmp_path / "out")
        with gzip.open(path, mode) as file:
            assert texts_of(pretokenize(file, tmp_path / "out", on_error="skip")) == ["é\n", "b"]

    def test_plain_text_gives_its_lines(self, tmp_path):
        assert texts_of(pretokenize(io.StringIO("a\nb"), tmp_path / "out")) == ["a\n", "b"]

    @pytest.mark.parametrize(("name", "content"), [("a.csv", "id,text\n1,a\n"), ("a", '[\n{"text": "a"}]')])
    def test_other_formats_need_their_path(self, tmp_path, name, content):
        with write(tmp_path / name, content).open() as file, raises(ValueError, name, "Pass its path"):
            pretokenize(file, tmp_path / "out")
        assert texts_of(pretokenize(tmp_path / name, tmp_path / "out")) == ["a"]

    def test_lines_of_json_from_elsewhere_give_a_warning(self, tmp_path):
        lines = ['{"text": "a"}\n']
        with pytest.warns(RuntimeWarning, match="json.loads"):
            pretokenize(iter(lines), tmp_path / "wrong")
        assert texts_of(pretokenize(map(json.loads, lines), tmp_path / "out")) == ["a"]


def test_only_a_mark_beats_the_encoding(tmp_path):
    assert read(write(tmp_path / "a.txt", b"a\0\xe9\0"), encoding="cp1252") == ["a\0é\0"]
    assert read(write(tmp_path / "a.txt", "a\0b\0"), encoding="utf-8") == ["a\0b\0"]
    for content in ("aé".encode("utf-16-be"), "aé".encode("utf-8-sig")):
        assert read(write(tmp_path / "a.txt", content), encoding="utf-16") == ["aé"]


class TestTables:
    @pytest.mark.parametrize(
        ("content", "texts"),
        [
            ("body\nfirst\nsecond\n\nText\nlast\n", ["first", "second", "Text", "last"]),
            ("body\nfirst\nthis;text\nlast one\n", ["first", "this;text", "last one"]),
            ("n,body\n1,first\n\n2,Text\n3,last\n", ["first", "Text", "last"]),
            ('n,body\n1,"a\nb;text\nc;d\ne;f"\n', ["a\nb;text\nc;d\ne;f"]),
            ("My export\n\ntext\na\n", ["a"]),
            ("Report,\n,\nid,text\n1,a\n", ["a"]),
            ("id, text\n1,  indented\n2,plain\n", ["  indented", "plain"]),
            ('id, text\n1, a\n2, "b, c"\n3,   indented\n', ["a", "b, c", "  indented"]),
            ('"id"," text"\n1, a\n', [" a"]),
            ('id, text, n\n1,"a, b", 5\n2, c, 6\n', ["a, b", "c"]),
            ('id, text\n1,"a, b"\n2, c\n', ["a, b", " c"]),
            ("sep=,\ntext\na\n", ["a"]),
            ("About,,Values\nid,text,score\n1,a,2\n", ["a"]),
            ("text, id\n  indented, 1\n", ["  indented"]),
        ],
    )
    def test_what_is_left_out(self, tmp_path, content, texts):
        assert read(write(tmp_path / "a.csv", content)) == texts

    def test_a_line_that_may_be_a_title_or_the_header(self, tmp_path):
        with raises(ValueError, "a.csv", "'Text' or 'body'"):
            read(path := write(tmp_path / "a.csv", "body\n\nText\nlast\n"))
        assert (read(path, "body"), read(path, "Text")) == (["Text", "last"], ["last"])

    @given(st.lists(st.sampled_from(["Text", "text", "a b", " a", "a;text", "a,text", "x\n\ntext\ny"]), min_size=1))
    def test_no_value_becomes_the_header(self, tmp_path_factory, texts):
        csv.writer(out := io.StringIO()).writerows([("n", "body"), *enumerate(texts)])
        assert read(write(tmp_path_factory.mktemp("table") / "a.csv", out.getvalue())) == texts


class TestSeparator:
    STORIES = "<eos>\n\n One day.\n\nA fox <eos> sang.\n\n <eos> \r\n<eos>\nA crab.\r\n<eos>\nThe end"
    TEXTS = (" One day.\n\nA fox <eos> sang.", "A crab.", "The end")

    def test_it_parts_documents(self, tmp_path):
        path = write(tmp_path / "stories", gzip.compress(self.STORIES.encode("utf-16")))
        data = pretokenize(path, tmp_path / "out", separator="<eos>")
        assert (tuple(texts_of(data)), data.origin(1)["row"]) == (self.TEXTS, 9)
        assert read_skipping(write(path, b"a\n---\n\xe9\n---\nb"), separator="---") == (["a", "b"], [3])

    def test_the_warning_and_its_advice(self, tmp_path):
        path = write(tmp_path / "stories.txt", "One day a fox sang.\n<eos>\nA crab had a hat.\n<eos>\n")
        with pytest.warns(RuntimeWarning, match="separator='<eos>'.*special_tokens='parse'"):
            pretokenize(path, tmp_path / "spelled")
        main(["pretokenize", str(path), "--out", str(tmp_path / "out"), "--tokenizer", "bytes", "--separator", "<eos>"])
        parted = pu.open_dataset(tmp_path / "out")
        assert texts_of(parted) == ["One day a fox sang.", "A crab had a hat."]
        assert texts_of(pretokenize(path, tmp_path / "parsed", special_tokens="parse"))[0] == "One day a fox sang.\n"
        options = {"seq_len": 37, "batch_size": 1, "shuffle": False, "lanes": 1}
        with pu.Loader(pu.TextStream(path, tokenizer="bytes"), **options) as loader:
            with pytest.warns(RuntimeWarning, match="separator='<eos>'"):
                take(loader, 1)
            state = loader.state_dict()
        with pu.Loader(pu.TextStream(path, tokenizer="bytes", separator="<eos>"), **options) as loader:
            assert take(loader, 1)[0][0][0].tolist() == parted.read(0, 37).tolist()
            with raises(pu.PlastError, "separator is None in the state"):
                loader.load_state_dict(state)

    def test_a_mention_or_other_markup_gives_no_warning(self, tmp_path):
        pretokenize(iter(["<p>a</p>"] * 9 + ["<eos> " + "word " * 9000] * 3), tmp_path / "out")

    def test_a_job_is_known_by_it(self, tmp_path):
        path = write(tmp_path / "a.txt", "a\n--\nb")
        for first, second in ((None, "--"), ("--", None)):
            pretokenize(path, out := tmp_path / str(first), separator=first)
            assert ("separator" in json.loads((out / "manifest.json").read_text())["job"]) == bool(first)
            with raises(pu.PlastError, "another separator"):
                pretokenize(path, out, separator=second)

    @pytest.mark.parametrize("options", [{"separator": "\n\n"}, {"separator": "a\nb"}, {"document_per": "line"}])
    def test_what_cannot_be_meant(self, tmp_path, options):
        with raises(ValueError, "separator"):
            pretokenize(write(tmp_path / "a.txt", "a"), tmp_path / "out", **{"separator": "--", **options})
