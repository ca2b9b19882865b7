"""`pretokenize(chat=)`: every input format, bad rows, and what a job records."""

import csv
import datetime
import gzip
import json
import types

import foreign
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chatting import TEMPLATE, chat, marked, stored, write_chat_tokenizer, write_rows
from helpers import contents, needs, pretokenize, raises, write_jsonl
from inline import inline_jobs  # noqa: F401
from servers import on

import plast_uring as pu
from plast_uring.cli import main
from plast_uring.prepare import units
from plast_uring.text import base, lines
from plast_uring.tokenizer.chat import settings

ROWS = [chat(f"Q{n} é", f"A{n}") for n in range(1200)]
TURNS = "{<s>}{<|start|>}{<|user|>}\nQ%d é{<|end|>}\n{<|start|>}assistant\n«A%d{<|end|>}»\n"
EXPECTED = [TURNS % (n, n) for n in range(len(ROWS))]


@pytest.fixture
def model(tmp_path):
    return write_chat_tokenizer(tmp_path / "model")


@pytest.fixture
def prepare(tmp_path, model):
    def run(inputs, out="out", **options):
        pretokenize(inputs, tmp_path / out, **{"tokenizer": model, "chat": True, **options})
        return [marked(*document) for document in stored(tmp_path / out)]

    return run


@pytest.fixture
def small_units(monkeypatch):
    monkeypatch.setattr(units, "unit_bytes", lambda total: 30_000)
    for module in (base, lines):
        monkeypatch.setattr(module, "BATCH_BYTES", 10_000)


def write(kind, folder, rows):
    """The inputs for a job."""
    folder.mkdir()
    path, as_json = folder / f"rows.{kind}", [json.dumps(row["messages"]) for row in rows]
    if kind == "jsonl":
        write_rows(path, rows)
    elif kind == "jsonl.gz":
        path.write_bytes(gzip.compress(write_rows(path, rows).read_bytes()))
    elif kind == "json":
        path.write_text(json.dumps(rows, indent=1))
    elif kind == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("source", "messages"), *(("web", text) for text in as_json)])
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=1100)
    elif kind == "arrow":
        path.write_bytes(foreign.ipc_bytes(pa.Table.from_pylist(rows), False))
    elif kind == "vortex":
        needs("vortex").io.write(pa.Table.from_pylist(rows), str(path))
    elif kind == "mds":
        foreign.mds_rows(folder, [[{"messages": text.encode()} for text in as_json]], {"messages": "json"}, "zstd")
    elif kind == "litdata":
        foreign.litdata_rows(folder, [[{"messages": text.encode()} for text in as_json]], {"messages": "str"})
    elif kind == "datasets":
        return needs("datasets").Dataset.from_list(rows)
    return iter(rows) if kind == "iterable" else folder


@pytest.mark.parametrize(
    "kind", ["jsonl", "jsonl.gz", "json", "csv", "parquet", "arrow", "vortex", "mds", "litdata", "iterable", "datasets"]
)
def test_every_format_gives_the_same_and_names_its_bad_row(prepare, tmp_path, kind, small_units):
    rows = [*ROWS[:1150], chat("no answer"), *ROWS[1150:]]
    assert prepare(write(kind, tmp_path / "in", rows), on_error="skip") == EXPECTED
    number = 1151 + (kind == "csv")
    (bad,) = map(json.loads, (tmp_path / "out/bad_rows.jsonl").read_text().splitlines())
    assert (bad["row"], bad["reason"]) == (number, "it has no answer to train on")
    assert pu.open_dataset(tmp_path / "out").origin(1150)["row"] == number + 1


def test_a_bad_row_ends_the_job_with_its_place_and_a_remedy_that_works(prepare, tmp_path, small_units):
    path = write_rows(tmp_path / "a.jsonl", [{"chosen": row["messages"]} | row for row in ROWS[:2]])
    with raises(ValueError, "a.jsonl, line 1: it is preference data", "text_column='chosen'"):
        prepare(path)
    assert prepare(path, text_column="chosen") == EXPECTED[:2]
    path.write_text(write_rows(path, ROWS).read_text() + "{\n")
    with raises(ValueError, "a.jsonl, line 1201: it is not valid JSON"):
        prepare(path, "other")


def test_files_without_conversations_are_refused(prepare, tmp_path):
    (tmp_path / "a.txt").write_text("Hello")
    pq.write_table(pa.table({"dialog": [ROWS[0]["messages"]]}), tmp_path / "a.parquet")
    with raises(ValueError, "a.txt is plain text"):
        prepare(tmp_path / "a.txt")
    with raises(ValueError, "a.parquet has no conversations", "'dialog'"):
        prepare(tmp_path / "a.parquet")
    assert prepare(tmp_path / "a.parquet", text_column="dialog") == EXPECTED[:1]


@pytest.mark.parametrize("kind", ["parquet", "datasets"])
def test_arrows_padding_is_removed_with_a_warning_and_jsons_nulls_stay(prepare, tmp_path, kind):
    def rows(*all_arguments):
        return [chat("Q", {"content": "", "tool_calls": [{"name": "f", "arguments": a}]}) for a in all_arguments]

    inputs = write(kind, tmp_path / "in", rows({"a": 1}, {"b": "x"}))
    with pytest.warns(RuntimeWarning, match="nulls were removed .* of 2 conversation"):
        first, second = prepare(inputs)
    assert '«f{"a": 1}{' in first and '«f{"b": "x"}{' in second
    assert '{"a": null}' in prepare(write(kind, tmp_path / "strings", rows('{"a": null}')), "second")[0]
    assert '{"a": null}' in prepare(write("json", tmp_path / "json", rows({"a": None})), "third")[0]


def test_a_shuffle_keeps_each_mask_with_its_conversation(prepare):
    shuffled = prepare(ROWS[:50], shuffle_documents=1)
    assert shuffled != EXPECTED[:50] and sorted(shuffled) == sorted(EXPECTED[:50])


@on("memory")
def test_masks_are_uploaded_and_appended_to_at_a_url(prepare, tmp_path, model, site):
    for number, rows in enumerate((ROWS[:30], ROWS[30:50])):
        path, options = write_rows(tmp_path / f"{number}.jsonl", rows), {"append": bool(number), "shard_size": 500}
        pretokenize(path, f"{site.url}/out", tokenizer=model, chat=True, storage_options=site.options, **options)
        assert prepare(path, **options) == EXPECTED[: (30, 50)[number]]
        assert site.contents("out") == contents(tmp_path / "out")


def test_the_bytes_tokenizer_takes_a_template(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>{% endfor %}"
    options = pu.Chat(template + "{{ 'assistant: ' if add_generation_prompt }}")
    pretokenize([chat("é<eos>", "A")], tmp_path / "out", chat=options)
    ((tokens, mask),) = stored(tmp_path / "out")
    assert tokens.tolist() == [*"user: é<eos>".encode(), 256, *b"assistant: A", 256]
    assert tokens[mask].tolist() == [ord("A"), 256]


class TestRecord:
    @pytest.mark.parametrize(
        ("other", "change"),
        [
            (pu.Chat(template=" " + TEMPLATE), "with another chat template"),
            (pu.Chat(train_on="last"), "with another chat train_on ('answers', not 'last')"),
            (pu.Chat(variables={"a": 1}), "with other chat variables"),
            (None, "with chat"),
        ],
    )
    def test_other_settings_neither_resume_nor_append(self, prepare, tmp_path, other, change, small_units):
        rows = [row | {"text": "a"} for row in ROWS[:400]]
        first, second = write_rows(tmp_path / "a.jsonl", rows), write_rows(tmp_path / "b.jsonl", rows[:1])
        pretokenize(first, tmp_path / "out", tokenizer=tmp_path / "model", chat=True, task="0/2")
        with raises(FileExistsError, f"unfinished work of another job: it was made {change}"):
            prepare(first, chat=other)
        assert prepare(first) == EXPECTED[:400]
        with raises(FileExistsError, f"it was made {change}"):
            prepare(first, chat=other)
        with raises(ValueError, "cannot append", f"it was made {change}"):
            prepare(second, chat=other, append=True)

    def test_chat_is_not_appended_to_text(self, prepare, tmp_path):
        pretokenize(write_jsonl(tmp_path / "a.jsonl", ["a"]), tmp_path / "out", tokenizer=tmp_path / "model")
        with raises(ValueError, "it was made without chat"):
            prepare(ROWS[:1], append=True)

    def test_the_first_days_date_holds_for_resume_and_append(self, prepare, tmp_path, monkeypatch, small_units):
        def on_day(day):
            date = types.SimpleNamespace(today=lambda: datetime.date(2030, 1, day))
            monkeypatch.setattr(settings, "datetime", types.SimpleNamespace(date=date))

        options, path = pu.Chat("{{ strftime_now('%d') }}" + TEMPLATE), write_rows(tmp_path / "a.jsonl", ROWS[:600])
        on_day(1)
        pretokenize(path, tmp_path / "out", tokenizer=tmp_path / "model", chat=options, task="0/2")
        on_day(2)
        assert prepare(path, chat=options) == ["01" + text for text in EXPECTED[:600]]
        before = contents(tmp_path / "out")
        prepare(path, chat=options)
        assert contents(tmp_path / "out") == before
        assert prepare(ROWS[:1], chat=options, append=True)[600] == "01" + EXPECTED[0]
        assert prepare(path, chat=options, overwrite=True)[0] == "02" + EXPECTED[0]


def test_the_command_sums_up_the_whole_dataset(tmp_path, model, capsys):
    (tmp_path / "mine.jinja").write_text("{{ a }}" + TEMPLATE)
    flags = ["--out", tmp_path / "out", "--tokenizer", model, "--no-progress", "--append", "--train-on=last"]
    flags += ["--chat-template", tmp_path / "mine.jinja", "--chat-variables", '{"a": "\\u001b"}']
    for name, row in (("a", chat("q", "b", "Q", "A")), ("b", chat("<s>", "Four"))):
        assert main(["pretokenize", *map(str, [write_rows(tmp_path / f"{name}.jsonl", [row]), *flags])]) == 0
        printed = capsys.readouterr().out
    lengths = [len(tokens) for tokens, _ in stored(tmp_path / "out")]
    assert f"7 tokens ({7 / sum(lengths):.1%}) are trained on; the longest conversation has {lengths[0]}" in printed
    assert "    | \\x1b⟪<s>⟫⟪<|start|>⟫⟪<|user|>⟫\n" in printed
    assert "    | b⟪<|end|>⟫\n" in printed and "    | ⟦A⟪<|end|>⟫⟧\n" in printed
    assert "1 conversation(s) have a special token inside a message" in printed and "\x1b" not in printed
