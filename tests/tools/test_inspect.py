"""The inspector, against the batches of real loaders and against figures worked out here."""

import datetime
import hashlib
import html.parser
import json
import statistics

import foreign
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from effort import IN_FULL
from helpers import FIXTURES, counting_documents, pretokenize, raises, take, write_bare, write_documents, write_jsonl
from tools import EXPECTED, TEXT_FIXTURES, TOKEN_FIXTURES, error, fixture_arguments, flags, output, result, small_ring
from variants import VARIANTS
from word_tokenizer import write_tokenizer

import plast_uring as pu
from plast_uring.dataset import documents
from plast_uring.tools.inspection import measures

LENGTHS = np.random.default_rng(0).choice([1, 2, 3, 7, 8, 9, 25], 60).tolist()
DOCUMENTS = counting_documents(LENGTHS)
HOSTILE = '</pre><script>alert(1)</script><img src=x onerror="a">\x1b]0;title\x07\x9b31m\r\u202eé\nrank 0, row 0'


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("inspect") / "a", DOCUMENTS, [7, 8, 40])


@pytest.mark.parametrize("name", TOKEN_FIXTURES)
def test_the_real_writers_files(capsys, tmp_path, name):
    expected = EXPECTED[name]
    report = result(capsys, "inspect", *fixture_arguments(name), "--tokens=0:16", "--html", tmp_path / "a.html")
    assert [report["summary"][key] for key in ("tokens", "documents")] == [expected["tokens"], expected["documents"]]
    assert [i for piece in report["tokens"] for i in piece["ids"]] == expected["head"]
    assert f"{expected['tokens']:,}" in output(capsys, "inspect", *fixture_arguments(name))
    assert f"{expected['tokens']:,}" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize("name", TEXT_FIXTURES)
def test_tables_of_text(capsys, tmp_path, name):
    expected, folder = EXPECTED[name], FIXTURES / name / "data"
    inspector = pu.Inspector(folder)
    assert (inspector.summary()["rows"], inspector.summary()["tokens"]) == (expected["documents"], None)
    assert "text" in inspector.schema()
    texts = [inspector.row(i)["text"] for i in range(60)]
    assert hashlib.sha256("\0".join(texts).encode()).hexdigest() == expected["texts_sha256"]
    with raises(IndexError, "0 to 59"):
        inspector.row(60)
    assert "no column of tokens" in error(capsys, "inspect", folder, "--document=0")
    assert "rows    60" in output(capsys, "inspect", folder)
    output(capsys, "inspect", folder, "--html", tmp_path / "a.html")
    assert "<h2>A row</h2>" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize("name", [name for name, variant in VARIANTS.items() if variant.indexed])
def test_lengths_and_rows_in_every_variant(tmp_path, monkeypatch, name):
    monkeypatch.setattr(documents, "_WINDOW", 4)
    docs = VARIANTS[name].make(tmp_path)
    inspector = pu.Inspector(tmp_path, **VARIANTS[name].hints)
    assert np.concatenate(list(documents.lengths(inspector._dataset))).tolist() == list(map(len, docs))
    assert inspector.document(17)["ids"] == docs[17].tolist()
    if "nested" not in VARIANTS[name].options or name.startswith("mds"):
        value = inspector.row(17)[inspector.summary()["column"] or "tokens"]
        assert (
            value == docs[17].tobytes() if isinstance(value, bytes) else np.ravel(value).tolist() == docs[17].tolist()
        )


def test_every_column_of_a_row(capsys, tmp_path):
    columns = {"a": [[1], [2, 3]], "b": [[4], [5]], "when": [None, datetime.date(2020, 1, 2)], "raw": [b"", b"\x1b"]}
    pq.write_table(pa.table(columns | {"score": [0.5, float("nan")]}), tmp_path / "a.parquet")
    row = {"a": [2, 3], "b": [5], "when": "2020-01-02", "raw": {"hex": "1b"}, "score": "nan"}
    assert result(capsys, "inspect", tmp_path, "--row=1") == {"row": row}
    assert "Pass column=" in error(capsys, "inspect", tmp_path)
    assert list(result(capsys, "inspect", tmp_path, "--column=a")["schema"]) == list(row)
    (tmp_path / "m").mkdir()
    foreign.mds(tmp_path / "m", foreign.in_shards(foreign.documents()))
    assert pu.Inspector(tmp_path / "m").row(29)["z"] == b"\x80no pickle"


def test_lengths(data):
    found = pu.Inspector(data).lengths()
    assert [found[key] for key in ("documents", "min", "median", "max")] == [60, 1, statistics.median_low(LENGTHS), 25]
    assert found["mean"] == statistics.mean(LENGTHS)
    for bin, (low, high) in zip(found["histogram"], [(1, 1), (2, 3), (4, 7), (8, 15), (16, 31)], strict=True):
        own = [length for length in LENGTHS if low <= length <= high]
        assert bin == {"from": low, "to": high, "documents": len(own), "tokens": sum(own)}


@pytest.mark.parametrize("seq_len", [1, 8, 11, 64])
@pytest.mark.parametrize("packing", ["pad", "best_fit", "concat"])
def test_the_padding_is_what_a_loader_gives(data, packing, seq_len):
    options = dict(shuffle=False, backend="mmap", output=["inputs", "targets", "segment_ids"], mask_boundaries=False)
    with pu.Loader(data, seq_len=seq_len, batch_size=1, packing=packing, **options) as loader:
        batches = list(loader)
    inputs, targets, segments = (np.concatenate([batch[key] for batch in batches]) for key in options["output"])
    rows_of = {token: number for number, row in enumerate(inputs.tolist()) for token in row}
    found = pu.Inspector(data).padding(seq_len)[packing]
    assert (found["rows"], found["padding"]) == (len(inputs), (segments == 0).sum())
    assert found["padding_share"] == (segments == 0).mean()
    assert found["dropped"] == sum(LENGTHS) - len({*inputs.flat, *targets.flat} - {0, -100})
    assert found["cut_documents"] == sum(len({rows_of.get(token) for token in doc}) > 1 for doc in DOCUMENTS)
    pictured = [np.unique(row[row > 0], return_counts=True)[1].tolist() for row in segments[:24]]
    assert measures.measure(data._source, seq_len, 24)["packed"][packing] == pictured


def assert_shows(step, batches, sources=None):
    """`batches` are those of all ranks. Ids count up from 1 in each source, so each tells its own place."""
    expected = [row for batch in batches for row in batch["inputs"].tolist()]
    ids = [[i for piece in row["pieces"] for i in piece["ids"]] + [0] * row["padding"] for row in step["rows"]]
    assert [row[: step["seq_len"]] for row in ids] == expected
    for row in step["rows"]:
        own = sources[row["source"]] if sources else DOCUMENTS
        for piece in row["pieces"]:
            assert set(piece["ids"]) <= set(own[piece["document"]]) and piece["start"] == piece["ids"][0] - own[0][0]
            if own is DOCUMENTS:
                assert piece["shard"].endswith(f"{np.searchsorted([7, 8, 40], piece['document'], 'right')}.bin")


def run(data, steps, world_size=2, **options):
    """Each step's batches, and the state before it."""
    options |= {
        "config": small_ring(pu.Config(backend="mmap")),
        "output": ["inputs", "targets"],
        "world_size": world_size,
    }
    loaders = [pu.Loader(data, rank=rank, **options) for rank in range(world_size)]
    return [(loaders[0].state_dict(), [take(loader, 1)[0] for loader in loaders]) for _ in range(steps)]


@pytest.mark.parametrize("packing", ["concat", "best_fit", "pad"])
@pytest.mark.parametrize(
    "order",
    [{"seed": 3}, {"shuffle": False, "drop_last": False}, {"shuffle": "block", "block_samples": 3, "repeat": True}],
)
def test_a_step_is_what_the_loader_gave(data, packing, order):
    options, inspector = {"seq_len": 12, "batch_size": 7, "packing": packing, **order}, pu.Inspector(data)
    steps = run(data, 13, **options)
    assert steps[-1][0]["epoch"] >= 1
    rest = {"batch_size": 7, "world_size": 2, "drop_last": order.get("drop_last")}
    first_of_epoch = [state["epoch"] for state, _ in steps].index(1)
    for number in range(13) if IN_FULL else {0, first_of_epoch - 2, first_of_epoch - 1, 12}:
        state, batches = steps[number]
        found = inspector.step(number, world_size=2, **options)
        assert_shows(found, batches)
        assert inspector.step(state=state, **rest) == found == inspector.step(number, state=steps[8][0], **rest)
        assert number < 2 or inspector.step(state=steps[2][0], after=number - 2, **rest) == found
    assert_shows(inspector.step(1, rank=1, world_size=2, framework="torch", device="cuda", **options), steps[1][1][1:])
    with pu.Loader(data, backend="mmap", output=["inputs", "targets"], **options) as loader:
        loader.set_epoch(5)
        assert_shows(inspector.step(2, epoch=5, **options), [loader.batch_at(2)])


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_a_step_of_a_mixture(capsys, tmp_path, data, packing):
    sources = {"web": DOCUMENTS, "code": counting_documents([5, 30, 2] * 4, first=10_000)}
    datasets = {"web": data, "code": write_documents(tmp_path / "code", sources["code"], dtype="uint32")}
    weights, options = [(0, {"web": 1, "code": 1}), (20, {"web": 1, "code": 3})], dict(seq_len=8, packing=packing)
    steps = run(pu.Mixture(datasets, weights), 12, batch_size=3, **options)
    (tmp_path / "state.json").write_text(json.dumps(steps[5][0]))
    command = ["inspect", f"web={data._source.layout.shards[0].path.rpartition('/')[0]}", f"code={tmp_path / 'code'}"]
    command += ["--weights", json.dumps(weights), "--batch-size=3", "--world-size=2"]
    for number in (0, 4, 11):
        found = result(capsys, *command, f"--step={number}", *flags(options))["step"]
        assert_shows(found, steps[number][1], sources)
        assert result(capsys, *command, f"--step={number}", "--state", tmp_path / "state.json")["step"] == found
    assert "of 'code'" in output(capsys, *command, "--state", tmp_path / "state.json")
    output(capsys, *command, "--step=0", "--seq-len=8", "--html", tmp_path / "a.html")
    assert "of &#x27;code&#x27;" in (tmp_path / "a.html").read_text()
    other = pu.Inspector(pu.Mixture(datasets, {"web": 9, "code": 1}))
    assert other.step(11, state=steps[5][0], world_size=2) == found
    assert (
        result(capsys, *command[:3], "--step=11", "--world-size=2", "--state", tmp_path / "state.json")["step"] == found
    )
    with raises(IndexError, "other weights"):
        other.step(1, state=steps[5][0] | {"version": 1}, batch_size=6)


def test_a_step_is_not_guessed(capsys, tmp_path, data, counting):
    inspector, (_, (state, _)) = pu.Inspector(data), run(data, 2, seq_len=8, batch_size=3)
    for kind, part, options in [
        (TypeError, "batch_size", dict(state=state | {"version": 1})),
        (TypeError, "seq_len", dict(step=0, batch_size=1)),
        (ValueError, "different batch size", dict(step=3, state=state, batch_size=4)),
        (ValueError, "seed is 0", dict(state=state, batch_size=6, seed=1)),
        (ValueError, "world_size", dict(state=state, batch_size=3, rank=1)),
        (ValueError, "'seed'?", dict(state=state, batch_size=3, sead=1)),
        (ValueError, "not a loader's state", dict(state={"loader": state}, batch_size=3)),
        (ValueError, "Upgrade", dict(state=state | {"version": 3, "packing": "new"}, batch_size=3)),
        (ValueError, "at least 0", dict(step=-1, state=state, batch_size=3)),
    ]:
        with raises(kind, part):
            inspector.step(**options)
    with raises(ValueError, "other data"):
        pu.Inspector(counting).step(state=state, batch_size=6)
    assert "--step" in error(capsys, "inspect", *fixture_arguments("llmc_gpt2"), "--seed=1")


def test_a_state_of_a_loader_without_targets(tmp_path):
    data = write_bare(tmp_path, np.arange(80, dtype="u2"))
    with pu.Loader(data, seq_len=8, batch_size=2, output="tokens", backend="mmap") as loader:
        rows = pu.Inspector(data).step(state=loader.state_dict(), after=4, batch_size=2)["rows"]
        assert [row["pieces"][0]["ids"] for row in rows] == loader.batch_at(4).tolist()


def test_documents_by_a_separator_and_in_a_view(tmp_path, data):
    write_bare(tmp_path, np.array([1, 2, 0, 0, 3, 4, 5, 0, 6], "u2"), [5])
    inspector = pu.Inspector(tmp_path, dtype="uint16", eos=0)
    assert [inspector.document(i)["ids"] for i in range(4)] == [[1, 2, 0], [0], [3, 4, 5, 0], [6]]
    assert [piece["ids"] for piece in inspector.tokens(1, 9)] == [[2, 0], [0], [3], [4, 5, 0], [6]]
    with raises(IndexError, "0 to 3"):
        inspector.document(4)
    with raises(ValueError, "eos="):
        pu.Inspector(tmp_path, dtype="uint16").lengths()
    first, middle, _ = data.split(0.3, 0.5, 0.2)
    own, inspector = DOCUMENTS[first.num_documents :][: middle.num_documents], pu.Inspector(middle)
    assert [piece["ids"] for piece in inspector.tokens(0, middle.num_tokens)] == own
    assert np.concatenate(list(documents.lengths(middle._source))).tolist() == list(map(len, own))
    assert_shows(
        inspector.step(1, seq_len=8, batch_size=4), run(middle, 2, 1, seq_len=8, batch_size=4)[1][1], {None: own}
    )


def test_tokenizers_decode(tmp_path):
    tokenizer = write_tokenizer(tmp_path / "t")
    data = pretokenize(write_jsonl(tmp_path / "a.jsonl", ["b", "a b a"]), tmp_path / "out", tokenizer=tokenizer)
    text = pu.Inspector(data).document(1)["text"]
    assert text.startswith("a b a") and len(text) > len("a b a")  # the EOS shows
    bare = write_bare(tmp_path / "bare", np.array([*data.document(1), 60_000], "u2"))
    assert pu.Inspector(bare).tokens(0, 2)[0]["text"] is None
    assert pu.Inspector(bare, tokenizer=tokenizer).tokens(0, bare.num_tokens)[0]["text"] == f"{text}<id 60000>"
    with raises(ValueError, "another tokenizer"):
        pu.Inspector(data, tokenizer="bytes").document(0)


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.text += text


def test_text_stays_text(capsys, tmp_path):
    folder = tmp_path / "<img src=x>\x1b[2J"
    pretokenize(write_jsonl(tmp_path / "a.jsonl", [HOSTILE] * 5), folder)
    assert pu.Inspector(folder).document(3)["text"] == f"{HOSTILE}<eos>"
    pq.write_table(pa.table({HOSTILE: [HOSTILE]}), table := tmp_path / "a.parquet")
    step = ["--step=0", "--seq-len=128", "--batch-size=2", "--packing=pad"]
    for args in ([folder], [folder, "--document=0"], [folder, *step], [table], [table, "--row=0"]):
        for text in (output(capsys, "inspect", *args), output(capsys, "inspect", *args, "--json")):
            assert text.replace("\n", "").isprintable() and "\nrank 0, row 0\n" not in text
        output(capsys, "inspect", *args, "--html", tmp_path / "a.html")
        page = Page(tmp_path / "a.html")
        assert not page.tags & {"script", "img", "link", "a"} and not page.attributes & {"src", "href", "onerror"}
        assert "<script>alert(1)</script>" in page.text and page.text.replace("\n", "").isprintable()


def test_a_page_takes_one_pass(tmp_path, data, monkeypatch):
    passes, real = [], documents._ends_in
    monkeypatch.setattr(documents, "_ends_in", lambda shard: passes.append(shard.path) or real(shard))
    pu.Inspector(data).html(tmp_path / "a.html", seq_len=8)
    assert len(passes) == len(set(passes)) == 4


def test_a_page_replaces_only_a_page(tmp_path, data):
    inspector = pu.Inspector(data)
    for seq_len in (8, 16):
        inspector.html(tmp_path / "a.html", seq_len=seq_len, step=inspector.step(0, seq_len=8, batch_size=2))
    assert (tmp_path / "a.html").read_text().count("<svg") == 5 and "rows of 16" in Page(tmp_path / "a.html").text
    (tmp_path / "mine.html").write_text("mine")
    with raises(FileExistsError, "mine.html"):
        inspector.html(tmp_path / "mine.html")
    assert (tmp_path / "mine.html").read_text() == "mine"
